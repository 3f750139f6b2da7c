"""The one reader of text and JSON, however an editor or a shell saved it."""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from forerun.common.errors import ForerunError, first_line

MAX_BYTES = 64 << 20
_CHUNK = 1 << 16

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


def encoding_of(start: bytes, name: str) -> str:
    for magic, problem in _OTHER_KINDS.items():
        if start.startswith(magic):
            raise ForerunError(f"{name} {problem}")
    encoding = json.detect_encoding(start)
    if start.count(0, 0, 4096) < 2 or not encoding.endswith(("-8", "-le", "-be")):
        return "utf-8" if encoding.endswith(("-le", "-be")) else encoding
    # A NUL does not make UTF-16. Its ASCII characters have one each, the line ends among them.
    start = start[:4096]
    for wide in (encoding,) if "32" in encoding else ("utf-16-le", "utf-16-be"):
        text = start.decode(wide, "ignore")
        ends, latin = text.count("\n"), sum(character.isascii() for character in text)
        if 2 * latin > len(text) or (2 * ends > start.count(b"\n") and latin == start.count(0)):
            return wide
    return "utf-8"


def stream_lines(stream: BinaryIO, name: str) -> Iterator[str]:
    """Without their line ends, and each as soon as it has arrived. See `is_broken`."""
    read = getattr(stream, "read1", stream.read)
    data = read(_CHUNK)
    while 0 < len(data) < 8 and b"\n" not in data and (more := read(_CHUNK)):
        data += more  # enough to tell the encoding
    decoder = codecs.getincrementaldecoder(encoding_of(data, name))("surrogateescape")
    newlines = io.IncrementalNewlineDecoder(decoder, translate=True)
    pieces: list[str] = []
    number = size = 0
    while True:
        try:
            *ended, rest = newlines.decode(data, final=not data).split("\n")
        except UnicodeError:
            raise not_text(name, f"after line {number}") from None
        for piece in ended:
            yield "".join([*pieces, piece]).removeprefix("\ufeff")  # files get joined with cat
            pieces, number, size = [], number + 1, 0
        pieces.append(rest)
        size += len(rest)
        if size > MAX_BYTES:
            raise ForerunError(f"{name} has a line longer than the limit of {MAX_BYTES >> 20} MiB")
        if not data:
            break
        data = read(_CHUNK)
    if size:
        yield "".join(pieces)


def is_broken(line: str) -> bool:
    """Whether it had bytes that are not text. They spoil that line alone."""
    return bool(re.search("[\udc80-\udcff]", line))


def read_lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as stream:
            yield from stream_lines(stream, str(path))
    except OSError as error:
        raise ForerunError(f"cannot read {path}: {error.strerror}") from None


def read_stream(stream: BinaryIO, name: str) -> str:
    data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ForerunError(f"{name} is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        text = data.decode(encoding_of(data, name))
    except UnicodeDecodeError as error:
        raise not_text(name, f"at byte {error.start}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def not_text(name: str, where: str) -> ForerunError:
    return ForerunError(f"{name} is not UTF-8 or UTF-16 text ({where}): save it as UTF-8")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as stream:
            return read_stream(stream, str(path))
    except OSError as error:
        raise ForerunError(f"cannot read {path}: {error.strerror}") from None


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
    """Whether lists and mappings nest that deeply, which could overflow the stack of a reader."""
    level = [value]
    for _ in range(depth):
        # By identity, so that a value which holds itself does not multiply.
        level = list({id(inner): inner for outer in level for inner in _inside(outer)}.values())
        if not level:
            return False
    return True


def _inside(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, list | tuple) else ()
