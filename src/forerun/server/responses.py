"""Builds the HTTP responses that are whole JSON objects, errors among them."""

import json
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from forerun.protocols.errors import ApiError

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "2"}}  # by status


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Returns JSON in ASCII, since a lone surrogate from a client cannot be UTF-8."""
    return Response(json.dumps(value), status, headers, "application/json")


def error_response(error: Exception) -> Response:
    match error:
        case HTTPException(status_code=404):
            refusal = ApiError(404, "no such route: try /v1/chat/completions or /v1/completions")
        case HTTPException():
            refusal = ApiError(error.status_code, str(error.detail))
        case _:
            refusal = ApiError.of(error)
    return json_response(refusal.body, refusal.status, _HEADERS.get(refusal.status))
