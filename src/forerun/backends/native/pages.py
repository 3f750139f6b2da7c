"""Which sequence holds which pages of the KV cache. Forks share pages until one of them writes."""

from collections import Counter

from forerun import _native
from forerun.backends.model import KVSequence
from forerun.common.errors import ForerunError

# Trees often reach into a page that the kept path does not; mapping it anew each pass is slow.
_SPARE_PAGES = 2


def pages_for(slots: int) -> int:
    return -(-slots // _native.PAGE_SLOTS)


class PagePool:
    def __init__(self, cache: _native.Cache) -> None:
        self.cache = cache
        self.holders: Counter[int] = Counter()
        self._spare: list[int] = []

    def take(self) -> int:
        page = self._spare.pop() if self._spare else self.cache.allocate()
        self.holders[page] = 1
        return page

    def give_back(self, pages: list[int]) -> None:
        for page in pages:
            self.holders[page] -= 1
            if self.holders[page] == 0:
                del self.holders[page]
                self._spare.append(page)
        while len(self._spare) > _SPARE_PAGES:
            self.cache.release(self._spare.pop())


class PagedSequence(KVSequence):
    """Slot i holds kept token i; pending rows follow in the order they were appended."""

    def __init__(self, pool: PagePool, tokens: list[int], pages: list[int]) -> None:
        super().__init__(tokens)
        self.pool = pool
        self.pages = pages
        self.clamped: set[int] = set()  # pending rows whose keys or values overflowed the cache

    def make_room(self, rows: int) -> None:
        used = len(self.tokens) + len(self.pending)
        last = used // _native.PAGE_SLOTS
        if last < len(self.pages) and self.pool.holders[shared := self.pages[last]] > 1:
            self.pages[last] = self.pool.take()
            self.pool.cache.copy(shared, self.pages[last])
            self.pool.give_back([shared])
        while len(self.pages) < pages_for(used + rows):
            self.pages.append(self.pool.take())

    def _commit(self, path: list[int]) -> None:
        clamped, self.clamped = self.clamped, set()
        if clamped.intersection(path):  # a rejected guess must not decide this
            raise ForerunError(
                "the model's keys or values are too large for an f16 cache: give --weights f32"
            )
        # Keys carry their position's rotation already, so a row only has to move down.
        start = len(self.tokens)
        if moved := [start + row for index, row in enumerate(path) if row != index]:
            self.pool.cache.move_slots(self.pages, moved, start + len(path) - len(moved))
        self._shrink(start + len(path))

    def fork(self, length: int) -> "PagedSequence":
        tokens = self.tokens[:length]
        pages = self.pages[: pages_for(len(tokens))]
        self.pool.holders.update(pages)
        return PagedSequence(self.pool, tokens, pages)

    def release(self) -> None:
        self._shrink(0)

    def _shrink(self, slots: int) -> None:
        self.pool.give_back(self.pages[pages_for(slots) :])
        del self.pages[pages_for(slots) :]
