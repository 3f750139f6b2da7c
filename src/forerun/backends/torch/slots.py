"""The torch back end's KV cache, in which all sequences' keys and values lie side by side, a slot
per token.

A pass packs every sequence's rows into one batch entry, and a mask says which slots each row sees.
So forks share slots, and committing a path moves nothing.
"""

from collections.abc import Hashable

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.backends.model import PAGE_SLOTS, ForwardInput, KVSequence

Indices = NDArray[np.int64]

_SLACK = 64  # masked slots that cost less than gathering the others


class SlotPool:
    def __init__(self) -> None:
        self.holders = np.zeros(0, np.int64)
        self.positions = np.zeros(0, np.int64)
        self.layers: dict[int, list[torch.Tensor]] = {}  # keys and values, as [1, head, slot, :]
        self.slot_bytes: dict[int, int] = {}  # by layer
        self._highest = -1  # of the slots that are held

    def take(self, count: int) -> Indices:
        self._shrink(count)
        if (lacking := count - int(np.count_nonzero(self.holders == 0))) > 0:
            more = np.zeros(max(lacking, len(self.holders) // 2, 256), np.int64)
            self.holders, self.positions = (
                np.append(a, more) for a in (self.holders, self.positions)
            )
        slots = np.flatnonzero(self.holders == 0)[:count]
        self.holders[slots] = 1
        self._highest = int(np.flatnonzero(self.holders).max(initial=-1))
        return slots

    def _shrink(self, logit_rows: int) -> None:
        """Gives the memory back, once most of it is unused."""
        if not (used := int(np.flatnonzero(self.holders).max(initial=-1)) + 1):
            self.layers.clear()
        size = max(256, (used + logit_rows) * 3 // 2)
        if len(self.holders) > 2 * size:
            self.holders, self.positions = self.holders[:size].copy(), self.positions[:size].copy()
            for held in self.layers.values():
                held[:] = [part[:, :, :size].clone() for part in held]

    def write(self, layer: int, slots: torch.Tensor, *new: torch.Tensor) -> list[torch.Tensor]:
        held = self.layers.setdefault(layer, [part[:, :, :0] for part in new])
        self.slot_bytes[layer] = sum(part.nbytes for part in new) // max(1, len(slots))
        for index, part in enumerate(new):
            # Only when it must, or a pool that once failed to grow would fail every later pass.
            if self._highest >= (size := held[index].shape[2]):
                lacking = max(self._highest + 1 - size, size // 2, 256)
                held[index] = torch.nn.functional.pad(held[index], (0, 0, 0, lacking))
            # A masked NaN would still spoil every other sequence's sums.
            held[index].index_copy_(2, slots.to(part.device), part.nan_to_num())
        return held


class SlotSequence(KVSequence):
    def __init__(self, pool: SlotPool, tokens: list[int], slots: Indices) -> None:
        super().__init__(tokens)
        self.pool = pool
        self.slots = slots  # of the committed tokens, then of the pending rows

    def _commit(self, path: list[int]) -> None:
        committed, pending = np.split(self.slots, [len(self.tokens)])
        self.pool.holders[np.delete(pending, path)] -= 1
        self.slots = np.append(committed, pending[path])

    def fork(self, length: int) -> "SlotSequence":
        tokens = self.tokens[:length]
        self.pool.holders[self.slots[: len(tokens)]] += 1
        return SlotSequence(self.pool, tokens, self.slots[: len(tokens)])

    def pages(self) -> dict[Hashable, int]:
        """Counts each run of slots as a page, named by its last slot, which forks of it share."""
        size, slots = sum(self.pool.slot_bytes.values()), self.slots
        runs = (slots[at : at + PAGE_SLOTS] for at in range(0, len(slots), PAGE_SLOTS))
        return {(self.pool, int(run[-1])): len(run) * size for run in runs}

    def release(self) -> None:
        self.pool.holders[self.slots] -= 1
        self.slots = self.slots[:0]

    def fill(self, tokens: list[int], layers: dict[int, list[torch.Tensor]]) -> None:
        """Fills a new sequence with what `keys_and_values` returns."""
        self.tokens, self.slots = tokens, self.pool.take(len(tokens))
        self.pool.positions[self.slots] = np.arange(len(tokens))
        for layer, parts in layers.items():
            self.pool.write(layer, torch.from_numpy(self.slots), *parts)

    def keys_and_values(self) -> dict[int, list[torch.Tensor]]:
        slots = self.slots[: len(self.tokens)]
        return {i: [part[:, :, slots] for part in held] for i, held in self.pool.layers.items()}


class PackedPass:
    """Gives a batch's rows their slots, and works out what each of them sees."""

    def __init__(self, pool: SlotPool, batch: list[ForwardInput], device: torch.device) -> None:
        self._pool, self._device = pool, device
        parts = [_place(pool, rows) for rows in batch]
        new = np.concatenate([slots[-len(sees) :] for slots, sees in parts])
        self.columns = np.unique(np.concatenate([slots for slots, _ in parts]))
        if self.columns[-1] - self.columns[0] < 1.1 * len(self.columns) + _SLACK:
            self.columns = np.arange(self.columns[0], self.columns[-1] + 1)
        self.visible = np.zeros((len(new), len(self.columns)), bool)
        logit_rows: list[int] = []
        end = 0
        for rows, (slots, sees) in zip(batch, parts, strict=True):
            end += len(sees)
            self.visible[end - len(sees) : end, np.searchsorted(self.columns, slots)] = sees
            logit_rows += range(end - rows.num_logits, end)
        self._row_positions = pool.positions[new]
        self._new = self._tensor(new)
        self._selection: torch.Tensor | slice | None = None
        self.tokens = self._tensor([token for rows in batch for token in rows.tokens])
        self.positions = self._tensor(self._row_positions)
        self.logit_rows = self._tensor(logit_rows)

    def mask(self, window: int, dtype: torch.dtype) -> torch.Tensor:
        """Returns an additive mask, since eager attention silently misreads a boolean one."""
        visible = self.visible
        if window:
            distance = self._row_positions[:, None] - self._pool.positions[self.columns]
            visible = visible & (distance < window)
        hidden = torch.from_numpy(~visible).to(self._device)[None, None]
        return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)

    def update(
        self, layer: int, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Stores the rows' keys and values, and returns those of the mask's columns."""
        if self._selection is None:
            dense = bool((np.diff(self.columns) == 1).all())
            run = slice(int(self.columns[0]), int(self.columns[-1]) + 1)
            self._selection = run if dense else self._tensor(self.columns)
        keys, values = self._pool.write(layer, self._new, keys, values)
        return keys[:, :, self._selection], values[:, :, self._selection]

    def _tensor(self, values: Indices | list[int]) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self._device)


def _place(pool: SlotPool, rows: ForwardInput) -> tuple[Indices, NDArray[np.bool_]]:
    """Gives the rows slots. Returns the sequence's slots, and which of them each new row sees."""
    sequence = rows.sequence
    assert isinstance(sequence, SlotSequence)
    parents = sequence.parents + rows.parents
    committed, count = len(sequence.tokens), len(rows.tokens)
    ancestors = np.eye(len(parents), dtype=bool)
    for row, parent in enumerate(parents):
        if parent >= 0:
            ancestors[row] |= ancestors[parent]
    new = pool.take(count)
    pool.positions[new] = committed - 1 + ancestors[-count:].sum(axis=1)
    sequence.slots = np.append(sequence.slots, new)
    return sequence.slots, np.hstack([np.ones((count, committed), bool), ancestors[-count:]])
