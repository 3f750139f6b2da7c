"""Holds the requests whose pass a function is still computing, so that none waits for another."""

import queue
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from forerun.backends.model import Pending
from forerun.engine.request import RequestState

_POLL_S = 0.01


@dataclass
class _Parked:
    pending: Pending
    resume: Callable[[float], None]  # gets the time at which its last call ended
    ended_at: list[float]

    @property
    def is_finished(self) -> bool:
        return all(call.done() for call in self.pending.calls)


class Parking:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._parked: dict[RequestState, _Parked] = {}
        self.reset()

    def reset(self) -> None:
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()

    def park(self, req: RequestState, pending: Pending, resume: Callable[[float], None]) -> None:
        req.is_parked = True
        self._parked[req] = _Parked(pending, resume, times := [])

        # It must not lead back to the call, or each result would live until the next collection.
        def ended(call: Any) -> None:
            times.append(self._clock())
            self.wake()

        for call in pending.calls:
            call.add_done_callback(ended)

    def resume_finished(self) -> None:
        while not self._wakeups.empty():
            self._wakeups.get()
        for req, parked in list(self._parked.items()):
            if parked.is_finished:
                self.drop(req)
                parked.resume(max(parked.ended_at, default=self._clock()))

    def has_finished(self) -> bool:
        return any(parked.is_finished for parked in self._parked.values())

    def drop(self, req: RequestState) -> None:
        req.is_parked = False
        if parked := self._parked.pop(req, None):
            for call in parked.pending.calls:
                call.cancel()

    def without_drafts(self) -> list[RequestState]:
        """Returns the parked requests that show drafts, and have none on show."""
        # Where drafts decide the text, one more call of the drafter could change it.
        showing = (req for req in self._parked if req.request.show_drafts and not req.fixed_chain)
        return [req for req in showing if not req.early_draft]

    def wait(self) -> None:
        """Blocks until a call ends or `wake` is called, or it is time to look for drafts again."""
        if self._parked:
            with suppress(queue.Empty):
                self._wakeups.get(timeout=_POLL_S if self.without_drafts() else None)

    def wake(self) -> None:
        """Ends `wait`. It takes no lock: a finaliser may call it."""
        self._wakeups.put(None)
