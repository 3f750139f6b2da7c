"""Corrects a draft model by its latest error, which every pass shows for free.

What the target knows and the draft does not, such as the fact that is about to be stated, lifts the
same tokens for several positions. So a share of the last difference between their logits is added
to the draft's next ones. The difference after a rejected token counts too: that row stood at the
very position that is drafted next. Older differences add nothing.
"""

import numpy as np

from forerun.backends.model import Floats
from forerun.engine.draft import Draft
from forerun.engine.drafter import Outcome

# Fitted by softmax regression, with SmolLM2-135M drafting for SmolLM2-1.7B.
_SHARE = 0.25
_FADING = 0.6  # for each level further down the tree


class LogitCorrection:
    """Holds the draft model's latest error on one request."""

    def __init__(self) -> None:
        self._own: dict[tuple[int, ...], Floats] = {}  # the draft's logits, by their node's path
        self._pairs: list[tuple[Floats, Floats]] = []  # the target's logits, and the draft's
        self._unpaired: Floats | None = None
        self._error: Floats | None = None

    def observe(self, outcome: Outcome) -> None:
        own, last = self._own, outcome.path[-1]
        path = tuple(outcome.tokens[row] for row in outcome.path[1:])
        rows = {path: last}
        if last in outcome.parents:
            rejected = outcome.parents.index(last)
            rows[(*path, outcome.tokens[rejected])] = rejected
        self._pairs = [(outcome.logits[row], own[key]) for key, row in rows.items() if key in own]
        self._unpaired = None if path in own else outcome.logits[last]
        self._own, self._error = {}, None

    @property
    def lacks_last(self) -> bool:
        """Whether the draft model's logits for the last emitted token are still missing."""
        return self._unpaired is not None

    def pair_last(self, logits: Floats) -> None:
        assert self._unpaired is not None
        self._pairs.append((self._unpaired, logits))

    def corrected(self, draft: Draft, node: int, logits: Floats) -> Floats:
        if draft.context.isolated:  # other requests cause preemptions, which wipe this out
            return logits
        logits = self._own[tuple(draft.path(node))] = logits[: draft.vocab_size]
        if self._pairs:
            with np.errstate(invalid="ignore", over="ignore"):
                error, *others = (
                    new[: len(logits)] - old[: len(logits)] for new, old in self._pairs
                )
                for other in others:
                    error += other
                self._pairs, self._error = [], error if np.isfinite(error.sum()) else None
        if self._error is None:
            return logits
        corrected = self._error * np.float32(_SHARE * _FADING ** draft.depth(node))
        corrected += logits
        return corrected
