"""What the back ends that run graphs have in common: a paged KV cache, and compiled programs."""

import copy
from abc import abstractmethod
from typing import Protocol, cast

from forerun.backends.blueprint import Blueprint
from forerun.backends.model import PAGE_SLOTS, ForwardInput, Layers, Model, Output, pages_for
from forerun.backends.pages import PagedSequence, PagePool, PageStorage
from forerun.formats.tensors import Tensor
from forerun.models.graph import Graph
from forerun.models.operations import CacheSpec


class Program(Protocol):
    """A graph that a back end has compiled."""

    def run(self, batch: list[ForwardInput]) -> list[Output]:
        """Runs a pass, for whose rows the sequences have pages already."""


class GraphModel(Model):
    """Runs a head's graph, or those of a language model's blueprint."""

    weight_bytes: int

    def with_blueprint(self, blueprint: Blueprint) -> "GraphModel":
        """Returns a model that runs another graph on the same weights, with its own cache."""
        other = copy.copy(self)
        other._start(blueprint.graph(()))
        other._follow(blueprint)
        return other

    def new_sequence(self) -> PagedSequence:
        return PagedSequence([], {pool: [] for pool in self.pools})

    def cache_bytes(self, tokens: int) -> int:
        # A window's pages are freed only after each pass.
        slots = {p: p.window + self.prefill_rows if p.window else tokens for p in self.pools}
        return sum(pages_for(min(tokens, n)) * pool.page_bytes for pool, n in slots.items())

    def limit_spare_pages(self, room: float) -> float:
        for pool in self.pools:
            room = pool.limit_spare(room)
        return room

    def tables(self) -> tuple[Tensor, Tensor]:
        return self.blueprint.tables()

    def prepare(self, hidden_state_layers: Layers) -> None:
        if hidden_state_layers not in self._programs:
            graph = self.blueprint.graph(hidden_state_layers)
            self._programs[hidden_state_layers] = self._compile(graph)

    def _start(self, graph: Graph) -> None:
        groups = graph.cache_layers.items()
        self.pools = [PagePool(self._storage(spec, n), spec.window) for spec, n in groups]
        self.bytes_per_token = sum(pool.page_bytes for pool in self.pools) // PAGE_SLOTS
        self._programs: dict[Layers, Program] = {(): self._compile(graph)}

    def _follow(self, blueprint: Blueprint) -> None:
        self.blueprint, config = blueprint, blueprint.config
        self.vocab_size, self.context_length = config.vocab_size, config.context_length
        self.longest_context, self.logit_scale = config.longest_context, config.logit_scale
        self.hidden_size, self.layers = config.hidden_size, len(config.layers)
        self.logit_cap = config.logit_cap

    def _forward(self, batch: list[ForwardInput], hidden_state_layers: Layers) -> list[Output]:
        self.prepare(hidden_state_layers)
        for rows in batch:
            cast(PagedSequence, rows.sequence).reserve(len(rows.tokens))
        return self._programs[hidden_state_layers].run(batch)

    @abstractmethod
    def _storage(self, spec: CacheSpec, layers: int) -> PageStorage: ...

    @abstractmethod
    def _compile(self, graph: Graph) -> Program: ...
