"""Loads graphs and checkpoints onto the native kernels."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

import numpy as np

from forerun import _native
from forerun.backends.blueprint import Blueprint
from forerun.backends.graph_model import GraphModel
from forerun.backends.model import ForwardInput, Layers, Model, Output, Sparsity, probe_tokens
from forerun.backends.native.cache_reader import CacheReader
from forerun.backends.native.machine import Machine
from forerun.backends.native.program import NativeProgram
from forerun.backends.native.states import HybridSequence, StatePools
from forerun.backends.native.weights import Weights, pack
from forerun.backends.pages import PagedSequence
from forerun.common.errors import ForerunError, log
from forerun.formats.tensors import QUANTISED_TYPES, Tensors
from forerun.models.config import ModelConfig
from forerun.models.graph import Graph, matrices_of
from forerun.models.operations import CacheSpec, Linear, Matrix

# An expert gets only some of a prefill's rows, and needs this many to hide reading its weights.
_ROWS_PER_EXPERT, _MOST_PREFILL_ROWS = 64, 512
_PROBE_TOKENS = 3
_MOST_GAIN = 256  # of a norm whose results f16 holds with all its precision
# As a share of the logits' spread. With 8-bit inputs, any change of rounding moves them by 0.04.
_MOST_CACHE_ERROR, _MOST_WITH_8_BIT_INPUTS = 0.03, 0.15


class NativeGraph(GraphModel):
    """Runs one graph on the native kernels."""

    def __init__(self, graph: Graph, weights: Weights, cache_type: str) -> None:
        self._weights, self._cache_type = weights, cache_type
        self._start(graph)
        self.weights, self.weight_bytes = weights.format, weights.bytes
        threads = weights.machine.pool.size
        self.busy_rows = max(Model.busy_rows, 4 * threads)
        self.backend = f"native {weights.machine.kernels}, {threads} thread{'s' * (threads > 1)}"

    @property
    def caches(self) -> list[_native.Cache]:
        return [cast(_native.Cache, pool.cache) for pool in self.pools]

    def new_sequence(self) -> PagedSequence:
        plain = super().new_sequence()
        return HybridSequence([], plain.tables, self.state_pools) if self.state_pools else plain

    def cache_bytes(self, tokens: int) -> int:
        states = self.state_pools.bytes_for(tokens) if self.state_pools else 0
        return super().cache_bytes(tokens) + states

    def limit_spare_pages(self, room: float) -> float:
        if pools := self.state_pools:
            room = pools.states.limit_spare(pools.records.limit_spare(room))
        return super().limit_spare_pages(room)

    def on_same_cache(self, graph: Graph) -> "NativeGraph":
        """Returns a model that runs another graph on this one's weights and sequences."""
        other = copy.copy(self)
        other._programs = {(): self._compile(graph)}
        return other

    def row_bytes(self) -> tuple[float, float]:
        """Returns the bytes of weights that one row reads: outside the experts, and in them."""
        graph = cast(NativeProgram, self._programs[()]).graph

        def size(matrix: Matrix) -> int:
            return sum(run.bytes for run in self._weights.matrices[matrix])

        operations = [step.operation for step in graph.steps]
        dense = sum(size(each.matrix) for each in operations if isinstance(each, Linear))
        return dense, sum(size(m) * e.chosen / m.experts for e in graph.experts for m in e.stacks)

    def seconds(self, work: _native.Work) -> float:
        """Returns the time that all passes so far have spent on one kind of work."""
        programs = self._programs.values()
        return sum(cast(NativeProgram, each).compiled.seconds(work) for each in programs)

    def regions(self) -> list[_native.Region]:
        """Returns the parallel regions of the last pass that showed no hidden states."""
        return cast(NativeProgram, self._programs[()]).compiled.regions()

    def _start(self, graph: Graph) -> None:
        self.state_pools = StatePools.of(*sizes) if any(sizes := graph.state_floats) else None
        super()._start(graph)
        self._expert_count = sum(layer.stacks[0].experts for layer in graph.experts)
        if (chosen := sum(layer.chosen for layer in graph.experts)) < self._expert_count:
            dense, sparse = self.row_bytes()
            self.sparsity = Sparsity(chosen / self._expert_count, sparse / (dense + sparse))
            rows = round(_ROWS_PER_EXPERT / self.sparsity.chosen)
            self.prefill_rows = min(max(Model.prefill_rows, rows), _MOST_PREFILL_ROWS)

    def _forward(self, batch: list[ForwardInput], hidden_state_layers: Layers) -> list[Output]:
        outputs = super()._forward(batch, hidden_state_layers)
        if self.sparsity:
            program = cast(NativeProgram, self._programs[hidden_state_layers]).compiled
            self.experts_read = program.experts_read() / self._expert_count
        return outputs

    def _storage(self, spec: CacheSpec, layers: int) -> _native.Cache:
        kind = _native.CacheType[self._cache_type]
        return _native.Cache(layers, spec.kv_heads, spec.head_dim, spec.window, kind)

    def _compile(self, graph: Graph) -> NativeProgram:
        return NativeProgram(graph, self._weights, self.caches, self.state_pools)


