"""Logits that stay on a GPU. Verification reads few rows, and drafting few tokens of each."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from forerun import _native

Floats = NDArray[np.float32]
Ids = NDArray[np.int32]


@dataclass(frozen=True)
class Candidates:
    """Some tokens of one row, in no order. Its likeliest are nearly all among them."""

    ids: Ids
    values: Floats
    vocab_size: int
    whole: Callable[[], Floats]  # fetches the row

    def below(self, vocab_size: int) -> "Candidates":
        if self.vocab_size <= vocab_size:
            return self
        known = self.ids < vocab_size
        return replace(self, ids=self.ids[known], values=self.values[known], vocab_size=vocab_size)


class DeviceLogits(ABC):
    """Stands in for an array of [rows, vocabulary], and fetches only what is read."""

    @overload
    def __getitem__(self, index: int) -> Floats: ...
    @overload
    def __getitem__(self, index: slice | tuple[slice, slice]) -> "DeviceLogits": ...
    def __getitem__(self, index: int | slice | tuple[slice, slice]) -> "Floats | DeviceLogits":
        if isinstance(index, slice):
            return self._part(index, None)
        return self._part(*index) if isinstance(index, tuple) else self._row(index)

    def __iter__(self) -> Iterator[Floats]:
        return iter(np.asarray(self))

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats: ...

    @abstractmethod
    def candidates(self, row: int) -> Candidates: ...

    @abstractmethod
    def _row(self, row: int) -> Floats: ...

    @abstractmethod
    def _part(self, rows: slice, columns: slice | None) -> "DeviceLogits": ...


Logits = Floats | DeviceLogits
DraftLogits = Floats | Candidates  # one row


def for_drafting(logits: Logits, row: int) -> DraftLogits:
    return logits.candidates(row) if isinstance(logits, DeviceLogits) else logits[row]


def whole_row(logits: DraftLogits) -> Floats:
    return logits.whole() if isinstance(logits, Candidates) else logits


def by_token(ids: Ids, logits: DraftLogits, vocab_size: int) -> Candidates:
    """Takes the logits of only these tokens, in this order. No other token is possible."""

    def whole() -> Floats:
        row = np.full(vocab_size, -np.inf, np.float32)
        row[ids] = whole_row(logits)
        return row

    if isinstance(logits, Candidates):
        return Candidates(ids[logits.ids], logits.values, vocab_size, whole)
    return Candidates(ids, logits, vocab_size, whole)


def logits_at(logits: DraftLogits, tokens: list[int]) -> list[float]:
    """Returns these tokens' logits. One that is not a candidate gets the lowest candidate's."""
    if isinstance(logits, Candidates):
        known = dict(zip(logits.ids.tolist(), logits.values.tolist(), strict=True))
        least = float(logits.values.min())
        return [known.get(token, least) for token in tokens]
    values: list[float] = logits.take(tokens, mode="clip").tolist()
    return values


def top_k(logits: DraftLogits, k: int) -> tuple[Ids, Floats]:
    """Returns the likeliest tokens and their logits, best first."""
    if not isinstance(logits, Candidates):
        return _native.top_k(logits, k)
    places, values = _native.top_k(logits.values, k)
    return logits.ids[places], values
