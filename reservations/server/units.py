"""The server's systemd units. The copies in deploy/ are checked against these by a test."""

from labcore.installer import unit_word
from reservations.server.startup import SERVICE_ACCOUNT

DATA_FOLDER = "var/lib/labctl-server"


def service_unit(description: str, program: str, *arguments: str) -> str:
    return f"""\
[Unit]
Description=labctl {description}
Wants=network-online.target
After=network-online.target postgresql.service redis-server.service redis.service
StartLimitIntervalSec=0

[Service]
User={SERVICE_ACCOUNT}
StateDirectory={DATA_FOLDER.removeprefix("var/lib/")}
StateDirectoryMode=0700
Environment=LABCTL_DATA_DIR=/{DATA_FOLDER} PYTHONUNBUFFERED=1
ExecStart={" ".join(map(unit_word, [program, *arguments]))}
Restart=always
RestartSec=2
KillMode=mixed
LimitNOFILE=65536
AmbientCapabilities=CAP_NET_BIND_SERVICE
CapabilityBoundingSet=CAP_NET_BIND_SERVICE
NoNewPrivileges=yes
PrivateDevices=yes
PrivateTmp=yes
ProtectHome=yes
ProtectSystem=strict

[Install]
WantedBy=multi-user.target
"""
