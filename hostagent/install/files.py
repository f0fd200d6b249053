"""The files that make a host run the agent."""

import shlex
from importlib import resources
from pathlib import Path

from labcore.installer import Block, File, program, unit_word

SERVICE = "labctl-agent.service"
UNIT_FILE = f"etc/systemd/system/{SERVICE}"
TOKEN_FILE = "etc/labctl/agent.token"
CA_FILE = "etc/labctl/ca.pem"
HOOK_FILE = "etc/labctl/hook.sh"
FOUND_FILE = "etc/labctl/nodes-found.json"
REBUILD_ADVICE = (
    "If you rebuilt the initramfs for the NVIDIA module option, rebuild it again before the next boot, "
    "or nothing will make the GPUs' nodes."
)
MODULE_OPTION = File(
    "etc/modprobe.d/labctl-nvidia.conf",
    "# Stops the driver from undoing labctl's permissions. labctl-agent.service makes the nodes instead.\n"
    "options nvidia NVreg_ModifyDeviceFiles=0\n",
)
# What a shell that is not a login shell reads. Red Hat's /etc/bashrc reads profile.d by itself.
SHELL_FILES = ("etc/bash.bashrc", "etc/bash/bashrc", "etc/zsh/zshrc", "etc/zshrc")

CONFIG_HEADER = """\
# labctl's agent. After a change: sudo systemctl restart labctl-agent
# Change the mode with `sudo labctl-agent enforce` and `sudo labctl-agent unlock`.
"""

UNIT = """\
[Unit]
Description=labctl agent: makes reservations true on this host
After=systemd-modules-load.service systemd-udev-trigger.service nss-user-lookup.target
# The gate closes before anybody can log in. The agent does not wait for the network.
Before=systemd-user-sessions.service cron.service crond.service
StartLimitIntervalSec=0

[Service]
Type=exec
ExecStartPre=-{agent} boot{root}
ExecStart={agent} run{root}
Restart=always
RestartSec=2
TimeoutStartSec=120
TimeoutStopSec=15
OOMScoreAdjust=-900
LimitNOFILE=65536
# No PrivateTmp, PrivateDevices or ProtectProc: the agent tends the real /tmp, /dev and processes.
LockPersonality=yes
RestrictRealtime=yes

[Install]
WantedBy=multi-user.target
"""

TMPFILES = """\
d /run/labctl 0755 root root -
# Ageing must not remove these. A second lockfile would hide whoever holds the first.
x /tmp/libtpu_lockfile
x /tmp/tpu_logs
"""


def service_files(root: Path) -> list[File]:
    unit = UNIT.format(
        agent=unit_word(program("labctl-agent")),
        root="" if root == Path("/") else f" --root {unit_word(root)}",
    )
    return [File(UNIT_FILE, unit), File("etc/tmpfiles.d/labctl.conf", TMPFILES)]


def hook_files(root: Path) -> list[File | Block]:
    hook = shlex.quote(str(root / HOOK_FILE))
    line = f'if [ -n "${{BASH_VERSION-}}${{ZSH_VERSION-}}" ] && [ -r {hook} ]; then . {hook}; fi\n'
    return [
        File(HOOK_FILE, resources.files("hostagent").joinpath("hook.sh").read_text(), brief=True),
        File("etc/profile.d/labctl.sh", line),
        # Making one that is missing would clash with the shell's package later.
        *(Block(path, line) for path in SHELL_FILES if (root / path).exists()),
    ]
