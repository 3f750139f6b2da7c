"""Makes `os.fork` wait for the engine's step to end, so that no child inherits a held lock."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager


class _Gate:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._inside: set[int] = set()  # ids of the threads that are inside a step
        self._forking: set[int] = set()

    @contextmanager
    def being(self, inside: bool) -> Iterator[None]:
        was_inside = threading.get_ident() in self._inside
        try:
            self._move(inside)
            yield
        finally:
            self._move(was_inside)

    def _move(self, inside: bool) -> None:
        with self._changed:
            if inside:
                self._changed.wait_for(lambda: not self._forking)
                self._inside.add(threading.get_ident())
            else:
                self._inside.discard(threading.get_ident())
                self._changed.notify_all()

    def before_fork(self) -> None:
        with self._changed:
            self._forking.add(threading.get_ident())
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._inside <= self._forking)

    def after_in_parent(self) -> None:
        with self._changed:
            self._forking.discard(threading.get_ident())
            self._changed.notify_all()


def at_fork(**hooks: Callable[[], object]) -> None:
    """Takes the arguments of `os.register_at_fork`. Windows has no fork."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


_gate = _Gate()
at_fork(before=_gate.before_fork, after_in_parent=_gate.after_in_parent, after_in_child=_gate.reset)


def forks_wait() -> AbstractContextManager[None]:
    """Returns a context during which `os.fork` in another thread waits."""
    return _gate.being(inside=True)


def forks_allowed() -> AbstractContextManager[None]:
    """Returns a context that lets forks through, for user code that may be waiting to fork."""
    return _gate.being(inside=False)
