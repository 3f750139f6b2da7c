"""Turns every failure into OpenAI's error body, and never quotes a prompt in it."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from forerun.common.errors import DrafterError, ForerunError, MachineError, log
from forerun.tokenizer.prompts import PromptTooLongError


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case PromptTooLongError():
                return cls(400, str(error), code="context_length_exceeded")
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
        if problem["type"] in ("extra_forbidden", "none_required"):
            return cls(400, f"{param} is not supported", param, "unsupported_parameter")
        message = problem["msg"].removeprefix("Value error, ")
        return cls(400, f"{param}: {message}", param, "invalid_value")


def _is_field(step: str) -> bool:
    name = step[1:]
    return step[0] == "[" or (name.isidentifier() and name.islower() and name != "str")
