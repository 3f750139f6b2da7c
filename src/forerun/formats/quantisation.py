"""Reads the quantised safetensors checkpoints that we run: FP8, and gpt-oss's MXFP4."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, quantize
from numpy.typing import NDArray

from forerun.common.errors import ForerunError
from forerun.formats.config import Config, UnsupportedModelError
from forerun.formats.tensors import FLOAT_TYPES, Tensor

_SUFFIX = re.compile(
    r"(?i)[-_.](fp[48]|nvfp4|mxfp\d|awq|gptq|bnb|unsloth-bnb|int[48]|[48]bit|w\da\d+|quantized)\b.*"
)
_FP8_SCALES = ("_scale_inv", "_scale")  # despite the name, both multiply
_NOT_OF_WEIGHTS = (".activation_scale", ".input_scale", ".input_scale_ub", ".k_scale", ".v_scale")


def method_of(config: Config) -> str | None:
    """Returns "fp8" for each way of storing that, or else the config's own word."""
    if not (settings := config.get("quantization_config")):
        return None
    if not isinstance(settings, dict):
        config.invalid("quantization_config", "an object")
    method = str(settings.get("quant_method"))
    floats = method == "compressed-tensors" and settings.get("format") == "float-quantized"
    is_fp8 = method == "fbgemm_fp8" or (floats and not settings.get("transform_config"))
    return "fp8" if is_fp8 else method


def require_readable(config: Config) -> None:
    method = method_of(config)
    if method not in (None, "fp8") and (method, config.get("model_type")) != ("mxfp4", "gpt_oss"):
        raise UnsupportedModelError(
            f"{config.owner} is quantised ({method!r:.40}), which the native back end does not "
            f"read: use {original_of(config.owner)}, or a GGUF file of it"
        )


def original_of(name: str) -> str:
    """Names the model that a quantised one was made from, as far as its own name tells."""
    own = name.rstrip("/").rpartition("/")[2]
    bare = _SUFFIX.sub("", own)
    return f"its unquantised original, {bare}" if bare != own else "its unquantised original"


def readable(config: Config, stored: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Joins quantised weights to their scales. FP8 becomes bf16, and MXFP4 gets GGUF's blocks."""
    if method_of(config) is None:
        return stored
    tensors = {name: each for name, each in stored.items() if not name.endswith(_NOT_OF_WEIGHTS)}
    block = config.get("quantization_config").get("weight_block_size") or [128, 128]
    for name, tensor in stored.items():
        whole = name.removesuffix("_blocks")
        if whole != name and f"{whole}_scales" in tensors:
            found = _mxfp4(tensors.pop(name), tensors.pop(f"{whole}_scales"))
        elif tensor.dtype == "F8_E4M3":
            key = next((name + end for end in _FP8_SCALES if name + end in tensors), "")
            found = _fp8(tensor, tensors.pop(key), block) if key else None
        else:
            continue
        if found is None:
            raise ForerunError(
                f"{config.owner} has no scales that fit {name:.100}: "
                f"use {original_of(config.owner)}"
            )
        tensors[whole] = found
    return tensors


def _e4m3_values() -> NDArray[np.float32]:
    exponent, fraction = np.divmod(np.arange(128), 8)
    values = np.where(exponent, 8 + fraction, 2 * fraction) * 2.0 ** (exponent - 10)
    values[-1] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)


_E4M3 = _e4m3_values()


def _fp8(weight: Tensor, scale: Tensor, block: Any) -> Tensor | None:
    """A scale is for the whole matrix, for one output, or for a block of outputs by inputs."""
    counts = (*scale.shape, 1, 1)[:2]
    if len(weight.shape) != 2 or len(scale.shape) > 2 or scale.dtype not in FLOAT_TYPES:
        return None
    if not (isinstance(block, list) and [type(n) is int and n > 0 for n in block] == [True] * 2):
        return None
    spans = [
        {-(-size // own): own, size: 1, 1: size}.get(count, 0)
        for size, count, own in zip(weight.shape, counts, block, strict=True)
    ]
    if not all(spans):
        return None
    scales = Tensor(scale.dtype, counts, scale.read).floats().reshape(counts)

    def read(start: int, stop: int) -> NDArray[Any]:
        factors = scales[np.arange(start, stop) // spans[0]].repeat(spans[1], axis=1)
        values = _E4M3[weight.read(start, stop)] * factors[:, : weight.shape[1]]
        return np.asarray(quantize(values, GGMLQuantizationType.BF16)).view(np.uint16)

    return Tensor("BF16", weight.shape, read)


def _mxfp4(blocks: Tensor, scales: Tensor) -> Tensor | None:
    """Here a byte holds two neighbouring weights. In GGUF, byte j holds weights j and j + 16."""
    if {blocks.dtype, scales.dtype} != {"U8"} or blocks.shape != (*scales.shape, 16):
        return None
    if len(scales.shape) != 3:
        return None

    def read(start: int, stop: int) -> NDArray[Any]:
        halves, low = blocks.read(start, stop).view("<u8"), np.uint64(0x0F0F0F0F0F0F0F0F)
        first, second = halves[..., :1], halves[..., 1:]
        even = (first & low | (second & low) << 4).view(np.uint8)
        odd = (first >> 4 & low | second & ~low).view(np.uint8)
        levels = (odd.astype("<u2") << 8 | even).view(np.uint8)
        joined = np.concatenate([scales.read(start, stop)[..., None], levels], axis=-1)
        return joined.reshape(*joined.shape[:2], -1)

    return Tensor("MXFP4", (*scales.shape[:2], 32 * scales.shape[2]), read)
