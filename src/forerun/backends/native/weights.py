"""Packs a checkpoint's matrices for the kernels, straight into their final place."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.blueprint import matrix_parts
from forerun.backends.native.machine import Machine
from forerun.backends.resources import WORKING_BYTES, available_memory
from forerun.backends.source import Source
from forerun.common.errors import ForerunError
from forerun.formats.quantisation import method_of
from forerun.formats.tensors import QUANTISED_TYPES, Tensor, Tensors
from forerun.models.graph import Graph
from forerun.models.operations import Matrix

BITS = {"f32": 32, "f16": 16, "bf16": 16, "int8": 8.5, "int4": 4.5}
_SLICE_VALUES = 1 << 18  # small enough to be packed while it is still in the processor's cache

Slice = tuple[int, np.ndarray]  # the number of its first output, and a run of whole panels


@dataclass(frozen=True)
class Weights:
    """A checkpoint's tensors, with its matrices packed for one machine's kernels."""

    format: str  # that of most weights
    matrices: dict[Matrix, list[_native.Matrix]]  # one for each run of parts of the same format
    tensors: Tensors
    machine: Machine

    @property
    def bytes(self) -> int:
        return sum(run.bytes for runs in self.matrices.values() for run in runs)


def weight_bytes(graph: Graph, source: Source, weights: str, tensors: Tensors | None) -> int:
    """Returns the size of the matrices once loaded. With no tensors, it goes by the config."""
    bits, has_mxfp4 = 0.0, method_of(source.config) == "mxfp4"
    for matrix in graph.matrices:
        for name, outputs in matrix.parts:
            part = tensors and tensors.find(f"{name}.weight")
            stated = "MXFP4" if matrix.experts and has_mxfp4 else source.stored_format
            kind = _format(matrix, weights, part.format if part else stated)
            count = max(1, matrix.experts) * outputs * matrix.inputs
            bits += count * (BITS.get(kind) or QUANTISED_TYPES[kind])
    return int(bits / 8)


def require_memory(
    graph: Graph, source: Source, weights: str, option: str, tensors: Tensors | None = None
) -> None:
    """Refuses a model that would not fit in memory. Its config or GGUF header is enough."""
    config, available = source.config, available_memory()
    tensors = tensors or (source.tensors() if source.gguf else None)

    def needed(choice: str) -> int:
        return weight_bytes(graph, source, choice, tensors) + WORKING_BYTES

    if needed(weights) <= available:
        return
    choices = ("stored",) if source.is_quantised else ("bf16", "int8", "int4")
    if fitting := next((choice for choice in choices if needed(choice) <= available), None):
        remedy = f"{option} {fitting} would fit, in {needed(fitting) / 1e9:.1f} GB"
    elif source.is_quantised:
        remedy = f"choose a file of at most {max(0, available - WORKING_BYTES) / 1e9:.1f} GB"
    else:
        remedy = f"even {option} int4 needs {needed('int4') / 1e9:.1f} GB: choose a smaller model"
    raise ForerunError(
        f"{config.owner} needs {needed(weights) / 1e9:.1f} GB of memory and "
        f"{available / 1e9:.1f} GB is available: {remedy}"
    )


def pack(matrices: list[Matrix], tensors: Tensors, weights: str, machine: Machine) -> Weights:
    """Packs the matrices. The parts of one are fused as far as their formats agree."""
    runs, sizes = {}, Counter[str]()
    for matrix in matrices:  # this also checks every shape, before any allocation
        parts = [(_format(matrix, weights, p.format), p) for p in matrix_parts(matrix, tensors)]
        grouped = groupby(parts, lambda entry: entry[0])
        runs[matrix] = [(kind, [part for _, part in run]) for kind, run in grouped]
        for kind, part in () if matrix.exact else parts:
            sizes[kind if part.is_quantised or weights == "stored" else weights] += math.prod(
                part.shape
            )

    with ThreadPoolExecutor(machine.pool.size) as threads:
        try:
            tasks = {
                matrix: [threads.submit(_packed, matrix, *run, machine.kernels) for run in own]
                for matrix, own in runs.items()
            }
            results = {matrix: [task.result() for task in own] for matrix, own in tasks.items()}
            return Weights(max(sizes, key=sizes.__getitem__), results, tensors, machine)
        finally:
            threads.shutdown(cancel_futures=True)


def _format(matrix: Matrix, weights: str, stored: str) -> str:
    """Returns the format that a stored tensor is packed in. Blocks are never rounded again."""
    if matrix.exact or weights == "f32":
        return "f32"
    if weights == "stored" or stored in QUANTISED_TYPES:
        return stored
    return "int8" if weights == "int4" and matrix.sensitive else weights


def _packed(matrix: Matrix, kind: str, parts: list[Tensor], kernels: str) -> _native.Matrix:
    if matrix.experts:
        stride = matrix.outputs + -matrix.outputs % _native.GROUP  # each starts a group
        shape = matrix.experts * stride, matrix.inputs
        return filled(kernels, kind, shape, partial(_expert_slices, kind, parts[0], stride))
    outputs = sum(part.shape[matrix.transposed] for part in parts)
    return filled(kernels, kind, (outputs, matrix.inputs), partial(_slices, matrix, kind, parts))


def filled(
    kernels: str, kind: str, shape: tuple[int, int], slices: Callable[[], Iterable[Slice]]
) -> _native.Matrix:
    """Returns a matrix that holds these slices. bf16 is compressed if its values allow that."""
    for name in ("compressed_bf16", kind) if kind == "bf16" else (kind,):
        result = _native.Matrix(kernels, _native.Format[name], *shape)
        if all(result.fill(first, values) for first, values in slices()):
            break
    return result


def _slices(matrix: Matrix, kind: str, parts: list[Tensor]) -> Iterator[Slice]:
    if matrix.transposed or any(part.shape[0] % _native.PANEL for part in parts[:-1]):
        # A panel would span the whole tensor, or two of them. Only small models are like this.
        whole = [part.rows() if kind in QUANTISED_TYPES else part.floats() for part in parts]
        yield 0, whole[0].T if matrix.transposed else np.concatenate(whole)
        return
    step = max(1, _SLICE_VALUES // matrix.inputs // _native.PANEL) * _native.PANEL
    first = 0
    for part in parts:
        for start in range(0, part.shape[0], step):
            yield first + start, _values(part, kind, start, start + step)
        first += part.shape[0]


def _expert_slices(kind: str, stack: Tensor, stride: int) -> Iterator[Slice]:
    for expert in range(stack.shape[0]):
        yield expert * stride, _values(stack, kind, expert, expert + 1)[0]


def _values(tensor: Tensor, kind: str, start: int, stop: int) -> NDArray[Any]:
    """Returns some rows as they are stored, unless they are blocks that `kind` does not keep."""
    unpacks = tensor.is_quantised and kind not in QUANTISED_TYPES
    return tensor.floats(start, stop) if unpacks else tensor.rows(start, stop)
