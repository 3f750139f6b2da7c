"""Files of prompts: JSON Lines, a JSON array, or plain text with a prompt per line."""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from forerun.errors import ForerunError
from forerun.prompts import Prompt
from forerun.textfiles import MAX_BYTES, parse_json, read_lines

Record = dict[str, Any]

_ARRAY = re.compile(r'\s*\[\s*($|[{"\]])')  # not "[INST] ..." or "[1] ..."
_OBJECT = re.compile(r'\s*\{\s*($|"|\})')


def read_records(path: Path) -> Iterator[tuple[int, Record | ForerunError]]:
    """Each line's number (or an array item's), and its record or what is wrong with it."""
    lines = ((n, line) for n, line in enumerate(read_lines(path), 1) if line.strip())
    first = next(lines, None)
    if first is None:
        return
    lines_again = chain([first], lines)
    if _ARRAY.match(first[1]) or first[1].strip() == "{":
        value = parse_json(_joined(lines_again, path), str(path))
        for number, item in enumerate(value if isinstance(value, list) else [value], 1):
            yield number, _record(item)
    elif _OBJECT.match(first[1]) or path.suffix.lower() in (".jsonl", ".ndjson"):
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
    if not isinstance(value, str | list):
        raise ForerunError(f"{given[0]} must be text or a list, not {json.dumps(value):.40}")
    return value


def _record(value: Any) -> Record | ForerunError:
    if isinstance(value, str):
        return {"prompt": value}
    return value if isinstance(value, dict) else ForerunError("expected a JSON object")


def _joined(lines: Iterator[tuple[int, str]], path: Path) -> str:
    parts, size = [], 0
    for _, line in lines:
        parts.append(line)
        size += len(line)
        if size > MAX_BYTES:
            raise ForerunError(f"{path} is one JSON value above {MAX_BYTES >> 20} MiB: use lines")
    return "\n".join(parts)
