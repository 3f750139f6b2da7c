"""Runs a graph whose attention reads another model's KV cache, and which caches nothing itself."""

import numpy as np

from forerun import _native
from forerun.backends.model import FINAL, Floats, ForwardInput, Output, split_outputs
from forerun.backends.native.program import NativeProgram
from forerun.backends.native.weights import Weights
from forerun.backends.pages import PagedSequence
from forerun.models.graph import Graph


class CacheReader:
    def __init__(self, graph: Graph, weights: Weights, caches: list[_native.Cache]) -> None:
        self.weights, self._program = weights.format, NativeProgram(graph, weights, caches).compiled

    def forward(self, batch: list[ForwardInput]) -> list[Output]:
        """Runs each row by itself, at the position after its sequence's committed tokens, where it
        sees what the last of those saw. The sequences stay as they are."""
        segments, vectors = [], list[Floats]()
        for rows in batch:
            assert isinstance(rows.sequence, PagedSequence)
            assert rows.vectors is not None
            pages, committed = [*rows.sequence.tables.values()], len(rows.sequence.tokens)
            segments.append((pages, committed, list[int](), rows.tokens, rows.num_logits))
            vectors.append(rows.vectors)
        logits, states = self._program.run(segments, [np.concatenate(vectors)])
        return split_outputs(batch, logits, {FINAL: states})
