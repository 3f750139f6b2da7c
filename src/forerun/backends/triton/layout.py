"""Lays a pass out in the tables of kernels/table.py, one for each replay of a CUDA graph."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from forerun.backends.model import ForwardInput
from forerun.backends.pages import PagedSequence
from forerun.backends.triton.kernels import table
from forerun.backends.triton.kernels.attention import NEAR

TABLE_SIZE = 1 << 18  # its heap can list the pages of millions of tokens
_MAX_ROWS, _HEAP, _NEAR = int(table.MAX_ROWS), int(table.HEAP), int(NEAR)
_STARTS = int(table.ROW_COUNTS), int(table.ROWS), int(table.TILES), _HEAP
_POSITION, _IN_PLACE, _PAGES = int(table.POSITION), int(table.IN_PLACE), int(table.PAGES)

_Record = tuple[int, int, int, int, int, int]
_Path = tuple[int, list[int]]  # how many positions lie in place, and the slots of the others


@dataclass
class Layout:
    """The rows of one replay. Each list has those that need logits, and then the others."""

    rows: tuple[list[_Record], list[_Record]] = field(default_factory=lambda: ([], []))
    numbers: tuple[list[int], list[int]] = field(default_factory=lambda: ([], []))  # in the pass
    heap: list[int] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.rows[0]) + len(self.rows[1])

    def write(self, out: NDArray[np.int64], rows_per_tile: int) -> int:
        """Fills a table, and returns how much of it is in use."""
        first, others = self.rows
        tiles = _tiles(first, 0, rows_per_tile), _tiles(others, len(first), rows_per_tile)
        counts = [len(self), len(first), len(tiles[0]) + len(tiles[1]), len(tiles[0])]
        sections = counts, [*chain(*first, *others)], [*chain(*tiles[0], *tiles[1])], self.heap
        for start, values in zip(_STARTS, sections, strict=True):
            out[start : start + len(values)] = values
        return _HEAP + len(self.heap)


def lay_out(batch: list[ForwardInput]) -> Iterator[Layout]:
    """Cuts a pass into replays. Rows keep their order, so a row never runs before its parent."""
    layout, number = Layout(), 0
    for rows in batch:
        sequence = rows.sequence
        assert isinstance(sequence, PagedSequence)
        pages = [*chain(*zip(*sequence.tables.values(), strict=True))]
        earlier, pages_at = len(sequence.pending), 0
        paths = _paths(len(sequence.tokens), sequence.parents + rows.parents)[earlier:]
        slot, first_logits = len(sequence.tokens) + earlier, len(rows.tokens) - rows.num_logits
        for row, (token, (in_place, slots)) in enumerate(zip(rows.tokens, paths, strict=True)):
            needed = len(layout.heap) + len(pages) + len(slots)
            if len(layout) == _MAX_ROWS or _HEAP + needed > TABLE_SIZE:
                yield layout
                layout, pages_at = Layout(), 0
            if not pages_at:
                pages_at = _HEAP + len(layout.heap)
                layout.heap += pages or [0]  # each sequence's place also tells it from the others
            position, path_at = in_place + len(slots) - 1, _HEAP + len(layout.heap)
            record = token, position, slot + row, in_place, path_at, pages_at
            layout.rows[row < first_logits].append(record)
            layout.numbers[row < first_logits].append(number + row)
            layout.heap += slots
        number += len(rows.tokens)
    yield layout


def _paths(committed: int, parents: list[int]) -> list[_Path]:
    paths: list[_Path] = []
    for slot, parent in enumerate(parents, committed):
        in_place, slots = paths[parent] if parent >= 0 else (committed, [])
        paths.append((slot + 1, []) if slot == in_place else (in_place, [*slots, slot]))
    return paths


def _tiles(rows: list[_Record], first: int, most: int) -> list[list[int]]:
    """Groups rows that have the same far keys, which holds if all of those lie in place."""
    tiles: list[list[int]] = []
    open_to, highest = 0, 0  # the sequence whose rows may join the last tile
    for index, row in enumerate(rows, first):
        position = row[_POSITION]
        sequence = row[_PAGES] if position - _NEAR < row[_IN_PLACE] else 0
        if sequence and sequence == open_to and tiles[-1][1] < most:
            start, count, deepest, lowest = tiles[-1]
            deepest, highest = (index, position) if position > highest else (deepest, highest)
            tiles[-1] = [start, count + 1, deepest, min(lowest, position)]
        else:
            tiles.append([index, 1, index, position])
            open_to, highest = sequence, position
    return tiles
