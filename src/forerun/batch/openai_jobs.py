"""Runs the lines of a file in OpenAI's batch format, through the server's translation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from forerun.api.prompt_files import Record
from forerun.api.records import for_line
from forerun.api.service import Service
from forerun.batch.jobs import Outcome
from forerun.common.errors import ForerunError
from forerun.engine.events import Event
from forerun.engine.procedure import Work
from forerun.protocols.errors import ApiError
from forerun.protocols.openai_calls import ChatCall, CompletionCall

_CALLS: dict[str, type[ChatCall | CompletionCall]] = {
    "/v1/chat/completions": ChatCall,
    "/v1/completions": CompletionCall,
}


@dataclass
class OpenAiJob:
    service: Service
    record: Record
    number: int  # that its seed derives from
    shared: Mapping[str, Any]
    model: str

    def work(self) -> list[Work]:
        record, shared = self.record, for_line(self.shared, self.number)
        if not isinstance(record.get("custom_id"), str):
            raise ForerunError("custom_id must be a string", "custom_id")
        if record.get("method", "POST") != "POST":
            raise ForerunError("method must be POST", "method")
        if not (kind := _CALLS.get(str(record.get("url")))):
            raise ForerunError(f"url must be {' or '.join(_CALLS)}", "url")
        try:
            self._call = kind(self.service, self.model, record.get("body"), shared)
            # Nobody reads a batch's log, and a field that is skipped may change the question.
            for name in (name for name in record["body"] if name not in kind.schema.model_fields):
                raise ApiError(
                    400, f"{name:.60} is not supported", name[:60], "unsupported_parameter"
                )
            if self._call.stream:
                raise ForerunError("a batch cannot stream: leave stream out", "stream")
            return self._call.requests(None)
        except (ApiError, ValidationError) as error:
            raise ForerunError("the body is invalid") from ApiError.of(error)

    def outcome(self, events: list[list[Event]]) -> Outcome:
        for index, own in enumerate(events):
            for event in own:
                self._call.take(index, event)
        return {"response": {"status_code": 200, "body": self._call.whole()}, "error": None}

    def failure(self, error: ForerunError) -> Outcome:
        refusal = error.__cause__ if isinstance(error.__cause__, ApiError) else ApiError.of(error)
        own = refusal.body["error"]
        summary = {"code": own["code"] or own["type"], "message": own["message"]}
        return {"response": {"status_code": refusal.status, "body": refusal.body}, "error": summary}
