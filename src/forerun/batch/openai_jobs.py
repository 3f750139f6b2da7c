"""Runs the lines of a file in OpenAI's batch format, through the server's translation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from forerun.api.records import for_line
from forerun.api.service import Service
from forerun.batch.jobs import Result
from forerun.batch.lines import Line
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
    line: Line
    shared: Mapping[str, Any]
    model: str

    def work(self) -> list[Work]:
        record, shared = self.line.record, for_line(self.shared, self.line.number)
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

    def result(self, events: list[list[Event]]) -> Result:
        for index, own in enumerate(events):
            for event in own:
                self._call.take(index, event)
        return self._result(200, self._call.whole(), None)

    def failure(self, error: ForerunError) -> Result:
        refusal = error.__cause__ if isinstance(error.__cause__, ApiError) else ApiError.of(error)
        own = refusal.body["error"]
        summary = {"code": own["code"] or own["type"], "message": own["message"]}
        return self._result(refusal.status, refusal.body, summary)

    def _result(self, status: int, body: Result, error: Result | None) -> Result:
        number = self.line.number
        return {
            "line": number,
            "id": f"batch_req_{number}",
            "custom_id": self.line.record.get("custom_id"),
            "response": {"status_code": status, "request_id": f"req_{number}", "body": body},
            "error": error,
        }
