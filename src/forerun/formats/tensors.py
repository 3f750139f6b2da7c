"""Reads tensors a slice at a time, so that loading never holds a second copy.

The safetensors library checks its own files. Its numpy interface has no bf16, so we read the bytes.
"""

import json
import math
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize, quant_shape_to_byte_shape
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from forerun import _native
from forerun.common.errors import ForerunError, first_line, log

FLOAT_TYPES = ("F32", "F16", "BF16")
# GGUF's types of block that the kernels have, with their bits per weight.
QUANTISED_TYPES = {
    kind.name: 8 * block_bytes / length
    for kind, (length, block_bytes) in GGML_QUANT_SIZES.items()
    if kind.name in _native.Format.__members__
}

_NUMPY_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8", "I32": "<i4"}
_TORCH_TYPES = {
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "int64": "I64",
    "int32": "I32",
}
# Older checkpoints store these buffers, which are not weights.
_BUFFERS = re.compile(r"(inv_freq|\.attn\.(masked_)?bias)$")
MEDUSA_TENSOR = re.compile(r"^medusa_heads?\.")
MTP_TENSOR = re.compile(r"^(model\.)?mtp\.")
_WRAPPER = re.compile(r"^(model\.)?language_model\.(model\.)?")
_RUN_VALUES = 1 << 17
T = TypeVar("T")


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    read: Callable[[int, int], NDArray[Any]]  # reads the rows from `start` up to `stop`

    @property
    def format(self) -> str:
        return self.dtype if self.is_quantised else self.dtype.lower()

    @property
    def is_quantised(self) -> bool:
        return self.dtype in QUANTISED_TYPES

    def rows(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Returns a slice of the first axis, as stored: bf16 as uint16, and blocks as bytes."""
        return self.read(start, self.shape[0] if stop is None else min(stop, self.shape[0]))

    def floats(self, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        return self.widened(self.rows(start, stop))

    def picker(self) -> Callable[[Sequence[int]], NDArray[Any]]:
        """Returns a function that gives any rows as stored. Those in a file stay there."""
        if isinstance(self.read, _FileRows):
            return _OpenRows(self.read)
        rows = self.rows()
        return lambda indices: rows[list(indices)]

    def widened(self, values: NDArray[Any]) -> NDArray[np.float32]:
        """Turns stored rows into f32."""
        if self.is_quantised:
            with np.errstate(all="ignore"):
                return np.asarray(dequantize(values, GGMLQuantizationType[self.dtype]), np.float32)
        if self.dtype == "BF16":
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32, copy=False)


def tensor_from_array(values: NDArray[np.float32]) -> Tensor:
    return Tensor("F32", values.shape, lambda start, stop: values[start:stop])


def row_runs(tensor: Tensor) -> list[tuple[int, int]]:
    """Cuts a tensor's first axis into runs that are small enough for the processor's cache."""
    step = max(1, _RUN_VALUES // max(1, math.prod(tensor.shape[1:])))
    return [(start, start + step) for start in range(0, tensor.shape[0], step)]


def same_values(a: Tensor, b: Tensor) -> bool:
    if a is b or a.shape != b.shape:
        return a is b
    read = Tensor.rows if a.dtype == b.dtype else Tensor.floats
    return all(read(a, *run).tobytes() == read(b, *run).tobytes() for run in row_runs(a))


def tensor_from_torch(tensor: Any) -> Tensor:
    import torch

    def read(start: int, stop: int) -> NDArray[Any]:
        part = tensor.detach()[start:stop].cpu()
        values = np.asarray(part.view(torch.uint16) if part.dtype == torch.bfloat16 else part)
        return np.require(values, requirements="A")  # a mapped file's tensors may be unaligned

    name = str(tensor.dtype).removeprefix("torch.")
    return Tensor(_TORCH_TYPES.get(name, name), tuple(tensor.shape), read)


class Tensors:
    def __init__(self, owner: str, tensors: Mapping[str, Tensor]) -> None:
        self.owner = owner
        self.by_name = tensors

    @classmethod
    def read(cls, owner: str, paths: Iterable[Path]) -> "Tensors":
        return cls(owner, {name: t for path in paths for name, t in _index(path).items()})

    def find(self, name: str) -> Tensor | None:
        """Returns the tensor, or None. A model saved with no output layer has no name prefix."""
        return self.by_name.get(name) or self.by_name.get(name.partition(".")[2])

    def unused(self, names: Iterable[str]) -> list[str]:
        """Returns the names of the stored tensors that none of `names` refers to."""
        used = {form for name in names for form in (name, name.partition(".")[2])}
        return [name for name in self.by_name if name not in used]

    def get(self, name: str, *shape: int) -> Tensor:
        tensor = self.find(name)
        if tensor is None:
            raise ForerunError(f"{self.owner} lacks the tensor {name} that its config calls for")
        if tensor.dtype not in FLOAT_TYPES and not (tensor.is_quantised and len(shape) >= 2):
            raise ForerunError(
                f"{self.owner} stores {name} as {tensor.dtype}: use an f32, f16 or bf16 checkpoint"
            )
        if tensor.shape != shape:
            raise ForerunError(
                f"{self.owner} has {name} of shape {list(tensor.shape)}, "
                f"but its config calls for {list(shape)}"
            )
        return tensor


def text_model(by_name: Mapping[str, T]) -> Mapping[str, T]:
    """Picks a multimodal model's text model out, under the names that it would have alone."""
    by_name = {MTP_TENSOR.sub("mtp.", name): x for name, x in by_name.items()}
    if not any("language_model." in name for name in by_name):
        return by_name
    own = {
        name: x for name, x in by_name.items() if re.search("language_model|^lm_head|^mtp", name)
    }
    return {
        _WRAPPER.sub(r"model.", n).replace("model.lm_head", "lm_head"): x for n, x in own.items()
    }


def notice_unused(owner: str, names: Iterable[str]) -> None:
    """Warns of unused tensors, which suggest that the config does not describe the weights."""
    expected = _BUFFERS, MEDUSA_TENSOR, MTP_TENSOR
    if unused := sorted(n for n in names if not any(each.search(n) for each in expected)):
        more = f" and {len(unused) - 3} more" if unused[3:] else ""
        log.warning(
            f"{owner} has tensors that its config does not use ({', '.join(unused[:3]):.300}"
            f"{more}): if the text is wrong, check model_type and the sizes in its config.json"
        )


def stored_tensor(path: Path, offset: int, dtype: str, shape: tuple[int, ...]) -> Tensor:
    is_blocks = dtype in QUANTISED_TYPES
    stored = quant_shape_to_byte_shape(shape, GGMLQuantizationType[dtype]) if is_blocks else shape
    return Tensor(dtype, shape, _FileRows(path, offset, _NUMPY_TYPES.get(dtype, "u1"), stored))


@dataclass(frozen=True)
class _FileRows:
    path: Path
    offset: int
    numpy_type: str
    shape: tuple[int, ...]

    def __call__(self, start: int, stop: int) -> NDArray[Any]:
        values = np.empty((stop - start, *self.shape[1:]), self.numpy_type)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + start * math.prod(self.shape[1:]) * values.itemsize)
                whole = file.readinto(values.data) == values.nbytes
        except OSError as error:
            raise ForerunError(f"cannot read {self.path}: {error.strerror}") from None
        if not whole:
            raise ForerunError(f"{self.path} was cut short while it was being read")
        return values


