"""Packs all sequences' rows into one batch entry, and attends within each sequence."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import scaled_dot_product_attention

from forerun.backends.model import ForwardInput
from forerun.backends.torch.slots import Indices, SlotPool, SlotSequence

Tensor = torch.Tensor
_Placed = tuple[Indices, NDArray[np.bool_]]  # a sequence's slots, and which each new row sees

_MOST_RUNS = 12


@dataclass(frozen=True)
class _Limits:
    """Limits in slots. On a GPU a call costs as much as reading thousands, so they are higher."""

    group: int  # sequences share a call, up to this many of their own
    gap: int  # masked ones, which cost less than a call of their own
    copied: int  # so few are gathered, which costs less than a call for each run
    small: int = 0  # a pass with so few is left to the model's own attention, for the same reason


_CPU, _GPU = _Limits(512, 64, 128), _Limits(4096, 512, 4096, small=4096)


class Group:
    """Neighbouring sequences of a pass, with the runs of slots that hold their keys."""

    def __init__(self, pool: SlotPool, placed: list[_Placed], positions: Indices, gap: int) -> None:
        self._pool, self._positions = pool, positions
        held = np.sort(np.concatenate([slots for slots, _ in placed]), kind="stable")
        ends = np.flatnonzero(np.diff(held) > gap)
        firsts, lasts = held[[0, *(ends + 1)]].tolist(), held[[*ends, -1]].tolist()
        self.runs = [slice(first, last + 1) for first, last in zip(firsts, lasts, strict=True)]
        self.columns = np.concatenate([np.arange(run.start, run.stop) for run in self.runs])
        self.visible = np.zeros((len(positions), len(self.columns)), bool)
        row = 0
        for slots, sees in placed:
            self.visible[row : row + len(sees), np.searchsorted(self.columns, slots)] = sees
            row += len(sees)
        self._masks: dict[tuple[int, torch.dtype, torch.device], list[tuple[Tensor, Tensor]]] = {}
        self._indices: dict[torch.device, Tensor] = {}

    def mask(self, window: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        return _additive(self._seen(window), dtype, device)

    def select(self, held: Tensor) -> Tensor:
        """Returns the keys or values of all columns, which takes a copy if they are not a run."""
        if len(self.runs) == 1:
            return held[:, :, self.runs[0]]
        if held.device not in self._indices:
            self._indices[held.device] = torch.from_numpy(self.columns).to(held.device)
        return held.index_select(2, self._indices[held.device])

    def attend(
        self, query: Tensor, held: list[Tensor], window: int, scale: float | None, by_runs: bool
    ) -> Tensor:
        """Takes queries as [KV head, head within it, row, :], so that no key is repeated."""
        if (key := (window, query.dtype, query.device)) not in self._masks:
            seen, ends = self._seen(window), np.cumsum([r.stop - r.start for r in self.runs])
            pieces = np.split(seen, ends[:-1], axis=1) if by_runs else [seen]
            self._masks[key] = [_with_blind_rows(piece, *key[1:]) for piece in pieces]

        def spread(part: Tensor) -> Tensor:
            return part.transpose(0, 1).expand(-1, query.shape[1], -1, -1)

        if not by_runs:
            keys, values = (spread(self.select(part)) for part in held)
            mask = self._masks[key][0][0]
            return scaled_dot_product_attention(query, keys, values, mask, scale=scale)
        results, totals = [], []
        for run, (mask, blind) in zip(self.runs, self._masks[key], strict=True):
            keys, values = (spread(part[:, :, run]) for part in held)
            result, total = _attend_with_total(query, keys, values, mask, scale)
            results.append(result)
            totals.append(total + blind)
        shares = torch.stack(totals).softmax(0)[..., None]
        return (torch.stack(results) * shares).sum(0).to(query.dtype)

    def _seen(self, window: int) -> NDArray[np.bool_]:
        if not window:
            return self.visible
        distance = self._positions[:, None] - self._pool.positions[self.columns]
        return np.asarray(self.visible & (distance < window))


class PackedPass:
    """Gives a batch's rows their slots, and works out what each of them sees."""

    def __init__(self, pool: SlotPool, batch: list[ForwardInput], device: torch.device) -> None:
        self._pool, self._limits = pool, _CPU if device.type == "cpu" else _GPU
        pool.compact()
        self._placed = [_place(pool, rows) for rows in batch]
        new = np.concatenate([slots[-len(sees) :] for slots, sees in self._placed])
        self._positions = pool.positions[new]
        ends = np.cumsum([len(rows.tokens) for rows in batch]).tolist()
        spans = zip(ends, batch, strict=True)
        self.logit_rows = [row for end, rows in spans for row in range(end - rows.num_logits, end)]
        tokens = [token for rows in batch for token in rows.tokens]
        columns = torch.from_numpy(np.stack([tokens, self._positions, new])).to(device)
        self.tokens, self.positions, self._new = columns

    @property
    def is_small(self) -> bool:
        return sum(len(slots) for slots, _ in self._placed) <= self._limits.small

    @cached_property
    def whole(self) -> Group:
        """All sequences as one group, for a model that must do its own attention."""
        return Group(self._pool, self._placed, self._positions, self._limits.gap)

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._pool.write(layer, self._new, keys, values)

    def attend(self, layer: int, query: Tensor, window: int, scale: float | None) -> Tensor:
        """Attends to a layer's cache. The queries and the result are [1, head, row, :]."""
        held, row, results = self._pool.layers[layer], 0, []
        query = query[0].unflatten(0, (held[0].shape[1], -1))
        merges = _can_merge(query, *held)
        for group in self._groups:
            rows, columns = group.visible.shape
            by_runs = merges and 1 < len(group.runs) <= _MOST_RUNS and columns > self._limits.copied
            results.append(
                group.attend(query[:, :, row : row + rows], held, window, scale, by_runs)
            )
            row += rows
        return (torch.cat(results, 2) if results[1:] else results[0]).flatten(0, 1)[None]

    @cached_property
    def _groups(self) -> list[Group]:
        groups, row = [], 0
        for placed in _in_groups(self._placed, self._limits.group):
            positions = self._positions[row : (row := row + sum(len(sees) for _, sees in placed))]
            groups.append(Group(self._pool, placed, positions, self._limits.gap))
        return groups


