"""Builds the web application: its routes, middleware and OpenAPI schema."""

import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from importlib.resources import files

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from forerun.api.llm import LLM, service_of
from forerun.protocols.errors import ApiError
from forerun.protocols.openai_bodies import Body, ChatBody, CompletionBody, Json
from forerun.protocols.openai_calls import ChatCall, CompletionCall
from forerun.server.guard import Guard
from forerun.server.handler import RequestHandler, ServerState
from forerun.server.metrics import Metrics
from forerun.server.responses import error_response, json_response

_SCHEMA = "#/components/schemas/{model}"
_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def make_app(
    llm: LLM, model: str, max_queue: int, api_keys: Sequence[str] = (), origins: Sequence[str] = ()
) -> FastAPI:
    service = service_of(llm)
    service.engine.cache.expect_many_conversations()
    server = ServerState(service, model, Metrics(service.engine), max_queue)
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "forerun"}
    app = FastAPI(title="Forerun", version=version("forerun"), docs_url=None, redoc_url=None)

    # FastAPI would parse a body on the event loop, where a large one holds up every stream.
    @app.post("/v1/chat/completions", openapi_extra=_described(ChatBody))
    async def chat(request: Request) -> Response:
        return RequestHandler(server, await request.body(), ChatCall)

    @app.post("/v1/completions", openapi_extra=_described(CompletionBody))
    async def complete(request: Request) -> Response:
        return RequestHandler(server, await request.body(), CompletionCall)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if name != model:
            raise ApiError(404, f"the model here is {model}", "model", "model_not_found")
        return json_response(card)

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(server.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    for path, file in _PAGE.items():
        app.get(path, include_in_schema=False)(_static(*file))
    for kind in (ApiError, HTTPException):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(Guard, api_keys=api_keys, origins=origins, open_paths={"/health", *_PAGE})
    if origins:
        everything = {"allow_methods": ["*"], "allow_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=origins, **everything)  # type: ignore[arg-type]
    _, schemas = models_json_schema(
        [(ChatBody, "validation"), (CompletionBody, "validation")], ref_template=_SCHEMA
    )
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return app


def _described(body: type[Body]) -> Json:
    schema = {"$ref": _SCHEMA.format(model=body.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _static(name: str, media_type: str) -> Callable[[], Response]:
    content = (files("forerun.server") / "page" / name).read_bytes()
    return lambda: Response(content, media_type=media_type, headers=_PAGE_HEADERS)


async def _refuse(request: Request, error: Exception) -> Response:
    response = error_response(error)
    response.headers.update(getattr(error, "headers", None) or {})
    return response
