"""Calls the user's functions, plain or async, on threads that the engine need not wait for."""

import asyncio
import atexit
import inspect
import queue
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial
from typing import Any

from forerun.common.errors import ForerunError
from forerun.common.forks import at_fork
from forerun.tokenizer.tokenizer import Tokenizer

_EXIT_WAIT_S = 2


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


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


class Call(Future[Any]):
    """One call of a function. Cancelling stops an async one, and a plain one runs on unheeded."""

    def __init__(self) -> None:
        super().__init__()
        self.started_at = time.perf_counter()  # on Windows, `monotonic` ticks every 16 ms
        self.ended_at: float | None = None
        self.cpu_s = 0.0

    @property
    def has_thread(self) -> bool:
        return self in _threads().busy

    @property
    def seconds(self) -> float:
        """How long it took, or has taken so far."""
        return (self.ended_at or time.perf_counter()) - self.started_at


class _Threads:
    """A pool of daemon threads. Python would wait at exit for an executor's, and so for a function
    that hangs."""

    def __init__(self) -> None:
        self.busy: set[Call] = set()
        self._jobs: queue.SimpleQueue[tuple[Call, Callable[[], Any]]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def submit(self, call: Call, work: Callable[[], Any]) -> None:
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="forerun-call", daemon=True).start()
        self.busy.add(call)
        self._jobs.put((call, work))

    def _serve(self) -> None:
        while True:
            self._run(*self._jobs.get())

    def _run(self, call: Call, work: Callable[[], Any]) -> None:
        cpu_s = time.thread_time()
        try:
            finish = partial(call.set_result, work())
        except BaseException as error:
            cause = error if isinstance(error, Exception) else RuntimeError(repr(error))
            finish = partial(call.set_exception, cause)
        call.ended_at, call.cpu_s = time.perf_counter(), time.thread_time() - cpu_s
        self.busy.discard(call)
        self._idle.release()
        with suppress(InvalidStateError):  # it has been cancelled
            finish()


class Caller:
    """Calls a function, and awaits its result if it is async. That happens on an async caller's
    event loop, where the function's clients and locks probably live, or else on a loop of our
    own."""

    def __init__(self) -> None:
        self._loops: list[asyncio.AbstractEventLoop] = []
        self._awaits = False
        self._lock = threading.Lock()

    def start(
        self,
        function: Callable[[Tokens], Any],
        tokens: Tokens,
        read: Callable[[Any], Any] = lambda result: result,
    ) -> Call:
        """`read` gets the result on the call's own thread, where it may be slow."""
        # The loop is chosen now, since a caller who cancels takes theirs away.
        call, loop = Call(), next((loop for loop in self._loops[:] if loop.is_running()), None)
        _threads().submit(call, lambda: read(self._result(call, partial(function, tokens), loop)))
        return call

    def _result(
        self, call: Call, function: Callable[[], Any], loop: asyncio.AbstractEventLoop | None
    ) -> Any:
        result = None if call.cancelled() else function()
        if not inspect.isawaitable(result):
            return result
        self._awaits = True
        with self._lock:  # or calls that start together would each make a loop of our own
            loop, is_ours = loop or _own_loop(), loop is None
        future, ended = asyncio.run_coroutine_threadsafe(_awaited(result), loop), threading.Event()
        for each in (future, call):
            each.add_done_callback(lambda _: ended.set())
        while not ended.wait(0.1) and (is_ours or loop.is_running()):
            pass
        if future.cancel():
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


_threads = cache(_Threads)


@atexit.register
def _finish_calls() -> None:
    """Waits a little, since a thread that left native code during shutdown would abort Python."""
    deadline = time.monotonic() + _EXIT_WAIT_S
    while _threads().busy and time.monotonic() < deadline:
        time.sleep(0.01)


# Their threads stay behind.
at_fork(after_in_child=_own_loop.cache_clear)
at_fork(after_in_child=_threads.cache_clear)
