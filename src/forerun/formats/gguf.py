"""Reads a GGUF file's metadata and tensor table, and its tensors a slice at a time.

The gguf package's reader takes seconds on a large vocabulary and trusts every count, so only its
tables of types are used here.
"""

import contextlib
import math
import mmap
import os
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType, LlamaFileType

from forerun.common.errors import ForerunError
from forerun.formats.tensors import Tensor, stored_tensor

# Gemma 4 has 776,000 strings in 16 MB of metadata. No model has a tenth of these keys or tensors.
MAX_STRINGS = 1_500_000
MAX_METADATA_BYTES = 128 << 20
MAX_ENTRIES = 20_000
MAX_PARTS = 999

PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf", re.IGNORECASE)
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_NOT_MODELS = {
    "mmproj": "a vision projector",
    "projector": "a vision projector",
    "clip": "a vision projector",
    "adapter": "a LoRA adapter",
    "imatrix": "an importance matrix",
}


@dataclass(frozen=True)
class Gguf:
    """A GGUF model, of one file or several."""

    name: str
    paths: tuple[Path, ...]
    metadata: Mapping[str, Any]  # arrays of numbers are numpy's, and arrays of strings are lists
    tensors: Mapping[str, Tensor]  # with shapes in numpy's order, so a matrix is [output, input]

    @classmethod
    def read(cls, name: str, path: Path, skim: bool = False) -> "Gguf":
        """Reads a file, or the first part of a split file and the parts that lie beside it.

        Skimming is quicker, and leaves an array's strings empty unless they are `sampled`.
        """
        metadata, tensors = _read_part(path, skim)
        for key in ("general.type", "general.architecture"):
            if isinstance(kind := metadata.get(key), str) and kind in _NOT_MODELS:
                raise ForerunError(
                    f"{name} is {_NOT_MODELS[kind]}, not a model: give the model's own GGUF file"
                )
        paths = _parts(path, metadata)
        for number, other in enumerate(paths[1:], 1):
            own, more = _read_part(other)
            if _whole(own, "split.no", 0) != number or more.keys() & tensors.keys():
                raise ForerunError(f"{other} is not part {number + 1} of {name}: download it again")
            tensors |= more
            if len(tensors) > MAX_ENTRIES:
                raise ForerunError(f"{name} has more than {MAX_ENTRIES:,} tensors")
        if paths[1:] and _whole(metadata, "split.tensors.count", len(tensors)) != len(tensors):
            raise ForerunError(f"the parts of {name} do not belong together: download them again")
        return cls(name, paths, metadata, tensors)

    @property
    def recipe(self) -> str | None:
        """The name of the file's mix of weight types, such as Q4_K_M, if it states a known one."""
        names = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
        return names.get(_whole(self.metadata, "general.file_type", -1)) or None


def sampled(count: int) -> range:
    """Returns the indices that skimming reads, in an array of `count` strings."""
    return range(0, count, 1 if count <= 4096 else 61)


