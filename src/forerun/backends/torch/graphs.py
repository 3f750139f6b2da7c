"""Runs a head's graph in torch, for drafting and, with gradients, for training."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from forerun.backends.model import ForwardInput, Layers, Model, Output, split_outputs
from forerun.backends.torch.model import to_host
from forerun.backends.torch.slots import PackedPass, SlotPool, SlotSequence
from forerun.formats.tensors import Tensors
from forerun.models import operations as op
from forerun.models.graph import Graph, Value

Tensor = torch.Tensor

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
}


@dataclass(frozen=True)
class Feed:
    """The inputs of one evaluation, whose rows are laid out as [batch, row]."""

    tokens: Tensor
    vectors: Tensor
    positions: Tensor
    logit_rows: Tensor  # a mask
    # From a layer's new keys and values, [batch, head, row, :], to all of them and their mask.
    recall: Callable[[op.Attend, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


def evaluate(graph: Graph, weights: Mapping[str, Tensor], feed: Feed) -> list[Tensor]:
    """Returns the graph's outputs."""
    results: list[Tensor] = []

    def read(value: Value) -> Tensor:
        return results[value.step][..., value.offset : value.offset + value.width]

    for step in graph.steps:
        results.append(_apply(step.operation, list(map(read, step.operands)), weights, feed))
    return [read(value) for value in graph.outputs]


def _apply(
    operation: op.Operation, x: list[Tensor], weights: Mapping[str, Tensor], feed: Feed
) -> Tensor:
    match operation:
        case op.Input():
            return feed.vectors
        case op.Embed(table):
            return functional.embedding(feed.tokens, weights[f"{table.parts[0][0]}.weight"])
        case op.Linear(matrix, has_bias):
            parts = [
                functional.linear(
                    x[0], weights[f"{n}.weight"], weights[f"{n}.bias"] if has_bias else None
                )
                for n, _ in matrix.parts
            ]
            return torch.cat(parts, dim=-1) if parts[1:] else parts[0]
        case op.Norm(name, group, epsilon, center, has_bias, offset=0):
            norm = functional.layer_norm if center else functional.rms_norm
            y = norm(x[0].unflatten(-1, (-1, group)).float(), [group], eps=epsilon).to(x[0].dtype)
            y = y * weights[f"{name}.weight"] if name else y
            return (y + weights[f"{name}.bias"] if has_bias else y).flatten(-2)
        case op.Rope(frequencies, scale):
            angles = feed.positions[..., None, None] * torch.tensor(frequencies, device=x[0].device)
            a, b = x[0].unflatten(-1, (-1, 2 * len(frequencies))).chunk(2, dim=-1)
            cos, sin = angles.cos() * scale, angles.sin() * scale
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2).to(a.dtype)
        case op.Attend(spec, scale=scale):
            query, *new = (part.unflatten(-1, (-1, spec.head_dim)).transpose(1, 2) for part in x)
            mixed = functional.scaled_dot_product_attention(
                query, *feed.recall(operation, *new), scale=scale, enable_gqa=True
            )
            return mixed.transpose(1, 2).flatten(-2)
        case op.Activate(kind):
            return _ACTIVATIONS[kind](x[0]) * x[1] if x[1:] else _ACTIVATIONS[kind](x[0])
        case op.Add(scale):
            return x[0] + scale * x[1]
        case op.Scale(factor):
            return factor * x[0]
        case op.SelectLogitRows():
            return x[0][feed.logit_rows]
        case op.Concatenate():
            return torch.cat(x, dim=-1)
    raise NotImplementedError(f"{operation} has no torch form")


class TorchGraph(Model):
    def __init__(self, graph: Graph, weights: Mapping[str, Tensor], name: str) -> None:
        self._graph, self._weights = graph, weights
        self._example = next(iter(weights.values()))
        self._slots = SlotPool()
        self.weights = name
        self.backend = f"torch {self._example.device}"
        values = sum(2 * spec.kv_heads * spec.head_dim for spec in graph.cache_layers.elements())
        self.bytes_per_token = values * self._example.element_size()

    def new_sequence(self) -> SlotSequence:
        return SlotSequence(self._slots, [], np.zeros(0, np.int64))

    def _forward(self, batch: list[ForwardInput], hidden_state_layers: Layers) -> list[Output]:
        packed = PackedPass(self._slots, batch, self._example.device)

        def recall(
            attend: op.Attend, keys: Tensor, values: Tensor
        ) -> tuple[Tensor, Tensor, Tensor]:
            layer = attend.layer * len(self._graph.cache_layers) + attend.group
            return *packed.update(layer, keys, values), packed.mask(attend.spec.window, keys.dtype)

        given = np.concatenate([rows.vectors for rows in batch if rows.vectors is not None])
        vectors = torch.from_numpy(given).to(self._example)
        mask = torch.zeros_like(packed.tokens).bool().index_fill_(0, packed.logit_rows, 1)
        feed = Feed(packed.tokens[None], vectors[None], packed.positions[None], mask[None], recall)
        tables = [to_host(table) for table in evaluate(self._graph, self._weights, feed)]
        logits = tables.pop(0) if self._graph.logits else np.zeros((0, 0), np.float32)
        states = {layer: table[0] for layer, table in zip(self._graph.states, tables, strict=True)}
        return split_outputs(batch, logits, states)


def torch_graphs(graphs: list[Graph], tensors: Tensors, weights: str, device: str) -> list[Model]:
    """Loads a head's graphs. Its tensors differ in type, so `stored` means f32, or bf16 on a
    GPU."""
    name = weights if weights != "stored" else "f32" if device == "cpu" else "bf16"
    dtype = torch.float32 if name == "f32" else torch.bfloat16
    shapes = {key: shape for graph in graphs for key, shape in graph.tensor_shapes().items()}
    loaded = {
        key: torch.from_numpy(tensors.get(key, *shape).floats()).to(device, dtype)
        for key, shape in shapes.items()
    }
    return [TorchGraph(graph, loaded, name) for graph in graphs]