class NativeModel(NativeGraph):
    """Runs a language model on the native kernels."""

    def __init__(
        self, blueprint: Blueprint, weights: str, cache_type: str, machine: Machine, option: str
    ) -> None:
        source, config, graph = blueprint.source, blueprint.config, blueprint.graph(())
        if source.is_quantised and weights not in ("stored", "f32"):
            log.warning(
                f"{source.name} is quantised already, so {option} {weights} leaves it as it is"
            )
            weights = "stored"
        with _explained(source.name, option):
            packed = pack(graph.matrices, blueprint.tensors, weights, machine)
            if cache_type == "auto":
                half = packed.format != "f32" and _suits_an_f16_cache(graph, packed, config)
                cache_type = "f16" if half else "f32"
            super().__init__(graph, packed, cache_type)
        if source.gguf and packed.format in QUANTISED_TYPES:
            self.weights = source.gguf.recipe or packed.format
        self._follow(blueprint)

    def drafter_model(
        self, graph: Graph, tensors: Tensors, weights: str, *others: Graph
    ) -> NativeGraph:
        """Loads a drafter's graph, which has a KV cache of its own, and the weights of any `others`
        that are to run `on_same_cache`."""
        with _explained(tensors.owner, "--draft-weights"):
            cache_type = "f32" if self._cache_type == "f32" else "f16"
            packed = self._pack_beside([graph, *others], tensors, weights)
            return NativeGraph(graph, packed, cache_type)

    def cache_reader(self, graph: Graph, tensors: Tensors, weights: str) -> CacheReader:
        """Loads a drafter's graph, which reads this model's KV cache."""
        with _explained(tensors.owner, "--draft-weights"):
            return CacheReader(graph, self._pack_beside([graph], tensors, weights), self.caches)

    def _pack_beside(self, graphs: list[Graph], tensors: Tensors, weights: str) -> Weights:
        """Packs the graphs' matrices, but for this model's embedding and head, which it borrows."""
        lent = {matrix: runs for matrix, runs in self._weights.matrices.items() if matrix.sensitive}
        own = [matrix for matrix in matrices_of(graphs) if matrix not in lent]
        packed = pack(own, tensors, weights, self._weights.machine)
        borrowed = {matrix: lent[matrix] for matrix in matrices_of(graphs) if matrix in lent}
        return replace(packed, matrices=packed.matrices | borrowed)


def native_graphs(
    graphs: list[Graph], tensors: Tensors, weights: str, machine: Machine
) -> list[Model]:
    """Loads a head's graphs, which share their matrices."""
    with _explained(tensors.owner, "--draft-weights"):
        packed = pack(matrices_of(graphs), tensors, weights, machine)
        cache_type = "f32" if packed.format == "f32" else "f16"
        return [NativeGraph(graph, packed, cache_type) for graph in graphs]


def _suits_an_f16_cache(graph: Graph, weights: Weights, config: ModelConfig) -> bool:
    """Runs a few tokens with each type of cache, and returns whether their logits agree.

    bf16 has f32's range, so a sound model's keys and values can be too large or too small for f16.
    """
    if _has_bounded_cache(config, weights.tensors):
        return True
    # Any rounding can send a row to another expert, so there one of several rows must agree.
    tokens = probe_tokens(config.vocab_size)[: None if graph.experts else _PROBE_TOKENS]
    tokens = tokens[: config.context_length]
    compared = max(1, len(tokens) - _PROBE_TOKENS + 1)
    logits = []
    for cache_type in ("f16", "f32"):
        model = NativeGraph(graph, weights, cache_type)
        sequence = model.new_sequence()
        rows = ForwardInput.chain(sequence, tokens, compared)
        logits.append(np.asarray(model.forward([rows])[0].logits))
        if sequence.clamped:
            return False
    with np.errstate(all="ignore"):
        coarse = weights.format in ("int4", *QUANTISED_TYPES)
        most = _MOST_WITH_8_BIT_INPUTS if coarse else _MOST_CACHE_ERROR
        return not all((logits[0] - logits[1]).std(axis=1) > most * logits[1].std(axis=1))


def _has_bounded_cache(config: ModelConfig, tensors: Tensors) -> bool:
    """Returns whether keys and values all come from norms whose weights keep them within f16."""
    gains = []
    for index in (index for index, own in config.attention.items() if not own.shared):
        if not ((norms := config.layers[index].norms).values and norms.qk):
            return False
        name = f"{config.names.layer.format(index)}{norms.qk[1]}.weight"
        gains.append(
            np.abs(tensors.get(name, config.attention[index].cache.head_dim).floats()).max()
        )
    return all(1 / _MOST_GAIN < gain < _MOST_GAIN for gain in gains)


@contextmanager
def _explained(name: str, option: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise ForerunError(
            f"{name} ran out of memory: try {option} int4, or a smaller file"
        ) from None
    except ValueError as error:
        raise ForerunError(f"{name} cannot be run: {error}") from None
