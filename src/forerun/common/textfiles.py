"""Reads text and JSON from files and pipes, with limits on their size."""

import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from forerun.common.errors import ForerunError, first_line

MAX_BYTES = 64 << 20
_START_BYTES = 4096  # how much of a file's start is examined

# How other kinds of file begin, and what to do about each.
_OTHER_KINDS = {
    b"\x1f\x8b": "is compressed with gzip: unpack it, or pipe it through gunzip",
    b"BZh91AY": "is compressed with bzip2: unpack it",
    b"\xfd7zXZ": "is compressed with xz: unpack it",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd: unpack it",
    b"PK\x03\x04": "is a zip archive or an Office file: unpack it, or save it as CSV or text",
    b"\xd0\xcf\x11\xe0": "is an Office file: save it as CSV or text",
    b"PAR1\x15": "is a Parquet file: save it as JSON Lines",
    b"%PDF-": "is a PDF file: save it as text",
    b"{\\rtf": "is rich text: save it as plain text",
}
# A NUL in the first line or beside a line end is the sign of UTF-16 that was taken for UTF-8.
_STRAY_NUL = re.compile(r"\A[^\r\n]*\0|[\r\n]\0|\0[\r\n]")


def _encoding_of(start: bytes, name: str) -> str:
    """Returns the encoding that `json.detect_encoding` gives, and refuses what it would misread."""
    for magic, problem in _OTHER_KINDS.items():
        if start.startswith(magic):
            raise ForerunError(f"{name} {problem}")
    encoding = json.detect_encoding(start)
    text = start.decode(encoding, "replace")
    # With no byte order mark, one NUL in the first two bytes is enough for it to say UTF-16.
    doubtful = encoding.endswith(("-le", "-be")) and not ("\n" in text or text[:4].isascii())
    if doubtful or (encoding == "utf-8" and _STRAY_NUL.search(text)):
        raise not_text(name, "it has a NUL, and no byte order mark")
    return encoding


class _Rewound(io.BufferedIOBase):
    """A stream with the bytes that were already read put back in front, as a pipe cannot seek."""

    def __init__(self, start: bytes, rest: Any) -> None:
        self._start, self._rest = io.BytesIO(start), rest

    def readable(self) -> bool:
        return True

    def read1(self, size: int = -1) -> bytes:
        return self._start.read(size) or self._rest.read1(size)


def stream_lines(stream: Any, name: str) -> Iterator[str]:
    """Yields each line of a buffered binary stream as soon as it has arrived, without its end."""
    start = b""  # `peek` would not do: on a pipe it can return half of a byte order mark
    while len(start) < 8 and b"\n" not in start and (more := stream.read1(_START_BYTES)):
        start += more
    rewound: Any = _Rewound(start, stream)
    text = io.TextIOWrapper(rewound, _encoding_of(start, name), "surrogateescape")
    number = 0
    try:
        while line := text.readline(MAX_BYTES + 1):
            if len(line := line.removesuffix("\n")) > MAX_BYTES:
                raise ForerunError(f"{name} has a line above the limit of {MAX_BYTES >> 20} MiB")
            number += 1
            yield line.removeprefix("\ufeff")  # files that were joined with cat have a mark each
    except UnicodeError:
        raise not_text(name, f"after line {number}") from None


def is_broken(line: str) -> bool:
    """Returns whether a line from `stream_lines` had bytes that could not be decoded."""
    return bool(re.search("[\udc80-\udcff]", line))


def read_stream(stream: BinaryIO, name: str) -> str:
    data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ForerunError(f"{name} is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        return io.TextIOWrapper(io.BytesIO(data), _encoding_of(data[:_START_BYTES], name)).read()
    except UnicodeDecodeError as error:
        raise not_text(name, f"at byte {error.start}") from None


def not_text(name: str, where: str) -> ForerunError:
    return ForerunError(f"{name} is not UTF-8 or UTF-16 text ({where}): save it as UTF-8")


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as stream:
            yield stream
    except OSError as error:
        raise ForerunError(f"cannot read {path}: {error.strerror}") from None


def read_lines(path: Path) -> Iterator[str]:
    with _opened(path) as stream:
        yield from stream_lines(stream, str(path))


def read_text(path: Path) -> str:
    with _opened(path) as stream:
        return read_stream(stream, str(path))


def parse_json(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ForerunError(f"{name} is not valid JSON: {first_line(error)}") from None


def read_json_object(path: Path) -> dict[str, Any]:
    value = parse_json(read_text(path), str(path))
    if not isinstance(value, dict):
        raise ForerunError(f"{path} should hold a JSON object")
    return value


def deeper_than(value: Any, depth: int) -> bool:
    """Returns whether lists and mappings nest deeper than `depth`. It does not recurse."""
    level = [value]
    for _ in range(depth):
        # Duplicates go by identity, so that a value which contains itself does not multiply.
        level = list({id(inner): inner for outer in level for inner in _inside(outer)}.values())
        if not level:
            return False
    return True


def _inside(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, list | tuple) else ()
