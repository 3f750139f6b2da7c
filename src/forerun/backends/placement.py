"""Chooses a model's back end and device. torch is imported only if it is going to be used."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from forerun.backends.blueprint import Blueprint
from forerun.backends.model import Model
from forerun.backends.native.machine import Machine
from forerun.backends.native.model import NativeModel, native_graphs
from forerun.backends.native.weights import require_memory
from forerun.backends.resources import available_memory
from forerun.backends.source import Source
from forerun.common.errors import ForerunError, MachineError, is_out_of_memory, log, missing_extra
from forerun.formats.config import UnsupportedModelError
from forerun.formats.tensors import Tensors
from forerun.models.decoder import decoder_graph
from forerun.models.describe import describe
from forerun.models.graph import Graph

BACKENDS = ("auto", "native", "torch")
CACHE_TYPES = ("auto", "f16", "f32", "int8")
QUANTISED = ("int8", "int4")

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


@dataclass(frozen=True)
class Placement:
    machine: Machine
    device: str | None  # torch's; None is the native back end
    optional: bool = False  # `auto` chose this GPU, so the CPU will do if it fails
    cache_type: str = "auto"

    @classmethod
    def choose(
        cls, source: Source, backend: str, device: str | None, weights: str, threads: int | None
    ) -> "Placement":
        machine = Machine.detect(threads)
        if source.gguf and backend == "torch":
            raise ForerunError(f"{source.name} is a GGUF file, which only the native back end runs")
        if backend == "native" or source.gguf:
            if device not in (None, "cpu"):
                what = "a GGUF file" if source.gguf else "the native back end"
                raise ForerunError(f"{what} runs on the cpu, not on {device!r:.40}")
            return cls(machine, None)
        if source.module is not None:
            if device is not None or weights != "stored":
                raise ForerunError("a loaded model runs as it is: give no device and no weights")
            device = str(source.module.device)
        elif backend == "auto" and device in (None, "cpu"):
            if device is None and weights not in QUANTISED and _sees_a_gpu():
                return cls(machine, "cuda", optional=True)
            elif (refusal := _native_refusal(source)) is None:
                return cls(machine, None)
            elif weights in QUANTISED:
                raise ForerunError(f"{refusal}, and {weights} needs that back end")
            elif not has_torch_extra():
                raise ForerunError(f"{refusal}; {missing_extra('the torch back end', 'torch')}")
            device = "cpu"
        if not has_torch_extra():
            raise missing_extra("the torch back end", "torch")
        import torch

        from forerun.backends.torch.loading import usable_device

        if threads is not None:
            torch.set_num_threads(threads)
        return cls(machine, usable_device(device))

    def with_cache(self, cache_type: str) -> "Placement":
        if cache_type != "auto" and self.device is not None:
            raise ForerunError(
                "the torch back end's KV cache has the weights' type: leave cache_type out, or "
                "give --backend native"
            )
        return replace(self, cache_type=cache_type)

    def for_draft(
        self, weights: str | None, source: Source | None = None
    ) -> tuple["Placement", str]:
        """Returns a drafter's placement and weights. On a CPU, None means native int8."""
        own = replace(self, cache_type="auto")
        if source and source.gguf:
            return replace(own, device=None), weights or (
                "stored" if source.is_quantised else "int8"
            )
        native = source is None or _native_refusal(source) is None
        weights = weights or ("int8" if self.device in (None, "cpu") and native else "stored")
        if weights in QUANTISED:
            return replace(own, device=None), weights
        if not native and self.device is None and has_torch_extra():
            return replace(own, device="cpu"), weights
        return own, weights

    def free_memory(self) -> int:
        """Returns the bytes that are free on the device that will hold the KV cache."""
        if self.device and self.device.startswith("cuda"):
            import torch

            return torch.cuda.mem_get_info(self.device)[0]
        return available_memory()

    def check(self, source: Source, weights: str, option: str) -> None:
        """Refuses a model by its config alone, before any large download."""
        if self.device is None:
            require_memory(decoder_graph(describe(source.config)), source, weights, option)
            if source.module is not None:
                from forerun.backends.torch.hazards import hazard_in

                if hazard := hazard_in(source.module):
                    raise ForerunError(
                        f"{source.name} has {hazard}, and the native back end would copy only its "
                        "weights: leave backend out"
                    )
        elif source.module is None:
            from forerun.backends.torch.loading import check_module, usable_device

            check_module(source, weights, usable_device(self.device), option)

    def open(self, source: Source, weights: str, option: str) -> Model:
        """Loads the model. `option` names the flag for its weights, in error messages."""
        if self.device is None:
            require_memory(decoder_graph(describe(source.config)), source, weights, option)
            return NativeModel(Blueprint.of(source), weights, self.cache_type, self.machine, option)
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

    def open_graphs(self, graphs: list[Graph], tensors: Tensors, weights: str) -> list[Model]:
        if self.device is None:
            return native_graphs(graphs, tensors, weights, self.machine)
        from forerun.backends.torch.graphs import torch_graphs

        with fitting(tensors.owner, self.device):
            return torch_graphs(graphs, tensors, weights, self.device)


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


def has_torch_extra() -> bool:
    release = [int(part) for part in version("transformers").split(".")[:2]]
    return find_spec("torch") is not None and release >= [5, 27]


def _native_refusal(source: Source) -> str | None:
    try:
        describe(source.config)
    except UnsupportedModelError as error:
        return str(error)
    return None


def _sees_a_gpu() -> bool:
    if not (any(Path(driver).exists() for driver in _GPU_DRIVERS) and find_spec("torch")):
        return False
    import torch

    if not torch.cuda.is_available():
        if torch.version.cuda and Path(_GPU_DRIVERS[0]).exists():
            log.warning("running on the CPU, since torch cannot use the GPU: check its driver")
        return False
    if not has_torch_extra():
        old = f"the GPU, with transformers {version('transformers')} where 5.27 is the least,"
        log.warning(f"running on the CPU, since {missing_extra(old, 'torch')}")
    return has_torch_extra()
