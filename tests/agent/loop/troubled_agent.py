"""The real agent, in which one thing goes wrong for as long as a file exists.

Usage: troubled_agent.py reset|chore FILE ARGUMENTS...
"""

import sys
import time
from pathlib import Path

from hostagent.drivers.simulated import SimulatedGpus
from hostagent.local.hook_files import HookFiles
from hostagent.main import main

trouble, flag, *arguments = sys.argv[1:]


def slow_reset(self, device):
    print("The reset has begun.", flush=True)
    while Path(flag).exists():
        time.sleep(0.02)


def failing_update(self, update=HookFiles.update):
    if Path(flag).exists():
        raise RuntimeError("out of order")
    update(self)


if trouble == "reset":
    SimulatedGpus.reset = slow_reset
else:
    HookFiles.update = failing_update
sys.exit(main(arguments))
