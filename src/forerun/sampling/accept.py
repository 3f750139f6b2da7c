"""The accept rules, each of which chooses the token to emit at one node of the draft tree.

Verification goes on if that token was drafted there. Otherwise it is a recovered token, or at a
leaf the bonus token. All rules but `exact` verify a chain, so a node has at most one draft token.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from forerun.sampling.options import Options
from forerun.sampling.processors import Floats
from forerun.sampling.sampler import Distribution, Sampler

# Noise streams. Drafting, testing and redrawing must not share random numbers.
DRAFT_STREAM, _TEST_STREAM, _REDRAW_STREAM = 1, 2, 3

_TYPICAL_CEILING, _TYPICAL_FACTOR = 0.09, 0.3


@dataclass(frozen=True)
class DraftToken:
    token: int
    drawn_from: Distribution | None  # None if the drafter chose it deterministically


@dataclass(frozen=True)
class Visit:
    sampler: Sampler
    options: Options
    logits: Floats  # the target's logits, after the processors
    position: int


def exact(visit: Visit, draft_token: DraftToken | None) -> int:
    """Samples from the target and ignores the draft token, so no drafter changes the text."""
    return visit.sampler.pick(visit.logits, visit.position)


def rejection(visit: Visit, draft_token: DraftToken | None) -> int:
    """Accepts x with probability p(x)/q(x), else samples max(p - q, 0) (Leviathan et al., 2023)."""
    if draft_token is None:
        return exact(visit, draft_token)
    p = visit.sampler.distribution(visit.logits)
    q = draft_token.drawn_from or Distribution(np.array([draft_token.token], np.int32), np.ones(1))
    accept_prob = min(1.0, p[draft_token.token] / q[draft_token.token])
    coin = Distribution(np.array([1, 0], np.int32), np.array([accept_prob, 1 - accept_prob]))
    if visit.sampler.draw(coin, visit.position, _TEST_STREAM):
        return draft_token.token
    dense_q = np.zeros(len(visit.logits))
    dense_q[q.ids] = q.probabilities
    residual = Distribution(p.ids, np.maximum(p.probabilities - dense_q[p.ids], 0))
    return visit.sampler.draw(residual, visit.position, _REDRAW_STREAM)


def typical(visit: Visit, draft_token: DraftToken | None) -> int:
    """Applies Medusa's lossy rule, whose threshold falls as the target's entropy rises."""
    p = visit.sampler.distribution(visit.logits)
    possible = p.probabilities[p.probabilities > 0]
    entropy = -float(np.sum(possible * np.log(possible)))
    needed = min(_TYPICAL_CEILING, _TYPICAL_FACTOR * np.exp(-entropy))
    if draft_token and p[draft_token.token] > needed:
        return draft_token.token
    return exact(visit, draft_token)


def threshold(visit: Visit, draft_token: DraftToken | None) -> int:
    """Accepts any draft token whose probability exceeds `accept_threshold`. This is lossy."""
    p = visit.sampler.distribution(visit.logits)
    if draft_token and p[draft_token.token] > visit.options.accept_threshold:
        return draft_token.token
    return exact(visit, draft_token)


RULES: dict[str, Callable[[Visit, DraftToken | None], int]] = {
    rule.__name__: rule for rule in (exact, rejection, typical, threshold)
}

LOSSY = ("typical", "threshold")

CAVEATS = {
    "rejection": "the text follows the model's distribution, but depends on the drafter",
    **dict.fromkeys(LOSSY, "lossy, so the text does not follow the model's distribution"),
}
