"""Chooses a model's back end and device, from the options and from what the machine has."""

import os
import sys
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from forerun.backends.native.machine import Machine
from forerun.backends.placement import (
    QUANTISED,
    Placement,
    has_torch_extra,
    notice_native,
    suits_triton,
)
from forerun.backends.source import Source
from forerun.backends.triton.support import is_interpreted, obstacle_on
from forerun.common.errors import ForerunError, MachineError, log, missing_extra
from forerun.formats.quantisation import method_of

_GPU_DRIVERS = (  # NVIDIA's comes first
    [os.path.expandvars(r"%SystemRoot%\System32\nvcuda.dll")]
    if sys.platform == "win32"
    else ["/dev/nvidiactl", "/dev/kfd", "/dev/dxg"]
)


def choose_placement(
    source: Source, backend: str, device: str | None, weights: str, threads: int | None
) -> Placement:
    machine = Machine.detect(threads)
    if backend == "triton":
        return _for_triton(machine, source, device, weights)
    if source.gguf and backend == "torch":
        raise ForerunError(f"{source.name} is a GGUF file, which only the native back end runs")
    if backend == "native" or source.gguf:
        if device not in (None, "cpu"):
            what = "a GGUF file" if source.gguf else "the native back end"
            raise ForerunError(f"{what} runs on the cpu, not on {device!r:.40}")
        if backend == "auto" and device is None:
            _notice_idle_gpu("GGUF files")
        return Placement(machine, None)
    if source.module is not None:
        if device is not None or weights != "stored":
            raise ForerunError("a loaded model runs as it is: give no device and no weights")
        from forerun.backends.torch.device import device_of

        device = str(device_of(source.module))
    elif backend == "auto" and device in (None, "cpu"):
        if device is None and (feature := _native_alone(source)):
            _notice_idle_gpu(feature)
            return Placement(machine, None)
        if device is None and weights not in QUANTISED and _sees_a_gpu():
            return _at_its_best(Placement(machine, "cuda", optional=True), source)
        elif (refusal := source.graph_refusal) is None:
            if device is None and weights in QUANTISED:
                _notice_idle_gpu(f"{weights} weights")
            return Placement(machine, None)
        elif weights in QUANTISED:
            raise ForerunError(f"{refusal}, and {weights} needs that back end")
        elif not has_torch_extra():
            raise ForerunError(f"{refusal}; {missing_extra('the torch back end', 'torch')}")
        device = "cpu"
    if not has_torch_extra():
        raise missing_extra("the torch back end", "torch")
    import torch

    from forerun.backends.torch.device import usable_device

    if threads is not None:
        torch.set_num_threads(threads)
    chosen = Placement(machine, usable_device(device))
    is_free = backend == "auto" and source.module is None and weights not in QUANTISED
    return _at_its_best(chosen, source) if is_free else chosen


def _for_triton(machine: Machine, source: Source, device: str | None, weights: str) -> Placement:
    if source.gguf or weights in QUANTISED:
        notice_native("GGUF files" if source.gguf else f"{weights} weights")
        return Placement(machine, None)
    if find_spec("torch"):
        from forerun.backends.torch.device import device_of, usable_device

        if device is None and source.module is not None:
            device = str(own) if (own := device_of(source.module)).type == "cuda" else None
        device = device and usable_device(device)
    if obstacle := obstacle_on(device):
        raise MachineError(obstacle)
    chosen = Placement(machine, device or ("cpu" if is_interpreted() else "cuda"), triton=True)
    if not suits_triton(source):
        log.warning(
            f"running on the torch back end, since the Triton one lacks the architecture of "
            f"{source.name}"
        )
    return chosen.for_source(source)


def _native_alone(source: Source) -> str | None:
    """Names what the model has that neither the torch back end nor the Triton one runs."""
    if source.graph_refusal or suits_triton(source):
        return None
    if source.model_config.is_hybrid:
        return "recurrent layers"
    if any(layer.shared for layer in source.model_config.attention.values()):
        return "layers that share a KV cache"
    return "this quantised checkpoint" if method_of(source.config) else None


def _at_its_best(chosen: Placement, source: Source) -> Placement:
    fits = chosen.device != "cpu" and suits_triton(source) and not obstacle_on(chosen.device)
    return replace(chosen, triton=fits)


def _notice_idle_gpu(what: str) -> None:
    """Warns of a GPU that stays unused. Asking torch for one would add seconds to the start."""
    if any(Path(driver).exists() for driver in _GPU_DRIVERS[:1]) and find_spec("triton"):
        notice_native(what)


def _sees_a_gpu() -> bool:
    if not (any(Path(driver).exists() for driver in _GPU_DRIVERS) and find_spec("torch")):
        return False
    import torch

    if not torch.cuda.is_available():
        if torch.version.cuda and Path(_GPU_DRIVERS[0]).exists():
            log.warning("running on the CPU, since torch cannot use the GPU: check its driver")
        return False
    if not has_torch_extra():
        old = f"the GPU, with transformers {version('transformers')} where 5.17 is the least,"
        log.warning(f"running on the CPU, since {missing_extra(old, 'torch')}")
    return has_torch_extra()
