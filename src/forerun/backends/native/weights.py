"""Packs a checkpoint's matrices for the kernels, straight into their final place."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.native.machine import Machine, available_memory
from forerun.common.errors import ForerunError
from forerun.formats.config import Config
from forerun.formats.tensors import Tensor, Tensors
from forerun.models.graph import Graph
from forerun.models.operations import Matrix

_BITS = {"f32": 32, "f16": 16, "bf16": 16, "int8": 8.5, "int4": 4.5}
_STORED = {"float16": "f16", "bfloat16": "bf16"}
_WORKING_BYTES = 300 << 20  # scratch space, and the cache of a short conversation
_SLICE_VALUES = 1 << 18  # small enough to be packed while it is still in the processor's cache


@dataclass(frozen=True)
class Weights:
    """A checkpoint's tensors, with its matrices packed for one machine's kernels."""

    format: str
    matrices: dict[Matrix, _native.Matrix]
    tensors: Tensors
    machine: Machine


def require_memory(graph: Graph, config: Config, weights: str, option: str) -> None:
    """Refuses a model that would not fit in memory, from its config alone."""
    stored = _STORED.get(str(config.get("dtype", config.get("torch_dtype"))), "f32")

    def needed(choice: str) -> float:
        bits = sum(m.outputs * m.inputs * _BITS[_format(m, choice, stored)] for m in graph.matrices)
        return bits / 8 + _WORKING_BYTES

    available = available_memory()
    if needed(weights) > available:
        fitting = next((c for c in ("bf16", "int8", "int4") if needed(c) <= available), None)
        remedy = (
            f"{option} {fitting} would fit, in {needed(fitting) / 1e9:.1f} GB"
            if fitting
            else f"even {option} int4 needs {needed('int4') / 1e9:.1f} GB: choose a smaller model"
        )
        raise ForerunError(
            f"{config.owner} needs {needed(weights) / 1e9:.1f} GB of memory and "
            f"{available / 1e9:.1f} GB is available: {remedy}"
        )


def pack(matrices: list[Matrix], tensors: Tensors, weights: str, machine: Machine) -> Weights:
    # This also checks every shape, before any allocation.
    formats = {part.format for m in matrices for part in _parts(m, tensors) if not m.exact}
    if weights == "stored":  # the narrowest format that holds all the matrices exactly
        weights = formats.pop() if len(formats) == 1 else "f32"

    def packed(matrix: Matrix, parts: list[Tensor]) -> _native.Matrix:
        plain = _format(matrix, weights)
        for name in ("compressed_bf16", plain) if plain == "bf16" else (plain,):
            kind = _native.Format[name]
            result = _native.Matrix(machine.kernels, kind, matrix.outputs, matrix.inputs)
            if all(result.fill(first, values) for first, values in _slices(matrix, parts)):
                break
        return result

    with ThreadPoolExecutor(machine.pool.size) as threads:
        try:
            tasks = {m: threads.submit(packed, m, _parts(m, tensors)) for m in matrices}
            results = {matrix: task.result() for matrix, task in tasks.items()}
            return Weights(weights, results, tensors, machine)
        finally:
            threads.shutdown(cancel_futures=True)


def _format(matrix: Matrix, weights: str, stored: str = "f32") -> str:
    if matrix.exact:
        return "f32"
    if weights == "int4" and matrix.sensitive:
        return "int8"
    return stored if weights == "stored" else weights


def _parts(matrix: Matrix, tensors: Tensors) -> list[Tensor]:
    step = -1 if matrix.transposed else 1
    return [tensors.get(f"{name}.weight", *(n, matrix.inputs)[::step]) for name, n in matrix.parts]


def _slices(matrix: Matrix, parts: list[Tensor]) -> Iterator[tuple[int, NDArray[Any]]]:
    """Yields runs of whole panels, each with the number of its first output."""
    if matrix.transposed or any(outputs % _native.PANEL for _, outputs in matrix.parts[:-1]):
        # A panel would span the whole tensor, or two of them. Only small models are like this.
        whole = [part.floats().T if matrix.transposed else part.floats() for part in parts]
        yield 0, whole[0] if len(whole) == 1 else np.concatenate(whole)
        return
    step = max(1, _SLICE_VALUES // matrix.inputs // _native.PANEL) * _native.PANEL
    first = 0
    for part in parts:
        for start in range(0, part.shape[0], step):
            yield first + start, part.rows(start, start + step)
        first += part.shape[0]
