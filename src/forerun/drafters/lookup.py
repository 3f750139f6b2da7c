"""Drafts by finding the text's last few tokens in the prompt, the reply or earlier replies, and
proposing what followed them there."""

from array import array
from collections import defaultdict

from forerun.engine.context import Context
from forerun.engine.draft import Draft
from forerun.engine.drafter import Drafter
from forerun.engine.scopes import PerScope

HISTORY_TOKENS = 16384  # earlier replies fill two indexes of this size in turn
_ALL_SCOPES_TOKENS = 8 * HISTORY_TOKENS
_KEY_LENGTHS = (6, 3, 2, 1)
_PROMISING = 3  # the key length from which a match goes on about half of the time
_PLACES = 8  # the latest occurrences of a key that are considered
_LONGEST_MATCH = 32
_BRANCHES = 3
_BREAK = -1  # between replies

# A text, the index after the match in it, and the match's length.
Match = tuple[list[int], int, int]


class SuffixIndex:
    """Maps the last few tokens before each place of a text to those places."""

    def __init__(self, text: list[int]) -> None:
        self.text = text
        self._latest: dict[int, int] = {}  # by the key's hash
        # For each place and key length, the place before it that has the same key, or else 0.
        self._earlier = {length: array("i", [0]) for length in _KEY_LENGTHS}

    def update(self) -> None:
        text, latest = self.text, self._latest
        for place in range(len(self._earlier[1]), len(text)):
            for length, earlier in self._earlier.items():
                if length > place:
                    earlier.append(0)
                else:
                    earlier.append(latest.get(key := hash(tuple(text[place - length : place])), 0))
                    latest[key] = place

    def has(self, key: list[int]) -> bool:
        return hash(tuple(key)) in self._latest

    def matches(self, tail: list[int]) -> list[Match]:
        found: list[Match] = []
        for length, earlier in self._earlier.items():
            at = self._latest.get(hash(tuple(tail[-length:])), 0) if length <= len(tail) else 0
            while at and len(found) < _PLACES:
                found.append((self.text, at, match_length(self.text, at, tail)))
                at = earlier[at]
            if found:
                break
        return found[::-1]


def match_length(text: list[int], end: int, tail: list[int]) -> int:
    length, limit = 0, min(end, len(tail))
    while length < limit and text[end - 1 - length] == tail[-1 - length]:
        length += 1
    return length


def match_odds(length: int) -> float:
    """Estimates the odds that a match of this length goes on. The planner corrects them."""
    return float(length**1.5 / 6)


class LookupDrafter(Drafter):
    scoped = True

    def __init__(self) -> None:
        self._indexes: dict[Context, SuffixIndex] = {}
        self._histories = PerScope(lambda: [SuffixIndex([])], _tokens_in, _ALL_SCOPES_TOKENS)

    def propose(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            context = draft.context
            indexes, recent = self._indexes_for(context), context.tokens[-_LONGEST_MATCH:]
            for node in draft.frontier:
                tail = recent + draft.path(node)
                _follow(draft, node, [match for index in indexes for match in index.matches(tail)])

    def is_promising(self, context: Context) -> bool:
        tail = context.tokens[-_PROMISING:]
        return any(index.has(tail) for index in self._indexes_for(context))

    def release(self, context: Context) -> None:
        self._indexes.pop(context, None)
        if context.isolated:
            return
        reply = context.tokens[context.prompt_length :][-HISTORY_TOKENS:]
        history = self._histories[context.scope]  # the newest last
        if len(history[-1].text) + len(reply) > HISTORY_TOKENS:
            history[:] = history[-1], SuffixIndex([])
        history[-1].text += [*reply, _BREAK]
        history[-1].update()

    def _indexes_for(self, context: Context) -> list[SuffixIndex]:
        if context not in self._indexes:
            self._indexes[context] = SuffixIndex(context.tokens)
        self._indexes[context].update()
        return [
            self._indexes[context],
            *([] if context.isolated else self._histories[context.scope]),
        ]


def _tokens_in(history: list[SuffixIndex]) -> int:
    return sum(len(index.text) for index in history)


def _follow(draft: Draft, node: int, matches: list[Match]) -> None:
    """Lets the matches vote on the next token, and follows the winners while that is worth it."""
    while matches:
        odds: defaultdict[int, float] = defaultdict(float)
        for text, at, length in matches:
            if at < len(text) and text[at] != _BREAK:
                odds[text[at]] += match_odds(length)
        total = 1 + sum(odds.values())
        best = sorted(odds, key=odds.__getitem__, reverse=True)[:_BRANCHES]
        children = [draft.add(node, token, odds[token] / total) for token in best]
        if not best or not draft.wants(node := children[0]):
            return
        matches = [(t, at + 1, n + 1) for t, at, n in matches if t[at : at + 1] == best[:1]]
