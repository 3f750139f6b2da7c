"""Turns the drafters' confidences into one acceptance probability for each draft token.

It is a softmax regression over a node's children and "none of them". A child's score is the sum,
over the drafters that proposed it, of slope * log-odds of their confidence + offset + request bias.
Slope and offset are learnt for each drafter in each set of drafters, since those that err together
should not count twice. The request bias learns faster, and ends with its request.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

from forerun.engine.tree import Confidences

_LEAST_DOUBT = 0.01  # no drafter is taken to be surer than this allows
_AGREEMENT = 0.5  # added to a score for each further drafter that proposed the same token


@dataclass(slots=True)
class Weight:
    """A parameter that learns by Newton steps. A cap on its evidence lets old data fade."""

    value: float
    evidence: float
    most_evidence: float

    def step(self, gradient: float, curvature: float, low: float, high: float) -> None:
        self.evidence = min(self.evidence + curvature, self.most_evidence)
        self.value = min(max(self.value + gradient / self.evidence, low), high)


RequestBias = defaultdict[int, Weight]


def new_request_bias() -> RequestBias:
    return defaultdict(lambda: Weight(0.0, 3.0, 6.0))


class Calibration:
    def __init__(self) -> None:
        # Little evidence to start with, so that the first reply finds a useless drafter out.
        self._weights: defaultdict[tuple[int, frozenset[int]], tuple[Weight, Weight]] = defaultdict(
            lambda: (Weight(1.0, 4.0, 150.0), Weight(0.0, 1.0, 40.0))
        )

    def accept_probs(self, confidences: Confidences, request_bias: RequestBias) -> dict[int, float]:
        scores: dict[int, float] = {}
        drafter_set = frozenset(confidences)
        for drafter, draft_tokens in confidences.items():
            slope, offset = self._weights[drafter, drafter_set]
            shift = offset.value + request_bias[drafter].value
            for token, odds in _log_odds(draft_tokens).items():
                earlier = scores[token] + _AGREEMENT if token in scores else 0.0
                scores[token] = earlier + slope.value * odds + shift
        weights = {token: math.exp(min(score, 30)) for token, score in scores.items()}
        total = 1 + sum(weights.values())
        return {token: weight / total for token, weight in weights.items()}

    def learn(self, confidences: Confidences, request_bias: RequestBias, truth: int) -> None:
        accept_probs = self.accept_probs(confidences, request_bias)
        drafter_set = frozenset(confidences)
        for drafter, draft_tokens in confidences.items():
            odds = _log_odds(draft_tokens)
            expected = sum(accept_probs[token] for token in odds)
            mean = sum(accept_probs[token] * x for token, x in odds.items())
            spread = sum(accept_probs[token] * x * x for token, x in odds.items()) - mean * mean
            slope, offset = self._weights[drafter, drafter_set]
            slope.step(odds.get(truth, 0.0) - mean, spread, 0.1, 3)
            for weight in (offset, request_bias[drafter]):
                weight.step((truth in odds) - expected, expected * (1 - expected), -5, 4)


def _log_odds(draft_tokens: dict[int, float]) -> dict[int, float]:
    """Returns each token's log-odds against the drafter being wrong altogether."""
    doubt = max(1 - sum(draft_tokens.values()), _LEAST_DOUBT)
    return {token: math.log(max(c, 1e-4) / doubt) for token, c in draft_tokens.items()}
