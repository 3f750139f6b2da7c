"""Reads files of prompts: JSON Lines, a JSON array, a saved chat, a table, or lines of text."""

import re
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Any, NamedTuple, cast

from forerun.api.prompt_templates import PromptTemplate
from forerun.api.tables import EXPECTED_KEYS, HEAD_LINES, Header, cells_in, header_in, plain_key
from forerun.common.errors import ForerunError
from forerun.common.textfiles import (
    MAX_BYTES,
    deeper_than,
    is_broken,
    not_text,
    parse_json,
)
from forerun.sampling.options import Options
from forerun.tokenizer.messages import MAX_DEPTH
from forerun.tokenizer.prompts import Prompt

Record = Mapping[str, Any]

PROMPT_KEYS = ("prompt", "messages", "turns", "input")
SYSTEM_KEYS = ("system", "system_prompt", "system_message", "instructions")
MAX_TOKENS_KEYS = ("max_tokens", "max_new_tokens", "max_completion_tokens", "max_output_tokens")
OPTIONS = {option.name: option.default for option in fields(Options)}
# These are options only if they are true or false, since data sets have columns of their names.
# So it is with `answer`, if it names a kind.
_SWITCHES = ("reason", "pool", "think")
BRANCHING_KEYS = ("select", "branches", "answer_pattern", "entropy_weight", "varentropy_weight")
KEYS = {"id", "raw", *OPTIONS, *PROMPT_KEYS, *SYSTEM_KEYS, *MAX_TOKENS_KEYS, *BRANCHING_KEYS}
KEYS -= {*_SWITCHES}
# Any other key, such as `choices`, may be a part of the question.
_BESIDE_A_QUESTION = {*KEYS, *EXPECTED_KEYS, *_SWITCHES, "question", "task", "category"}
_BESIDE_A_QUESTION |= {"idx", "index", "question_id", "label", "solution", "source", "split"}

_MOST_KEYS = 1000
_LINES = (".jsonl", ".ndjson")
_ARRAY = re.compile(r'\s*\[\s*($|[{"\[\]])')  # not "[INST] ..." or "[1] ..."
_SURELY_ONE_VALUE = re.compile(r"\s*([\[{]\s*$|\[\s*\{)")
_OBJECT = re.compile(r'\s*\{\s*($|"|\})')
_YAML = re.compile(
    r"(#.*\s+)*(%YAML|---\s*\n\s*(- |\w+:)|- +prompt:|\w+:\s*\n\s*- "
    r"|(- +[a-z_]+|prompts?|messages|id):( .*)?\n\s*(- +)?[a-z_]+:)"
)
_RECORD = re.compile(
    r'^\s*(\[\s*)?(\{.*?)?"(prompt|messages|turns|input|question|instruction)"\s*:\s*["\[]'
)
_UNREAD = {".yaml": "YAML", ".yml": "YAML", ".toml": "TOML", ".xml": "XML", ".html": "HTML"}
# A table's cells are text. Those of these columns stay text, and other options are JSON.
_TEXT_COLUMNS = {"id", "prompt", "input", "task", "category", "stop", *SYSTEM_KEYS}
_TEXT_COLUMNS |= {"select", "answer_pattern"}
_TEXT_COLUMNS |= {name for name, default in OPTIONS.items() if isinstance(default, str)}
_JSON_COLUMNS = {"raw", *MAX_TOKENS_KEYS, *OPTIONS, *BRANCHING_KEYS} - {*_TEXT_COLUMNS, *_SWITCHES}

Lines = Iterator[tuple[int, str]]
Records = Iterator[tuple[int, Record | ForerunError]]


class Row(NamedTuple):
    number: int  # of its line, or of its item in an array
    record: Record | ForerunError
    cells: Record | None = None  # as the file has them, if they are not the record itself


