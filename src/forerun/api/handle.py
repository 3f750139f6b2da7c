"""Defines the handle through which a caller reads its requests' events, or cancels them."""

import asyncio
import queue
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice

from forerun.backends.callables import Caller
from forerun.drafters.prediction import PredictionDrafter
from forerun.engine.events import Event
from forerun.engine.request import Request, RequestState
from forerun.engine.worker import Worker

_LONGEST_BURST = 64


class Handle(ExitStack):
    """Yields each event with its request's index, to `for` or `async for`, and raises the first
    failure. Leaving its `with` block cancels what is unfinished.

    Requests start at the next read: only then is it known on which event loop, if any, the user's
    async functions must run.
    """

    def __init__(self, worker: Worker, caller: Caller, concurrency: int, stream: bool) -> None:
        super().__init__()
        self.callback(self.cancel)
        self.unfinished: dict[int, RequestState] = {}  # until their last event has been read
        self.accepted_prediction_tokens = 0  # of the finished requests
        self._worker, self._caller, self._stream = worker, caller, stream
        self._events: queue.SimpleQueue[tuple[int, Event | Exception] | None] = queue.SimpleQueue()
        self._wake: Callable[[], object] = lambda: None
        self._waiting: deque[RequestState] = deque()
        self._free_slots, self._lock, self._cancelled = concurrency, threading.Lock(), False

    def add(self, index: int, request: Request) -> None:
        context_length = self._worker.engine.target.model.context_length
        self.unfinished[index] = RequestState(request, partial(self._listen, index), context_length)
        self._waiting.append(self.unfinished[index])

    def get(self, timeout: float | None = None) -> tuple[int, Event | Exception] | None:
        """Returns the next event or failure, or None after a timeout or a cancellation."""
        if timeout != 0:
            self._caller.check_blocking()
        self.start()
        try:
            entry = None if self._cancelled else self._events.get(timeout=timeout)
        except queue.Empty:
            return None
        if entry and (isinstance(entry[1], Exception) or entry[1].reply):
            accepted_by = self.unfinished.pop(entry[0]).accepted_by
            self.accepted_prediction_tokens += accepted_by[PredictionDrafter]
        return entry

    def cancel(self) -> None:
        """Stops the requests and ends iteration. It takes no lock: a finaliser may call it."""
        self._cancelled = True
        for req in list(self.unfinished.values()):
            self._worker.cancel(req)
        self._put(None)

    def __iter__(self) -> Iterator[tuple[int, Event]]:
        with self:
            while self.unfinished and (entry := self.get()):
                if isinstance(entry[1], Exception):
                    raise entry[1]
                yield entry[0], entry[1]

    async def __aiter__(self) -> AsyncIterator[tuple[int, Event]]:
        async for burst in self.bursts():
            for entry in burst:
                yield entry

    async def bursts(self) -> AsyncIterator[list[tuple[int, Event]]]:
        """Yields together the events that have arrived together, such as those of one pass."""
        arrived = asyncio.Event()
        self._wake = partial(asyncio.get_running_loop().call_soon_threadsafe, arrived.set)
        self.enter_context(self._caller.on_this_loop())
        with self:
            while self.unfinished and not self._cancelled:
                arrived.clear()
                burst = list(islice(iter(partial(self.get, 0), None), _LONGEST_BURST))
                yield [(index, event) for index, event in burst if isinstance(event, Event)]
                for _, event in burst:
                    if isinstance(event, Exception):
                        raise event
                # A reader who has fallen behind must not hold up the event loop.
                await (asyncio.sleep(0) if burst else arrived.wait())

    def _listen(self, index: int, event: Event | Exception) -> None:
        if isinstance(event, Exception) or event.reply:
            self.start(freed=1)  # on the engine's thread, so that the next request misses no pass
        elif not self._stream:
            return
        self._put((index, event))

    def _put(self, entry: tuple[int, Event | Exception] | None) -> None:
        self._events.put(entry)
        with suppress(RuntimeError):  # the event loop has closed
            self._wake()

    def start(self, freed: int = 0) -> None:
        """Submits as many waiting requests as may run, after `freed` others have ended."""
        with self._lock:
            count = min(self._free_slots + freed, len(self._waiting))
            self._free_slots += freed - count
            if count and not self._cancelled:
                self._worker.submit(*(self._waiting.popleft() for _ in range(count)))
                if self._cancelled:  # meanwhile, on another thread
                    self.cancel()
