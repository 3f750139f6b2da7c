"""Turns every failure into OpenAI's or Anthropic's error body, and never quotes a prompt in it."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from forerun.common.errors import DrafterError, ForerunError, MachineError, log
from forerun.tokenizer.prompts import PromptTooLongError

_TOO_LONG = "context_length_exceeded"
# Clients look for these words, and for Anthropic's below, to know that they must shorten a chat.
_TOO_LONG_WORDS = "This model's maximum context length is exceeded"
_ANTHROPIC_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        self.status, self.message, self.code = status, message, code
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "api_error"
        kind, message = _ANTHROPIC_KINDS.get(self.status, usual), self.message
        if self.code == _TOO_LONG:
            message = f"prompt is too long: {message}"
        return {"type": "error", "error": {"type": kind, "message": message}}

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case PromptTooLongError():
                return cls(400, f"{_TOO_LONG_WORDS}: {error}", code=_TOO_LONG)
            case MachineError():
                return cls(503, str(error))
            case DrafterError():
                return cls(500, str(error))
            case ForerunError():
                return cls(400, str(error), error._option)
            case ValidationError():
                return cls._invalid(error.errors(include_input=False, include_url=False)[0])
        log.error(f"a request failed with {type(error).__name__}")
        return cls(500, f"the server failed with {type(error).__name__}")

    @classmethod
    def _invalid(cls, problem: Mapping[str, Any]) -> "ApiError":
        if not problem["loc"]:
            return cls(400, "the body must be a JSON object")
        # A union's branch is part of the location too, under its type's name.
        steps = [f"[{s}]" if isinstance(s, int) else f".{s}" for s in problem["loc"]]
        steps[1:] = [s for s in steps[1:] if _is_field(s)]
        param = "".join(steps)[1:201]
        if problem["type"] == "none_required":
            return cls(400, f"{param} is not supported", param, "unsupported_parameter")
        message = problem["msg"].removeprefix("Value error, ")
        return cls(400, f"{param}: {message}", param, "invalid_value")


def _is_field(step: str) -> bool:
    name = step[1:]
    return step[0] == "[" or (name.isidentifier() and name.islower() and name != "str")
