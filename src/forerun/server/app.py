"""Builds the web application: its routes, middleware and OpenAPI schema."""

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import datetime, timezone
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from forerun.api.llm import LLM, service_of
from forerun.protocols import anthropic_calls, infill_calls, token_calls
from forerun.protocols.bodies import Body, Json
from forerun.protocols.call import Call
from forerun.protocols.errors import ApiError
from forerun.protocols.openai_calls import ChatCall, CompletionCall
from forerun.protocols.responses_calls import ResponsesCall
from forerun.protocols.responses_store import ResponseStore
from forerun.server.guard import KEY_NUMBER, Guard
from forerun.server.handler import Parse, RequestHandler, ServerState
from forerun.server.metrics import Metrics
from forerun.server.page_files import page_routes
from forerun.server.responses import error_response, json_response

_SCHEMA = "#/components/schemas/{model}"
_CALLS: dict[str, type[Call[Any]]] = {
    "/v1/chat/completions": ChatCall,
    "/v1/completions": CompletionCall,
    "/v1/responses": ResponsesCall,
    "/v1/messages": anthropic_calls.MessagesCall,
    "/v1/messages/count_tokens": anthropic_calls.CountTokensCall,
    "/infill": infill_calls.InfillCall,
    "/tokenize": token_calls.TokenizeCall,
    "/detokenize": token_calls.DetokenizeCall,
}


def make_app(
    llm: LLM,
    model: str,
    max_queue: int,
    api_keys: Sequence[str] = (),
    origins: Sequence[str] = (),
    defaults: Mapping[str, Any] | None = None,
) -> FastAPI:
    """`defaults` has request options, for each request to override."""
    service = service_of(llm)
    service.engine.cache.expect_many_conversations()
    server = ServerState(service, model, defaults or {}, Metrics(service.engine), max_queue)
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "forerun"}
    # vLLM's field for the context's length, and then those that Anthropic's clients read.
    card |= {"max_model_len": llm.context_length, "type": "model", "display_name": model}
    card |= {
        "max_input_tokens": llm.context_length,
        "created_at": f"{datetime.now(timezone.utc):%FT%TZ}",
    }
    app = FastAPI(title="Forerun", version=version("forerun"), docs_url=None, redoc_url=None)

    store = ResponseStore()
    for path, call in _CALLS.items():
        parse: Parse = partial(ResponsesCall, store=store) if call is ResponsesCall else call
        route = app.post(path, name=call.__name__, openapi_extra=_described(call.schema))
        route(_answering(server, parse))

    @app.get("/v1/responses/{name}")
    async def stored_response(name: str, request: Request) -> Response:
        body = store.get(request.scope[KEY_NUMBER], name).response
        return Response(body, media_type="application/json")

    @app.delete("/v1/responses/{name}")
    async def delete_response(name: str, request: Request) -> Response:
        store.delete(request.scope[KEY_NUMBER], name)
        return json_response({"id": name, "object": "response.deleted", "deleted": True})

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card], "has_more": False})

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

    page = page_routes()
    for path, endpoint in page.items():
        app.get(path, include_in_schema=False)(endpoint)
    for kind in (ApiError, HTTPException):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(Guard, api_keys=api_keys, origins=origins, open_paths={"/health", *page})
    if origins:
        everything = {"allow_methods": ["*"], "allow_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=origins, **everything)  # type: ignore[arg-type]
    _, schemas = models_json_schema(
        [(call.schema, "validation") for call in _CALLS.values()], ref_template=_SCHEMA
    )
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return app


def _answering(server: ServerState, parse: Parse) -> Callable[[Request], Awaitable[Response]]:
    # FastAPI would parse a body on the event loop, where a large one holds up every stream.
    async def answer(request: Request) -> Response:
        return RequestHandler(server, await request.body(), parse)

    return answer


def _described(body: type[Body]) -> Json:
    schema = {"$ref": _SCHEMA.format(model=body.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


async def _refuse(request: Request, error: Exception) -> Response:
    response = error_response(error, request.url.path)
    response.headers.update(getattr(error, "headers", None) or {})
    return response