def _place(pool: SlotPool, rows: ForwardInput) -> _Placed:
    sequence = rows.sequence
    assert isinstance(sequence, SlotSequence)
    parents = sequence.parents + rows.parents
    committed, count = len(sequence.tokens), len(rows.tokens)
    ancestors = np.eye(len(parents), dtype=bool)
    for row, parent in enumerate(parents):
        if parent >= 0:
            ancestors[row] |= ancestors[parent]
    new = sequence.append(count)
    pool.positions[new] = committed - 1 + ancestors[-count:].sum(axis=1)
    return sequence.slots, np.hstack([np.ones((count, committed), bool), ancestors[-count:]])


def _in_groups(placed: list[_Placed], most: int) -> Iterator[list[_Placed]]:
    """Groups neighbouring sequences, up to `most` slots for each group.

    A common prefix does not count, since no row is masked from it.
    """
    group, size = placed[:1], 0
    for entry in placed[1:]:
        first, own = group[0][0], entry[0]
        shortest = min(len(first), len(own))
        common = int(np.argmin(first[:shortest] == own[:shortest]))  # their new rows differ
        size += len(own) - common
        if size + len(first) - common > most:
            yield group
            group, size = [], 0
        group.append(entry)
    yield group


def _additive(seen: NDArray[np.bool_], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns an additive mask, since eager attention silently misreads a boolean one."""
    rows, columns = seen.shape
    # CUDA's kernel needs each row of it to be aligned.
    mask = torch.zeros(1, 1, rows, columns + -columns % 16, dtype=dtype, device=device)
    return mask[..., :columns].masked_fill_(
        torch.from_numpy(~seen).to(device), torch.finfo(dtype).min
    )


def _with_blind_rows(
    seen: NDArray[np.bool_], dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Returns a run's mask, and -inf for each row that sees none of it. Kernels differ on what
    such a row gives, so it is shown the whole run and its result is dropped."""
    blind = ~np.asarray(seen.any(1))
    dropped = torch.from_numpy(np.where(blind, np.float32(-math.inf), np.float32(0)))
    return _additive(seen | blind[:, None], dtype, device), dropped.to(device)


def _can_merge(query: Tensor, keys: Tensor, values: Tensor) -> bool:
    fits = query.shape[-1] == values.shape[-1] and query.shape[-1] % 8 == 0
    fits &= query.dtype == keys.dtype == values.dtype  # which under autocast may differ
    return fits and query.device.type in ("cpu", "cuda")


def _attend_with_total(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Also returns the logarithm of softmax's total, which only torch's own kernels show."""
    if query.is_cuda:
        bias = mask.expand(*query.shape[:2], -1, -1)
        kernel = torch.ops.aten._scaled_dot_product_efficient_attention
        result, total, *_ = kernel(query, keys, values, bias, True, scale=scale)
    else:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        result, total = kernel(query, keys, values, attn_mask=mask, scale=scale)
    return result, total[..., : query.shape[2]]
