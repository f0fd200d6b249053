"""The real agent, with simulated GPUs that list their processes and memory as NVML does, from a file.

Usage: listing_agent.py FILE ARGUMENTS...   The file has {"pids": [...], "memory_mb": N} for the first GPU.
"""

import json
import sys
from pathlib import Path

from hostagent.drivers.base import Reading
from hostagent.drivers.simulated import SimulatedGpus
from hostagent.enforce import quarantine
from hostagent.main import main


def observe(self, devices, *, figures):
    told = json.loads(Path(sys.argv[1]).read_text())
    pids = None if told["pids"] is None else dict.fromkeys(told["pids"], 100)
    return {d.key: Reading(memory_used_mb=0) for d in devices} | {
        devices[0].key: Reading(pids, memory_used_mb=told["memory_mb"])
    }


SimulatedGpus.open_is_use, SimulatedGpus.observe = False, observe
quarantine.SHORTEST_PATIENCE_SECONDS = 1
sys.exit(main(sys.argv[2:]))
