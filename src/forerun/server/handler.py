"""Runs one HTTP call of any protocol: queues it, submits its requests and sends the response."""

import asyncio
import io
import json
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forerun.api.handle import Handle
from forerun.api.service import Service
from forerun.engine.events import Event
from forerun.engine.procedure import Work
from forerun.protocols.call import Call
from forerun.protocols.errors import ApiError
from forerun.server.guard import KEY_NUMBER
from forerun.server.json_bodies import parsed_json
from forerun.server.lanes import Lanes
from forerun.server.metrics import Metrics
from forerun.server.responses import error_response

KEEP_ALIVE_S = 5.0  # proxies and clients give up on a stream that is silent for long
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


@dataclass
class ServerState:
    """The state that all calls share."""

    service: Service
    model: str
    defaults: Mapping[str, Any]  # request options
    metrics: Metrics
    max_queue: int
    queued: int = 0  # choices that are running or waiting
    lanes: Lanes = field(default_factory=Lanes)


Parse = Callable[[Service, str, Any, Mapping[str, Any]], Call[Any]]  # the constructor of a `Call`


class RequestHandler(Response):
    """Answers one call. Work that grows with its size runs on other threads, to stall no stream."""

    def __init__(self, server: ServerState, data: bytes, parse: Parse) -> None:
        super().__init__()
        self._server, self._data, self._parse = server, data, parse
        self._size = len(data)
        self._places = 0  # in the queue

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
            self._server.lanes.tidy_after(self._size)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        server = self._server
        try:
            self._enqueue(1)
            prepared = await server.lanes.prepare(
                self._size, partial(self._prepared, scope[KEY_NUMBER])
            )
            if isinstance(prepared, ApiError):
                return await error_response(prepared, scope["path"])(scope, receive, send)
            call, requests = prepared
            self._enqueue(call.size)
            with server.service.submit(requests) as handle:
                handle.callback(server.metrics.count, list(handle.unfinished.values()))
                if call.stream:
                    return await _stream(call, handle, send, server.lanes)
                response = await _whole(call, handle, server.lanes)
        except Exception as error:
            response = error_response(error, scope["path"])
        await response(scope, receive, send)

    def _prepared(self, key_number: int | None) -> tuple[Call[Any], list[Work]] | ApiError:
        server, data, self._data = self._server, self._data, b""
        try:
            call = self._parse(server.service, server.model, parsed_json(data), server.defaults)
            return call, call.requests(key_number)
        except Exception as error:  # whose traceback would keep all that was parsed alive
            refusal = ApiError.of(error)
            refusal.__context__ = None
            return refusal.with_traceback(None)

    def _enqueue(self, places: int) -> None:
        server, others = self._server, self._server.queued - self._places
        if others and others + places > server.max_queue:
            server.metrics.refused.inc()
            raise ApiError(429, "the queue is full: try again soon", code="rate_limit_exceeded")
        server.queued, self._places = others + places, places


async def _whole(call: Call[Any], handle: Handle, lanes: Lanes) -> Response:
    async for burst in handle.bursts():
        await _taken(call, burst, lanes)
    data = await lanes.write_answer(lambda: _as_json(call.whole()))
    return Response(data, media_type="application/json")


def _as_json(value: Any) -> bytes:
    """Unlike json.dumps, this lets other threads run. It keeps no list of the small pieces."""
    data = io.BytesIO()
    data.writelines(piece.encode() for piece in json.JSONEncoder().iterencode(value))
    return data.getvalue()


async def _stream(call: Call[Any], handle: Handle, send: Send, lanes: Lanes) -> None:
    written_at = time.monotonic()

    async def write(text: str, last: bool = False) -> None:
        nonlocal written_at
        if text:
            written_at = time.monotonic()
            await send({"type": "http.response.body", "body": text.encode(), "more_body": not last})

    async def keep_alive() -> None:
        while True:
            await asyncio.sleep(written_at + KEEP_ALIVE_S - time.monotonic())
            await write(call.keep_alive * (time.monotonic() - written_at >= KEEP_ALIVE_S))

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    keeping = asyncio.ensure_future(keep_alive())
    try:
        await write(call.opening())
        async for burst in handle.bursts():  # a pass's tokens go out in one write
            await write(await _taken(call, burst, lanes))
        ending = call.closing()
    except Exception as error:
        ending = call.failure(ApiError.of(error))
    finally:
        keeping.cancel()
    await write(ending, last=True)


async def _taken(call: Call[Any], burst: list[tuple[int, Event]], lanes: Lanes) -> str:
    def take() -> str:
        return "".join(call.take(index, event) for index, event in burst)

    is_large = any(event.prompt_logprobs for _, event in burst)
    return await lanes.write_answer(take) if is_large else take()
