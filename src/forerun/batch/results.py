"""Lays out a result: a stamp, a line's number and data, and the outcome of its question."""

import json
import re
from dataclasses import fields
from typing import Any, NamedTuple

from forerun.api.prompt_files import KEYS
from forerun.api.records import reasons
from forerun.batch.jobs import Outcome, is_openai
from forerun.batch.lines import Line
from forerun.batch.task import Task
from forerun.engine.events import Reply
from forerun.reasoning.scoring import Reasoning

FORMAT = 2
START = b'{"batch": "'
_FORMAT_1 = re.compile(r"1-(\w+)-(\w+)")
_FORMAT_2 = re.compile(r"2-(\w+)\.(\w+)-(\w+)(?:-(\w+)(?:-(\w+))?)?")

# A line's data is carried into its result, with a prefix where an outcome may have such a key.
_REPLY_KEYS = {"template_date", "error", "partial_text", "branches"}
_REPLY_KEYS |= {field.name for field in fields(Reply)}
_REASONING_KEYS = {*_REPLY_KEYS, "correct", "greedy_answer", "greedy_correct"}
_REASONING_KEYS |= {field.name for field in fields(Reasoning)} - {"reply"}
_OPENAI_KEYS = {"response", "error", "template_date"}
_PREFIX = "input_"

Result = dict[str, Any]


class Stamp(NamedTuple):
    """The hashes of all that made a result."""

    question: str  # in format 1, of the whole input
    content: str | None  # of the whole line; format 1 has none
    options: str
    model: str | None = None  # unknown if the result was made in format 1
    drafter: str | None = None  # if some line's accept rule lets it change a text

    @classmethod
    def parse(cls, text: str) -> "Stamp":
        if found := _FORMAT_1.fullmatch(text):
            return cls(found[1], None, found[2])
        if found := _FORMAT_2.fullmatch(text):
            return cls(found[1], found[2], found[3], found[4], found[5])
        raise ValueError(text)

    def __str__(self) -> str:
        return "-".join(filter(None, [f"{FORMAT}-{self.question}.{self.content}", *self[2:]]))


def encoded(result: Result) -> bytes:
    return json.dumps(result).encode() + b"\n"


def result_of(stamp: Stamp, line: Line, outcome: Outcome, task: Task) -> Result:
    result, record = {"batch": str(stamp), "line": line.number}, line.record
    if task.for_table:  # the table has the data
        return result | outcome
    if is_openai(outcome):
        named = {"id": f"batch_req_{line.number}", "custom_id": record.get("custom_id")}
        response = outcome["response"] | {"request_id": f"req_{line.number}"}
        return result | named | outcome | {"response": response}
    result |= {"id": record["id"], **outcome} if "id" in record else outcome
    taken = _REASONING_KEYS if reasons(line.question.record, task.options) else _REPLY_KEYS
    used = KEYS if task.template is None else {"id"}
    for key in (key for key in record if key not in used):
        name = key
        while name in taken or name in result or (name != key and name in record):
            name = _PREFIX + name
        result[name] = record[key]
    return result


def outcome_of(result: Result, task: Task) -> Outcome:
    """Undoes `result_of`."""
    if task.for_table:
        return {key: value for key, value in result.items() if key not in ("batch", "line")}
    own = _REASONING_KEYS if "branches" in result else _REPLY_KEYS
    own = _OPENAI_KEYS if is_openai(result) else own
    return {key: value for key, value in result.items() if key in own}
