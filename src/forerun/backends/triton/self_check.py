"""Checks a model on its GPU at load, since no test has met every GPU, driver and compiler."""

from itertools import pairwise

import numpy as np
import torch

from forerun.backends.blueprint import stored_vectors
from forerun.backends.model import Floats, ForwardInput, KVSequence, Layers, Model, probe_tokens
from forerun.backends.torch.device import to_host
from forerun.backends.torch.evaluation import Feed, evaluate, masked_attention
from forerun.backends.triton.weights import Weights
from forerun.common.errors import BackendError
from forerun.models.graph import Graph
from forerun.models.operations import Attend

_TOKENS = 200  # two replays of the largest bucket, and keys in several pages and splits
_TREES = (24, 48)  # rows, for the other buckets
# As a share of the logits' spread. Rounding gives a fraction of this, and a wrong kernel about 1.
_MOST_ERROR = {"f32": 0.01, "f16": 0.05, "bf16": 0.2}
_COLUMNS = 4096  # of the logits, that are compared with the reference
_SLICE_OUTPUTS = 8192  # so that no whole matrix is held in f32


def self_check(model: Model, graph: Graph, weights: Weights) -> float:
    """Returns the error against plain torch, or raises if it or any bit is wrong."""
    count = min(_TOKENS, model.context_length)
    tokens = np.random.default_rng(0).integers(0, model.vocab_size, count).tolist()
    sequence = model.new_sequence()
    sequence.fork_points = [(0, count)]
    try:
        table = model.forward([ForwardInput.chain(sequence, tokens, count)])[0].logits
        columns = slice(None, None, -(-graph.outputs[0].width // _COLUMNS))
        logits, last = np.asarray(table[:, columns]), table[count - 1]
        del table
        sequence.commit(list(range(count)))
        expected = to_host(_reference(graph, weights, tokens)[:, columns])
        # A damaged checkpoint is no fault of the kernels, and decoding has its own error for it.
        sound = np.isfinite(expected)
        with np.errstate(all="ignore"):
            spread = np.std(expected, where=sound) if sound.any() else 0
            error = float(np.std(logits - expected, where=sound) / spread) if spread else 0.0
        if not error <= _MOST_ERROR[weights.format]:
            raise BackendError(f"its self-check found logits that are off by {error:.2g}")
        for rows in (1, *_TREES):
            if _last_in_a_tree(model, sequence, rows).tobytes() != last.tobytes():
                raise BackendError(f"its self-check found other logits in a pass of {rows} rows")
    finally:
        sequence.release()
    return error


def check_hidden_states(model: Model, layers: Layers) -> None:
    """Raises if the program that shows these states gives other logits than the one checked."""
    tokens, found = probe_tokens(model.vocab_size)[: model.context_length], set()
    for shown in ((), layers):
        rows = ForwardInput.chain(model.new_sequence(), tokens, 1)
        try:
            found.add(model.forward([rows], shown)[0].logits[0].tobytes())
        finally:
            rows.sequence.release()
    if len(found) > 1:
        raise BackendError("its self-check found other logits beside them")


def _last_in_a_tree(model: Model, whole: KVSequence, rows: int) -> Floats:
    """Returns the last token's logits, with its path at the end of a tree of other tokens."""
    depth = min(-(-rows // 2), len(whole.tokens))
    others = rows - depth
    path = [-1, *range(others, rows)]
    parents = [row // 2 - 1 for row in range(others)] + [above for above, _ in pairwise(path)]
    tokens = [whole.tokens[row % depth] for row in range(others)] + whole.tokens[-depth:]
    fork = whole.fork(len(whole.tokens) - depth)
    try:
        return model.forward([ForwardInput(fork, tokens, parents, 1)])[0].logits[0]
    finally:
        fork.release()


def _reference(graph: Graph, weights: Weights, tokens: list[int]) -> torch.Tensor:
    device, named = weights.device, dict[str, torch.Tensor]()
    for matrix, held in weights.matrices.items():
        parts = zip(matrix.parts, held.split([n for _, n in matrix.parts]), strict=True)
        named |= {f"{name}.weight": part for (name, _), part in parts}
    for operation in (step.operation for step in graph.steps):
        vectors = stored_vectors(operation, weights.tensors)
        stored = zip(operation.stored_vectors(), vectors, strict=True)
        named |= {name: torch.tensor(values, device=device) for name, values in stored}
    positions = torch.arange(len(tokens), device=device)
    distance = positions[:, None] - positions

    def attend(layer: Attend, *parts: torch.Tensor) -> torch.Tensor:
        mask = (distance >= 0) & (distance < (layer.spec.window or len(tokens)))
        return masked_attention(parts[0], parts[1], parts[2], mask, layer.scale)

    def linear(x: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        y = torch.cat([x @ part.float().T for part in matrix.split(_SLICE_OUTPUTS)], -1)
        return y if bias is None else y + bias

    ids = torch.tensor([tokens], device=device)
    feed = Feed(
        ids, torch.zeros(0, dtype=torch.float32), positions[None], slice(None), attend, linear
    )
    return evaluate(graph, named, feed)[0][0]
