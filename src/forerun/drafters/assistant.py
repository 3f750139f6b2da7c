"""Drafts with Gemma 4's assistant, a few narrow layers that attend to the target's KV cache.

Every step is at the root's position, and knows of earlier draft tokens only through its state. So
the assistant has no cache, reads no prompt, and needs no mask for a tree.
"""

from collections.abc import Mapping
from typing import cast

import numpy as np

from forerun.backends.logits import DraftLogits, Ids, by_token
from forerun.backends.model import FINAL, FINAL_WITH_LOGITS, Floats, ForwardInput
from forerun.backends.native.cache_reader import CacheReader
from forerun.engine.context import Context
from forerun.engine.draft import Draft
from forerun.engine.drafter import Drafter
from forerun.engine.planner.selection import PlannedDraft


class AssistantDrafter(Drafter):
    reads = (FINAL_WITH_LOGITS,)  # so that a prompt's other rows still skip the shared layers
    by_levels = scoped = True

    def __init__(self, model: CacheReader, token_ids: Ids | None) -> None:
        """`token_ids` has the token of each logit, if those are in the order of clusters."""
        self.model, self._token_ids = model, token_ids
        # By node, the state that its children start from. That for the root is under -1.
        self._states: dict[Context, dict[int, Floats]] = {}

    def read(self, context: Context, start: int, states: Mapping[int, Floats]) -> None:
        last = states[FINAL_WITH_LOGITS][-1]
        # After a preemption the last row has no logits, so the first pass goes without a draft.
        self._states[context] = {-1: last.copy()} if last.any() else {}

    def propose(self, drafts: list[Draft]) -> None:
        drafts = [draft for draft in drafts if self._states.get(draft.context)]
        outputs = self.model.forward(list(map(self._rows, drafts))) if drafts else []
        for draft, output in zip(drafts, outputs, strict=True):
            for row, node in enumerate(draft.frontier):
                self._states[draft.context][node] = output.states[FINAL][row]
                draft.add_logits(node, self._by_token(output.logits[row]))

    def release(self, context: Context) -> None:
        self._states.pop(context, None)

    def _rows(self, draft: Draft) -> ForwardInput:
        states, tokens = self._states[draft.context], list(map(draft.token, draft.frontier))
        vectors = np.stack([states[draft.parent(node)] for node in draft.frontier])
        sequence = cast(PlannedDraft, draft).target_sequence
        return ForwardInput(sequence, tokens, [], len(tokens), vectors)

    def _by_token(self, logits: Floats) -> DraftLogits:
        ids = self._token_ids
        return logits if ids is None else by_token(ids, logits, len(ids))
