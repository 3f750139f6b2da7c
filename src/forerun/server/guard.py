"""Checks a request's API key, origin and size before anything parses it."""

import asyncio
import hmac
import ipaddress
from collections.abc import Collection, Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forerun.protocols.errors import ApiError
from forerun.server.responses import error_response

MAX_BODY_BYTES = 4 << 20
BODY_TIMEOUT_S = 30
KEY_NUMBER = "forerun.key_number"  # in the scope of a request that has passed


class Guard:
    def __init__(
        self, app: ASGIApp, api_keys: Sequence[str], origins: Collection[str], open_paths: set[str]
    ) -> None:
        self._app, self._api_keys, self._origins = app, api_keys, origins
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        try:
            if scope["path"] not in self._open_paths:
                scope[KEY_NUMBER] = self._check_key(headers)
                self._check_origin(headers)
            body = await asyncio.wait_for(_read(headers, receive), BODY_TIMEOUT_S)
        except asyncio.TimeoutError:
            refusal = ApiError(408, f"the body took more than {BODY_TIMEOUT_S} s to arrive")
            return await error_response(refusal, scope["path"])(scope, receive, send)
        except ApiError as refusal:
            return await error_response(refusal, scope["path"])(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)

    def _check_key(self, headers: Headers) -> int | None:
        """Refuses a wrong key, and returns the right one's index if there are several."""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        # Anthropic's clients may send both, one of them a placeholder.
        given = [key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        matches = [
            any(hmac.compare_digest(each.strip().encode("latin-1"), key.encode()) for each in given)
            for key in self._api_keys
        ]
        if matches and not any(matches):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        return matches.index(True) if matches[1:] else None

    def _check_origin(self, headers: Headers) -> None:
        """Refuses other sites' pages: CORS stops them reading a reply, but not causing one."""
        origin, host = headers.get("origin"), headers.get("host", "")
        if origin is None or origin in self._origins or "*" in self._origins:
            return
        if origin.partition("://")[2] != host or not (self._api_keys or _cannot_be_rebound(host)):
            raise ApiError(403, f"pages from {origin:.100} are not allowed: see --allow-origin")


def _cannot_be_rebound(host: str) -> bool:
    """Returns whether the host is safe from DNS rebinding: localhost, or an IP address."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or bool(ipaddress.ip_address(name))
    except ValueError:
        return False


async def _read(headers: Headers, receive: Receive) -> bytes:
    body, more = bytearray(), True
    declared = int(headers.get("content-length", 0))
    while more and max(declared, len(body)) <= MAX_BODY_BYTES:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ApiError(400, "the body was cut short")
        body += message.get("body", b"")
        more = message.get("more_body", False)
    if max(declared, len(body)) > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")
    return bytes(body)
