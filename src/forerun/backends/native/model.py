"""Graphs and checkpoints, loaded onto the native kernels."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from forerun import _native
from forerun.backends.model import ForwardInput, Model, Output, probe_tokens, split_outputs
from forerun.backends.native.machine import Machine
from forerun.backends.native.pages import PagedSequence, PagePool
from forerun.backends.native.program import compile_graph
from forerun.backends.native.weights import pack, require_memory, stored_format
from forerun.backends.source import Source
from forerun.common.errors import ForerunError
from forerun.formats.lora import Adapter
from forerun.formats.tensors import Tensor, Tensors, notice_unused
from forerun.models.decoder import decoder_graph, update_name
from forerun.models.families import ModelConfig, describe
from forerun.models.graph import Graph, Matrix

_Parts = tuple[Graph, Mapping[Matrix, _native.Matrix], Tensors, str, Machine]

_PROBE_TOKENS = 3
# As a share of the logits' spread. With int4, any change of rounding moves them by about 0.04.
_MOST_CACHE_ERROR, _MOST_WITH_INT4 = 0.03, 0.15


class NativeGraph(Model):
    page_tokens = _native.PAGE_SLOTS

    def __init__(
        self,
        graph: Graph,
        matrices: Mapping[Matrix, _native.Matrix],
        tensors: Tensors,
        weights: str,
        machine: Machine,
        half: bool,
    ) -> None:
        """`half` makes the cache f16."""
        layers, self._half = max(1, graph.cache_layers), half
        cache = _native.Cache(layers, graph.kv_heads, graph.head_dim, half)
        self._parts = matrices, tensors, machine, cache
        self._programs: dict[tuple[int, ...], tuple[Graph, _native.Program]] = {}
        self._compile((), graph)
        self.pages = PagePool(cache)
        self.weights = weights
        self.bytes_per_token = cache.page_bytes // _native.PAGE_SLOTS
        self.weight_bytes = sum(matrix.bytes for matrix in matrices.values())
        threads = machine.pool.size
        self.busy_rows = max(Model.busy_rows, 4 * threads)
        self.backend = f"native {machine.kernels}, {threads} thread{'s' * (threads > 1)}"

    @property
    def attention_seconds(self) -> float:
        return sum(program.attention_seconds for _, program in self._programs.values())

    def new_sequence(self) -> PagedSequence:
        return PagedSequence(self.pages, [], [])

    def _compile(self, hidden_state_layers: tuple[int, ...], graph: Graph) -> None:
        self._programs[hidden_state_layers] = graph, compile_graph(graph, *self._parts)

    def _forward(
        self, batch: list[ForwardInput], hidden_state_layers: tuple[int, ...]
    ) -> list[Output]:
        segments = []
        for rows in batch:
            sequence = rows.sequence
            assert isinstance(sequence, PagedSequence)
            sequence.make_room(len(rows.tokens))
            parents = sequence.parents + rows.parents
            segments.append(
                (sequence.pages, len(sequence.tokens), parents, rows.tokens, rows.num_logits)
            )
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
        logits = tables.pop(0) if graph.logits else np.zeros((0, 0), np.float32)
        return split_outputs(batch, logits, dict(zip(graph.states, tables, strict=True)))


class NativeModel(NativeGraph):
    def __init__(
        self,
        source: Source,
        adapters: Sequence[Adapter | None],
        weights: str,
        machine: Machine,
        option: str,
    ) -> None:
        config = describe(source.config)
        outline = decoder_graph(config, (), adapters)
        updates = _update_tensors(adapters, outline, source.name)
        require_memory(outline, source.config, weights, option)
        self._tensors = tensors = Tensors(source.name, {**source.tensors().by_name, **updates})
        self._config = replace(config, tied=_really_tied(config, tensors))
        self._adapters, self.members = adapters, len(adapters)
        graph = decoder_graph(self._config, (), adapters)
        with _explained(source.name, option):
            weights, matrices = _packed(graph.matrices, tensors, weights, machine)
            parts: _Parts = graph, matrices, tensors, weights, machine
            half = weights != "f32" and _suits_an_f16_cache(parts, config)
            super().__init__(*parts, half)
        tied = [f"{config.names.head}.weight"] * self._config.tied
        notice_unused(source.name, tensors.unused([*graph.tensor_shapes(), *tied]))
        self.vocab_size = config.vocab_size
        self.context_length = config.context_length
        self.hidden_size, self.layers = config.hidden_size, config.layers

    def member(self, index: int) -> Model:
        alone = copy.copy(self)
        alone._adapters, alone.members = [self._adapters[index]], 1
        matrices, tensors, machine, _ = self._parts
        graph = decoder_graph(self._config, (), alone._adapters)
        NativeGraph.__init__(alone, graph, matrices, tensors, self.weights, machine, self._half)
        return alone

    def tables(self) -> tuple[Tensor, Tensor]:
        names, shape = self._config.names, (self.vocab_size, self.hidden_size)
        embedding = self._tensors.get(f"{names.embedding}.weight", *shape)
        if self._config.tied:
            return embedding, embedding
        return embedding, self._tensors.get(f"{names.head}.weight", *shape)

    def _forward(
        self, batch: list[ForwardInput], hidden_state_layers: tuple[int, ...]
    ) -> list[Output]:
        if hidden_state_layers not in self._programs:
            self._compile(
                hidden_state_layers,
                decoder_graph(self._config, hidden_state_layers, self._adapters),
            )
        return super()._forward(batch, hidden_state_layers)


def native_graphs(
    graphs: list[Graph], tensors: Tensors, weights: str, machine: Machine
) -> list[Model]:
    """The graphs share their matrices."""
    wanted = list(dict.fromkeys(matrix for graph in graphs for matrix in graph.matrices))
    with _explained(tensors.owner, "--draft-weights"):
        weights, matrices = _packed(wanted, tensors, weights, machine)
        return [
            NativeGraph(graph, matrices, tensors, weights, machine, weights != "f32")
            for graph in graphs
        ]


def _suits_an_f16_cache(parts: _Parts, config: ModelConfig) -> bool:
    """bf16 has f32's range, so a sound model's keys and values can be too large or too small for
    f16. A few tokens are run with each type of cache, to see whether that changes their logits."""
    tokens = probe_tokens(config.vocab_size)[:_PROBE_TOKENS]
    logits = []
    for half in (True, False):
        model = NativeGraph(*parts, half)
        sequence = model.new_sequence()
        rows = ForwardInput.chain(sequence, tokens[: config.context_length], 1)
        logits.append(model.forward([rows])[0].logits)
        if sequence.clamped:
            return False
    with np.errstate(all="ignore"):
        most = _MOST_WITH_INT4 if model.weights == "int4" else _MOST_CACHE_ERROR
        return not (logits[0] - logits[1]).std() > most * logits[1].std()


def _update_tensors(
    adapters: Sequence[Adapter | None], graph: Graph, base: str
) -> dict[str, Tensor]:
    shapes, tensors = graph.tensor_shapes(), {}
    for adapter in filter(None, adapters):
        for product, update in adapter.updates.items():
            for part, tensor in (("down", update.down), ("up", update.up)):
                tensors[name := f"{update_name(adapter, product, part)}.weight"] = tensor
                if shapes.get(name) != tensor.shape:
                    raise adapter.misfit(base, product)
    return tensors


def _packed(
    matrices: list[Matrix], tensors: Tensors, weights: str, machine: Machine
) -> tuple[str, dict[Matrix, _native.Matrix]]:
    stored = stored_format(matrices, tensors)  # this also checks every shape, before any allocation
    weights = stored if weights == "stored" else weights
    return weights, pack(matrices, tensors, weights, machine)


@contextmanager
def _explained(name: str, option: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise ForerunError(f"{name} ran out of memory: try {option} int4") from None
    except ValueError as error:
        raise ForerunError(f"{name} cannot be run: {error}") from None


def _really_tied(config: ModelConfig, tensors: Tensors) -> bool:
    """As in transformers, a stored output layer that differs from the embedding wins."""
    head, embedding = (f"{n}.weight" for n in (config.names.head, config.names.embedding))
    if not config.tied or tensors.find(head) is None:
        return config.tied
    shape = config.vocab_size, config.hidden_size
    a, b = (tensors.get(name, *shape) for name in (head, embedding))
    slices = ((at, at + 1024) for at in range(0, config.vocab_size, 1024))
    return all(np.array_equal(a.floats(*rows), b.floats(*rows)) for rows in slices)