def rows_in(
    text: Iterable[str], name: str, template: PromptTemplate | None = None
) -> tuple[Header | None, Iterator[Row]]:
    """Returns a file's header if it is a table, and its rows. With a template, a row's record has
    only the prompt, and all its cells are data."""
    text = iter(text)
    head = list(islice(text, HEAD_LINES))
    text, suffix = chain(head, text), Path(name).suffix.lower()
    opening = next((line for line in head if line.strip()), "")
    if suffix in _UNREAD or (suffix != ".txt" and _YAML.match("\n".join(head)[:4000].lstrip())):
        raise ForerunError(f"{name} is {_UNREAD.get(suffix, 'YAML')}: save it as JSON Lines or CSV")
    if "\0" in opening:
        raise not_text(name, "its first line has a NUL")
    is_json = suffix in (".json", *_LINES) or _OBJECT.match(opening) or _ARRAY.match(opening)
    if not is_json and (header := header_in(head, name, template)):
        return header, _table_rows(text, header, name, template)
    lines = ((n, line) for n, line in enumerate(text, 1) if line.strip())
    records = _records_without_header(lines, name, may_be_chat=template is None)
    return None, _filled_rows(records, name, template) if template else starmap(Row, records)


def _table_rows(
    text: Iterable[str], header: Header, name: str, template: PromptTemplate | None
) -> Iterator[Row]:
    prompt_key, untitled = header.prompt_column or "prompt", {*header.keys} - {*header.columns}
    for number, cells, fault in cells_in(text, header, name):
        cells = {key: cell for key, cell in cells.items() if cell or key not in untitled}
        record = fault or (_filled(template, cells) if template else _row(cells, prompt_key))
        yield Row(number, record, cells)


def _filled_rows(records: Records, name: str, template: PromptTemplate) -> Iterator[Row]:
    keys: dict[str, None] = {}  # of the lines so far, until they have all that the template names
    for number, record in records:
        if isinstance(record, ForerunError):
            yield Row(number, record)
            continue
        if len(keys) < _MOST_KEYS and template.missing(keys):
            keys |= dict.fromkeys(record)
        yield Row(number, _filled(template, record), record)
    if keys:
        template.require(keys, name)


def _filled(template: PromptTemplate, cells: Record) -> Record | ForerunError:
    try:
        return {"prompt": template.filled(cells)}
    except ForerunError as error:
        return error


def _records_without_header(lines: Lines, name: str, may_be_chat: bool) -> Records:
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
            items = value if isinstance(value, list) else [value]
            if may_be_chat and items and all(map(_is_message, items)):
                yield 1, _record(items) if suffix in _LINES else _saved_chat(items)
            else:
                yield from enumerate(map(_record, items), 1)
            return
    is_json = suffix in (".json", *_LINES) or bool(_OBJECT.match(first[1]))
    if suffix == ".txt" and isinstance(_line(first[1], is_json=True), ForerunError):
        is_json = False
    for number, line in chain(held, lines):
        if not is_json and _RECORD.search(line):
            raise ForerunError(
                f"{name} is text in line {first[0]} and JSON in line {number}: remove what stands "
                "above the JSON, or write every line as JSON"
            )
        yield number, _line(line, is_json)


def _is_message(item: Any) -> bool:
    keys = item.keys() if isinstance(item, dict) else set()
    return "role" in keys and bool(keys & {"content", "tool_calls"}) and not keys & {*PROMPT_KEYS}


def _saved_chat(messages: list[Record]) -> Record | ForerunError:
    """Leaves out the last answer, which is finished, so that its question is answered again."""
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if all(message["role"] == "system" for message in messages):
        return ForerunError("the chat has no question yet")
    return _record({"messages": messages})


def conversation_of(record: Record, raw: bool = False) -> Prompt:
    """Returns the record's prompt, after its system message if it has one."""
    prompt: Any = prompt_of(record)
    systems = [record[key] for key in SYSTEM_KEYS if record.get(key) not in (None, "")]
    if not systems:
        return cast(Prompt, prompt)
    if systems[1:] or not isinstance(systems[0], str):
        raise ForerunError("system must be one string")
    if isinstance(prompt, str) and not raw:
        prompt = [{"role": "user", "content": prompt}] if prompt.strip() else []
    if not all(isinstance(message, Mapping) for message in prompt):
        raise ForerunError("system needs a chat prompt, so not raw text or token ids")
    if any(message.get("role") == "system" for message in prompt):
        raise ForerunError("there is a system message in messages too: give one")
    return [{"role": "system", "content": systems[0]}, *prompt] if len(prompt) else []