class _OpenRows:
    """Keeps the file open, so it may be deleted or replaced. If it is overwritten, a mapping would
    give wrong rows or end the process."""

    def __init__(self, rows: _FileRows) -> None:
        try:
            self._rows, self._file = rows, rows.path.open("rb", buffering=0)
        except OSError as error:
            raise ForerunError(f"cannot read {rows.path}: {error.strerror}") from None
        weakref.finalize(self, self._file.close)
        self._seeking = threading.Lock()
        self._opened = self._version()

    def __call__(self, indices: Sequence[int]) -> NDArray[Any]:
        rows = self._rows
        size = math.prod(rows.shape[1:]) * np.dtype(rows.numpy_type).itemsize
        data = b"".join(self._read(size, rows.offset + at * size) for at in indices)
        if self._version() != self._opened:
            raise ForerunError(f"{rows.path} has changed since it was loaded: load it again")
        return np.frombuffer(bytearray(data), rows.numpy_type).reshape(-1, *rows.shape[1:])

    def _read(self, size: int, offset: int) -> bytes:
        if sys.platform == "win32":
            with self._seeking:
                self._file.seek(offset)
                return self._file.read(size)
        else:  # a forked child shares the file's position, and not the lock
            return os.pread(self._file.fileno(), size, offset)

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


def _index(path: Path) -> dict[str, Tensor]:
    def tensor(entry: dict[str, Any]) -> Tensor:
        offset = 8 + size + entry["data_offsets"][0]
        return stored_tensor(path, offset, entry["dtype"], tuple(entry["shape"]))

    try:
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
        return {name: tensor(entry) for name, entry in header.items() if name != "__metadata__"}
    except (SafetensorError, OSError, ValueError, TypeError) as error:
        raise ForerunError(
            f"{path} is truncated or damaged ({first_line(error)}): download it again"
        ) from None
