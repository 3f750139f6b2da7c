"""One call to the API, from its place in the queue to its last byte."""

import asyncio
import json
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from anyio import CapacityLimiter, to_thread
from pydantic import ValidationError
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forerun.api.handle import Handle
from forerun.api.service import Service
from forerun.server.errors import ApiError
from forerun.server.guard import KEY_NUMBER
from forerun.server.metrics import Metrics
from forerun.server.protocol import Body, Json
from forerun.server.requests import ParsedRequest, choices_in

B = TypeVar("B", bound=Body)

_LARGE_BODY = 64 << 10
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


@dataclass
class ServerState:
    """What all exchanges share."""

    service: Service
    model: str
    metrics: Metrics
    max_queue: int
    queued: int = 0  # choices that are running or waiting
    large_bodies: CapacityLimiter = field(default_factory=lambda: CapacityLimiter(1))


class RequestHandler(Response):
    """Whatever grows with a request's size is done on another thread, so that it holds up
    nobody."""

    _body: Body

    def __init__(
        self,
        server: ServerState,
        data: bytes,
        kind: type[B],
        parse: Callable[[Service, B, str], ParsedRequest],
    ) -> None:
        super().__init__()
        self._server, self._data, self._kind = server, data, kind
        self._parse: Callable[..., ParsedRequest] = parse
        self._places = 0  # in the queue
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.ensure_future(self._answer(scope, receive, send))
        # The body has been read, so the next message is a disconnect.
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._server.queued -= self._places
            answering.cancel()
            leaving.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            parsed = await self._request(scope[KEY_NUMBER])
            with self._server.service.submit(c.request for c in parsed.choices) as run:
                self._reqs = list(run.unfinished.values())
                try:
                    if self._body.stream:
                        return await self._stream(parsed, run, send)
                    response = await self._whole(parsed, run)
                finally:
                    self._server.metrics.count(self._reqs)
        except Exception as error:
            if self._streaming:
                return await _send(send, [ApiError.of(error).body], last=True)
            response = ApiError.of(error).response()
        await response(scope, receive, send)

    async def _request(self, key_number: int | None) -> ParsedRequest:
        server = self._server
        self._enqueue(1)
        # Large bodies take turns, or their threads together would keep the engine from the GIL.
        lane = server.large_bodies if len(self._data) > _LARGE_BODY else None
        self._body, choices = await to_thread.run_sync(self._parsed, limiter=lane)
        self._enqueue(choices)
        given = server.service, self._body, self._body.scope(key_number)
        return await to_thread.run_sync(self._parse, *given, limiter=lane)

    def _parsed(self) -> tuple[Body, int]:
        try:
            value = json.loads(self._data)
        except (ValueError, RecursionError):
            raise ApiError(400, "the body must be a JSON object") from None
        try:
            return (body := self._kind.model_validate(value)), choices_in(body)
        except ValidationError as error:
            refusal = ApiError.of(error)
        del value  # the traceback would keep it
        raise refusal

    def _enqueue(self, places: int) -> None:
        server, others = self._server, self._server.queued - self._places
        if others and others + places > server.max_queue:
            server.metrics.refused.inc()
            raise ApiError(429, "the queue is full: try again soon", code="rate_limit_exceeded")
        server.queued, self._places = others + places, places

    async def _whole(self, parsed: ParsedRequest, run: Handle) -> Response:
        async for burst in run.bursts():
            for index, event in burst:
                parsed.choices[index].take(event)

        def answer() -> Response:
            choices = [choice.whole() for choice in parsed.choices]
            usage = self._usage(parsed, run)
            whole = self._heading(parsed, parsed.whole_object) | {
                "choices": choices,
                "usage": usage,
            }
            # Unlike json.dumps, this lets other threads run between its pieces.
            return Response(
                "".join(json.JSONEncoder().iterencode(whole)), media_type="application/json"
            )

        return await to_thread.run_sync(answer)

    async def _stream(self, parsed: ParsedRequest, run: Handle, send: Send) -> None:
        options = self._body.stream_options
        with_usage = bool(options and options.include_usage)
        heading = self._heading(parsed, parsed.chunk_object) | (
            {"usage": None} if with_usage else {}
        )
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._streaming = True
        openings = [opening for choice in parsed.choices if (opening := choice.opening())]
        await _send(send, [heading | {"choices": [opening]} for opening in openings])
        async for burst in run.bursts():  # a pass's tokens go out in one write
            chunks = [c for i, e in burst if not e.draft for c in parsed.choices[i].chunks(e)]
            await _send(send, [heading | {"choices": [chunk]} for chunk in chunks])
        usage = heading | {"choices": [], "usage": self._usage(parsed, run)}
        await _send(send, [usage] if with_usage else [], last=True)

    def _heading(self, parsed: ParsedRequest, kind: str) -> Json:
        name, model = f"{parsed.id_prefix}-{secrets.token_hex(12)}", self._server.model
        return {"id": name, "object": kind, "created": int(time.time()), "model": model}

    def _usage(self, parsed: ParsedRequest, run: Handle) -> Json:
        reqs = self._reqs
        firsts = reqs[:: self._body.n or 1]  # a prompt counts once
        read = sum(req.stats.prompt_tokens for req in firsts)
        written = sum(req.stats.tokens for req in reqs)
        offered = sum(len(req.request.prediction) for req in reqs)
        accepted = min(offered, run.accepted_prediction_tokens)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(j.stats.cached_tokens for j in firsts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(choice.reasoning_tokens for choice in parsed.choices),
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": offered - accepted,
            },
        }


async def _send(send: Send, values: list[Json], last: bool = False) -> None:
    lines = [*map(json.dumps, values), *(["[DONE]"] if last else [])]
    if data := "".join(f"data: {line}\n\n" for line in lines).encode():
        await send({"type": "http.response.body", "body": data, "more_body": not last})
