"""Drafts by token recycling (Luo et al., 2024). It remembers the target's likeliest successors of
each token, from every row of every pass, and proposes them the next time."""

import math
from collections import Counter
from operator import itemgetter
from weakref import WeakKeyDictionary

from forerun.backends.logits import for_drafting, top_k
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
_SHARE = itemgetter(1)

Key = tuple[int, ...]


class _Table:
    """Maps the last token, and the last two, to a weight of evidence and the likely successors."""

    def __init__(self) -> None:
        self._new: dict[Key, tuple[float, dict[int, float]]] = {}
        self._old: dict[Key, tuple[float, dict[int, float]]] = {}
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
        return self._new.get(key) or self._old.get(key) or (0.0, {})

    def add(self, key: Key, top_tokens: dict[int, float]) -> None:
        weight, older = self.get(key)
        if older:
            merged = {token: share * _MEMORY for token, share in older.items()}
            for token, share in top_tokens.items():
                merged[token] = merged.get(token, 0.0) + share
            top_tokens = dict(sorted(merged.items(), key=_SHARE, reverse=True)[: _KEPT + 2])
        if len(self._new) >= MAX_ENTRIES:
            self._old, self._new = self._new, {}
        self._new[key] = weight * _MEMORY + 1, top_tokens


class RecycleDrafter(Drafter):
    scoped = True

    def __init__(self) -> None:
        self._shared = PerScope(_Table, _Table.size, _ALL_SCOPES_ENTRIES)
        # Not dropped on release, since a preempted request must go on as it would have.
        self._isolated: WeakKeyDictionary[Context, _Table] = WeakKeyDictionary()

    def propose(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            table, recent = self._table(draft.context), draft.context.tokens[-2:]
            for node in draft.frontier:
                key = tuple((recent + draft.path(node))[-2:])
                pair_weight, by_pair = table.get(key)
                weight, by_token = table.get(key[-1:])
                # Evidence on the same two tokens counts for more, and neither is ever certain.
                total = 3 * pair_weight + weight + 2
                shares: dict[int, float] = {}
                for top_tokens, trust in ((table.common, 1.5), (by_token, 1), (by_pair, 3)):
                    for token, share in top_tokens.items():
                        shares[token] = shares.get(token, 0.0) + trust * share / total
                for token in sorted(shares, key=shares.__getitem__, reverse=True)[:_KEPT]:
                    draft.add(node, token, shares[token])

    def observe(self, context: Context, outcome: Outcome) -> None:
        table, tokens = self._table(context), outcome.tokens
        root = len(context.tokens) - len(outcome.path) - 1
        table.count(context.tokens[root + 1 :])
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

    def _table(self, context: Context) -> _Table:
        if context.isolated:
            return self._isolated.setdefault(context, _Table())
        return self._shared[context.scope]
