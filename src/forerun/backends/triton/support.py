"""Says whether the Triton back end can run a model or use a device. It compiles nothing."""

import os
from importlib import import_module
from importlib.util import find_spec

from forerun.common.errors import missing_extra
from forerun.models.config import ModelConfig


def is_interpreted() -> bool:
    """Triton's interpreter runs the kernels on a CPU, for tests."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def has_kernels_for(config: ModelConfig) -> bool:
    """Returns whether every operation of the model has a kernel.

    There is none for experts, sinks, recurrent layers, Gemma 4's own parts, or a RoPE that is
    partial or scales the queries.
    """
    ropes = (layer.ropes[0] for layer in config.attention.values() if layer.ropes)
    return not (
        config.names.sinks
        or config.names.layer_scale
        or config.is_hybrid
        or any(layer.gated for layer in config.attention.values())
        or any(layer.experts for layer in config.layers)
        or any(rope.unturned or rope.growth for rope in ropes)
    )


def obstacle_on(device: str | None) -> str | None:
    """Returns why the back end cannot run on this device, or on the default one."""
    if not (find_spec("torch") and find_spec("triton")) or _triton_release() < (3, 6):
        return str(missing_extra("the Triton back end", "gpu"))
    import torch

    if is_interpreted():
        return None if device in (None, "cpu") else "Triton's interpreter runs on the cpu"
    if not (str(device or "cuda").startswith("cuda") and torch.version.cuda):
        return "the Triton back end needs an NVIDIA GPU, and a torch that is built for CUDA"
    if not torch.cuda.is_available():
        return "the Triton back end needs an NVIDIA GPU, and torch finds none: check its driver"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "the Triton back end needs a GPU of NVIDIA's Ampere generation or later"
    return None


def _triton_release() -> tuple[int, ...]:
    """Asks the module, since its distribution has several names."""
    return release(getattr(import_module("triton"), "__version__", "0.0"))


def release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2])
