"""Keeps the KV caches of the target and its drafters within one budget."""

import math
from collections.abc import Iterable
from functools import lru_cache, partial

from forerun.backends.model import Model
from forerun.backends.prefix_cache import PrefixCache
from forerun.engine.drafter import CachingDrafter, Drafter
from forerun.engine.request import RequestState

_ROOM_FOR_A_PASS = 64  # tokens, for a tree's rows
_ROOM_TO_GROW = 128  # tokens: a request that started without them would soon be preempted
_SERVER_IDLE_BYTES, _SERVER_IDLE_MULTIPLE = 1 << 30, 32


class CacheManager:
    """Counts the pages that are really in use, so a prefix that requests share is charged once."""

    def __init__(
        self, model: Model, drafters: Iterable[Drafter], budget: float, fill: bool
    ) -> None:
        """`fill` says that the user chose the budget, so a server may fill it with idle pages."""
        self.budget, self._fill = budget, fill
        self.target = PrefixCache(model)
        self._caches = [self.target, *(d.cache for d in drafters if isinstance(d, CachingDrafter))]
        # Each pass asks this several times for each request.
        self._bytes = lru_cache(1024)(partial(_cache_bytes, [each.model for each in self._caches]))

    def expect_many_conversations(self) -> None:
        """Keeps more of the target's finished sequences, as a server should."""
        self.target.idle_bytes = math.inf if self._fill else _SERVER_IDLE_BYTES
        self.target.idle_multiple = _SERVER_IDLE_MULTIPLE

    def size(self) -> int:
        return sum(cache.size() for cache in self._caches)

    def clear(self) -> bool:
        """Drops all idle sequences. Returns whether there were any."""
        return sum(cache.clear() for cache in self._caches) > 0

    def fits(self, running: list[RequestState], new: RequestState | None = None) -> bool:
        """Returns whether these requests have room to go on, and a new one to start."""
        room = self.budget - self._reserved(running)
        if new:
            tokens = new.context.tokens
            shared = tokens[: new.request.max_cached_tokens]
            own = len(tokens) - self.target.shared_with_live(shared, new.context.scope)
            room -= self._bytes(own + _ROOM_FOR_A_PASS + min(new.remaining, _ROOM_TO_GROW))
        if self._live_size() > room:
            self._narrow_live()
            return self._live_size() <= room
        return True

    def make_room(self, running: list[RequestState]) -> None:
        """Evicts idle pages, from each cache in turn, until the running requests have room."""
        reserved = self._reserved(running)
        while (size := self.size()) + reserved > self.budget:
            if not sum(cache.evict() for cache in self._caches):
                self._narrow_live()
                break
        spare = max(self.budget - size, reserved)  # what is reserved will be used at once
        for cache in self._caches:
            spare = cache.model.limit_spare_pages(spare)

    def _live_size(self) -> int:
        return sum(cache.size(idle=False) for cache in self._caches)

    def _narrow_live(self) -> None:
        for cache in self._caches:
            cache.narrow_live()

    def _reserved(self, running: list[RequestState]) -> int:
        """Returns the bytes that these requests need for the rest of their prompts and a pass."""
        total, least = 0, self._bytes(_ROOM_FOR_A_PASS)  # a full window still takes new pages
        for req in running:
            length = len(req.context.tokens)
            computed = self._bytes(length - req.num_uncomputed_tokens)
            total += max(self._bytes(length + _ROOM_FOR_A_PASS) - computed, least)
        return total


def _cache_bytes(models: list[Model], tokens: int) -> int:
    return sum(model.cache_bytes(tokens) for model in models)
