"""Tracks which sequence holds which pages of the KV cache.

Each group of like layers has its own pool of pages, and each sequence has a page table for each
pool. Forks share pages until one of them writes.
"""

from collections import Counter
from collections.abc import Hashable
from typing import Generic, Protocol, TypeVar

from forerun.backends.model import FORK_SLACK, PAGE_SLOTS, KVSequence, pages_for
from forerun.common.errors import ForerunError

_FREED = -1  # in a page table, for a page that the window has left behind
# Freed pages are kept for reuse, up to both limits. Memory from the system is slow at first touch,
# above all in a virtual machine, where it can add a sixth to prefill.
_SPARE_PAGES, _SPARE_BYTES = 32, 256 << 20


class Pages(Protocol):
    """A back end's memory, in pages of one size that it names by numbers from 0 up."""

    @property
    def page_bytes(self) -> int: ...

    def allocate(self) -> int: ...

    def release(self, page: int, /) -> None: ...

    def copy(self, source: int, destination: int, /) -> None: ...


class PageStorage(Pages, Protocol):
    """The KV cache of one group of layers."""

    def move_slots(self, pages: list[int], sources: list[int], first: int, /) -> None:
        """Moves these slots of a sequence, in order, to those from `first` on."""


Storage = TypeVar("Storage", bound=Pages)


class PagePool(Generic[Storage]):
    """Allocates pages, and counts the sequences that hold each."""

    def __init__(self, cache: Storage, window: int = 0) -> None:
        self.cache, self.window, self.page_bytes = cache, window, cache.page_bytes
        self.holders: Counter[int] = Counter()
        self._spare: list[int] = []
        self._most_spare = max(2, min(_SPARE_PAGES, _SPARE_BYTES // self.page_bytes))

    def take(self) -> int:
        page = self._spare.pop() if self._spare else self.cache.allocate()
        self.holders[page] = 1
        return page

    def own(self, page: int) -> int:
        """Returns a page that its holder may write: this one, or a copy if others hold it too."""
        if self.holders[page] == 1:
            return page
        self.cache.copy(page, copy := self.take())
        self.give_back([page])
        return copy

    def give_back(self, pages: list[int]) -> None:
        for page in filter(_FREED.__ne__, pages):
            self.holders[page] -= 1
            if self.holders[page] == 0:
                del self.holders[page]
                self._spare.append(page)
        self.limit_spare(self._most_spare * self.page_bytes)

    def limit_spare(self, room: float) -> float:
        """Releases the spare pages that do not fit these bytes, and returns the bytes left."""
        while self._spare and len(self._spare) * self.page_bytes > room:
            self.cache.release(self._spare.pop())
        return room - len(self._spare) * self.page_bytes

    def pages_read(self, shortest: int, longest: int) -> range:
        """Returns the pages needed to go on from any prefix with a length in this range."""
        first = max(0, shortest + 1 - self.window) if self.window else 0
        return range(first // PAGE_SLOTS, pages_for(longest))


class PagedSequence(KVSequence):
    """A sequence whose slot i holds committed token i. Pending rows follow in their order."""

    def __init__(self, tokens: list[int], tables: dict[PagePool[PageStorage], list[int]]) -> None:
        super().__init__(tokens)
        self.tables = tables
        self.clamped: set[int] = set()  # pending rows whose keys or values overflowed the cache

    def reserve(self, rows: int) -> None:
        """Gets pages for this many more rows, and copies a shared page that they would write."""
        used = len(self.tokens) + len(self.pending)
        for pool, table in self.tables.items():
            last = used // PAGE_SLOTS
            if last < len(table):
                table[last] = pool.own(table[last])
            while len(table) < pages_for(used + rows):
                table.append(pool.take())

    def pages(self) -> dict[Hashable, int]:
        held = ((pool, page) for pool, table in self.tables.items() for page in table)
        return {(pool, page): pool.page_bytes for pool, page in held if page != _FREED}

    def longest_fork(self, length: int) -> int:
        # A freed page rules out each prefix that ends in it, or whose window reaches back to it.
        while freed := [
            index
            for pool, table in self.tables.items()
            for index in pool.pages_read(length, length)
            if pool.window and table[index] == _FREED
        ]:
            length = min(freed) * PAGE_SLOTS
        return length

    def fork(self, length: int) -> "PagedSequence":
        tokens = self.tokens[:length]
        if self.longest_fork(len(tokens)) < len(tokens):
            raise ValueError(f"the sequence cannot go back to its first {length} tokens")
        tables = {pool: table[: pages_for(len(tokens))] for pool, table in self.tables.items()}
        for pool, table in tables.items():
            pool.holders.update(filter(_FREED.__ne__, table))
        return PagedSequence(tokens, tables)

    def release(self) -> None:
        self._free_unneeded(0)

    def _commit(self, path: list[int]) -> None:
        clamped, self.clamped = self.clamped, set()
        if clamped.intersection(path):  # a rejected draft token must not decide this
            raise ForerunError(
                "the model's keys or values are too large for an f16 cache: give --cache-type f32"
            )
        # Keys carry their position's rotation already, so a row only has to move down.
        start = len(self.tokens)
        if moved := [start + row for index, row in enumerate(path) if row != index]:
            for pool, table in self.tables.items():
                pool.cache.move_slots(table, moved, start + len(path) - len(moved))
        self._free_unneeded(start + len(path))

    def _free_unneeded(self, length: int) -> None:
        """Frees the pages past `length`, and those behind a window that no fork point needs."""
        for pool, table in self.tables.items():
            pool.give_back(table[pages_for(length) :])
            del table[pages_for(length) :]
            behind = range(pool.pages_read(length - FORK_SLACK, length).start)
            spared = [pool.pages_read(*span) for span in self.fork_points] if behind else []
            for index in behind:
                if table[index] != _FREED and not any(index in pages for pages in spared):
                    pool.give_back([table[index]])
                    table[index] = _FREED
