"""Gives the many forms in which experts are stored one form, without reading any weights.

A layer then has gate_proj, up_proj and down_proj, each with a weight [expert, output, input], and
perhaps a bias that lists all experts' in a row.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.formats.tensors import Tensor

# Granite's files, and its router in a loaded model.
_RENAMED = {
    "block_sparse_moe.input_linear.weight": "block_sparse_moe.experts.gate_up_proj",
    "block_sparse_moe.output_linear.weight": "block_sparse_moe.experts.down_proj",
    "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
}
_OLD_NAME = re.compile(f"({'|'.join(map(re.escape, _RENAMED))})$")
_SINGLE = re.compile(r"(.*\.experts)\.(\d{1,4})\.(\w+)\.weight")
_NUMBERED = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}  # as LFM2 has them
_STACKED = re.compile(r"(.*\.experts)\.(gate_up|gate|up|down)_proj(\.weight|[._]bias)?")


def stacked_experts(stored: Mapping[str, Tensor], interleaved: bool) -> dict[str, Tensor]:
    """Returns the tensors. Those that fit no form are refused later, when they are needed."""
    tensors, singles = {}, defaultdict[str, dict[int, Tensor]](dict)
    for name, tensor in stored.items():
        name = _OLD_NAME.sub(lambda found: _RENAMED[found[0]], name)
        if found := _SINGLE.fullmatch(name):
            singles[f"{found[1]}.{_NUMBERED.get(found[3], found[3])}.weight"][int(found[2])] = (
                tensor
            )
        elif found := _STACKED.fullmatch(name):
            kind = "bias" if name.endswith("bias") else "weight"
            for part, own in _parts(tensor, found[2], kind, interleaved).items():
                tensors[f"{found[1]}.{part}_proj.{kind}"] = own
        else:
            tensors[name] = tensor
    for name, experts in singles.items():
        ordered = [experts[index] for index in range(len(experts)) if index in experts]
        if len(ordered) == len(experts) and len({each.shape for each in ordered}) == 1:
            tensors[name] = _stack(ordered)
    return tensors


def _parts(tensor: Tensor, part: str, kind: str, interleaved: bool) -> dict[str, Tensor]:
    if len(tensor.shape) != (2 if kind == "bias" else 3):
        return {part: tensor}
    if interleaved and kind == "weight" and not tensor.is_quantised:
        tensor = _transposed(tensor)
    parts, half = {part: tensor}, tensor.shape[1] // 2
    if part == "gate_up":
        halves = slice(half), slice(half, None)
        gate, up = (slice(0, None, 2), slice(1, None, 2)) if interleaved else halves
        parts = {"gate": _outputs(tensor, gate), "up": _outputs(tensor, up)}
    return {name: _flat(own) for name, own in parts.items()} if kind == "bias" else parts


def _stack(experts: list[Tensor]) -> Tensor:
    alike = len({each.dtype for each in experts}) == 1
    values = Tensor.rows if alike else Tensor.floats

    def read(start: int, stop: int) -> NDArray[Any]:
        return np.stack([values(each) for each in experts[start:stop]])

    return Tensor(experts[0].dtype if alike else "F32", (len(experts), *experts[0].shape), read)


def _transposed(tensor: Tensor) -> Tensor:
    count, inputs, outputs = tensor.shape
    return Tensor(
        tensor.dtype, (count, outputs, inputs), lambda a, b: tensor.read(a, b).swapaxes(1, 2)
    )


def _outputs(tensor: Tensor, chosen: slice) -> Tensor:
    shape = tensor.shape[0], len(range(tensor.shape[1])[chosen]), *tensor.shape[2:]
    return Tensor(
        tensor.dtype, shape, lambda a, b: np.ascontiguousarray(tensor.read(a, b)[:, chosen])
    )


def _flat(tensor: Tensor) -> Tensor:
    return Tensor(tensor.dtype, (math.prod(tensor.shape),), lambda a, b: tensor.rows().ravel()[a:b])
