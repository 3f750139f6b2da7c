"""Drafts with a model whose tokenizer differs from the target's.

The model reads the prompt in its own chat template, and each node's text in its own tokens. Its
likeliest pieces are respelt as the target's tokens. What the target has emitted is never tokenised
anew for it, so the reply cannot change. The vocabularies cut text in different places:

- The target may have one token for several pieces, such as "198". Expanding "1" shows how likely
  "9" is after it, and that share of its probability moves to a new sibling, "19".
- The text may end inside a piece. Then longer pieces from the row before continue it too, which is
  known as token healing.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from forerun.backends.logits import DraftLogits, by_token, for_drafting, top_k
from forerun.backends.model import ForwardInput, KVSequence, Model
from forerun.drafters.logit_correction import LogitCorrection, SameTokens
from forerun.drafters.model import WINDOW, commit_along, known_ids, window_start
from forerun.engine.context import Context
from forerun.engine.draft import Draft
from forerun.engine.drafter import CachingDrafter, Outcome
from forerun.tokenizer.respelling import Ids, Speller
from forerun.tokenizer.tokenizer import LONGEST_CHARACTER, Tokenizer
from forerun.tokenizer.turns import PromptTranslator

_PIECES = 12  # of each row
_LEAST_MOVED = 0.03  # of a node's probability. Less is not worth proposing its siblings again.
_TINY = 1e-9


@dataclass
class _Tree:
    """The rows of one draft. Each is known by the pieces that follow the committed ones."""

    draft: Draft
    rows: dict[Ids, int] = field(default_factory=dict)
    logits: dict[Ids, DraftLogits] = field(default_factory=dict)
    likeliest: dict[Ids, dict[int, float]] = field(default_factory=dict)  # piece: logit
    pieces: dict[int, Ids] = field(default_factory=dict)  # by node
    shares: dict[int, defaultdict[int, float]] = field(default_factory=dict)  # of a node's children
    children: dict[int, list[int]] = field(default_factory=dict)  # those that were proposed


@dataclass
class _State:
    pieces: list[int]  # the context, in the model's own tokens
    read: int  # of the target's tokens
    correction: LogitCorrection
    start: int = -1  # the model reads the pieces from here
    sequence: KVSequence | None = None
    tree: _Tree | None = None

    @property
    def unread(self) -> list[int]:
        return self.pieces[self.start + len(self.sequence.tokens if self.sequence else ()) :]


class RetokenizingDrafter(CachingDrafter):
    def __init__(self, model: Model, own: Tokenizer, target: Tokenizer) -> None:
        super().__init__(model)
        self._own, self._target = Speller(own, True), Speller(target, False)
        self._translate = PromptTranslator(target, own)
        self._same_tokens = SameTokens(target.ids_of(own), model.vocab_size)
        self._end = target.eos_id  # stands for the model's special tokens
        self._window = min(model.context_length, WINDOW)
        self._states: dict[Context, _State] = {}

    def propose(self, drafts: list[Draft]) -> None:
        work = [(draft, *self._rows(draft)) for draft in drafts]
        batch = [rows for *_, rows in work if rows.tokens]
        try:
            outputs = iter(self.model.forward(batch) if batch else ())
        except Exception:
            for draft in drafts:  # each starts afresh, since the pass may be half written
                self._close(self._states.pop(draft.context), reusable=False)
            raise
        for draft, nodes, rows in work:
            state = self._states[draft.context]
            tree = state.tree
            assert tree
            if rows.tokens:
                table = next(outputs).logits
                for row, pieces in enumerate(list(tree.rows)[-rows.num_logits :]):
                    tree.logits[pieces] = for_drafting(table, row)
            if 0 in nodes and state.correction.lacks_last:
                self._pair_last(state, tree)
            for node in nodes:
                pieces = tree.pieces[node]
                logits = state.correction.corrected(draft, node, tree.logits[pieces])
                tree.likeliest[pieces] = _likeliest(logits)
                self._expand(tree, node)

    def observe(self, context: Context, outcome: Outcome) -> None:
        if context in self._states and not context.isolated:
            self._states[context].correction.observe(outcome)

    def backlog(self, context: Context) -> int:
        return len(self._synced(context).unread)

    def catch_up(self, context: Context, tokens: int) -> None:
        state = self._synced(context)
        assert state.sequence
        self.model.prefill(state.sequence, self._settled(state.unread)[:tokens])

    def release(self, context: Context) -> None:
        if context in self._states:
            self._close(self._states.pop(context))

    def _synced(self, context: Context) -> _State:
        """Respells the new tokens, and drops the rows of rejected ones."""
        if (state := self._states.get(context)) is None:
            length = context.prompt_length
            pieces = self._translate(context.tokens[window_start(length, 4 * WINDOW) : length])
            state = _State(
                known_ids(self.model, pieces) or [0], length, LogitCorrection(self._same_tokens)
            )
            self._states[context] = state
        for token in context.tokens[state.read :]:
            last = tuple(state.pieces[-LONGEST_CHARACTER:])
            changed, new = self._own.append(self._own.tail(last), self._target.bytes_of(token))
            state.pieces[len(state.pieces) - changed :] = known_ids(self.model, new)
        state.read, state.tree = len(context.tokens), None
        start = window_start(len(state.pieces), self._window)
        if not (state.sequence and state.start == start and self._is_intact(state)):
            self._close(state)
            wanted = [*self._settled(state.pieces[start:]), 0]
            state.start, state.sequence = start, self.cache.open(wanted, context.scope)
        commit_along(state.sequence, self._settled(state.unread))
        return state

    def _settled(self, pieces: list[int]) -> list[int]:
        """Leaves out the tail, which more text may change, and the row that healing needs."""
        return pieces[: max(0, len(pieces) - max(1, len(self._own.tail(pieces))) - 1)]

    def _is_intact(self, state: _State) -> bool:
        """Returns whether the cached pieces still hold. Several new tokens can change them."""
        assert state.sequence
        held = state.sequence.tokens
        end, last = state.start + len(held), held[-2 * LONGEST_CHARACTER :]
        has_tail = bool(self._settled(state.pieces[end - 1 :])) if held else True
        return has_tail and state.pieces[end - len(last) : end] == last

    def _close(self, state: _State, reusable: bool = True) -> None:
        if sequence := state.sequence:
            state.sequence = None
            self.cache.close(sequence, reusable)

    def _rows(self, draft: Draft) -> tuple[list[int], ForwardInput]:
        """Returns the frontier's nodes that the model can reach, and the rows that they need."""
        state, is_first = self._states.get(draft.context), False
        if not (state and state.tree and state.tree.draft is draft):
            if (backlog := self.backlog(draft.context)) > self.model.prefill_rows:
                self.catch_up(draft.context, backlog)
            state, is_first = self._states[draft.context], True
            state.tree = _Tree(draft, pieces={0: tuple(state.unread)})
        tree = state.tree
        assert tree
        assert state.sequence
        nodes, tokens, parents = [], list[int](), list[int]()
        room = self.model.context_length - len(state.sequence.tokens)
        for node in dict.fromkeys([0] * is_first + draft.frontier):
            pieces = self._pieces(tree, node)
            held = next(n for n in range(len(pieces), -1, -1) if not n or pieces[:n] in tree.rows)
            parent = tree.rows.get(pieces[:held], -1)
            follows = self.model.takes_trees or held == len(pieces) or parent == len(tree.rows) - 1
            if len(pieces) > room or not follows:
                continue
            for end in range(held + 1, len(pieces) + 1):
                tokens.append(pieces[end - 1])
                parents.append(parent)
                parent = tree.rows[pieces[:end]] = len(tree.rows)
            nodes.append(node)
        unscored = len(self._settled(list(tree.pieces[0]))) if is_first else 0
        return nodes, ForwardInput(state.sequence, tokens, parents, len(tokens) - unscored)

    def _pieces(self, tree: _Tree, node: int) -> Ids:
        if node not in tree.pieces:
            before = self._pieces(tree, tree.draft.parent(node))
            pieces = self._own.extended(before, self._target.bytes_of(tree.draft.token(node)))
            tree.pieces[node] = tuple(known_ids(self.model, pieces))
        return tree.pieces[node]

    def _pair_last(self, state: _State, tree: _Tree) -> None:
        """Gives the correction the row that predicted the root, if the root is one piece."""
        pieces = tree.pieces[0]
        if self._same_tokens.ids[pieces[-1]] == tree.draft.token(0) and pieces[:-1] in tree.logits:
            state.correction.pair_last(tree.logits[pieces[:-1]])

    def _continuations(self, tree: _Tree, pieces: Ids) -> list[tuple[bytes, float, bool]]:
        """Returns bytes that may follow, with their weights and whether they end a longer piece."""
        bytes_of, own = self._own.bytes_of, tree.likeliest[pieces]
        total = sum(weights := [math.exp(logit) for logit in own.values()])
        found = [(bytes_of(p), w / total, False) for p, w in zip(own, weights, strict=True)]
        if (before := pieces[:-1]) not in tree.logits or not (last := bytes_of(pieces[-1])):
            return found
        if before not in tree.likeliest:
            tree.likeliest[before] = _likeliest(tree.logits[before])
        earlier = tree.likeliest[before]
        least = earlier.get(pieces[-1], min(earlier.values()) - 1)
        for piece, logit in earlier.items():
            if (data := bytes_of(piece)).startswith(last) and data != last:
                found.append((data[len(last) :], math.exp(min(logit - least, 20)), True))
        return found

    def _expand(self, tree: _Tree, node: int) -> None:
        draft, shares = tree.draft, defaultdict[int, float](float)
        tail = self._target.tail(draft.context.tokens[-LONGEST_CHARACTER:] + draft.path(node))
        merged: list[tuple[int, int, float]] = []
        for data, weight, heals in self._continuations(tree, tree.pieces[node]):
            changed, new = self._target.append(tail, data)
            token = new[0] if new else self._end
            if token is None or token >= draft.vocab_size:
                continue
            if not changed:
                shares[token] += weight
            elif not heals:  # a longer piece was counted at the node before
                merged.append((changed, token, weight))
        total = sum(shares.values()) + sum(weight for *_, weight in merged)
        tree.shares[node] = defaultdict(float, {t: w / total for t, w in shares.items() if w})
        self._offer(tree, node)
        # A randomly drawn token must stand, or the text's distribution would change.
        if not draft.context.isolated:
            self._move(tree, node, [(n, token, weight / total) for n, token, weight in merged])

    def _move(self, tree: _Tree, node: int, merged: list[tuple[int, int, float]]) -> None:
        """Moves shares of a node's probability to the longer tokens that replace its last few."""
        draft, reach = tree.draft, 1.0
        for changed in range(1, max((n for n, *_ in merged), default=0) + 1):
            if (parent := draft.parent(node)) not in tree.shares:
                return
            shares, token = tree.shares[parent], draft.token(node)
            reach *= shares[token]
            own = [(longer, share) for n, longer, share in merged if n == changed]
            if sum(share for _, share in own) > _LEAST_MOVED:
                for longer, share in own:
                    shares[token] -= reach * share
                    shares[longer] += reach * share
                self._offer(tree, parent)
            node = parent

    def _offer(self, tree: _Tree, node: int) -> None:
        draft, shares = tree.draft, tree.shares[node]
        if not shares:
            return
        ids = np.fromiter(shares, np.int32)
        values = np.array([math.log(max(share, _TINY)) for share in shares.values()], np.float32)
        children = draft.add_logits(node, by_token(ids, values, draft.vocab_size))
        for child in tree.children.get(node, ()):
            if child not in children:
                draft.add(node, draft.token(child), 0)
        tree.children[node] = children


def _likeliest(logits: DraftLogits) -> dict[int, float]:
    pieces, values = top_k(logits, _PIECES)
    return dict(zip(pieces.tolist(), (values - values[0]).tolist(), strict=True))
