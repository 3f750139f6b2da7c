"""The torch back end's KV cache, in which all sequences' keys and values lie side by side, a slot
per token.

A mask says which slots each row sees. So forks share slots, and committing a path moves nothing.
A sequence takes its slots in runs, which attention can read where they lie.
"""

from collections.abc import Hashable
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.backends.model import PAGE_SLOTS, KVSequence
from forerun.common.errors import is_out_of_memory

Indices = NDArray[np.int64]

_LEAST_SIZE = 256  # slots
_LEAST_SPARE, _SPARE_SHARE = 32, 4  # a new run has room for a quarter more tokens


class SlotPool:
    def __init__(self) -> None:
        self.holders = np.zeros(0, np.int64)
        self.positions = np.zeros(0, np.int64)
        self.names = np.zeros(0, np.int64)  # which stay the same when slots move
        self.sequences: WeakSet[SlotSequence] = WeakSet()
        self._taken = 0
        self.layers: dict[int, list[torch.Tensor]] = {}  # keys and values, as [1, head, slot, :]
        self.slot_bytes: dict[int, int] = {}  # by layer
        self._highest = -1  # of the slots that are held

    def take(self, count: int, first: int = 0) -> Indices:
        """Returns free slots: a run from `first` if there is one, and else any run."""
        size, free = len(self.holders), np.append(self.holders == 0, True)
        edges = np.flatnonzero(np.diff(free, prepend=False))  # the last run goes on for ever
        fitting = edges[:-1:2][edges[1::2] - edges[:-1:2] >= count]
        if first > size or not free[first : first + count].all():
            first = int(fitting[0] if len(fitting) else edges[-1])
        slots = np.arange(first, first + count)
        # With half of the pool in small gaps, memory matters more than runs do.
        if slots[-1] >= size and np.count_nonzero(free[: edges[-1]]) >= max(count, size // 2):
            slots = np.flatnonzero(free)[:count]
        if (lacking := int(slots[-1]) + 1 - size) > 0:
            more = np.zeros(max(lacking, size // 2, _LEAST_SIZE), np.int64)
            self.holders, self.positions, self.names = (
                np.append(each, more) for each in (self.holders, self.positions, self.names)
            )
        self.holders[slots], self.names[slots] = 1, self._taken + np.arange(count)
        self._taken += count
        self._highest = int(np.flatnonzero(self.holders)[-1])
        return slots

    def compact(self) -> None:
        """Gives the memory back, once most of it is unused. No pass may be under way."""
        if not (count := np.count_nonzero(self.holders)):
            self.layers.clear()
        if len(self.holders) <= 3 * count + _LEAST_SIZE:
            return
        kept = np.flatnonzero(self.holders)
        try:
            self.layers = {
                layer: [part[:, :, kept[kept < part.shape[2]]] for part in held]
                for layer, held in self.layers.items()
            }
        except RuntimeError as error:  # the pass may still fit in the slots that there are
            if not is_out_of_memory(error):
                raise
            return
        for sequence in list(self.sequences):
            sequence.renumber(kept)
        self.holders, self.positions, self.names = (
            each[kept] for each in (self.holders, self.positions, self.names)
        )
        self._highest = int(count) - 1

    def write(self, layer: int, slots: torch.Tensor, *new: torch.Tensor) -> None:
        held = self.layers.setdefault(layer, [part[:, :, :0] for part in new])
        self.slot_bytes[layer] = sum(part.nbytes for part in new) // max(1, len(slots))
        for index, part in enumerate(new):
            # Only when it must, or a pool that once failed to grow would fail every later pass.
            if self._highest >= (size := held[index].shape[2]):
                lacking = max(self._highest + 1 - size, size // 2, _LEAST_SIZE)
                held[index] = torch.nn.functional.pad(held[index], (0, 0, 0, lacking))
            # A masked NaN would still spoil every other sequence's sums.
            held[index].index_copy_(2, slots.to(part.device), part.nan_to_num())


class SlotSequence(KVSequence):
    def __init__(self, pool: SlotPool, tokens: list[int], slots: Indices) -> None:
        super().__init__(tokens)
        self.pool = pool
        self.slots = slots  # of the committed tokens, then of the pending rows
        self._spare = slots[:0]  # held for its next rows
        pool.sequences.add(self)

    def renumber(self, kept: Indices) -> None:
        self.slots, self._spare = (
            np.searchsorted(kept, each) for each in (self.slots, self._spare)
        )

    def append(self, count: int) -> Indices:
        """Returns slots for this many more rows."""
        if (lacking := count - len(self._spare)) > 0:
            room = max(_LEAST_SPARE, len(self.slots) // _SPARE_SHARE)
            last = self._spare[-1:] if len(self._spare) else self.slots[-count:]
            run = self.pool.take(lacking + room, int(last.max(initial=-1)) + 1)
            self._spare = np.append(self._spare, run)
        new, self._spare = self._spare[:count], self._spare[count:]
        self.slots = np.append(self.slots, new)
        return new

    def _commit(self, path: list[int]) -> None:
        committed, pending = np.split(self.slots, [len(self.tokens)])
        self.slots = np.append(committed, pending[path])
        self._spare = np.append(np.delete(pending, path), self._spare)
        if not path:  # as when it becomes idle
            self._free_spare()

    def _free_spare(self) -> None:
        self.pool.holders[self._spare] -= 1
        self._spare = self._spare[:0]

    def fork(self, length: int) -> "SlotSequence":
        tokens = self.tokens[:length]
        self.pool.holders[self.slots[: len(tokens)]] += 1
        return SlotSequence(self.pool, tokens, self.slots[: len(tokens)])

    def pages(self) -> dict[Hashable, int]:
        """Counts each run of slots as a page, named by its last slot, which forks of it share."""
        pool, slots = self.pool, self.slots
        size = sum(pool.slot_bytes.values())
        runs = (slots[at : at + PAGE_SLOTS] for at in range(0, len(slots), PAGE_SLOTS))
        return {(pool, int(pool.names[run[-1]])): len(run) * size for run in runs}

    def release(self) -> None:
        self.pool.holders[self.slots] -= 1
        self.slots = self.slots[:0]
        self._free_spare()

    def fill(self, tokens: list[int], layers: dict[int, list[torch.Tensor]]) -> None:
        """Fills a new sequence with what `keys_and_values` returns."""
        self.pool.compact()
        self.tokens, slots = tokens, self.append(len(tokens))
        self.pool.positions[slots] = np.arange(len(tokens))
        for layer, parts in layers.items():
            self.pool.write(layer, torch.from_numpy(self.slots), *parts)

    def keys_and_values(self) -> dict[int, list[torch.Tensor]]:
        slots = self.slots[: len(self.tokens)]
        return {i: [part[:, :, slots] for part in held] for i, held in self.pool.layers.items()}
