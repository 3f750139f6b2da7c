"""Learns how many more weights each further row makes a mixture of experts read.

If a row chooses the share c of the experts, n independent rows read the share 1 - (1 - c)^n. Real
rows have more in common, so they count as n^s independent ones, and s is learnt from the passes.
"""

import math

import numpy as np
from numpy.typing import NDArray

from forerun.backends.model import Model, Sparsity
from forerun.engine.planner.drafter_stats import DecayingRatio

_SPREAD = 0.75, 2, 32  # the prior of s, its weight, and the passes that are remembered
_SATURATED = 0.95  # a pass that reads more of the experts says little about s


class ExpertReads:
    """Estimates the bytes that a pass reads, as the logarithm of their ratio to one row's."""

    def __init__(self, model: Model, sparsity: Sparsity) -> None:
        self._model, self._sparsity, self._spread = model, sparsity, DecayingRatio(*_SPREAD)

    def expected(self, rows: NDArray[np.float64]) -> NDArray[np.float64]:
        return self._log_bytes(1 - (1 - self._sparsity.chosen) ** rows**self._spread.value)

    def observe(self, rows: int, prefill: bool) -> float:
        """Learns from the pass that has just run, and returns what it read."""
        chosen = self._sparsity.chosen
        read = max(self._model.experts_read, chosen)
        if rows > 1 and not prefill and read < _SATURATED:
            independent = math.log1p(-read) / math.log1p(-chosen)
            self._spread.add(math.log(independent), math.log(rows))
        return float(self._log_bytes(np.array(read)))

    def _log_bytes(self, read: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.log1p(self._sparsity.weight * (read / self._sparsity.chosen - 1))
