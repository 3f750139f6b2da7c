"""Turns a batch's line into work, and that work's events into an outcome."""

import json
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from forerun.api.prompt_files import Record
from forerun.api.records import unfinished_json, work_of
from forerun.api.service import Service
from forerun.api.tables import EXPECTED_KEYS, plain_key
from forerun.chat.inputs import thoughts_after
from forerun.chat.output_parser import OutputParser
from forerun.common.errors import ForerunError
from forerun.engine.events import Event, Reply
from forerun.engine.procedure import Procedure, Work
from forerun.reasoning.answers import KINDS, is_correct
from forerun.reasoning.scoring import Conclusion
from forerun.sampling.response_format import format_of

Outcome = dict[str, Any]  # the part of a result that does not depend on the line's place or data
COUNTS = ("errors", "cut", "tokens", "scored", "correct", "greedy")


class Question(NamedTuple):
    """All that a job sees of its line, so lines with equal questions can share an outcome."""

    record: Record
    error: str | None = None  # why it has no record
    expected: Any = None  # the answer to score against


class Job(Protocol):
    def work(self) -> list[Work]: ...
    def outcome(self, events: list[list[Event]]) -> Outcome: ...
    def failure(self, error: ForerunError) -> Outcome: ...


@dataclass
class PromptJob:
    """A line that holds a prompt and its options."""

    service: Service
    question: Question
    number: int  # that its seed derives from
    shared: Mapping[str, Any]
    raw: bool
    for_table: bool  # then the outcome also has `reply`, the text without thoughts

    def work(self) -> list[Work]:
        record, scored = self.question.record, self.question.expected is not None
        work = work_of(self.service, record, self.number, self.shared, self.raw, scored)
        self._request = work.request if isinstance(work, Procedure) else work
        return [work]

    def outcome(self, events: list[list[Event]]) -> Outcome:
        last = events[0][-1]
        assert last.reply
        cell = {"reply": self._without_thoughts(last.reply)} if self.for_table else {}
        if isinstance(last, Conclusion):
            return last.reasoning.to_dict() | self._scores(last) | cell
        asked = self.question.record.get("response_format") or self.shared.get("response_format")
        if problem := unfinished_json(last.reply, asked):
            return {"error": problem, "partial_text": last.reply.text} | cell
        if cell and format_of(asked) and cell["reply"].startswith('"'):
            with suppress(ValueError):  # a label from an enum is a JSON string
                cell["reply"] = json.loads(cell["reply"])
        return last.reply.to_dict() | cell

    def failure(self, error: ForerunError) -> Outcome:
        return {"error": str(error)}

    def _without_thoughts(self, reply: Reply) -> str:
        request, tokenizer = self._request, self.service.tokenizer
        thoughts = thoughts_after(tokenizer, request.prompt, bool(request.grammar))
        parser = OutputParser(thoughts, tokenizer)
        pieces = parser.push(reply.token_ids, reply.text, reply.finish_reason)
        return "".join(piece.text for piece in pieces if piece.kind == "content").strip()

    def _scores(self, last: Conclusion) -> Outcome:
        if (expected := self.question.expected) is None:
            return {}
        return {
            "correct": is_correct(last.reasoning.answer, expected),
            "greedy_answer": last.greedy_answer,
            "greedy_correct": is_correct(last.greedy_answer, expected),
        }


def expected_answer(record: Record, column: str | None) -> Any:
    """Returns the line's expected answer, or None."""
    values = {plain_key(key): value for key, value in record.items() if value not in (None, "", [])}
    names = EXPECTED_KEYS if column is None else [plain_key(column)]
    found = next((name for name in names if name in values), None)
    if column is None and found == "answer" and record.get("answer") in KINDS:
        return None  # it is the option
    return found and values[found]


def is_openai(outcome: Outcome) -> bool:
    return "token_ids" not in outcome and not isinstance(outcome["error"], str)


def tally(outcome: Outcome) -> Counter[str]:
    """Returns what an outcome adds to the batch's totals, under the names in `COUNTS`."""
    if is_openai(outcome):
        if outcome["error"]:
            return Counter(errors=1)
        body = outcome["response"]["body"]
        cut = any(choice["finish_reason"] == "length" for choice in body["choices"])
        return Counter(cut=int(cut), tokens=body["usage"]["completion_tokens"])
    cut = outcome.get("finish_reason") == "length" or "partial_text" in outcome
    counts = Counter(errors=int("error" in outcome), cut=int(cut))
    replies = outcome.get("branches", [outcome])
    counts["tokens"] = sum(len(reply.get("token_ids", ())) for reply in replies)
    if "correct" in outcome:
        counts.update(scored=1, correct=outcome["correct"], greedy=outcome["greedy_correct"])
    return counts
