"""Runs an engine on a thread of its own while it has work.

Callers on any thread or task only queue commands and read events, so their requests share passes,
and Ctrl-C never lands in the middle of a step.
"""

import atexit
import queue
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

from forerun.common.errors import MachineError, is_out_of_memory
from forerun.common.forks import at_fork, forks_wait
from forerun.engine.loop import Engine
from forerun.engine.request import RequestState

_workers: "weakref.WeakSet[Worker]" = weakref.WeakSet()


class Worker:
    _thread: threading.Thread | None

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._reset()
        _workers.add(self)

    def submit(self, *reqs: RequestState) -> None:
        for req in reqs:
            self._commands.put((self.engine.submit, req))
        self.engine.parking.wake()
        with self._lock:
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="forerun", daemon=True)
                thread.start()
                self._thread = thread

    def cancel(self, req: RequestState) -> None:
        """Cancels a request if anything is running. It takes no lock: a finaliser may call it."""
        if not self._commands.empty() or self._thread is not None:
            self._commands.put((self.engine.cancel, req))
            self.engine.parking.wake()

    def wait(self) -> None:
        """Waits until the engine is idle."""
        if thread := self._thread:
            thread.join()

    def _reset(self) -> None:
        self._commands: queue.SimpleQueue[tuple[Callable[[RequestState], None], RequestState]] = (
            queue.SimpleQueue()
        )
        self._lock = threading.Lock()
        self._thread = None
        self._exiting = False
        self.engine.parking.reset()

    def _run(self) -> None:
        me = threading.current_thread()
        with self._lock:  # Ctrl-C may have kept `submit` from recording this thread
            if self._thread not in (None, me):
                return
            self._thread = me
        while not self._exiting:
            with forks_wait():
                is_blocked = not self._work()
            if is_blocked and self._commands.empty() and not self._exiting:
                self.engine.parking.wait()
            with self._lock:
                if self._commands.empty() and not self.engine.requests:
                    self._thread = None
                    return

    def _work(self) -> bool:
        """Runs the commands and one step, and returns whether that found anything to do.

        No error may escape, or callers would wait for ever.
        """
        while not self._commands.empty():
            command, req = self._commands.get()
            try:
                command(req)
            except BaseException as error:
                self._fail([req], error)
        try:
            return bool(self.engine.requests) and self.engine.step()
        except BaseException as error:
            failed = self.engine.stepping
            with suppress(BaseException):
                failed = self.engine.recover(error)
            self._fail(failed, error)
            return True

    def _fail(self, reqs: list[RequestState], error: BaseException) -> None:
        for req in reqs:
            with suppress(BaseException):
                self.engine.cancel(req)
            with suppress(BaseException):
                req.tell(_reportable(error))


def _reportable(error: BaseException) -> Exception:
    if is_out_of_memory(error):
        return MachineError("out of memory: shorten the text, or use smaller weights")
    return error if isinstance(error, Exception) else RuntimeError(repr(error))


@atexit.register
def _finish_passes() -> None:
    """Stops the workers, since one that left native code during shutdown would abort Python."""
    for worker in list(_workers):
        worker._exiting = True
        worker.engine.parking.wake()
        worker.wait()


def _forget_threads() -> None:
    for worker in _workers:
        worker._reset()
        for req in worker.engine.requests:  # nobody in the child is waiting for them
            worker._commands.put((worker.engine.cancel, req))


at_fork(after_in_child=_forget_threads)
