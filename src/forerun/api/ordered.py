"""Runs a stream of requests, so many at a time, and gives their results in order."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from functools import partial

from forerun.common.errors import ForerunError, MachineError
from forerun.engine.events import Event, Reply
from forerun.engine.request import Listener, Request, RequestState
from forerun.engine.worker import Worker

_MOST_HELD = 4096  # results that wait for an earlier, slower one

Result = Reply | ForerunError


class OrderedRunner:
    """Jobs are made ahead. The engine's thread starts one as another ends, losing no pass."""

    def __init__(
        self,
        worker: Worker,
        make_state: Callable[[Request, Listener], RequestState],
        concurrency: int,
    ) -> None:
        self._worker, self._make_state, self._concurrency = worker, make_state, concurrency
        self._ended: queue.SimpleQueue[tuple[int, Reply | Exception]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._ready: deque[RequestState] = deque()
        self._places = concurrency

    def run(self, requests: Iterable[Request | ForerunError]) -> Generator[Result, None, None]:
        unread, due = enumerate(requests), 0
        reqs: dict[int, RequestState] = {}
        results: dict[int, Result] = {}
        try:
            while True:
                has_room = len(reqs) < 2 * self._concurrency and len(results) < _MOST_HELD
                if due in results:
                    yield results.pop(due)
                    due += 1
                elif has_room and (entry := next(unread, None)):
                    index, request = entry
                    if isinstance(request, ForerunError):
                        results[index] = request
                    else:
                        reqs[index] = self._make_state(request, partial(self._listen, index))
                        self._ready.append(reqs[index])
                        self._start(freed=0)
                elif reqs:
                    index, result = self._ended.get()
                    del reqs[index]
                    results[index] = _own(result)
                else:
                    return
        finally:
            with self._lock:
                self._ready.clear()
            for req in reqs.values():
                self._worker.cancel(req)

    def _listen(self, index: int, event: Event | Exception) -> None:
        if result := event if isinstance(event, Exception) else event.reply:
            self._start(freed=1)
            self._ended.put((index, result))

    def _start(self, freed: int) -> None:
        with self._lock:
            self._places += freed
            if self._places and self._ready:
                self._places -= 1
                self._worker.submit(self._ready.popleft())


def _own(result: Reply | Exception) -> Result:
    """A failure that another try might not have ends the whole run."""
    if isinstance(result, MachineError) or not isinstance(result, Reply | ForerunError):
        raise result
    return result
