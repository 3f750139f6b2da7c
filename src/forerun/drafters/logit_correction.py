"""Corrects a draft model by its latest error, which every pass shows for free.

What the target knows and the draft does not, such as the fact that is about to be stated, lifts the
same tokens for several positions. So a share of the last difference between their logits is added
to the draft's next ones. The difference after a rejected token counts too: that row stood at the
very position that is drafted next. Older differences add nothing.
"""

from dataclasses import replace

import numpy as np

from forerun.backends.logits import Candidates, DraftLogits, Floats, Logits, for_drafting, whole_row
from forerun.engine.draft import Draft
from forerun.engine.drafter import Outcome

# Fitted by softmax regression, with SmolLM2-135M drafting for SmolLM2-1.7B.
_SHARE = 0.25
_FADING = 0.6  # for each level further down the tree


class SameTokens:
    """Compares logits across two vocabularies, on the tokens that both have."""

    def __init__(self, target_ids: list[int], size: int) -> None:
        """Takes the target's id, or -1, for each of the draft's first tokens. It has `size`."""
        self.ids = np.array((target_ids + [-1] * size)[:size], np.intp)
        self._is_known = (self.ids >= 0).astype(np.float32)
        self._count = float(self._is_known.sum())

    def error(self, pairs: list[tuple[DraftLogits, DraftLogits]]) -> Floats | None:
        """Returns the target's logits less the draft's, summed over the pairs and centred on 0.

        Tokens that the target lacks get 0. It returns None if the error is not finite.
        """
        with np.errstate(all="ignore"):
            error = np.zeros(len(self.ids), np.float32)
            for new, old in pairs:
                error += whole_row(new).take(self.ids, mode="clip")
                error -= whole_row(old)
            error *= self._is_known
            error -= (mean := error.sum() / self._count)
            error *= self._is_known
            return error if np.isfinite(mean) else None


class LogitCorrection:
    """Holds the draft model's latest error on one request."""

    def __init__(self, same_tokens: SameTokens | None = None) -> None:
        """`same_tokens` is given if the vocabularies differ."""
        self._same_tokens = same_tokens
        # The draft's logits, by their node's path.
        self._own: dict[tuple[int, ...], DraftLogits] = {}
        self._pairs: list[tuple[DraftLogits, DraftLogits]] = []  # the target's and the draft's
        self._unpaired: tuple[Logits, int] | None = None  # the target's, and a row of them
        self._error: Floats | None = None

    def observe(self, outcome: Outcome) -> None:
        own, last = self._own, outcome.path[-1]
        path = tuple(outcome.tokens[row] for row in outcome.path[1:])
        rows = {path: last}
        if last in outcome.parents:
            rejected = outcome.parents.index(last)
            rows[(*path, outcome.tokens[rejected])] = rejected
        known = ((row, own[key]) for key, row in rows.items() if key in own)
        self._pairs = [(for_drafting(outcome.table, row), logits) for row, logits in known]
        self._unpaired = None if path in own else (outcome.table, last)
        self._own, self._error = {}, None

    @property
    def lacks_last(self) -> bool:
        """Whether the draft model's logits for the last emitted token are still missing."""
        return self._unpaired is not None

    def pair_last(self, logits: DraftLogits) -> None:
        assert self._unpaired is not None
        self._pairs.append((for_drafting(*self._unpaired), logits))

    def corrected(self, draft: Draft, node: int, logits: DraftLogits) -> DraftLogits:
        if draft.context.isolated:  # other requests cause preemptions, which wipe this out
            return logits
        self._own[tuple(draft.path(node))] = logits
        if self._pairs and self._same_tokens is not None:
            self._pairs, self._error = [], self._same_tokens.error(self._pairs)
        elif self._pairs:
            self._pairs, self._error = [], _summed_error(self._pairs, draft.vocab_size)
        if self._error is None:
            return logits
        share = np.float32(_SHARE * _FADING ** draft.depth(node))
        error = self._error

        def whole() -> Floats:
            corrected = error * share
            corrected += whole_row(logits)[: len(error)]
            return corrected

        if not isinstance(logits, Candidates):
            return whole()
        own = logits.below(len(error))
        return replace(own, values=error[own.ids] * share + own.values, whole=whole)


def _summed_error(pairs: list[tuple[DraftLogits, DraftLogits]], vocab_size: int) -> Floats | None:
    with np.errstate(invalid="ignore", over="ignore"):
        picked = [each for pair in pairs for each in pair if isinstance(each, Candidates)]
        if len(picked) == 2 * len(pairs):
            return _error_of_candidates(picked, vocab_size)
        rows = [(whole_row(new), whole_row(old)[:vocab_size]) for new, old in pairs]
        error, *others = (new[: len(old)] - old for new, old in rows)
        for other in others:
            error += other
        return error if np.isfinite(error.sum()) else None


def _error_of_candidates(picked: list[Candidates], vocab_size: int) -> Floats | None:
    """Returns the summed error from candidates, of which the target's and the draft's alternate.

    Raising all low logits to the candidates' mean predicts as well as the whole rows do, and
    fetches nothing from the GPU.
    """
    error = np.zeros(vocab_size, np.float32)
    for index, each in enumerate(picked):
        each = each.below(vocab_size)
        if not np.isfinite(mean := each.values.sum() / len(each.values)):
            return None
        lead = np.maximum(each.values - mean, 0)
        error[each.ids] += -lead if index % 2 else lead
    return error
