"""Drafts with Medusa and MLPSpeculator heads, which have a stage per depth and no KV cache."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from forerun.backends.logits import DraftLogits, for_drafting
from forerun.backends.model import FINAL, Floats, Model
from forerun.engine.context import Context
from forerun.engine.draft import Draft
from forerun.engine.drafter import Drafter


@dataclass
class _State:
    root: Floats  # the target's state that gave the root token
    # Each expanded node's logits, and the state for its children.
    results: dict[int, tuple[DraftLogits, Floats]] = field(default_factory=dict)


class MultiHeadDrafter(Drafter):
    reads = (FINAL,)
    by_levels = scoped = True

    def __init__(self, stages: list[Model], reads_tokens: bool) -> None:
        """Takes a model for each depth. One that reads no tokens runs once for all its nodes."""
        self.max_depth = len(stages)
        self._stages = stages
        self._reads_tokens = reads_tokens
        self._states: dict[Context, _State] = {}

    def read(self, context: Context, start: int, states: Mapping[int, Floats]) -> None:
        self._states[context] = _State(states[FINAL][-1].copy())

    def propose(self, drafts: list[Draft]) -> None:
        nodes = [(draft, node) for draft in drafts for node in draft.frontier]
        for depth in sorted({draft.depth(node) for draft, node in nodes}):
            level = [(draft, node) for draft, node in nodes if draft.depth(node) == depth]
            self._expand(self._stages[depth], level)
            for draft, node in level:
                results = self._states[draft.context].results
                draft.add_logits(node, results[self._key(draft, node)][0])

    def release(self, context: Context) -> None:
        self._states.pop(context, None)

    def _key(self, draft: Draft, node: int) -> int:
        return node if self._reads_tokens else draft.depth(node)

    def _expand(self, stage: Model, level: list[tuple[Draft, int]]) -> None:
        inputs: dict[tuple[Context, int], tuple[int, Floats]] = {}
        for draft, node in level:
            state, key = self._states[draft.context], self._key(draft, node)
            if key not in state.results:
                vector = (
                    state.results[self._key(draft, draft.parent(node))][1] if node else state.root
                )
                inputs[draft.context, key] = draft.token(node), vector
        if inputs:
            tokens, vectors = zip(*inputs.values(), strict=True)
            output = stage.apply(list(tokens), np.stack(vectors))
            for row, (context, key) in enumerate(inputs):
                logits = for_drafting(output.logits, row)
                self._states[context].results[key] = logits, output.states[FINAL][row]
