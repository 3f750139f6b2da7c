"""Drafts with a model whose tokenizer differs from the target's. Each node's text is
tokenised for the draft, and the draft's likeliest pieces are tokenised for the target. What the
target has emitted is never tokenised anew for it, so the reply cannot change."""

from dataclasses import dataclass

import numpy as np

from forerun.backends.logits import DraftLogits, for_drafting, top_k
from forerun.backends.model import ForwardInput, KVSequence, Model
from forerun.backends.prefix_cache import common_length
from forerun.drafters.model import window_start
from forerun.engine.context import Context
from forerun.engine.detokenizer import Detokenizer
from forerun.engine.draft import Draft
from forerun.engine.drafter import CachingDrafter
from forerun.tokenizer.tokenizer import Tokenizer

_WINDOW = 768  # of the target's tokens
_CANDIDATES = 8
_NODES = 4  # per call
_BROKEN = "\ufffd"  # what half a character decodes to
_LONGEST_CHARACTER = 4


@dataclass
class _State:
    sequence: KVSequence
    read: int = 0  # of the target's tokens


class RetokenizingDrafter(CachingDrafter):
    def __init__(self, model: Model, own: Tokenizer, target: Tokenizer) -> None:
        super().__init__(model)
        self._own, self._target = own, target
        self._states: dict[Context, _State] = {}

    def propose(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            context = draft.context
            texts = {}
            for node in draft.frontier[: _NODES if self.model.takes_trees else 1]:
                if ids := self._own_ids(context, draft.path(node)):
                    texts[node] = ids
            if texts:
                logits = self._logits(context, list(texts.values()))
                for (node, ids), row in zip(texts.items(), logits, strict=True):
                    self._add_draft_tokens(draft, node, ids, row)

    def backlog(self, context: Context) -> int:
        read = self._states[context].read if context in self._states else 0
        return min(len(context.tokens) - read, _WINDOW)

    def catch_up(self, context: Context, tokens: int) -> None:
        if ids := self._own_ids(context, []):
            self._logits(context, [ids])

    def release(self, context: Context) -> None:
        if context in self._states:
            self.cache.close(self._states.pop(context).sequence)

    def _own_ids(self, context: Context, path: list[int]) -> list[int]:
        """Tokenises the text for the draft model, unless it ends in half a character."""
        start = window_start(len(context.tokens), min(_WINDOW, self.model.context_length // 2))
        start = self._target.character_start(context.tokens, start)
        text = self._target.decode(context.tokens[start:] + path)
        ids = [] if text.endswith(_BROKEN) else self._own.encode(text, add_special_tokens=False)
        return ids[_LONGEST_CHARACTER - self.model.context_length :]

    def _logits(self, context: Context, texts: list[list[int]]) -> list[DraftLogits]:
        """Returns the logits after each text. What they share stays cached, and the rest is a
        tree."""
        shared = texts[0][: min(common_length(texts[0], ids[:-1]) for ids in texts)]
        state = self._states.get(context)
        if state is None or state.sequence.tokens != shared[: len(state.sequence.tokens)]:
            sequence = self.cache.open([*shared, 0], context.scope)
            self.release(context)
            state = self._states[context] = _State(sequence)
        sequence, state.read = state.sequence, len(context.tokens)
        self.model.prefill(sequence, shared[len(sequence.tokens) : -8])

        tokens = shared[len(sequence.tokens) :]
        prefix_len, parents = len(tokens), list(range(-1, len(tokens) - 1))
        rows: dict[tuple[int, int], int] = {}
        ends = []
        for ids in texts:
            row = prefix_len - 1
            for token in ids[len(shared) :]:
                if (row, token) not in rows:
                    rows[row, token] = len(tokens)
                    tokens.append(token)
                    parents.append(row)
                row = rows[row, token]
            ends.append(row - prefix_len)
        tree = ForwardInput(sequence, tokens, parents, len(tokens) - prefix_len)
        (output,) = self.model.forward([tree])
        sequence.commit(list(range(prefix_len)))
        return [for_drafting(output.logits, end) for end in ends]

    def _add_draft_tokens(
        self, draft: Draft, node: int, ids: list[int], logits: DraftLogits
    ) -> None:
        pieces, values = (part.tolist() for part in top_k(logits, _CANDIDATES))
        before = self._target.tail(draft.context.tokens) + draft.path(node)
        spellings: dict[int, list[int]] = {}  # by their first token
        scores = np.full(draft.vocab_size, -np.inf, np.float32)
        for piece, value in zip(pieces, values, strict=True):
            text = self._text_of(draft.context, ids, piece, complete=piece == pieces[0])
            tokens = self._target.encode_after(before, text) if _BROKEN not in text else []
            if tokens and max(tokens) < len(scores):
                spellings.setdefault(tokens[0], tokens)
                scores[tokens[0]] = np.logaddexp(scores[tokens[0]], value)
        for child in draft.add_logits(node, scores):
            for token in spellings[draft.token(child)][1:]:
                child = draft.add(child, token, 0.9)

    def _text_of(self, context: Context, ids: list[int], piece: int, complete: bool) -> str:
        """Returns a piece's text. If `complete`, the model goes on to the end of a character."""
        new, stream = [piece], Detokenizer(self._own, (), ids)
        while True:
            text = stream.preview(new)
            if not (complete and text.endswith(_BROKEN) and len(new) < _LONGEST_CHARACTER):
                return text
            new.append(int(top_k(self._logits(context, [ids + new])[0], 1)[0][0]))
