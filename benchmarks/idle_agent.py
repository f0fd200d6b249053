"""What an idle agent costs, with its NVML child reading four GPUs from the test double."""

import time

import psutil

from tests.agent.hardware.gpus import Gpus

SECONDS = 60


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def measure(lab):
    host = lab.add_host(None, start=False, args=["--gate", "acl"])
    host.agent.options["env"] |= Gpus(host.root).env
    agent = psutil.Process(host.start().agent.pid)
    time.sleep(10)
    processes = [agent, *agent.children()]
    assert len(processes) == 2, "the agent has no NVML child"
    before = cpu_seconds(processes)
    time.sleep(SECONDS)
    return {
        "idle_percent_of_a_core": round((cpu_seconds(processes) - before) / SECONDS * 100, 2),
        "idle_megabytes": round(sum(process.memory_info().rss for process in processes) / 2**20, 1),
    }
