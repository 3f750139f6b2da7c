"""Loads graphs and checkpoints onto the Triton kernels."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from forerun.backends.blueprint import Blueprint
from forerun.backends.graph_model import GraphModel
from forerun.backends.model import Layers, Model
from forerun.backends.triton.cache import DevicePages
from forerun.backends.triton.program import TritonProgram
from forerun.backends.triton.self_check import check_hidden_states, self_check
from forerun.backends.triton.weights import Weights
from forerun.common.errors import BackendError, ForerunError, first_line, is_out_of_memory
from forerun.formats.tensors import Tensors
from forerun.models.graph import Graph, matrices_of
from forerun.models.operations import CacheSpec


class TritonGraph(GraphModel):
    """Runs one graph on the Triton kernels."""

    prefill_rows, busy_rows = 512, 64

    def __init__(self, graph: Graph, weights: Weights) -> None:
        self._weights = weights
        self._start(graph)
        self.weights, self.weight_bytes = weights.format, weights.bytes
        on_gpu = weights.device.type == "cuda"
        where = torch.cuda.get_device_name(weights.device) if on_gpu else "its interpreter"
        self.backend = f"triton on {where}"

    def _storage(self, spec: CacheSpec, layers: int) -> DevicePages:
        return DevicePages(spec, layers, self._weights.dtype, self._weights.device)

    def _compile(self, graph: Graph) -> TritonProgram:
        with _explained():
            return TritonProgram(graph, self._weights)


class TritonModel(TritonGraph):
    """Runs a language model on the Triton kernels."""

    def __init__(self, blueprint: Blueprint, weights: str, device: str) -> None:
        graph = blueprint.graph(())
        with _explained():
            super().__init__(
                graph, Weights(graph.matrices, blueprint.tensors, weights, _indexed(device))
            )
            self._follow(blueprint)
            self.check()

    def prepare(self, hidden_state_layers: Layers) -> None:
        if hidden_state_layers not in self._programs:
            try:
                super().prepare(hidden_state_layers)
                check_hidden_states(self, hidden_state_layers)
            except BaseException as error:
                self._programs.pop(hidden_state_layers, None)
                if not isinstance(error, BackendError):
                    raise
                raise BackendError(
                    f"the Triton back end cannot show hidden states here ({error}): "
                    "give --backend torch"
                ) from error

    def check(self) -> float:
        return self_check(self, self.blueprint.graph(()), self._weights)


def triton_graphs(graphs: list[Graph], tensors: Tensors, weights: str, device: str) -> list[Model]:
    """Loads a head's graphs, which share their matrices."""
    with _explained():
        loaded = Weights(matrices_of(graphs), tensors, weights, _indexed(device))
        return [TritonGraph(graph, loaded) for graph in graphs]


def _indexed(device: str) -> torch.device:
    """Fixes which GPU is meant, since each thread has a current one of its own."""
    return torch.empty(0, device=device).device


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the compiler, the driver and torch each have their own kinds
        if isinstance(error, ForerunError) or is_out_of_memory(error):
            raise
        raise BackendError(f"{type(error).__name__}: {first_line(error)}") from error
