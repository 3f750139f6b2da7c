"""Loads graphs and checkpoints onto the native kernels."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from forerun import _native
from forerun.backends.blueprint import Blueprint
from forerun.backends.model import (
    NO_LOGITS,
    ForwardInput,
    Layers,
    Model,
    Output,
    pages_for,
    probe_tokens,
    split_outputs,
)
from forerun.backends.native.machine import Machine
from forerun.backends.native.pages import PagedSequence, PagePool
from forerun.backends.native.program import compile_graph
from forerun.backends.native.weights import Weights, pack
from forerun.common.errors import ForerunError, log
from forerun.formats.tensors import QUANTISED_TYPES, Tensor, Tensors
from forerun.models.config import ModelConfig
from forerun.models.graph import Graph

_PROBE_TOKENS = 3
# As a share of the logits' spread. With 8-bit inputs, any change of rounding moves them by 0.04.
_MOST_CACHE_ERROR, _MOST_WITH_8_BIT_INPUTS = 0.03, 0.15


class NativeGraph(Model):
    """Runs one graph on the native kernels."""

    def __init__(self, graph: Graph, weights: Weights, cache_type: str) -> None:
        self.pools = [PagePool(spec, n, cache_type) for spec, n in graph.cache_layers.items()]
        self._weights, self._cache_type = weights, cache_type
        self._programs: dict[Layers, tuple[Graph, _native.Program]] = {}
        self._compile((), graph)
        self.weights = weights.format
        self.bytes_per_token = sum(pool.page_bytes for pool in self.pools) // _native.PAGE_SLOTS
        self.weight_bytes = weights.bytes
        threads = weights.machine.pool.size
        self.busy_rows = max(Model.busy_rows, 4 * threads)
        self.backend = f"native {weights.machine.kernels}, {threads} thread{'s' * (threads > 1)}"

    def seconds(self, work: _native.Work) -> float:
        """Returns the time that all passes so far have spent on one kind of work."""
        return sum(program.seconds(work) for _, program in self._programs.values())

    def regions(self) -> list[_native.Region]:
        """Returns the parallel regions of the last pass that showed no hidden states."""
        return self._programs[()][1].regions()

    def new_sequence(self) -> PagedSequence:
        return PagedSequence([], {pool: [] for pool in self.pools})

    def cache_bytes(self, tokens: int) -> int:
        # A window's pages are freed only after each pass.
        slots = {p: p.window + self.prefill_rows if p.window else tokens for p in self.pools}
        return sum(pages_for(min(tokens, n)) * pool.page_bytes for pool, n in slots.items())

    def _compile(self, hidden_state_layers: Layers, graph: Graph) -> None:
        caches = [pool.cache for pool in self.pools]
        self._programs[hidden_state_layers] = graph, compile_graph(graph, self._weights, caches)

    def _forward(self, batch: list[ForwardInput], hidden_state_layers: Layers) -> list[Output]:
        segments = []
        for rows in batch:
            sequence = rows.sequence
            assert isinstance(sequence, PagedSequence)
            sequence.reserve(len(rows.tokens))
            pages, parents = list(sequence.tables.values()), sequence.parents + rows.parents
            segments.append((pages, len(sequence.tokens), parents, rows.tokens, rows.num_logits))
        vectors = [rows.vectors for rows in batch if rows.vectors is not None]
        graph, program = self._programs[hidden_state_layers]
        clamped: list[int] = []  # gets the rows that overflowed the cache
        tables = program.run(segments, [np.concatenate(vectors)] if vectors else [], clamped)
        if clamped:
            places: list[tuple[Any, int]] = [
                (rows.sequence, len(rows.sequence.pending) + row)
                for rows in batch
                for row in range(len(rows.tokens))
            ]
            for sequence, row in map(places.__getitem__, clamped):
                sequence.clamped.add(row)
        logits = tables.pop(0) if graph.logits else NO_LOGITS
        return split_outputs(batch, logits, dict(zip(graph.states, tables, strict=True)))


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

    def with_blueprint(self, blueprint: Blueprint) -> Model:
        """Returns a model that runs another graph on the same weights, with its own cache."""
        other = copy.copy(self)
        NativeGraph.__init__(other, blueprint.graph(()), self._weights, self._cache_type)
        other.weights = self.weights
        other._follow(blueprint)
        return other

    def tables(self) -> tuple[Tensor, Tensor]:
        return self._blueprint.tables()

    def _follow(self, blueprint: Blueprint) -> None:
        self._blueprint, config = blueprint, blueprint.config
        self.vocab_size, self.context_length = config.vocab_size, config.context_length
        self.hidden_size, self.layers = config.hidden_size, len(config.layers)

    def _forward(self, batch: list[ForwardInput], hidden_state_layers: Layers) -> list[Output]:
        if hidden_state_layers not in self._programs:
            self._compile(hidden_state_layers, self._blueprint.graph(hidden_state_layers))
        return super()._forward(batch, hidden_state_layers)


def native_graphs(
    graphs: list[Graph], tensors: Tensors, weights: str, machine: Machine
) -> list[Model]:
    """Loads a head's graphs, which share their matrices."""
    matrices = list(dict.fromkeys(matrix for graph in graphs for matrix in graph.matrices))
    with _explained(tensors.owner, "--draft-weights"):
        packed = pack(matrices, tensors, weights, machine)
        cache_type = "f32" if packed.format == "f32" else "f16"
        return [NativeGraph(graph, packed, cache_type) for graph in graphs]


def _suits_an_f16_cache(graph: Graph, weights: Weights, config: ModelConfig) -> bool:
    """Runs a few tokens with each type of cache, and returns whether their logits agree.

    bf16 has f32's range, so a sound model's keys and values can be too large or too small for f16.
    """
    tokens = probe_tokens(config.vocab_size)[:_PROBE_TOKENS]
    logits = []
    for cache_type in ("f16", "f32"):
        model = NativeGraph(graph, weights, cache_type)
        sequence = model.new_sequence()
        rows = ForwardInput.chain(sequence, tokens[: config.context_length], 1)
        logits.append(model.forward([rows])[0].logits)
        if sequence.clamped:
            return False
    with np.errstate(all="ignore"):
        coarse = weights.format in ("int4", *QUANTISED_TYPES)
        most = _MOST_WITH_8_BIT_INPUTS if coarse else _MOST_CACHE_ERROR
        return not (logits[0] - logits[1]).std() > most * logits[1].std()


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
