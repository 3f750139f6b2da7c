"""Builds the HTTP responses that are whole JSON objects, errors among them."""

import json
import re
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from forerun.protocols.errors import ApiError

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "2"}}  # by status
_ADVICE = {
    "embed|rerank": "Forerun only writes text, so run an embedding model in another server",
    "^/v1/(images|audio|realtime)": "Forerun reads and writes only text",
    "^/v1/(batches|files|messages/batches)": "run a batch with the command `forerun batch`",
    "^/v1/(conversations|threads|assistants)": "use /v1/responses, with previous_response_id",
    "^/v1/responses/": "Forerun only creates, retrieves and deletes responses",
    "^/v1/v1/": "this client adds /v1 itself, so leave that out of its base URL",
    "^/api/": "this is Ollama's API. Set the client to an OpenAI-compatible provider, whose base "
    "URL ends in /v1, or use /v1/chat/completions, /v1/completions and /v1/models",
    "": "try /v1/chat/completions, /v1/responses, /v1/messages or /v1/completions",
}


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Returns JSON in ASCII, since a lone surrogate from a client cannot be UTF-8."""
    return Response(json.dumps(value), status, headers, "application/json")


def error_response(error: Exception, path: str) -> Response:
    """Returns the error in the shape of the protocol that the path belongs to."""
    match error:
        # A route below /v1/responses/ matches that of a stored response, with another method.
        case HTTPException() if error.status_code == 404 or "/responses/" in path:
            refusal = ApiError(404, f"no such route: {_advice_for(path)}")
        case HTTPException():
            refusal = ApiError(error.status_code, str(error.detail))
        case _:
            refusal = ApiError.of(error)
    body = refusal.anthropic_body if "/v1/messages" in path else refusal.body
    return json_response(body, refusal.status, _HEADERS.get(refusal.status))


def _advice_for(path: str) -> str:
    return next(advice for pattern, advice in _ADVICE.items() if re.search(pattern, path))
