"""Runs an engine on a thread of its own while it has work.

Callers on any thread or task only queue commands and read events, so their requests share passes,
and Ctrl-C never lands in the middle of a step.
"""

import atexit
import os
import queue
import threading
import weakref
from collections.abc import Callable

from forerun.engine.job import Job
from forerun.engine.loop import Engine
from forerun.errors import MachineError

_workers: "weakref.WeakSet[Worker]" = weakref.WeakSet()


class Worker:
    _thread: threading.Thread | None

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._reset()
        _workers.add(self)

    def submit(self, *jobs: Job) -> None:
        for job in jobs:
            self._commands.put((self.engine.submit, job))
        with self._lock:
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="forerun", daemon=True)
                thread.start()
                self._thread = thread

    def cancel(self, job: Job) -> None:
        """Takes no lock, since a finaliser may call it. With no thread running, the job is over."""
        if self._thread is not None:
            self._commands.put((self.engine.cancel, job))

    def wait(self) -> None:
        """Until the engine is idle."""
        if thread := self._thread:
            thread.join()

    def _reset(self) -> None:
        self._commands: queue.SimpleQueue[tuple[Callable[[Job], None], Job]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._thread = None
        self._exiting = False

    def _run(self) -> None:
        while not self._exiting:
            while not self._commands.empty():
                command, job = self._commands.get()
                command(job)
            if self.engine.jobs:
                self._step()
                continue
            with self._lock:
                if self._commands.empty():
                    self._thread = None
                    return

    def _step(self) -> None:
        try:
            self.engine.step()
        except BaseException as error:  # whoever is waiting must hear of it
            failure = _reportable(error)
            for job in list(self.engine.jobs):
                self.engine.cancel(job)
                job.listener(failure)


def _reportable(error: BaseException) -> Exception:
    if isinstance(error, MemoryError):
        return MachineError("out of memory: shorten the text, or use smaller weights")
    return error if isinstance(error, Exception) else RuntimeError(repr(error))


@atexit.register
def _finish_passes() -> None:
    """A thread that returns from native code during shutdown would abort the process."""
    for worker in list(_workers):
        worker._exiting = True
        worker.wait()


def _forget_threads() -> None:
    for worker in _workers:
        worker._reset()
        worker.engine.jobs.clear()


os.register_at_fork(after_in_child=_forget_threads)
