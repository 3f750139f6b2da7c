"""Drafts from text that the caller expects, such as a file being edited. After a difference it
finds its place again, so insertions, deletions and replacements each cost a few passes."""

from collections import defaultdict
from weakref import WeakKeyDictionary

from forerun.drafters.lookup import match_length, match_odds
from forerun.engine.context import Context
from forerun.engine.draft import Draft
from forerun.engine.drafter import Drafter

_LONGEST_MATCH = 64
_HEAD_START = 4  # the caller's word is worth this many matched tokens
_DISTANCE = 64  # being this far from the last known place halves a match's odds


class _Place:
    def __init__(self, prediction: list[int]) -> None:
        self.cursor = 0  # where the reply was last known to be
        self.after: defaultdict[int, list[int]] = defaultdict(list)
        for index, token in enumerate(prediction[:-1]):
            self.after[token].append(index + 1)


class PredictionDrafter(Drafter):
    scoped = True

    def __init__(self) -> None:
        # Not dropped on release, since a preempted request comes back to the same place.
        self._places: WeakKeyDictionary[Context, _Place] = WeakKeyDictionary()

    def applies_to(self, context: Context) -> bool:
        return bool(context.prediction)

    def is_promising(self, context: Context) -> bool:
        return True

    def propose(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            if 0 in draft.frontier:
                self._propose(draft)

    def _propose(self, draft: Draft) -> None:
        context, prediction = draft.context, draft.context.prediction
        if context not in self._places:
            self._places[context] = _Place(prediction)
        place = self._places[context]
        tail = context.tokens[max(context.prompt_length, len(context.tokens) - _LONGEST_MATCH) :]

        def odds(match: tuple[int, int]) -> float:
            at, length = match
            behind = at < place.cursor
            distance = abs(at - length - place.cursor) * (4 if behind else 1)
            return match_odds(length) / (1 + distance / _DISTANCE)

        matches = [(at, match_length(prediction, at, tail)) for at in place.after.get(tail[-1], ())]
        # With no match, the reply may be about to return from an insertion, or to begin.
        at, length = max(matches, key=odds, default=(place.cursor, 0))
        if length >= 3:
            place.cursor = at
        node, matched = 0, length + (_HEAD_START if length > 1 or at < 2 else 1)
        for token in prediction[at : at + _LONGEST_MATCH]:
            node = draft.add(node, token, match_odds(matched) / (1 + match_odds(matched)))
            matched += 1
            if not draft.wants(node):
                break
