"""Runs the work whose time a client decides, such as parsing, so that it holds up no stream."""

import asyncio
import ctypes
import gc
import json
import json.scanner
import platform
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from typing import Any, TypeVar

from forerun.protocols.errors import ApiError

T = TypeVar("T")

MAX_VALUES = 1 << 19
MAX_CONTAINERS = 1 << 15  # each becomes over a kilobyte of Python objects
# A body's size, and the threads for bodies up to it. They are few, since each one takes turns with
# the engine for the GIL. A small body never waits for a large one.
_LANES = ((4 << 10, 3), (64 << 10, 1), (sys.maxsize, 1))
_FEW_VALUES = 1 << 14
_CALLS_PER_TIDYING = 256
# It keeps the holes that calls leave in the heap, unless it is asked.
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_ARENA_MAX = -8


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
        timer = loop.call_later(0.2, lane.submit, _give_memory_back)  # the call is freed by then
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


def use_one_heap() -> None:
    """Call it before any thread starts. glibc gives each a heap, whose end it would never trim."""
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def _give_memory_back() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def parsed_json(data: bytes) -> Any:
    values = sum(map(data.count, b"[{,:"))  # or fewer, since strings may have these too
    if values > MAX_VALUES:
        raise ApiError(
            400, f"the body has over {MAX_VALUES:,} brackets, commas and colons, the limit"
        )
    try:
        return json.loads(data, cls=_Yielding if values > _FEW_VALUES else None)
    except (ValueError, RecursionError):
        raise ApiError(400, "the body must be a JSON object") from None


class _Yielding(json.JSONDecoder):
    """The decoder that is written in Python. The one in C keeps the GIL until it is done."""

    def __init__(self) -> None:
        # Unlike a call of `dict`, a comprehension lets other threads run.
        super().__init__(object_pairs_hook=lambda pairs: {key: value for key, value in pairs})  # noqa: C416
        counter = count(1)

        def counted(parse: Callable[..., Any], *arguments: Any) -> Any:
            if next(counter) > MAX_CONTAINERS:
                raise ApiError(
                    400, f"the body has over {MAX_CONTAINERS:,} objects and arrays, the limit"
                )
            return parse(*arguments)

        own = vars(self)
        own |= {name: partial(counted, own[name]) for name in ("parse_object", "parse_array")}
        own["scan_once"] = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]
