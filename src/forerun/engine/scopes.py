"""Keeps what is remembered across requests apart by scope.

A scope is the requests that share a `cache_salt`. What one scope has sent must not show in
another's drafts or counts, since that would let a client test its guess at another's text.
"""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

MAX_SCOPES = 1024


class PerScope(Generic[T]):
    """Holds a value for each scope. Clients can make up any number, so the least recently used are
    forgotten once there are too many, or their sizes add up to more than `limit`."""

    def __init__(
        self, make: Callable[[], T], size: Callable[[T], int] = lambda value: 0, limit: int = 0
    ) -> None:
        self._make, self._size, self._limit = make, size, limit
        self._values: dict[str, T] = {}  # the most recently used last
        self._sizes: dict[str, int] = {}  # as of each one's last use
        self._total = 0

    def __getitem__(self, scope: str) -> T:
        if self._values:  # only the one that was last handed out can have grown
            last = next(reversed(self._values))
            if last == scope:
                return self._values[scope]
            size = self._size(self._values[last])
            self._total += size - self._sizes[last]
            self._sizes[last] = size
        value = self._values.pop(scope) if scope in self._values else self._make()
        self._values[scope] = value
        own = self._sizes.setdefault(scope, 0)
        while len(self._values) > MAX_SCOPES or self._total > max(self._limit, own):
            oldest = next(iter(self._values))
            del self._values[oldest]
            self._total -= self._sizes.pop(oldest)
        return value
