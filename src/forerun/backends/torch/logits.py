"""Logits in a torch tensor, and the choice of a draft's candidates where that tensor is."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.backends.logits import Candidates, DeviceLogits, Floats, Ids, Logits
from forerun.backends.torch.device import to_host

# A row's candidates are the best token for each remainder of the id by this number. That takes one
# reduction, where an exact top k takes a sort. It always finds the best token, and misses the
# eighth best once in 70 times, which can only cost a draft token.
CANDIDATES = 512
_REMAINDERS = np.arange(CANDIDATES, dtype=np.int32)

Picked = tuple[Floats, Ids]


def pick_candidates(padded: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns their logits, and their ids divided by CANDIDATES. The rows must be padded with -inf
    to a multiple of that."""
    values, quotients = padded.unflatten(1, (-1, CANDIDATES)).max(1)
    return values, quotients


def ids_of(quotients: NDArray[np.int64]) -> Ids:
    return quotients.astype(np.int32) * CANDIDATES + _REMAINDERS


def logits_of(tensor: torch.Tensor) -> Logits:
    return to_host(tensor) if tensor.is_cpu else TensorLogits(tensor)


class TensorLogits(DeviceLogits):
    def __init__(self, tensor: torch.Tensor, picked: Picked | None = None) -> None:
        self._tensor, self._picked = tensor, picked
        self._fetched: dict[int, Floats] = {}
        self._whole: Floats | None = None

    def __len__(self) -> int:
        return self._tensor.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        if self._whole is None:
            self._whole = to_host(self._tensor)
        return np.array(self._whole, dtype) if copy else np.asarray(self._whole, dtype)

    def candidates(self, row: int) -> Candidates:
        width = self._tensor.shape[1]
        if self._picked is None:
            padding = 0, -width % CANDIDATES
            best = pick_candidates(torch.nn.functional.pad(self._tensor, padding, value=-math.inf))
            self._picked = to_host(best[0]), ids_of(best[1].cpu().numpy())
        values, ids = self._picked
        return Candidates(ids[row, :width], values[row, :width], width, partial(self._row, row))

    def _row(self, row: int) -> Floats:
        if row not in self._fetched:
            self._fetched[row] = to_host(self._tensor[row])
        return self._fetched[row]

    def _part(self, rows: slice, columns: slice | None) -> "TensorLogits":
        if columns is not None:
            return TensorLogits(self._tensor[rows, columns])
        if rows == slice(0, len(self)):
            return self
        picked = self._picked and (self._picked[0][rows], self._picked[1][rows])
        return TensorLogits(self._tensor[rows], picked)
