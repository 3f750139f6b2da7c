"""Keeps recent responses in memory, so that a later one can continue them."""

import threading
from collections import Counter, OrderedDict, defaultdict
from typing import NamedTuple

from forerun.protocols.errors import ApiError

MAX_BYTES = 64 << 20  # for each API key, so that none can push another's responses out
MAX_RESPONSES = 1024


class Stored(NamedTuple):
    chat: bytes  # the messages before the response, as JSON
    response: bytes

    @property
    def size(self) -> int:
        return len(self.chat) + len(self.response)


class ResponseStore:
    def __init__(self) -> None:
        # By the key's number. The least recently used come first.
        self._stored: defaultdict[int | None, OrderedDict[str, Stored]] = defaultdict(OrderedDict)
        self._sizes: Counter[int | None] = Counter()
        self._lock = threading.RLock()

    def put(self, key_number: int | None, name: str, stored: Stored) -> None:
        with self._lock:
            own = self._stored[key_number]
            own[name] = stored
            self._sizes[key_number] += stored.size
            while len(own) > MAX_RESPONSES or self._sizes[key_number] > MAX_BYTES:
                self.delete(key_number, next(iter(own)))

    def get(self, key_number: int | None, name: str) -> Stored:
        with self._lock:
            if name not in (own := self._stored[key_number]):
                raise ApiError(
                    404,
                    f"there is no response {name!r:.60}: the server keeps only recent ones, in "
                    "memory, so send the whole conversation as input",
                    "previous_response_id",
                    "previous_response_not_found",
                )
            own.move_to_end(name)
            return own[name]

    def delete(self, key_number: int | None, name: str) -> None:
        with self._lock:
            self._sizes[key_number] -= self.get(key_number, name).size
            del self._stored[key_number][name]
