"""Turns a batch's line into work, and that work's events into the line's result."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from forerun.api.prompt_files import Record
from forerun.api.records import reasons, unfinished_json, work_of
from forerun.api.service import Service
from forerun.api.tables import EXPECTED_KEYS, plain_key
from forerun.batch.lines import Line
from forerun.common.errors import ForerunError
from forerun.engine.events import Event
from forerun.engine.procedure import Work
from forerun.reasoning.answers import KINDS, is_correct
from forerun.reasoning.scoring import Conclusion

Result = dict[str, Any]


class Job(Protocol):
    def work(self) -> list[Work]: ...
    def result(self, events: list[list[Event]]) -> Result: ...
    def failure(self, error: ForerunError) -> Result: ...


@dataclass
class PromptJob:
    """A line that holds a prompt and its options."""

    service: Service
    line: Line
    shared: Mapping[str, Any]
    raw: bool
    expected_column: str | None

    def __post_init__(self) -> None:
        record = self.line.record
        self._key = expected_key(record, self.expected_column)
        # The named column is neither an option nor a part of the question.
        named = self.expected_column and plain_key(self.expected_column)
        self._record = {key: value for key, value in record.items() if plain_key(key) != named}
        self._reasons = reasons(self._record, self.shared)

    def work(self) -> list[Work]:
        service, number, scored = self.service, self.line.number, self._key is not None
        return [work_of(service, self._record, number, self.shared, self.raw, scored)]

    def result(self, events: list[list[Event]]) -> Result:
        last = events[0][-1]
        if isinstance(last, Conclusion):
            return self.line.result(last.reasoning.to_dict() | self._scores(last), True)
        assert last.reply
        asked = self.line.record.get("response_format") or self.shared.get("response_format")
        if problem := unfinished_json(last.reply, asked):
            return self.line.result({"error": problem, "partial_text": last.reply.text}, False)
        return self.line.result(last.reply.to_dict(), False)

    def failure(self, error: ForerunError) -> Result:
        return self.line.result({"error": str(error)}, self._reasons)

    def _scores(self, last: Conclusion) -> Result:
        if self._key is None:
            return {}
        expected = self.line.record[self._key]
        return {
            "correct": is_correct(last.reasoning.answer, expected),
            "greedy_answer": last.greedy_answer,
            "greedy_correct": is_correct(last.greedy_answer, expected),
        }


def expected_key(record: Record, column: str | None) -> str | None:
    """Returns the key that holds the line's expected answer, if it has one."""
    keys = {plain_key(key): key for key, value in record.items() if value not in (None, "", [])}
    if column is None and record.get("answer") in KINDS:  # then it is the option
        keys.pop("answer")
    names = EXPECTED_KEYS if column is None else [plain_key(column)]
    return next((keys[name] for name in names if name in keys), None)


def tally(result: Result, is_openai: bool) -> Counter[str]:
    """Returns what a result adds to the batch's totals."""
    if is_openai:
        if result.get("error"):
            return Counter(errors=1)
        body = result["response"]["body"]
        cut = any(choice["finish_reason"] == "length" for choice in body["choices"])
        return Counter(cut=int(cut), tokens=body["usage"]["completion_tokens"])
    cut = result.get("finish_reason") == "length" or "partial_text" in result
    counts = Counter(errors=int("error" in result), cut=int(cut))
    reasoned = "branches" in result  # in any other result, `correct` is the input's data
    counts["tokens"] = sum(
        len(each.get("token_ids", ())) for each in (result["branches"] if reasoned else [result])
    )
    if reasoned and "correct" in result:
        counts.update(scored=1, correct=result["correct"], greedy=result["greedy_correct"])
    return counts
