"""What `doctor` and `explain` check, as the user. No check opens a device or changes anything."""

from collections.abc import Callable, Iterable

from labctl.diagnose import devices, host, nccl, shell, tpu
from labctl.diagnose.facts import Facts, Finding

CHECKS: dict[str, Callable[[Facts], Iterable[Finding]]] = {
    "agent": host.agent,
    "server": host.server,
    "enforcement": host.enforcement,
    "driver": host.driver,
    "reservation": devices.reservation,
    "access": devices.access,
    "processes": devices.processes,
    "compute_mode": devices.compute_mode,
    "environment": shell.environment,
    "lockfile": tpu.lockfile,
    "tpu_logs": tpu.logs,
    "nccl_plugin": nccl.plugin,
}


def run(facts: Facts, names: Iterable[str] = CHECKS) -> list[dict[str, str]]:
    """The findings, as they are printed in JSON."""
    return [{"check": name, **finding._asdict()} for name in names for finding in CHECKS[name](facts)]


def lines(findings: Iterable[dict[str, str]], indent: str = "") -> list[str]:
    result = []
    for finding in findings:
        level = finding["level"].upper() if finding["level"] == "problem" else finding["level"]
        result.append(f"{indent}{level:8} {finding['cause']}")
        if finding["fix"]:
            result.append(f"{indent}{'':8} Fix: {finding['fix']}")
    return result
