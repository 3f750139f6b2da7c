"""Defines the handle through which a caller reads its requests' events, or cancels them."""

import asyncio
import queue
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from forerun.backends.callables import Caller
from forerun.engine.events import Event
from forerun.engine.procedure import Procedure, Progress, Round, Work
from forerun.engine.request import Listener, Request, RequestState
from forerun.engine.scheduler import MAX_RUNNING
from forerun.engine.worker import Worker

_LONGEST_BURST = 64


@dataclass
class _Run:
    """A procedure under way."""

    index: int
    procedure: Procedure
    events: list[list[Event]] = field(default_factory=list)  # of its current round
    shown: bool = False
    has_failed: bool = False


class Handle(ExitStack):
    """Yields each event with its request's index, to `for` or `async for`, and raises the first
    failure. Leaving its `with` block cancels what is unfinished.

    Requests start at the next read: only then is it known on which event loop, if any, the user's
    async functions must run.
    """

    def __init__(self, worker: Worker, caller: Caller, concurrency: int, stream: bool) -> None:
        super().__init__()
        self.callback(self.cancel)
        # Until its last event has been read: a request's state, or all of a procedure's so far.
        self.unfinished: dict[int, list[RequestState]] = {}
        self._worker, self._caller, self._stream = worker, caller, stream
        self._events: queue.SimpleQueue[tuple[int, Event | Exception] | None] = queue.SimpleQueue()
        self._wake: Callable[[], object] = lambda: None
        self._waiting: deque[tuple[int, int]] = deque()  # indices, with their widths
        self._running: dict[int, int] = {}  # the same
        self._concurrency, self._lock, self._cancelled = concurrency, threading.Lock(), False

    def add(self, index: int, work: Work) -> None:
        if isinstance(work, Procedure):
            self.unfinished[index] = []
            self._begin(_Run(index, work), next(work.rounds))
        else:
            self.unfinished[index] = [self._state(work, partial(self._listen, index))]
        self._waiting.append((index, work.width if isinstance(work, Procedure) else 1))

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
            del self.unfinished[entry[0]]
        return entry

    def cancel(self) -> None:
        """Stops the requests and ends iteration. It takes no lock: a finaliser may call it."""
        self._cancelled = True
        for reqs in list(self.unfinished.values()):
            self._cancel(reqs)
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
        self.callback(self.cancel)  # first, or a call might start after the loop has been given up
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

    def start(self, ended: int | None = None) -> None:
        """Submits as much waiting work as may run, now that the work at `ended` is over."""
        with self._lock:
            if ended is not None:
                del self._running[ended]
            reqs, width = [], sum(self._running.values())
            # More would only queue in the engine, ahead of the next rounds of what has begun.
            while self._waiting and len(self._running) < self._concurrency and width < MAX_RUNNING:
                index, self._running[index] = self._waiting.popleft()
                reqs += self.unfinished[index]
                width += self._running[index]
            self._submit(reqs)

    def _state(self, request: Request, listener: Listener) -> RequestState:
        return RequestState(request, listener, self._worker.engine.target.model.context_length)

    def _submit(self, reqs: list[RequestState]) -> None:
        if reqs and not self._cancelled:
            self._worker.submit(*reqs)
            if self._cancelled:  # meanwhile, on another thread
                self._cancel(reqs)

    def _cancel(self, reqs: list[RequestState]) -> None:
        for req in reqs:
            self._worker.cancel(req)

    def _begin(self, run: _Run, round_: Round) -> list[RequestState]:
        run.events, run.shown = [[] for _ in round_.requests], round_.shown and self._stream
        reqs = [
            self._state(request, partial(self._listen_to_round, run, place))
            for place, request in enumerate(round_.requests)
        ]
        self.unfinished[run.index] += reqs
        return reqs

    # The rest runs on the engine's thread where it can, so that the next request misses no pass.

    def _listen(self, index: int, event: Event | Exception) -> None:
        if isinstance(event, Exception) or event.reply:
            self.start(ended=index)
        elif not self._stream:
            return
        self._put((index, event))

    def _listen_to_round(self, run: _Run, place: int, event: Event | Exception) -> None:
        if run.has_failed:
            return
        if isinstance(event, Exception):
            run.has_failed = True
            self._cancel(self.unfinished[run.index])
            return self._listen(run.index, event)
        run.events[place].append(event)
        if run.shown:
            self._put((run.index, Progress("", [], place=place, event=event)))
        if not (event.reply and all(own and own[-1].reply for own in run.events)):
            return
        if run.procedure.may_be_slow:
            threading.Thread(target=self._advance, args=(run,), daemon=True).start()
        else:
            self._advance(run)

    def _advance(self, run: _Run) -> None:
        try:
            self._submit(self._begin(run, run.procedure.rounds.send(run.events)))
        except StopIteration as end:
            for each in end.value:
                self._listen(run.index, each)
        except Exception as error:
            self._listen(run.index, error)

    def _put(self, entry: tuple[int, Event | Exception] | None) -> None:
        self._events.put(entry)
        with suppress(RuntimeError):  # the event loop has closed
            self._wake()