def has_system(record: Record) -> bool:
    """Returns whether the record has a system message, under its own key or in its prompt."""
    chats = (record[key] for key in PROMPT_KEYS if isinstance(record.get(key), list))
    return any(record.get(key) not in (None, "") for key in SYSTEM_KEYS) or any(
        isinstance(message, Mapping) and message.get("role") in ("system", "developer")
        for message in chain.from_iterable(chats)
    )


def known_keys(record: Record) -> set[str]:
    """Returns the keys that shape the record's request. The others are data."""
    return record.keys() & KEYS | {key for key in _SWITCHES if isinstance(record.get(key), bool)}


def options_of(record: Record) -> dict[str, Any]:
    given = known_keys(record)
    options = {key: record[key] for key in OPTIONS if key in given and record[key] is not None}
    limits = [record[key] for key in MAX_TOKENS_KEYS if record.get(key) is not None]
    if any(limit != limits[0] for limit in limits):
        raise ForerunError("max_tokens is given twice, under two names: give one")
    return options | {"max_tokens": limits[0]} if limits else options


def question_keys(record: Record) -> list[str]:
    """If `question` is the prompt, returns it and then the keys that may be a part of it."""
    if record.get("question") is None or any(record.get(key) is not None for key in PROMPT_KEYS):
        return []
    return ["question", *(key for key in record if plain_key(str(key)) not in _BESIDE_A_QUESTION)]


def prompt_of(record: Record) -> Prompt:
    """Returns the record's prompt alone. Of `turns`, a user's messages, it is the first."""
    given = [key for key in PROMPT_KEYS if record.get(key) is not None]
    if given[1:] and isinstance(record.get("input"), str) and not record["input"]:
        given.remove("input")
    if asked := question_keys(record):
        if other := asked[1:]:
            raise ForerunError(
                f"{other[0]!r:.60} may be a part of the question: if it is only data, rename "
                "question to prompt"
            )
        given = ["question"]
    if len(given) != 1:
        raise ForerunError("give exactly one of prompt, messages, turns and input")
    value = record[given[0]]
    if given == ["turns"]:
        if not (isinstance(value, list) and value and isinstance(value[0], str)):
            raise ForerunError("turns must be a list of strings")
        return value[0]
    if isinstance(value, Mapping) or not isinstance(value, Collection):
        raise ForerunError(f"{given[0]} must be text or a list, not {reprlib.repr(value):.40}")
    return cast(Prompt, value)


def _row(cells: dict[str, str], prompt_key: str) -> Record | ForerunError:
    record: dict[str, Any] = {prompt_key: ""}
    for column, cell in cells.items():
        key = plain_key(column)
        if key in _SWITCHES and cell.lower() in ("true", "false"):
            record[key] = cell.lower() == "true"
        elif key not in {*_TEXT_COLUMNS, *_JSON_COLUMNS, prompt_key}:
            record[column] = cell
        elif cell.strip():
            record[key] = cell
            with suppress(ForerunError):  # the option's own check will say what is wrong
                spelt = cell.lower() if cell in ("TRUE", "FALSE") else cell  # as spreadsheets do
                record[key] = parse_json(spelt, column) if key in _JSON_COLUMNS else cell
    return _record(record)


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
    """Returns the whole text. Its lines stay in `held`, in case it is not one JSON value."""
    size = len(held[0][1])
    for entry in lines:
        held.append(entry)
        size += len(entry[1])
        if size > MAX_BYTES:
            raise ForerunError(f"{name} is one JSON value above {MAX_BYTES >> 20} MiB: use lines")
    return "\n".join(line for _, line in held)
