"""Drafts with an EAGLE head: a decoder layer whose slot t pairs a state at t with token t + 1.

Committed slots are always built from the target's states. Slots built from the head's own states,
to draft further, stay pending and are dropped, even where the draft token was accepted.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from forerun.backends.logits import DraftLogits, by_token, for_drafting
from forerun.backends.model import FINAL, Floats, ForwardInput, KVSequence, Model
from forerun.engine.context import Context
from forerun.engine.draft import Draft
from forerun.engine.drafter import CachingDrafter

_MOST_UNREAD = 32  # so that states do not pile up while the head is not drafting
_MOST_OF_A_PROMPT = 1024  # that wait until the first token is out; more would take much memory


@dataclass
class _State:
    sequence: KVSequence
    # The target's states after the committed slots.
    unread: list[Floats] = field(default_factory=list)
    expanded: dict[int, tuple[int, Floats]] = field(default_factory=dict)  # node: row, output


class EagleDrafter(CachingDrafter):
    by_levels = True

    def __init__(
        self,
        layer: Model,
        encoder: Model | None,
        hidden_state_layers: tuple[int, ...],
        target_ids: NDArray[np.int64] | None,
    ) -> None:
        """`target_ids` has the token of each logit, if the head has a vocabulary of its own."""
        self.reads = hidden_state_layers
        super().__init__(layer)
        self._encoder = encoder
        self._target_ids = None if target_ids is None else target_ids.astype(np.int32)
        self._states: dict[Context, _State] = {}

    def reusable(self, context: Context) -> int:
        # The slot that gives the first logits must be left to compute. A prompt lacks its token.
        unknown = [0] if len(context.tokens) == context.prompt_length else []
        sequence = self.cache.open(context.tokens[1:] + unknown, (context.scope, context.tokens[0]))
        self._states[context] = _State(sequence)
        return len(sequence.tokens)

    def read(self, context: Context, start: int, states: Mapping[int, Floats]) -> None:
        state = self._states[context]
        state.sequence.commit([])
        state.expanded.clear()
        held = len(state.sequence.tokens) + len(state.unread) - start
        state.unread += list(np.hstack([states[layer][held:] for layer in self.reads]))
        if start < context.prompt_length:
            self._absorb(context, max(0, len(state.unread) - _MOST_OF_A_PROMPT))
        elif len(state.unread) > _MOST_UNREAD:
            self._absorb(context, len(state.unread) - 1)  # the last is needed for its logits

    def backlog(self, context: Context) -> int:
        unread = len(self._states[context].unread)
        return unread if unread > _MOST_UNREAD else 0  # fewer go with the first call

    def catch_up(self, context: Context, tokens: int) -> None:
        self._absorb(context, tokens)

    def propose(self, drafts: list[Draft]) -> None:
        batch = [self._rows(draft) for draft in drafts]
        firsts = [len(rows.sequence.pending) for rows in batch]
        for draft, first, output in zip(drafts, firsts, self.model.forward(batch), strict=True):
            state, outputs = self._states[draft.context], output.states[FINAL]
            if draft.frontier == [0]:
                state.sequence.commit(list(range(len(outputs))))
                first, outputs = -1, outputs[-1:]
            for index, node in enumerate(draft.frontier):
                state.expanded[node] = first + index, outputs[index]
                logits = for_drafting(output.logits, index)
                draft.add_logits(node, self._by_token(logits, draft.vocab_size))

    def release(self, context: Context) -> None:
        if context in self._states:
            self._states[context].sequence.commit([])
            self._absorb(context, len(self._states[context].unread))  # for the next turn
            self.cache.close(self._states.pop(context).sequence)

    def _rows(self, draft: Draft) -> ForwardInput:
        state = self._states[draft.context]
        if draft.frontier == [0]:
            return self._unread_rows(draft.context, len(state.unread), num_logits=1)
        above = [state.expanded[draft.parent(node)] for node in draft.frontier]
        tokens, parents = [draft.token(node) for node in draft.frontier], [row for row, _ in above]
        vectors = self._inputs(draft.context, np.stack([vector for _, vector in above]))
        return ForwardInput(state.sequence, tokens, parents, len(tokens), vectors)

    def _unread_rows(self, context: Context, count: int, num_logits: int) -> ForwardInput:
        state = self._states[context]
        tokens = context.tokens[len(state.sequence.tokens) + 1 :][:count]
        vectors, state.unread = np.stack(state.unread[:count]), state.unread[count:]
        if self._encoder:
            vectors = self._encoder.apply(tokens, vectors).states[FINAL]
        vectors = self._inputs(context, vectors)
        return replace(ForwardInput.chain(state.sequence, tokens, num_logits), vectors=vectors)

    def _inputs(self, context: Context, states: Floats) -> Floats:
        """Returns what the layer takes for rows with these states."""
        return states

    def _absorb(self, context: Context, count: int) -> None:
        for done in range(0, count, self.model.prefill_rows):
            rows = min(self.model.prefill_rows, count - done)
            self.model.forward([self._unread_rows(context, rows, num_logits=0)])
            self._states[context].sequence.commit(list(range(rows)))

    def _by_token(self, logits: DraftLogits, vocab_size: int) -> DraftLogits:
        ids = self._target_ids
        return logits if ids is None else by_token(ids, logits, vocab_size)
