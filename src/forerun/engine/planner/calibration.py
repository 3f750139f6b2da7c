"""Learns what drafters' confidences are worth, and merges them into one chance per guess.

It is a softmax regression over a node's children and "none of them". A child's score is the sum,
over the drafters that guessed it, of slope * log-odds of their confidence + offset + mood. Slope
and offset are learnt per drafter and per company that it keeps, since drafters that err together
should not count twice. Mood is an offset of the request's own, which learns faster and dies with
it.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

Votes = dict[int, dict[int, float]]  # drafter: token: confidence

_LEAST_DOUBT = 0.01  # no drafter is taken to be surer than this allows
_AGREEMENT = 0.5  # added to a score for each further drafter that made the same guess


@dataclass(slots=True)
class Weight:
    """Takes Newton steps. Capping the evidence behind it makes it forget."""

    value: float
    evidence: float
    most_evidence: float

    def step(self, gradient: float, curvature: float, low: float, high: float) -> None:
        self.evidence = min(self.evidence + curvature, self.most_evidence)
        self.value = min(max(self.value + gradient / self.evidence, low), high)


Moods = defaultdict[int, Weight]


def new_moods() -> Moods:
    return defaultdict(lambda: Weight(0.0, 3.0, 6.0))


class Calibration:
    def __init__(self) -> None:
        # Little evidence to start with, so that the first reply finds a useless drafter out.
        self._weights: defaultdict[tuple[int, frozenset[int]], tuple[Weight, Weight]] = defaultdict(
            lambda: (Weight(1.0, 4.0, 150.0), Weight(0.0, 1.0, 40.0))
        )

    def chances(self, votes: Votes, moods: Moods) -> dict[int, float]:
        scores: dict[int, float] = {}
        company = frozenset(votes)
        for drafter, guesses in votes.items():
            slope, offset = self._weights[drafter, company]
            shift = offset.value + moods[drafter].value
            for token, odds in _log_odds(guesses).items():
                earlier = scores[token] + _AGREEMENT if token in scores else 0.0
                scores[token] = earlier + slope.value * odds + shift
        weights = {token: math.exp(min(score, 30)) for token, score in scores.items()}
        total = 1 + sum(weights.values())
        return {token: weight / total for token, weight in weights.items()}

    def learn(self, votes: Votes, moods: Moods, truth: int) -> None:
        chances = self.chances(votes, moods)
        company = frozenset(votes)
        for drafter, guesses in votes.items():
            odds = _log_odds(guesses)
            expected = sum(chances[token] for token in odds)
            mean = sum(chances[token] * x for token, x in odds.items())
            spread = sum(chances[token] * x * x for token, x in odds.items()) - mean * mean
            slope, offset = self._weights[drafter, company]
            slope.step(odds.get(truth, 0.0) - mean, spread, 0.1, 3)
            for weight in (offset, moods[drafter]):
                weight.step((truth in odds) - expected, expected * (1 - expected), -5, 4)


def _log_odds(guesses: dict[int, float]) -> dict[int, float]:
    """Of each guess against the drafter being wrong altogether."""
    doubt = max(1 - sum(guesses.values()), _LEAST_DOUBT)
    return {token: math.log(max(c, 1e-4) / doubt) for token, c in guesses.items()}
