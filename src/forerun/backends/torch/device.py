"""What both GPU back ends ask of torch: a device, its memory, and copies to the host."""

import gc
from typing import Any

import torch

from forerun.backends.model import Floats
from forerun.backends.resources import available_memory
from forerun.common.errors import ForerunError, first_line

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_WORKING_BYTES = 512 << 20  # on a GPU: activations, and the cache of a short conversation

Device = str | torch.device


def usable_device(name: str | None) -> str:
    """Checks that torch can use a device. The default is a GPU, if there is one."""
    if name is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.zeros(1, device=name).cpu()
    except Exception as error:  # the kind of error depends on the device
        raise ForerunError(
            f"torch cannot use the device {name!r:.40}: {first_line(error)}"
        ) from None
    return str(name)


def device_of(module: Any) -> torch.device:
    """Returns where a transformers model takes its input. accelerate may have offloaded it."""
    embedding = module.get_input_embeddings()
    if embedding.weight.is_meta:
        hooks = (getattr(each, "_hf_hook", None) for each in (embedding, *module.modules()))
        places = (getattr(hook, "execution_device", None) for hook in hooks)
        return torch.device(next((place for place in places if place is not None), "meta"))
    return torch.device(embedding.weight.device)


def weight_of(layer: Any) -> torch.Tensor:
    """Returns a layer's weight, even if accelerate has offloaded it."""
    weight: torch.Tensor = layer.weight
    if weight.is_meta:
        from accelerate.utils import align_module_device

        with align_module_device(layer, torch.device("cpu")):
            weight = layer.weight.detach()
    return weight


def is_cuda(device: Device) -> bool:
    return torch.device(device).type == "cuda"


def lacks_bf16(device: Device) -> bool:
    """Returns whether this is a GPU that only emulates bf16, as NVIDIA's before Ampere do."""
    return is_cuda(device) and torch.cuda.get_device_capability(device) < (8, 0)


def free_memory(device: Device) -> int:
    if not is_cuda(device):
        return available_memory()
    # To the driver, what torch's allocator keeps for reuse looks used.
    kept = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + kept


def give_back_memory() -> None:
    """Frees what a load that failed has left on the GPU."""
    gc.collect()
    torch.cuda.empty_cache()


def require_memory(name: str, weight_bytes: int, device: Device) -> None:
    needed, available = weight_bytes + _WORKING_BYTES * is_cuda(device), free_memory(device)
    if needed > available:
        raise ForerunError(
            f"{name} needs {needed / 1e9:.1f} GB on {device} and {available / 1e9:.1f} GB is "
            "available: choose a smaller model, or --backend native with --weights int8 or int4"
        )


def wait_for(device: torch.device) -> None:
    """Waits for the work that is queued, so that its time is not billed to the next pass."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    elif device.type != "cpu":
        torch.accelerator.synchronize(device)


def to_host(tensor: torch.Tensor) -> Floats:
    tensor = tensor.detach().float()
    if tensor.is_cuda:  # a copy to pinned memory is several times faster
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        return host.copy_(tensor).numpy()
    return tensor.contiguous().cpu().numpy()
