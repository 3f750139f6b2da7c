"""Runs a head's graph in torch."""

from collections.abc import Mapping

import numpy as np
import torch

from forerun.backends.model import NO_LOGITS, ForwardInput, Layers, Model, Output, split_outputs
from forerun.backends.torch.device import DTYPES, lacks_bf16, to_host
from forerun.backends.torch.evaluation import Feed, evaluate, without_cudnn_attention
from forerun.backends.torch.logits import logits_of
from forerun.backends.torch.packing import PackedPass
from forerun.backends.torch.slots import SlotPool, SlotSequence
from forerun.formats.tensors import Tensors
from forerun.models import operations as op
from forerun.models.graph import Graph

Tensor = torch.Tensor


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

        def attend(step: op.Attend, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            layer = step.layer * len(self._graph.cache_layers) + step.group
            packed.write(layer, keys, values)
            with without_cudnn_attention():
                return packed.attend(layer, query, step.spec.window, step.scale)

        given = np.concatenate([rows.vectors for rows in batch if rows.vectors is not None])
        vectors = torch.from_numpy(given).to(self._example)
        mask = torch.zeros_like(packed.tokens).bool()
        mask[packed.logit_rows] = True
        feed = Feed(packed.tokens[None], vectors[None], packed.positions[None], mask[None], attend)
        tables = evaluate(self._graph, self._weights, feed)
        logits = logits_of(tables.pop(0)) if self._graph.logits else NO_LOGITS
        shown = zip(self._graph.states, tables, strict=True)
        states = {layer: to_host(table[0]) for layer, table in shown}
        return split_outputs(batch, logits, states)


def torch_graphs(graphs: list[Graph], tensors: Tensors, weights: str, device: str) -> list[Model]:
    """Loads a head's graphs. Its tensors differ in type, so `stored` means the device's best."""
    best = "f32" if device == "cpu" else "f16" if lacks_bf16(device) else "bf16"
    name = best if weights == "stored" else weights
    dtype = DTYPES[name]
    shapes = {key: shape for graph in graphs for key, shape in graph.tensor_shapes().items()}
    loaded = {
        key: torch.from_numpy(tensors.get(key, *shape).floats()).to(device, dtype)
        for key, shape in shapes.items()
    }
    return [TorchGraph(graph, loaded, name) for graph in graphs]
