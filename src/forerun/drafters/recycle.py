"""Drafts by token recycling (Luo et al., 2024). It remembers the target's likeliest successors of
each token, from every row of every pass, and proposes them the next time.

The last pass also hints at what follows its last token. A rejected draft token stood at the same
position, so its successors often fit too. And the row that gave the token already favours those
that come soon after it (LogitSpec; Liu et al., 2025).
"""

import marshal
import math
from collections import Counter
from dataclasses import dataclass
from operator import itemgetter
from weakref import WeakKeyDictionary

from forerun.backends.logits import DraftLogits, for_drafting, logits_at, top_k
from forerun.engine.context import Context
from forerun.engine.draft import Draft
from forerun.engine.drafter import Drafter, Outcome
from forerun.engine.scopes import PerScope

MAX_ENTRIES = 30_000  # a table is two generations of at most this many keys
_ALL_SCOPES_ENTRIES = 4 * MAX_ENTRIES
_KEPT = 8
_COMMON = 8  # the commonest tokens stand in where nothing better is known
_SETTLED = 16  # passes: after this many, those are worked out only once in this many
_MEMORY = 0.6  # how much of a key's older shares survives an update
# Fitted by softmax regression on OLMo-2-1B and Granite-4.0-350m: a token's log-odds rise by this
# share of its logit in the last row, counted from this far below that row's highest.
_LIFT, _USUAL_GAP = 0.15, 14
_FADING = 0.6  # for each level further down the tree
_SHARE = itemgetter(1)

Key = tuple[int, ...]


class _Table:
    """Maps the last token, and the last two, to a weight of evidence and the likely successors."""

    def __init__(self) -> None:
        # Entries are marshalled, which takes a fifth of the memory that their objects would.
        self._new: dict[Key, bytes] = {}
        self._old: dict[Key, bytes] = {}
        self._counts: Counter[int] = Counter()
        self._passes = 0
        self.common: dict[int, float] = {}

    def size(self) -> int:
        return len(self._new) + len(self._old)

    def count(self, tokens: list[int]) -> None:
        self._counts.update(tokens)
        self._passes += 1
        if self._passes > _SETTLED and self._passes % _SETTLED:
            return
        total = self._counts.total()
        if len(self._counts) > 512:
            self._counts = Counter({t: n // 2 for t, n in self._counts.most_common(256)})
        self.common = {token: n / total for token, n in self._counts.most_common(_COMMON)}

    def get(self, key: Key) -> tuple[float, dict[int, float]]:
        entry = self._new.get(key) or self._old.get(key)
        return marshal.loads(entry) if entry else (0.0, {})

    def successors(self, key: Key, hints: list[dict[int, float]]) -> dict[int, float]:
        """Returns the likely tokens after these two. The hints together count as one sighting."""
        pair_weight, by_pair = self.get(key)
        weight, by_token = self.get(key[-1:])
        # Evidence on the same two tokens counts for more, and neither is ever certain.
        total = 3 * pair_weight + weight + 2 + bool(hints)
        sources = [(self.common, 1.5), (by_token, 1), (by_pair, 3)]
        shares: dict[int, float] = {}
        for top_tokens, trust in sources + [(hint, 1 / len(hints)) for hint in hints]:
            for token, share in top_tokens.items():
                shares[token] = shares.get(token, 0.0) + trust * share / total
        return shares

    def add(self, key: Key, top_tokens: dict[int, float]) -> None:
        weight, older = self.get(key)
        if older:
            merged = {token: share * _MEMORY for token, share in older.items()}
            for token, share in top_tokens.items():
                merged[token] = merged.get(token, 0.0) + share
            top_tokens = dict(sorted(merged.items(), key=_SHARE, reverse=True)[: _KEPT + 2])
        if len(self._new) >= MAX_ENTRIES:
            self._old, self._new = self._new, {}
        self._new[key] = marshal.dumps((weight * _MEMORY + 1, top_tokens))


@dataclass(frozen=True)
class _LastPass:
    logits: DraftLogits  # that gave the last token
    peak: float
    after_rejected: list[dict[int, float]]  # the successors of the draft tokens that it replaced

    def lifted(self, shares: dict[int, float], root: int, lift: float) -> dict[int, float]:
        odds = {}
        for token, logit in zip(shares, logits_at(self.logits, list(shares)), strict=True):
            # The row says nothing of its own token, nor of those that a function has left out.
            gap = self.peak - logit if token != root and math.isfinite(logit) else _USUAL_GAP
            odds[token] = shares[token] * math.exp(lift * (_USUAL_GAP - gap))
        total = max(1 - sum(shares.values()), 0.05) + sum(odds.values())
        return {token: each / total for token, each in odds.items()}


class RecycleDrafter(Drafter):
    scoped = True

    def __init__(self) -> None:
        self._shared = PerScope(_Table, _Table.size, _ALL_SCOPES_ENTRIES)
        # Not dropped on release, since a preempted request must go on as it would have.
        self._isolated: WeakKeyDictionary[Context, _Table] = WeakKeyDictionary()
        self._last: dict[Context, _LastPass] = {}

    def propose(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            table, recent = self._table(draft.context), draft.context.tokens[-2:]
            last = self._last.get(draft.context)
            for node in draft.frontier:
                key = tuple((recent + draft.path(node))[-2:])
                shares = table.successors(key, last.after_rejected if last and not node else [])
                if last:
                    shares = last.lifted(shares, recent[-1], _LIFT * _FADING ** draft.depth(node))
                for token in sorted(shares, key=shares.__getitem__, reverse=True)[:_KEPT]:
                    draft.add(node, token, shares[token])

    def observe(self, context: Context, outcome: Outcome) -> None:
        table, tokens = self._table(context), outcome.tokens
        root = len(context.tokens) - len(outcome.path) - 1
        table.count(context.tokens[root + 1 :])
        self._last.pop(context, None)
        after_rejected: list[dict[int, float]] = []
        for row, (token, parent) in enumerate(zip(tokens, outcome.parents, strict=True)):
            logits = for_drafting(outcome.table, row)
            ids, values = (part.tolist() for part in top_k(logits, _KEPT + 2))
            if math.isfinite(values[0]):
                weights = [math.exp(value - values[0]) for value in values]
                total = sum(weights)
                top_tokens = {i: weight / total for i, weight in zip(ids, weights, strict=True)}
                previous = tokens[parent] if parent >= 0 else context.tokens[max(root - 1, 0)]
                table.add((token,), top_tokens)
                table.add((previous, token), top_tokens)
                if parent == outcome.path[-1]:
                    after_rejected.append(top_tokens)
                # Other requests cause preemptions, which would wipe this out for an isolated one.
                elif row == outcome.path[-1] and not context.isolated:
                    self._last[context] = _LastPass(logits, values[0], after_rejected)

    def release(self, context: Context) -> None:
        self._last.pop(context, None)

    def _table(self, context: Context) -> _Table:
        if context.isolated:
            return self._isolated.setdefault(context, _Table())
        return self._shared[context.scope]
