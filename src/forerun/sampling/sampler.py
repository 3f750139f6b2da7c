"""Samples tokens by the Gumbel-max trick: add Gumbel noise to the scores and take the largest.

The noise is keyed by seed, position and token, so a seed gives the same text with any drafter.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.common.errors import ForerunError
from forerun.sampling.options import Options
from forerun.sampling.processors import Floats

Ids = NDArray[np.int32]
Doubles = NDArray[np.float64]

_GREEDY_BELOW = 1e-6

# The typical error of a drafter's logits. It turns their gaps into acceptance probabilities.
_DRAFT_ERROR = 0.85
_DRAFT_CANDIDATES = 64
_OUTSIDE_NUCLEUS = 2.0  # a penalty and not a cut, since the target's nucleus may differ


@dataclass(frozen=True)
class Distribution:
    ids: Ids
    probabilities: Doubles

    def __getitem__(self, token: int) -> float:
        return float(self.probabilities[self.ids == token].sum())


class Sampler:
    def __init__(self, options: Options) -> None:
        self.greedy = options.temperature < _GREEDY_BELOW
        self._options = options
        self._seed = options.seed % 2**64
        self._truncates = bool(options.top_k or options.top_p < 1 or options.min_p)
        most = min(options.top_k or _DRAFT_CANDIDATES, _DRAFT_CANDIDATES)
        self.draft_candidates = 8 if self.greedy else most

    def pick(self, logits: Floats, position: int) -> int:
        if self.greedy:
            return _best(logits)
        if not self._truncates:
            _best(logits)
            return _native.gumbel_argmax(self._seed, position, logits, self._options.temperature)
        ids, scores = self._candidates(logits)
        return int(ids[np.argmax(scores + _native.gumbel(self._seed, position, ids))])

    def distribution(self, logits: Floats) -> Distribution:
        """Returns the distribution that `pick` samples from."""
        if self.greedy:
            return Distribution(np.array([_best(logits)], np.int32), np.ones(1))
        ids, scores = self._candidates(logits)
        return Distribution(ids, _softmax(scores))

    def draw(self, distribution: Distribution, position: int, stream: int) -> int:
        """Samples with the noise of `stream`, which is independent of all other noise."""
        seed = (self._seed + stream * 0xD1B54A32D192ED03) % 2**64
        with np.errstate(divide="ignore"):
            scores = np.log(distribution.probabilities)
        noise = _native.gumbel(seed, position, distribution.ids)
        return int(distribution.ids[np.argmax(scores + noise)])

    def draft_tokens(
        self, ids: Ids, values: Floats, position: int, count: int
    ) -> list[tuple[int, float]]:
        """Returns draft tokens with rough acceptance probabilities. It takes a drafter's best
        `draft_candidates` tokens and their logits, best first."""
        options = self._options
        if not math.isfinite(values[0]):
            return []
        scores = (values - values[0]).astype(np.float64)
        if not self.greedy:
            scores[self._nucleus(_softmax(scores / options.temperature)) :] -= _OUTSIDE_NUCLEUS
            # The target will get this same noise, which raises acceptance a great deal.
            scores += options.temperature * _native.gumbel(self._seed, position, ids)
            order = np.argsort(-scores)
            ids, scores = ids[order], scores[order]
        probs = _softmax(scores / _DRAFT_ERROR)
        best = zip(ids[:count].tolist(), probs[:count].tolist(), strict=True)
        return [(token, prob) for token, prob in best if prob > 0]

    def _candidates(self, logits: Floats) -> tuple[Ids, Doubles]:
        """Returns the tokens that pass top-k, top-p and min-p, and their scaled logits."""
        options = self._options
        peak = logits[_best(logits)]
        total = None
        if not self._truncates:
            ids = np.flatnonzero(logits > -np.inf).astype(np.int32)
        elif 0 < options.top_k < len(logits):
            ids = _at_least(logits, _kth_largest(logits, options.top_k))  # keeps ties with the k-th
        else:
            # Sorting a whole vocabulary is slow. Tokens below this floor cannot make up the mass
            # that top-p leaves out, or do not pass min-p.
            scaled = np.fmax((logits - peak) / np.float32(options.temperature), -np.inf)
            total = math.exp(_native.log_sum_exp(scaled))
            floor = max((1 - options.top_p) * total / len(logits), options.min_p) / 2
            ids = _at_least(logits, peak + options.temperature * math.log(max(floor, 1e-300)))
        scores = (logits[ids].astype(np.float64) - peak) / options.temperature
        if not self._truncates:
            return ids, scores
        weights = np.exp(scores)
        count = self._nucleus(weights / (total or weights.sum()))
        return ids[:count], scores[:count]

    def _nucleus(self, falling: Doubles) -> int:
        """Returns how many probabilities pass min-p and top-p, counting the one that crosses it."""
        options, count = self._options, len(falling)
        if options.top_p < 1:
            count = int(np.searchsorted(np.cumsum(falling), options.top_p)) + 1
        if options.min_p:
            count = min(count, int(np.count_nonzero(falling >= options.min_p * falling[0])))
        return count


def _best(logits: Floats) -> int:
    ids, values = _native.top_k(logits, 1)
    if not math.isfinite(values[0]):
        raise ForerunError(
            "no token has a finite score: the checkpoint is damaged, or every token is forbidden "
            "by logit_bias, a schema or the model's generation_config.json"
        )
    return int(ids[0])


def _kth_largest(logits: Floats, k: int) -> float:
    if k <= _native.MAX_TOP_K:
        return float(_native.top_k(logits, k)[1][-1])
    return float(np.partition(np.fmax(logits, -np.inf), -k)[-k])


def _at_least(logits: Floats, floor: float) -> Ids:
    """Returns the ids whose logit is at least `floor`, highest first. Ties go to the lowest id."""
    ids = np.flatnonzero(logits >= max(floor, -3e38)).astype(np.int32)
    # One sort of 64-bit keys is several times faster than a stable sort by logit.
    bits = (logits[ids] + 0).view(np.int32).astype(np.int64)
    keys = np.where(bits < 0, bits & 0x7FFFFFFF, -bits) << 32 | ids
    return (np.sort(keys) & 0xFFFFFFFF).astype(np.int32)


def _softmax(scores: Doubles) -> Doubles:
    weights = np.exp(scores - scores.max())
    return weights / weights.sum()  # type: ignore[no-any-return]
