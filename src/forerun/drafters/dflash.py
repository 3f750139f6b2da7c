"""Drafts with DFlash, which proposes a block of tokens in one pass.

Its cache has a slot for each committed token, made from the target's states. A block is the root
followed by mask tokens, and is never committed. Its row j predicts the token at depth j whatever
comes before that, so all nodes of one depth get their children from the same logits.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from forerun.backends.logits import Logits
from forerun.backends.model import Floats, ForwardInput, KVSequence, Model
from forerun.drafters.trimming import TrimmedVocabulary
from forerun.engine.context import Context
from forerun.engine.draft import Draft
from forerun.engine.drafter import CachingDrafter
from forerun.engine.planner.selection import PlannedDraft
from forerun.engine.planner.settings import Settings
from forerun.models.dflash_config import DFlashConfig

# On a CPU the further rows of a block are paid for in arithmetic, and their tokens seldom accepted.
MOST_BLOCK_ROWS = 8
_MOST_UNREAD = 32  # while it is not drafting, so many states share one reading of the weights


@dataclass
class _State:
    sequence: KVSequence
    unread: list[Floats] = field(default_factory=list)  # the target's states after the slots
    logits: Logits | None = None  # of the current root's block, less its first row


class DFlashDrafter(CachingDrafter):
    by_levels = True

    def __init__(self, block: Model, encoder: Model, config: DFlashConfig, vocab_size: int) -> None:
        """`encoder` writes the context into the KV cache of `block`."""
        super().__init__(block)
        self._masks = [config.mask_token] * (min(config.block_size, MOST_BLOCK_ROWS) - 1)
        self.reads, self.max_depth = config.hidden_state_layers, len(self._masks)
        self._encoder, self._vocabulary = encoder, TrimmedVocabulary(vocab_size)
        self._states: dict[Context, _State] = {}

    def reusable(self, context: Context) -> int:
        self._states[context] = state = _State(self.cache.open(context.tokens, context.scope))
        return len(state.sequence.tokens)

    def read(self, context: Context, start: int, states: Mapping[int, Floats]) -> None:
        state = self._states[context]
        held, state.logits = len(state.sequence.tokens) + len(state.unread) - start, None
        state.unread += list(np.hstack([states[layer][held:] for layer in self.reads]))
        # A prompt costs little here, and requests that share it can fork only what is cached.
        if start < context.prompt_length or len(state.unread) > _MOST_UNREAD:
            self._absorb([context])

    def propose(self, drafts: list[Draft]) -> None:
        if fresh := [d.context for d in drafts if self._states[d.context].logits is None]:
            self._absorb(fresh)
            outputs = self.model.forward(list(map(self._block, fresh)))
            for context, output in zip(fresh, outputs, strict=True):
                self._states[context].sequence.commit([])
                self._states[context].logits = output.logits
        for draft in drafts:
            self._grow(draft)

    def release(self, context: Context) -> None:
        self._vocabulary.release(context)
        if context in self._states:
            try:
                self._absorb([context])  # for the next turn
            finally:
                self.cache.close(self._states.pop(context).sequence)

    def _absorb(self, contexts: list[Context]) -> None:
        """Caches the keys and values of the unread states."""
        batch = {}
        for context in contexts:
            if (state := self._states[context]).unread:
                state.sequence.commit([])  # a failed commit has left its rows
                tokens = context.tokens[len(state.sequence.tokens) :][: len(state.unread)]
                rows = ForwardInput.chain(state.sequence, tokens, num_logits=0)
                batch[context] = replace(rows, vectors=np.stack(state.unread))
        if batch:
            self._encoder.forward(list(batch.values()))
        for context, rows in batch.items():
            rows.sequence.commit(list(range(len(rows.tokens))))
            self._states[context].unread = []

    def _block(self, context: Context) -> ForwardInput:
        tokens = [context.tokens[-1], *self._masks]
        rows = ForwardInput.chain(self._states[context].sequence, tokens, len(self._masks))
        return replace(rows, vectors=self._vocabulary.clusters(context, len(tokens)))

    def _grow(self, draft: Draft) -> None:
        """Adds all depths in one call, so that the planner weighs the pass against all it gains."""
        logits, nodes = self._states[draft.context].logits, cast(PlannedDraft, draft).tree.nodes
        assert logits is not None
        parents = deque(draft.frontier)
        while parents:
            depth = draft.depth(parent := parents.popleft())
            children = draft.add_logits(parent, logits[depth])
            if depth + 1 < self.max_depth:
                # A chain of a fixed length wants every node, and asks again for the one it needs.
                wanted = filter(draft.wants, children)
                parents += [i for i in wanted if nodes[i].path_prob > Settings.min_path_prob]
