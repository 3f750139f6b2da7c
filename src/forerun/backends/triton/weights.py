"""Copies a checkpoint's tensors to the GPU a slice at a time, so the host never holds them."""

from collections import Counter
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

import numpy as np
import torch

from forerun.backends.blueprint import matrix_parts, stored_vectors
from forerun.backends.resources import usable_cores
from forerun.backends.torch.device import DTYPE_NAMES, DTYPES
from forerun.formats.tensors import Tensor, Tensors
from forerun.models.operations import Matrix, Operation

_SLICE_VALUES = 1 << 23
_MOST_THREADS = 8
# A head that borrows the target's tables finds them here.
_LOADED: WeakValueDictionary[Hashable, torch.Tensor] = WeakValueDictionary()

_Slice = tuple[torch.Tensor, Tensor, int]  # where it goes, its tensor, and its first row in that


class Weights:
    """A checkpoint's matrices on a device, each as [outputs, inputs]."""

    def __init__(
        self, matrices: list[Matrix], tensors: Tensors, weights: str, device: torch.device
    ) -> None:
        self.tensors, self.device = tensors, device
        self.matrices: dict[Matrix, torch.Tensor] = {}
        self._vectors: dict[Operation, list[torch.Tensor]] = {}
        stored = {matrix: matrix_parts(matrix, tensors) for matrix in matrices}  # checks shapes
        slices: list[_Slice] = []
        new, sizes = dict[Hashable, torch.Tensor](), Counter[torch.dtype]()
        for matrix, parts in stored.items():
            dtype = _dtype(matrix, weights, parts)
            key = *parts, matrix.transposed, dtype, device
            if (held := _LOADED.get(key, new.get(key))) is None:
                shape = matrix.outputs, matrix.inputs
                held = new[key] = torch.empty(shape, dtype=dtype, device=device)
                slices += _slices(held, matrix, parts)
            self.matrices[matrix] = held
            sizes[dtype] += 0 if matrix.exact else held.numel()
        self.dtype = sizes.most_common(1)[0][0]  # that of most weights, and of the KV cache
        self.format = DTYPE_NAMES[self.dtype]
        self.bytes = sum(held.nbytes for held in self.matrices.values())
        with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as threads:
            list(threads.map(_copy, slices))
        _LOADED.update(new)

    def vectors(self, operation: Operation) -> list[torch.Tensor]:
        """Returns the vectors that an operation's kernel takes, in f32."""
        if operation not in self._vectors:
            own = operation.vectors(stored_vectors(operation, self.tensors))
            self._vectors[operation] = [torch.tensor(each, device=self.device) for each in own]
        return self._vectors[operation]


def _dtype(matrix: Matrix, weights: str, parts: list[Tensor]) -> torch.dtype:
    if weights != "stored" and not matrix.exact:
        return DTYPES[weights]
    first, *others = {part.format for part in parts}
    # A head may borrow a GGUF target's blocks.
    return torch.float32 if matrix.exact or others else DTYPES.get(first, torch.bfloat16)


def _slices(held: torch.Tensor, matrix: Matrix, parts: list[Tensor]) -> Iterator[_Slice]:
    for place, part in zip(held.split([n for _, n in matrix.parts]), parts, strict=True):
        place, step = place.T if matrix.transposed else place, -(-_SLICE_VALUES // part.shape[1])
        yield from ((place[at : at + step], part, at) for at in range(0, part.shape[0], step))


def _copy(entry: _Slice) -> None:
    place, tensor, start = entry
    if place.is_meta:
        return
    rows = (tensor.floats if tensor.is_quantised else tensor.rows)(start, start + len(place))
    values = torch.from_numpy(np.require(rows, requirements="W"))
    with torch.inference_mode(place.is_inference()):  # as on the thread that made it
        place.copy_(values.view(torch.bfloat16) if tensor.dtype == "BF16" else values)
