"""Files of prompts: JSON Lines, a JSON array, or plain text with a prompt per line."""

import re
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, cast

from forerun.errors import ForerunError
from forerun.prompts import Prompt
from forerun.textfiles import MAX_BYTES, deeper_than, is_broken, not_text, parse_json, read_lines

Record = Mapping[str, Any]

MAX_DEPTH = 128

_LINES = (".jsonl", ".ndjson")
_ARRAY = re.compile(r'\s*\[\s*($|[{"\[\]])')  # not "[INST] ..." or "[1] ..."
_SURELY_ONE_VALUE = re.compile(r"\s*([\[{]\s*$|\[\s*\{)")
_OBJECT = re.compile(r'\s*\{\s*($|"|\})')

Lines = Iterator[tuple[int, str]]


def read_records(path: Path) -> Iterator[tuple[int, Record | ForerunError]]:
    return records_in(read_lines(path), str(path))


def records_in(text: Iterable[str], name: str) -> Iterator[tuple[int, Record | ForerunError]]:
    """Each line's number (or an array item's), and its record or what is wrong with it."""
    lines = ((n, line) for n, line in enumerate(text, 1) if line.strip())
    first = next(lines, None)
    if first is None:
        return
    if is_broken(first[1]):  # then it is probably no text at all
        raise not_text(name, f"in line {first[0]}")
    suffix, held = Path(name).suffix.lower(), [first]
    if _ARRAY.match(first[1]) or first[1].strip() == "{":
        try:
            value = parse_json(_joined(held, lines, name), name)
        except ForerunError:
            if suffix == ".json" or (suffix not in _LINES and _SURELY_ONE_VALUE.match(first[1])):
                raise
        else:
            yield from enumerate(map(_record, value if isinstance(value, list) else [value]), 1)
            return
    is_json = suffix in (".json", *_LINES) or bool(_OBJECT.match(first[1]))
    if suffix == ".txt" and isinstance(_line(first[1], is_json=True), ForerunError):
        is_json = False
    yield from ((number, _line(line, is_json)) for number, line in chain(held, lines))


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


def _line(line: str, is_json: bool) -> Record | ForerunError:
    if is_broken(line):
        return ForerunError("the line is not UTF-8 text: save the file as UTF-8")
    try:
        return _record(parse_json(line, "the line") if is_json else line)
    except ForerunError as error:
        return error


def _record(value: Any) -> Record | ForerunError:
    if not isinstance(value, dict | str | list):
        return ForerunError("expected a JSON object")
    if deeper_than(value, MAX_DEPTH):
        return ForerunError(f"the line is nested deeper than the limit of {MAX_DEPTH}")
    return value if isinstance(value, dict) else {"prompt": value}


def _joined(held: list[tuple[int, str]], lines: Lines, name: str) -> str:
    """What it reads stays in `held`, since the file may turn out to be lines after all."""
    size = len(held[0][1])
    for entry in lines:
        held.append(entry)
        size += len(entry[1])
        if size > MAX_BYTES:
            raise ForerunError(f"{name} is one JSON value above {MAX_BYTES >> 20} MiB: use lines")
    return "\n".join(line for _, line in held)
