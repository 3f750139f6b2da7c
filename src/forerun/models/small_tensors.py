"""Gives the small tensors that are stored in odd forms the one that graphs read: a module's weight,
which is a vector unless it belongs to a matmul."""

import math
import re
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from forerun.formats.tensors import FLOAT_TYPES, Tensor

_BARE = re.compile(r"\.(dt_bias|expert_bias|layer_scalar|router\.(per_expert_)?scale)$")
_CONVOLUTION = re.compile(r"\.(linear_attn\.conv1d|conv\.conv)\.weight$")
_Floats = NDArray[np.float32]


def as_weights(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    tensors = {}
    for name, tensor in stored.items():
        flat = (math.prod(tensor.shape),)
        if name.endswith(".A_log"):  # a GGUF file has the rate itself
            name = name.removesuffix("A_log") + "decay_rate.weight"
            tensor = changed(tensor, tensor.shape, lambda log: -np.exp(log))
        elif _BARE.search(name):
            name += ".weight"
        elif _CONVOLUTION.search(name):
            tensor = changed(tensor, flat)
        elif name.endswith(".shared_expert_gate.weight"):  # a GGUF file drops the axis of size 1
            tensor = changed(tensor, (1, *flat))
        tensors[name] = tensor
    return tensors


def changed(
    tensor: Tensor, shape: tuple[int, ...], change: Callable[[_Floats], _Floats] = np.asarray
) -> Tensor:
    """Returns other values or another shape, in f32. Other types are refused later."""
    if tensor.dtype not in FLOAT_TYPES and not tensor.is_quantised:
        return tensor
    return Tensor("F32", shape, lambda a, b: change(tensor.floats()).reshape(shape)[a:b])
