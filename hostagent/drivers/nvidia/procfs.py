"""What the NVIDIA kernel module tells without NVML."""

import re
from dataclasses import dataclass
from pathlib import Path

FOLDER = "proc/driver/nvidia"
MAJOR = 195
CONTROL_MINOR = 255
MODESET_MINOR = 254


@dataclass(frozen=True)
class Card:
    pci: str
    minor: int
    uuid: str  # Empty until the driver has first started this GPU.
    model: str


def cards(root: Path) -> list[Card]:
    """In PCI order."""
    found = []
    for path in sorted((root / FOLDER).glob("gpus/*/information")):
        fields = _fields(path)
        if fields.get("Device Minor", "").isdecimal() and fields.get("GPU Excluded") != "Yes":
            uuid = fields.get("GPU UUID", "")
            found.append(
                Card(
                    pci=pci_address(path.parent.name),
                    minor=int(fields["Device Minor"]),
                    uuid=uuid if re.fullmatch(r"GPU-[0-9a-fA-F-]+", uuid) else "",
                    model=fields.get("Model", "NVIDIA GPU"),
                )
            )
    return found


def pci_address(text: str) -> str:
    """As sysfs spells it. NVML pads the domain to eight digits, in capitals."""
    domain, _, rest = text.lower().partition(":")
    return f"{domain.lstrip('0').zfill(4)}:{rest}" if rest else ""


def resets_permissions(root: Path) -> bool:
    return _fields(root / FOLDER / "params").get("ModifyDeviceFiles") == "1"


def uvm_major(root: Path) -> int | None:
    found = re.search(r"^ *(\d+) nvidia-uvm$", _text(root / "proc/devices"), re.MULTILINE)
    return int(found[1]) if found else None


def has_gpus(root: Path) -> bool:
    """True before the module has loaded, too: the PCI bus shows NVIDIA's display controllers."""
    if (root / FOLDER).is_dir() or any(root.glob("dev/nvidia[0-9]*")):
        return True
    return any(
        _text(device / "vendor") == "0x10de" and _text(device / "class").startswith("0x03")
        for device in root.glob("sys/bus/pci/devices/*")
    )


def _fields(path: Path) -> dict[str, str]:
    pairs = (line.partition(":") for line in _text(path).splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
