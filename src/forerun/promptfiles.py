"""Files of prompts: JSON Lines, a JSON array, or plain text with a prompt per line."""

import re
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, cast

from forerun.errors import ForerunError
from forerun.prompts import Prompt
from forerun.textfiles import MAX_BYTES, deeper_than, parse_json, read_lines

Record = Mapping[str, Any]

MAX_DEPTH = 128

_ARRAY = re.compile(r'\s*\[\s*($|[{"\]])')  # not "[INST] ..." or "[1] ..."
_OBJECT = re.compile(r'\s*\{\s*($|"|\})')


def read_records(path: Path) -> Iterator[tuple[int, Record | ForerunError]]:
    return records_in(read_lines(path), str(path))


def records_in(text: Iterable[str], name: str) -> Iterator[tuple[int, Record | ForerunError]]:
    """Each line's number (or an array item's), and its record or what is wrong with it."""
    lines = ((n, line) for n, line in enumerate(text, 1) if line.strip())
    first = next(lines, None)
    if first is None:
        return
    lines_again = chain([first], lines)
    is_lines = name.lower().endswith((".jsonl", ".ndjson"))
    if _ARRAY.match(first[1]) or first[1].strip() == "{":
        value = parse_json(_joined(lines_again, name), name)
        for number, item in enumerate(value if isinstance(value, list) else [value], 1):
            yield number, _record(item)
    elif _OBJECT.match(first[1]) or is_lines:
        for number, line in lines_again:
            try:
                yield number, _record(parse_json(line, "the line"))
            except ForerunError as error:
                yield number, error
    else:
        yield from ((number, {"prompt": line}) for number, line in lines_again)


def prompt_of(record: Mapping[str, Any]) -> Prompt:
    """Of `turns`, which are a user's messages, that is the first."""
    given = [key for key in ("prompt", "messages", "turns") if record.get(key) is not None]
    if len(given) != 1:
        raise ForerunError("give exactly one of prompt, messages and turns")
    value = record[given[0]]
    if given == ["turns"]:
        if not (isinstance(value, list) and value and isinstance(value[0], str)):
            raise ForerunError("turns must be a list of strings")
        return value[0]
    if isinstance(value, Mapping) or not isinstance(value, Collection):
        raise ForerunError(f"{given[0]} must be text or a list, not {reprlib.repr(value):.40}")
    return cast(Prompt, value)


def _record(value: Any) -> Record | ForerunError:
    if isinstance(value, str):
        return {"prompt": value}
    if not isinstance(value, dict):
        return ForerunError("expected a JSON object")
    if deeper_than(value, MAX_DEPTH):
        return ForerunError(f"the line is nested deeper than the limit of {MAX_DEPTH}")
    return value


def _joined(lines: Iterator[tuple[int, str]], name: str) -> str:
    parts, size = [], 0
    for _, line in lines:
        parts.append(line)
        size += len(line)
        if size > MAX_BYTES:
            raise ForerunError(f"{name} is one JSON value above {MAX_BYTES >> 20} MiB: use lines")
    return "\n".join(parts)