def peek_architecture(path: Path) -> str | None:
    """Returns a file's architecture if that is among its first keys, as it usually is."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        pattern = rb"\x14\0{7}general\.architecture\x08\0{3}(.)\0{7}"
        if found := re.search(pattern, start := file.read(4096), re.DOTALL):
            return start[found.end() :][: ord(found[1])].decode("utf-8", "replace")
    return None


def _whole(metadata: Mapping[str, Any], key: str, default: int) -> int:
    """Returns a whole number, or -1 for any other value."""
    value = metadata.get(key, default)
    return value if type(value) is int else -1


def _parts(first: Path, metadata: Mapping[str, Any]) -> tuple[Path, ...]:
    count = _whole(metadata, "split.count", 1)
    if count in (0, 1):
        return (first,)
    if not 1 < count <= MAX_PARTS:
        raise ForerunError(f"{first} is damaged (its split.count is not from 1 to {MAX_PARTS})")
    if not (named := PART.fullmatch(first.name)):
        raise ForerunError(
            f"{first} is one of {count} parts, which must keep names that end in "
            f"-00001-of-{count:05}.gguf and so on"
        )
    names = (f"{named['stem']}-{n + 1:05}-of-{count:05}{first.suffix}" for n in range(count))
    paths = tuple(map(first.with_name, names))
    if _whole(metadata, "split.no", 0) != 0 or paths[0] != first:
        raise ForerunError(f"{first} is a later part of a split file: give {paths[0].name}")
    if missing := next((path for path in paths if not path.is_file()), None):
        raise ForerunError(f"{missing} is missing: put all {count} parts in one folder")
    return paths


class _DamageError(Exception):
    pass


class _Entry(NamedTuple):
    offset: int
    size: int
    name: str
    dtype: str
    shape: tuple[int, ...]


def _read_part(path: Path, skim: bool = False) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        if path.exists() and not path.is_file():  # opening a pipe would wait for ever
            raise ForerunError(f"{path} is not a file")
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ForerunError(
                    f"{path} is not a GGUF file: give one, or the folder that holds config.json"
                )
            header = _Header(file, skim)
            (version,) = header.numbers("I")
            if version not in (2, 3):
                kind = "big-endian" if version and not version % 2**24 else f"version {version}"
                raise ForerunError(f"{path} is a {kind} GGUF file: use versions 2 or 3")
            metadata, entries, start = header.contents()
    except OSError as error:
        raise ForerunError(f"cannot read {path}: {error.strerror}") from None
    except _DamageError as error:
        raise ForerunError(f"{path} is cut short or damaged ({error}): download it again") from None
    tensors = {e.name: stored_tensor(path, start + e.offset, e.dtype, e.shape) for e in entries}
    return metadata, tensors


class _Header:
    """Parses what precedes the data. Every count is checked before anything is allocated."""

    def __init__(self, file: BinaryIO, skim: bool) -> None:
        self._file, self._size = file, os.fstat(file.fileno()).st_size
        self._end = min(self._size, MAX_METADATA_BYTES)
        self._strings_left, self._skim = MAX_STRINGS, skim

    def contents(self) -> tuple[dict[str, Any], list[_Entry], int]:
        """Returns the metadata, the tensors' entries, and where their data starts."""
        tensor_count, key_count = self.numbers("QQ")
        if max(tensor_count, key_count) > MAX_ENTRIES:
            raise _DamageError(f"it claims {tensor_count} tensors and {key_count} keys")
        metadata = {}
        for _ in range(key_count):
            (key,) = self._strings(1)
            metadata[key] = self._value(*self.numbers("I"))
        entries = sorted(self._entry() for _ in range(tensor_count))
        alignment = _whole(metadata, "general.alignment", 32)
        if alignment < 1 or alignment & (alignment - 1):
            raise _DamageError("its alignment is no power of two")
        start = -(-self._file.tell() // alignment) * alignment
        if len({entry.name for entry in entries}) < tensor_count or len(metadata) < key_count:
            raise _DamageError("a name occurs twice")
        for before, after in pairwise(entries):
            if before.offset + before.size > after.offset:
                raise _DamageError(
                    f"the tensors {before.name!r:.60} and {after.name!r:.60} overlap"
                )
        if entries and (end := start + entries[-1].offset + entries[-1].size) > self._size:
            raise _DamageError(f"it has {self._size:,} bytes, and its tensors need {end:,}")
        return metadata, entries, start

    def numbers(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self._take(struct.calcsize(f"<{codes}")))

    def _take(self, count: int) -> bytes:
        if count > self._end - self._file.tell() or len(data := self._file.read(count)) < count:
            raise self._overrun()
        return data

    def _overrun(self) -> _DamageError:
        end = "the end of the file" if self._end == self._size else f"{self._end >> 20} MiB"
        return _DamageError(f"its metadata runs past {end}")

    def _strings(self, count: int) -> list[str]:
        self._strings_left -= count
        if self._strings_left < 0:
            raise _DamageError(f"it claims more than {MAX_STRINGS:,} strings")
        if self._skim and count > 1:
            return self._sample(count)
        # This loop takes most of the time of opening a file, so it avoids method calls of ours.
        read, number, room = self._file.read, int.from_bytes, self._end - self._file.tell()
        strings = []
        for _ in range(count):
            length = number(read(8), "little")
            room -= 8 + length
            if room < 0:
                raise self._overrun()
            strings.append(read(length).decode("utf-8", "replace"))
        return strings

    def _sample(self, count: int) -> list[str]:
        strings, indices, at = [""] * count, sampled(count), self._file.tell()
        length_at = struct.Struct("<Q").unpack_from
        with mmap.mmap(self._file.fileno(), self._end, access=mmap.ACCESS_READ) as data:
            try:
                for index in indices:
                    text = data[at + 8 : at + 8 + length_at(data, at)[0]]
                    strings[index] = text.decode("utf-8", "replace")
                    for _ in range(min(indices.step, count - index)):
                        at += 8 + length_at(data, at)[0]
            except (struct.error, OverflowError):
                raise self._overrun() from None
        if at > self._end:
            raise self._overrun()
        self._file.seek(at)
        return strings

    def _value(self, kind: int) -> Any:
        if kind in _NUMBERS:
            return self.numbers(_NUMBERS[kind])[0]
        if kind == GGUFValueType.STRING:
            return self._strings(1)[0]
        if kind != GGUFValueType.ARRAY:
            raise _DamageError(f"a key has the unknown type {kind}")
        kind, count = self.numbers("IQ")
        if kind == GGUFValueType.STRING:
            return self._strings(count)
        if kind not in _NUMBERS:
            raise _DamageError("an array holds neither numbers nor strings")
        dtype = np.dtype(f"<{_NUMBERS[kind]}")
        return np.frombuffer(self._take(count * dtype.itemsize), dtype)

    def _entry(self) -> _Entry:
        (name,), (rank,) = self._strings(1), self.numbers("I")
        if rank > 4:
            raise _DamageError(f"the tensor {name!r:.60} claims {rank} dimensions")
        *sizes, kind, offset = self.numbers(f"{rank}QIQ")
        shape = tuple(reversed(sizes)) or (1,)
        if kind not in GGML_QUANT_SIZES:  # its size is unknown, and no model that uses it will run
            return _Entry(offset, 0, name, f"type {kind}", shape)
        block, block_bytes = GGML_QUANT_SIZES[kind]
        if shape[-1] % block or not all(shape):
            raise _DamageError(f"the tensor {name!r:.60} does not consist of whole blocks")
        size = math.prod(shape) // block * block_bytes
        return _Entry(offset, size, name, GGMLQuantizationType(kind).name, shape)
