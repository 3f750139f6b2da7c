"""Loads models on one back end and device. torch is imported only if it is going to be used."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from importlib.util import find_spec
from typing import TypeVar

from forerun.backends.blueprint import Blueprint
from forerun.backends.graph_model import GraphModel
from forerun.backends.model import Model
from forerun.backends.native.machine import Machine
from forerun.backends.native.model import NativeModel, native_graphs
from forerun.backends.native.weights import require_memory, weight_bytes
from forerun.backends.resources import available_memory
from forerun.backends.source import Source
from forerun.backends.triton.support import has_kernels_for, release
from forerun.common.errors import BackendError, ForerunError, MachineError, is_out_of_memory, log
from forerun.formats.tensors import Tensors
from forerun.models.decoder import decoder_graph
from forerun.models.graph import Graph

BACKENDS = ("auto", "native", "torch", "triton")
CACHE_TYPES = ("auto", "f16", "f32", "int8")
QUANTISED = ("int8", "int4")
# Above this share of its target's bytes, a drafter saves more time in int4 than it loses in tokens.
MAX_COST_IN_INT8 = 1 / 40

T = TypeVar("T")


@dataclass(frozen=True)
class Placement:
    machine: Machine
    device: str | None  # torch's; None is the native back end
    optional: bool = False  # `auto` chose this GPU, so the CPU will do if it fails
    cache_type: str = "auto"
    triton: bool = False  # on that device, in place of the torch back end

    @property
    def runs_graphs(self) -> bool:
        return self.device is None or self.triton

    @property
    def is_launch_bound(self) -> bool:
        """Whether a pass's time goes by its number of operations, as in eager torch on a GPU. A
        small model's pass then costs as much as a large one's."""
        return not self.runs_graphs and self.device != "cpu"

    def native(self) -> "Placement":
        return replace(self, device=None, triton=False)

    def for_source(self, source: Source) -> "Placement":
        """Returns where another model runs beside this one."""
        if source.gguf:
            return self.native()
        return replace(self, triton=self.triton and suits_triton(source))

    def attempt(
        self, load: Callable[["Placement"], T], on_cpu: Callable[[], "Placement"] | None = None
    ) -> T:
        """Loads here, or else says why not and loads on the next back end that may work."""
        try:
            return load(self)
        except ForerunError as error:
            to_torch = self.triton and isinstance(error, BackendError)
            if not (to_torch or (self.optional and on_cpu)):
                raise
            problem = str(error).partition(": choose")[0]
        from forerun.backends.torch.device import give_back_memory

        give_back_memory()  # outside the handler, whose traceback holds it
        if to_torch:
            log.warning(f"running on the torch back end, since the Triton one failed: {problem}")
            return replace(self, triton=False).attempt(load, on_cpu)
        assert on_cpu
        loaded = load(on_cpu())
        log.warning(f"running on the CPU, since the GPU failed: {problem}")
        return loaded

    def with_cache(self, cache_type: str) -> "Placement":
        if cache_type != "auto" and self.optional and self.triton:
            notice_native("with another cache_type")
            return replace(self.native(), optional=False, cache_type=cache_type)
        if cache_type != "auto" and self.device is not None:
            raise ForerunError(
                f"the {'Triton' if self.triton else 'torch'} back end's KV cache has the weights' "
                "type: leave cache_type out, or give --backend native"
            )
        return replace(self, cache_type=cache_type)

    def for_draft(
        self, weights: str | None, source: Source | None = None
    ) -> tuple["Placement", str]:
        """Returns a drafter's placement and weights. On a CPU, None means native int8."""
        own = replace(self, cache_type="auto", optional=False)
        if source and source.gguf:
            return own.native(), weights or ("stored" if source.is_quantised else "int8")
        native = source is None or source.graph_refusal is None
        on_cpu = self.device in (None, "cpu") and not self.triton
        weights = weights or ("int8" if on_cpu and native else "stored")
        if weights in QUANTISED:
            return own.native(), weights
        if not native and self.device is None and has_torch_extra():
            return replace(own, device="cpu"), weights
        return own.for_source(source) if source else own, weights

    def free_memory(self) -> int:
        """Returns the bytes that are free on the device that will hold the KV cache."""
        if self.device is None:
            return available_memory()
        from forerun.backends.torch.device import free_memory

        return free_memory(self.device)

    def check(self, source: Source, weights: str, option: str) -> None:
        """Refuses a model by its config alone, before any large download."""
        if self.runs_graphs:
            self._require_memory(decoder_graph(source.model_config), source, weights, option)
            if source.module is not None:
                from forerun.backends.torch.hazards import hazard_in

                if hazard := hazard_in(source.module):
                    raise ForerunError(
                        f"{source.name} has {hazard}, and the "
                        f"{'Triton' if self.triton else 'native'} back end would copy only its "
                        "weights: leave backend out"
                    )
        elif source.module is None:
            from forerun.backends.torch.device import usable_device
            from forerun.backends.torch.loading import check_module

            check_module(source, weights, usable_device(self.device), option)

    def open(self, source: Source, weights: str, option: str) -> Model:
        """Loads the model. `option` names the flag for its weights, in error messages."""
        if self.runs_graphs:
            self._require_memory(decoder_graph(source.model_config), source, weights, option)
            return self._open_blueprint(Blueprint.of(source), weights, option)
        assert self.device
        from forerun.backends.torch.loading import load_module
        from forerun.backends.torch.variants import with_adapter
        from forerun.backends.torch.wrapping import wrap

        name, held = source.name, source.module is not None
        with fitting(name, self.device):
            module = source.module if held else load_module(source, weights, self.device, option)
            model = wrap(module, name)
            model.watched = held
            if model.hazard:
                model.backend += f", without drafts, since it has {model.hazard}"
            return with_adapter(model, name, source.adapter) if source.adapter else model

    def open_merged(self, blueprint: Blueprint, weights: str, option: str) -> GraphModel:
        """Loads a blueprint that holds more than its source's config says."""
        graph, tensors = blueprint.graph(()), blueprint.tensors
        self._require_memory(graph, blueprint.source, weights, option, tensors)
        return self._open_blueprint(blueprint, weights, option)

    def open_graphs(self, graphs: list[Graph], tensors: Tensors, weights: str) -> list[Model]:
        if self.device is None:
            return native_graphs(graphs, tensors, weights, self.machine)
        with fitting(tensors.owner, self.device):
            if self.triton:
                from forerun.backends.triton.model import triton_graphs

                return triton_graphs(graphs, tensors, weights, self.device)
            from forerun.backends.torch.graphs import torch_graphs

            return torch_graphs(graphs, tensors, weights, self.device)

    def _open_blueprint(self, blueprint: Blueprint, weights: str, option: str) -> GraphModel:
        if self.device is None:
            return NativeModel(blueprint, weights, self.cache_type, self.machine, option)
        from forerun.backends.triton.model import TritonModel

        with fitting(blueprint.source.name, self.device):
            return TritonModel(blueprint, weights, self.device)

    def _require_memory(
        self,
        graph: Graph,
        source: Source,
        weights: str,
        option: str,
        tensors: Tensors | None = None,
    ) -> None:
        if self.device is None:
            return require_memory(graph, source, weights, option, tensors)
        from forerun.backends.torch import device

        needed = weight_bytes(graph, source, weights, tensors)
        device.require_memory(source.name, needed, device.usable_device(self.device))


@contextmanager
def fitting(name: str, device: str) -> Iterator[None]:
    """Turns running out of memory during a load into an error with a remedy."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise MachineError(
            f"{name} ran out of memory on {device}: choose a smaller model, or --backend native "
            "with --weights int8 or int4"
        ) from None


def has_torch_extra(transformers: tuple[int, int] = (5, 17)) -> bool:
    return find_spec("torch") is not None and release(version("transformers")) >= transformers


def suits_triton(source: Source) -> bool:
    return source.graph_refusal is None and has_kernels_for(source.model_config)


def notice_native(what: str) -> None:
    log.warning(f"running on the CPU, since only the native back end runs {what}")
