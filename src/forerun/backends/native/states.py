"""Tracks which sequence holds which states of a model's recurrent layers.

A state cannot be rewound. So a sequence holds a state that is a little behind its end, a record of
each row since, which the next pass replays, and snapshots of the state at a few earlier places.
Forks share all three until one of them writes. csrc/lineage.h has the other half.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import pairwise

from forerun import _native
from forerun.backends.model import ForwardInput
from forerun.backends.pages import PagedSequence, PagePool, PageStorage

# Beyond those at its snapshot points, a sequence takes a snapshot after this many tokens, whose
# keys and values weigh about as much, and keeps this many.
SNAPSHOT_GAP, SPARE_SNAPSHOTS = 1024, 3

StatePages = tuple[int, list[int], int, list[int], list[tuple[int, int]]]


@dataclass(frozen=True)
class StatePools:
    states: PagePool[_native.PageStore]
    records: PagePool[_native.PageStore]

    @classmethod
    def of(cls, state_floats: int, record_floats: int) -> "StatePools":
        return cls(*(PagePool(_native.PageStore(4 * n)) for n in (state_floats, record_floats)))

    def bytes_for(self, tokens: int) -> int:
        """Returns about what a sequence holds: a state, one snapshot, and any spare ones."""
        count = 2 + min(tokens // SNAPSHOT_GAP, SPARE_SNAPSHOTS) if tokens else 0
        return count * self.states.page_bytes


class HybridSequence(PagedSequence):
    def __init__(
        self, tokens: list[int], tables: dict[PagePool[PageStorage], list[int]], pools: StatePools
    ) -> None:
        super().__init__(tokens, tables)
        self._pools = pools
        self.state: int | None = None  # until the first pass
        self.snapshots: dict[int, int] = {}  # by the length of their prefix
        self._length = 0  # of the state's prefix, which may include pending rows
        self._accepted: list[int] = []  # the records of the committed tokens after that
        self._records: list[int] = []  # those of the pending rows after that
        self._taking: dict[int, int] = {}  # snapshots that the pass under way will fill

    def begin_pass(self, rows: ForwardInput) -> StatePages:
        """Gets the pages that a pass with these rows writes, and returns all that it needs."""
        states, start = self._pools.states, len(self.tokens)
        if self._length > start + len(self.pending):
            raise ValueError("the recurrent state has taken in rows that were then dropped")
        if self.state is None:
            self.state = states.take()
            states.cache.fill(self.state, 0)
        self.state = states.own(self.state)
        absorbed = max(0, self._length - start) if self.pending else _prompt_rows(rows)
        count = len(self.pending) + len(rows.tokens) - absorbed
        while len(self._records) < count:
            self._records.append(self._pools.records.take())
        self._drop_unfilled()
        for length in () if self.pending else self._snapshots_due(start, start + absorbed):
            self._taking[length] = states.take()
        snapshots = [(length - start, page) for length, page in self._taking.items()]
        return self.state, self._accepted, absorbed, self._records[:count], snapshots

    def end_pass(self, pages: StatePages) -> None:
        self._pools.records.give_back(self._accepted)
        self._length, self._accepted = len(self.tokens) + pages[2], []
        if self._taking:
            self.snapshots, self._taking = self.snapshots | self._taking, {}
            self._thin_out(SPARE_SNAPSHOTS)

    def longest_fork(self, length: int) -> int:
        if length >= self._length:
            return length
        return max((own for own in self.snapshots if own <= length), default=0)

    def fork(self, length: int) -> "HybridSequence":
        paged = super().fork(length)
        fork, length = HybridSequence(paged.tokens, paged.tables, self._pools), len(paged.tokens)
        fork.snapshots = {own: page for own, page in self.snapshots.items() if own <= length}
        fork.snapshot_points = self.snapshot_points
        if length >= self._length:
            fork.state, fork._length = self.state, self._length
            fork._accepted = self._accepted[: length - self._length]
            if self.state is not None and self._length:  # usually a reply's end
                fork.snapshots.setdefault(self._length, self.state)
        else:
            fork.state, fork._length = self.snapshots.get(length), length
        self._pools.states.holders.update(fork._states())
        self._pools.records.holders.update(fork._accepted)
        fork._thin_out(SPARE_SNAPSHOTS)
        return fork

    def narrow(self) -> None:
        super().narrow()
        self._thin_out(0)

    def pages(self) -> dict[Hashable, int]:
        held = {self._pools.states: self._states(), self._pools.records: self._all_records()}
        own = {(pool, page): pool.page_bytes for pool, pages in held.items() for page in pages}
        return super().pages() | own

    def release(self) -> None:
        super().release()
        self._pools.states.give_back(self._states())
        self._pools.records.give_back(self._all_records())
        self.state, self.snapshots, self._taking = None, {}, {}
        self._accepted, self._records = [], []

    def _commit(self, path: list[int]) -> None:
        super()._commit(path)
        absorbed, records = max(0, self._length - len(self.tokens)), dict(enumerate(self._records))
        self._accepted += [records.pop(row - absorbed) for row in path[absorbed:]]
        self._pools.records.give_back([*records.values()])
        self._records = []
        for length in [own for own in self.snapshots if own > len(self.tokens) + len(path)]:
            self._pools.states.give_back([self.snapshots.pop(length)])

    def _states(self) -> list[int]:
        own = [] if self.state is None else [self.state]
        return [*own, *self.snapshots.values(), *self._taking.values()]

    def _all_records(self) -> list[int]:
        return self._accepted + self._records

    def _drop_unfilled(self) -> None:
        self._pools.states.give_back([*self._taking.values()])
        self._taking = {}

    def _snapshots_due(self, first: int, last: int) -> set[int]:
        due = {own for own in self.snapshot_points if max(1, first) <= own <= last}
        if last - max([0, *due, *self.snapshots]) >= SNAPSHOT_GAP:
            due.add(last)
        return due - self.snapshots.keys()

    def _thin_out(self, most: int) -> None:
        """Drops spare snapshots until this many are left, each time the one that saves least."""
        while len(spare := self.snapshots.keys() - self.snapshot_points) > most:
            gaps = {own: own - before for before, own in pairwise([0, *sorted(self.snapshots)])}
            self._pools.states.give_back([self.snapshots.pop(min(spare, key=gaps.__getitem__))])


def _prompt_rows(rows: ForwardInput) -> int:
    """Counts the first rows that need no logits, and from which all later rows descend."""
    count = len(rows.tokens) - rows.num_logits
    for row, parent in enumerate(rows.parents if count else ()):
        if parent != row - 1:
            count = min(count, parent + 1)
    return count
