"""Learns what a pass costs for each number of rows, from the passes that run anyway.

A Kalman filter tracks the logarithm of the cost at a set of sizes. Its prior is the family of
curves that are flat while memory is the limit and then rise linearly, so a few passes of any size
say much about all the others. A common level drifts on top, for a growing context or a busy
machine.

In a mixture of experts the limit of memory rises with the rows too. The filter then tracks the cost
for each byte that is read, so that a pass's luck in routing is not taken for noise.
"""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.engine.planner.expert_reads import ExpertReads

MAX_ROWS = 1024

_SIZES = np.array([*range(1, 17), 18, 20, 24, 28, 32, 40, 48, 64, 96, 128, 256, MAX_ROWS], float)
_LOG_SIZES = np.log(_SIZES)
_LOG_ROWS = np.log(np.arange(MAX_ROWS + 1).clip(1))

# Standard deviations, of the logarithm.
_NOISE = 0.08
_PREFILL_NOISE = 0.3  # it needs few logits, and often runs cold
_LEVEL_DRIFT = 0.05
_SHAPE_DRIFT = 0.012  # as a share of the prior's
_OPTIMISM = 0.7  # sizes that are little known look this much cheaper, and so get tried
# An update takes 0.1 ms, which short passes would feel. So one stands for a run of like ones.
_LEAST_INTERVAL_S = 0.03


class Costs(Protocol):
    def record(self, rows: int, seconds: float, prefill: bool) -> None: ...

    def expected(self, rows: int) -> float: ...

    def curve(self) -> list[float]:
        """Returns the seconds to plan with for each number of rows. They never fall."""


def _prior(log_bytes: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    knees = np.geomspace(1.5, 48, 12)
    work = _SIZES / np.exp(log_bytes)  # the arithmetic for each byte
    curves = np.array([np.log1p((work / knee) ** p) / p for knee in knees for p in (1, 2, 4)])
    curves -= curves[:, :1]
    wander = 0.12**2 * np.minimum.outer(_LOG_SIZES, _LOG_SIZES)  # steps at the kernels' tile sizes
    return curves.mean(axis=0), np.cov(curves.T) + wander


class MeasuredCosts:
    def __init__(self, experts: ExpertReads | None = None) -> None:
        self._experts = experts
        self._log_bytes = experts.expected(_SIZES) if experts else np.zeros(len(_SIZES))
        self._mean, shape = _prior(self._log_bytes)
        self._covariance = shape + 100.0  # the level is unknown
        self._drift = _LEVEL_DRIFT**2 + _SHAPE_DRIFT**2 * shape
        self._surprise = 0.0
        self._curve: list[float] | None = None
        self._stale = 0
        self._last, self._unrecorded_s = (0, False), 0.0

    def record(self, rows: int, seconds: float, prefill: bool) -> None:
        self._unrecorded_s += seconds
        if (rows, prefill) == self._last and self._unrecorded_s < _LEAST_INTERVAL_S:
            return
        self._last, self._unrecorded_s = (rows, prefill), 0.0
        log_bytes = self._experts.observe(rows, prefill) if self._experts else 0.0
        log_rows = _LOG_ROWS[min(rows, MAX_ROWS)]
        above = max(1, int(np.searchsorted(_LOG_SIZES, log_rows)))
        share = (log_rows - _LOG_SIZES[above - 1]) / (_LOG_SIZES[above] - _LOG_SIZES[above - 1])
        probe = np.zeros(len(_SIZES))
        probe[above - 1 : above + 1] = 1 - share, share

        covariance = self._covariance + self._drift
        noise = (_PREFILL_NOISE if prefill else _NOISE) ** 2
        error = float(np.log(max(seconds, 1e-9)) - log_bytes - probe @ self._mean)
        limit = 2.5 * float(probe @ covariance @ probe + noise) ** 0.5
        surprise = error if abs(error) > limit else 0.0
        if surprise * self._surprise > 0:
            covariance = covariance + error**2  # twice running: the level has moved
        else:
            error = min(error, limit)  # once: a hiccup, which can only slow a pass
        self._surprise = surprise

        gain = covariance @ probe
        variance = probe @ gain + noise
        self._mean = self._mean + gain * (error / variance)
        self._covariance = covariance - np.outer(gain, gain / variance)
        # Working out the curve takes time too: do it only when it has really changed.
        self._stale += 1
        if surprise or self._stale >= 8 or variance > 1.6 * noise:
            self._curve = None

    def expected(self, rows: int) -> float:
        costs = self._mean + self._log_bytes
        return float(np.exp(np.interp(_LOG_ROWS[min(rows, MAX_ROWS)], _LOG_SIZES, costs)))

    def curve(self) -> list[float]:
        if self._curve is None:
            if self._experts:
                self._log_bytes = self._experts.expected(_SIZES)
            variances, costs = self._covariance.diagonal(), self._mean + self._log_bytes
            hopeful = costs - _OPTIMISM * np.sqrt(np.minimum(variances - variances.min(), 0.1))
            seconds = np.exp(np.interp(_LOG_ROWS, _LOG_SIZES, np.maximum.accumulate(hopeful)))
            # No row is free, however flat the measurements are.
            self._curve = (seconds + 0.004 * seconds[1] * np.arange(MAX_ROWS + 1)).tolist()
            self._stale = 0
        return self._curve
