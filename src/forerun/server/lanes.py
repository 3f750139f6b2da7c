"""Runs the work whose time a client decides, such as parsing, so that it holds up no stream."""

import asyncio
import gc
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from typing import TypeVar

from forerun.server import heap

T = TypeVar("T")

# A body's size, and the threads for bodies up to it. They are few, since each one takes turns with
# the engine for the GIL. A small body never waits for a large one.
_LANES = ((4 << 10, 3), (64 << 10, 1), (sys.maxsize, 1))
_CALLS_PER_TIDYING = 256


class Lanes:
    def __init__(self) -> None:
        self._lanes = [(size, ThreadPoolExecutor(threads, "lane")) for size, threads in _LANES]
        self._answers = ThreadPoolExecutor(2, "answers")  # which must not wait for others' bodies
        self._small_calls = count(1)
        self._unless_more_come: asyncio.TimerHandle | None = None

    async def prepare(self, body_size: int, work: Callable[[], T]) -> T:
        """Work that has not begun is dropped if its client leaves."""
        lane = next(lane for size, lane in self._lanes if body_size <= size)
        work = partial(_without_collections, work) if lane is self._lanes[-1][1] else work
        return await asyncio.get_running_loop().run_in_executor(lane, work)

    async def write_answer(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._answers, work)

    def tidy_after(self, body_size: int) -> None:
        """Gives memory back to the system after a large call, many small ones, or the last one."""
        if self._unless_more_come:
            self._unless_more_come.cancel()
        loop, lane = asyncio.get_running_loop(), self._lanes[-1][1]
        timer = loop.call_later(0.2, lane.submit, heap.give_memory_back)  # once the call is freed
        is_due = body_size > _LANES[0][0] or next(self._small_calls) % _CALLS_PER_TIDYING == 0
        self._unless_more_come = None if is_due else timer


def shorten_pauses() -> None:
    """Tunes the interpreter of a process that only serves."""
    gc.freeze()  # or a full collection would walk all that has been imported and loaded
    sys.setswitchinterval(0.001)  # the engine waits this long for the GIL, several times a pass


def _without_collections(work: Callable[[], T]) -> T:
    """A large body's copies are freed by their counts, so walking them would be a pause in vain."""
    gc.disable()
    try:
        return work()
    finally:
        gc.enable()
