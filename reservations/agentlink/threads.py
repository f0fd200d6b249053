"""Runs database work for the event loop on a few threads, which hold a connection only while they work."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from reservations.services.core.connections import borrowed

THREADS = 6

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

_pool = ThreadPoolExecutor(THREADS, thread_name_prefix="agentlink")


async def in_thread(work: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    def run() -> Result:
        with borrowed():
            return work(*arguments)

    return await asyncio.get_running_loop().run_in_executor(_pool, run)
