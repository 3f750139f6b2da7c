"""Corrects a draft model by its latest error, which every pass shows for free.

What the target knows and the draft does not, such as the fact that is about to be stated, lifts the
same tokens for several positions. So a share of the last difference between their logits is added
to the draft's next ones. The difference after a rejected token counts too: that row stood at the
very position that is drafted next. Older differences add nothing.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from forerun.backends.logits import Candidates, DraftLogits, Floats, for_drafting, whole_row
from forerun.engine.draft import Draft
from forerun.engine.drafter import Outcome

# Fitted by softmax regression, with SmolLM2-135M drafting for SmolLM2-1.7B.
_SHARE = 0.25
_FADING = 0.6  # for each level further down the tree


class LogitCorrection:
    """Holds the draft model's latest error on one request."""

    def __init__(self) -> None:
        self._own: dict[
            tuple[int, ...], DraftLogits
        ] = {}  # the draft's logits, by their node's path
        self._pairs: list[tuple[DraftLogits, DraftLogits]] = []  # the target's and the draft's
        self._unpaired: DraftLogits | None = None
        self._error: Floats | None = None

    def observe(self, outcome: Outcome) -> None:
        own, last = self._own, outcome.path[-1]
        path = tuple(outcome.tokens[row] for row in outcome.path[1:])
        rows = {path: last}
        if last in outcome.parents:
            rejected = outcome.parents.index(last)
            rows[(*path, outcome.tokens[rejected])] = rejected
        target = partial(for_drafting, outcome.table)
        self._pairs = [(target(row), own[key]) for key, row in rows.items() if key in own]
        self._unpaired = None if path in own else target(last)
        self._own, self._error = {}, None

    @property
    def lacks_last(self) -> bool:
        """Whether the draft model's logits for the last emitted token are still missing."""
        return self._unpaired is not None

    def pair_last(self, logits: DraftLogits) -> None:
        assert self._unpaired is not None
        self._pairs.append((self._unpaired, logits))

    def corrected(self, draft: Draft, node: int, logits: DraftLogits) -> DraftLogits:
        if draft.context.isolated:  # other requests cause preemptions, which wipe this out
            return logits
        self._own[tuple(draft.path(node))] = logits
        if self._pairs:
            self._pairs, self._error = [], _summed_error(self._pairs, draft.vocab_size)
        if self._error is None:
            return logits
        share = np.float32(_SHARE * _FADING ** draft.depth(node))
        if isinstance(logits, Candidates):
            logits = logits.below(len(self._error))
            return replace(logits, values=self._error[logits.ids] * share + logits.values)
        corrected = self._error * share
        corrected += logits[: len(corrected)]
        return corrected


def _summed_error(pairs: list[tuple[DraftLogits, DraftLogits]], vocab_size: int) -> Floats | None:
    rows = [(whole_row(new), whole_row(old)[:vocab_size]) for new, old in pairs]
    with np.errstate(invalid="ignore", over="ignore"):
        error, *others = (new[: len(old)] - old for new, old in rows)
        for other in others:
            error += other
        return error if np.isfinite(error.sum()) else None
