"""Calls the user's functions, plain or async, from the engine's thread."""

import asyncio
import concurrent.futures
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

from forerun.common.errors import ForerunError
from forerun.common.forks import forks_allowed
from forerun.tokenizer.tokenizer import Tokenizer


class Tokens(list[int]):
    """The argument of a user's function: a copy of the token ids so far, with their `text`."""

    def __init__(self, ids: list[int], tokenizer: Tokenizer | None) -> None:
        super().__init__(ids)
        self._tokenizer = tokenizer

    @cached_property
    def text(self) -> str:
        if self._tokenizer is None:
            raise ForerunError("there is no tokenizer, so there is no text: pass tokenizer=")
        return self._tokenizer.decode(self, skip_special_tokens=False)


class Caller:
    """Calls a function, and awaits its result if it is async. That happens on an async caller's
    event loop, where the function's clients and locks probably live, or else on a loop of our
    own."""

    def __init__(self) -> None:
        self._loops: list[asyncio.AbstractEventLoop] = []
        self._awaits = False

    def call(self, function: Callable[[Tokens], Any], tokens: Tokens) -> Any:
        with forks_allowed():
            return self._call(function, tokens)

    def _call(self, function: Callable[[Tokens], Any], tokens: Tokens) -> Any:
        result = function(tokens)
        if not inspect.isawaitable(result):
            return result
        self._awaits = True
        loop = next((loop for loop in self._loops[:] if loop.is_running()), None) or _own_loop()
        future = asyncio.run_coroutine_threadsafe(_awaited(result), loop)
        while not concurrent.futures.wait([future], timeout=0.1).done:
            if not loop.is_running() and loop is not _own_loop():
                future.cancel()
                break
        if future.cancelled():
            raise ForerunError("an async function's event loop ended while it was running")
        return future.result()

    @contextmanager
    def on_this_loop(self) -> Iterator[None]:
        self._loops.append(loop := asyncio.get_running_loop())
        try:
            yield
        finally:
            self._loops.remove(loop)

    def check_blocking(self) -> None:
        if self._awaits and asyncio._get_running_loop() in self._loops:
            raise ForerunError("this would block the loop that it needs: use agenerate or astream")


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


@cache
def _own_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="forerun-async", daemon=True).start()
    return loop


os.register_at_fork(after_in_child=_own_loop.cache_clear)  # its thread stays behind
