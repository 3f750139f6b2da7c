"""Translates the calls of OpenAI's Responses API."""

import json
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count
from typing import Any

from forerun.api.service import Service
from forerun.chat.tools import Toolbox
from forerun.engine.procedure import Work
from forerun.protocols.blocks import Block, BlockCall
from forerun.protocols.bodies import MAX_MESSAGES, Json, overriding, with_effort
from forerun.protocols.errors import ApiError
from forerun.protocols.responses_bodies import CUSTOM_INPUT, Item, ResponsesBody, continued
from forerun.protocols.responses_store import ResponseStore, Stored

_INCOMPLETE = {"length": "max_output_tokens", "abstain": "content_filter"}
# For each kind of block: the prefix of its item's id, and the name of its text in events.
_NAMES = {
    "thought": ("rs", "reasoning_text"),
    "content": ("msg", "output_text"),
    "call": ("fc", "function_call_arguments"),
}


class ResponsesCall(BlockCall[ResponsesBody]):
    schema = ResponsesBody

    def __init__(
        self,
        service: Service,
        model: str,
        value: Any,
        defaults: Mapping[str, Any],
        store: ResponseStore,
    ) -> None:
        super().__init__(service, model, value, defaults)
        self._store, self._numbers = store, count()
        self._id, self._created = f"resp_{secrets.token_hex(24)}", int(time.time())

    def _chat(self, key_number: int | None) -> tuple[list[Json], Json, Toolbox]:
        body, self._key_number, messages = self._body, key_number, []
        if body.previous_response_id:
            earlier = self._store.get(key_number, body.previous_response_id)
            output = [Item.model_validate(item) for item in json.loads(earlier.response)["output"]]
            messages = continued(json.loads(earlier.chat), output)
        if not 0 < len(continued(messages, body.items())) <= MAX_MESSAGES:
            raise ApiError(400, f"input must give 1 to {MAX_MESSAGES} messages", "input")
        self._history = b"" if body.store is False else json.dumps(messages).encode()
        # Instructions hold for one response, so they are not stored with the chat.
        system = [{"role": "system", "content": body.instructions}] if body.instructions else []
        own = {
            "max_tokens": body.max_output_tokens,
            "response_format": body.text and body.text.format,
            "cache_salt": body.scope(key_number),
        }
        effort = body.reasoning.effort if body.reasoning else None
        (toolbox, self._callees), self._echoed = body.toolbox(), body.echoed()
        return system + messages, with_effort(overriding(body.options(), own), effort), toolbox

    def requests(self, key_number: int | None) -> list[Work]:
        super().requests(key_number)
        return [self._body.caching(self._request)]

    def opening(self) -> str:
        begun = self._response("in_progress", [])
        kinds = ("response.created", "response.in_progress")
        return self._events(*({"type": kind, "response": begun} for kind in kinds))

    def _opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield _about(block, "content_part.added", part=_part(block))

    def _grown(self, block: Block, text: str) -> Iterator[Json]:
        if not self._is_custom(block):  # whose text is known only once its JSON is whole
            yield _about(block, f"{_NAMES[block.kind][1]}.delta", delta=text)

    def _closed(self, block: Block) -> Iterator[Json]:
        item, done = self._item(block), f"{_NAMES[block.kind][1]}.done"
        if self._is_custom(block):
            yield _about(block, "custom_tool_call_input.delta", delta=item["input"])
            yield _about(block, "custom_tool_call_input.done", input=item["input"])
        elif block.kind == "call":
            yield _about(block, done, arguments=block.text, name=item["name"])
        else:
            yield _about(block, done, text=block.text)
            yield _about(block, "content_part.done", part=_part(block))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def closing(self) -> str:
        response = self.whole()
        return self._events({"type": f"response.{response['status']}", "response": response})

    def failure(self, error: ApiError) -> str:
        code = "invalid_prompt" if error.status < 500 else "server_error"
        failed = self._response("failed", []) | {"error": {"code": code, "message": error.message}}
        return self._events({"type": "response.failed", "response": failed})

    def whole(self) -> Json:
        stats, reason = self._reply.stats, _INCOMPLETE.get(self._reply.finish_reason)
        output = [self._item(block) for block in self._blocks]
        response = self._response("incomplete" if reason else "completed", output) | {
            "incomplete_details": reason and {"reason": reason},
            "usage": {
                "input_tokens": stats.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": stats.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": stats.tokens,
                "output_tokens_details": {"reasoning_tokens": self._parser.thought_tokens},
                "total_tokens": stats.prompt_tokens + stats.tokens,
            },
            **self._details(),
        }
        if self._history:
            stored = Stored(self._history, json.dumps(response).encode())
            self._store.put(self._key_number, self._id, stored)
        return response

    def _events(self, *events: Json) -> str:
        return super()._events(*(e | {"sequence_number": next(self._numbers)} for e in events))

    def _response(self, status: str, output: list[Json]) -> Json:
        body, options = self._body, self._request.options
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "output": output,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "previous_response_id": body.previous_response_id,
            "store": bool(self._history),
            "temperature": options.temperature,
            "top_p": options.top_p,
            **self._echoed,
        }

    def _is_custom(self, block: Block) -> bool:
        return block.kind == "call" and self._callees[block.name].is_custom

    def _item(self, block: Block, status: str = "completed") -> Json:
        item: Json = {"id": _id_of(block), "status": "incomplete" if block.is_cut else status}
        content = [_part(block)] if block.parts and block.kind != "call" else []
        if block.kind == "thought":
            return item | {"type": "reasoning", "summary": [], "content": content}
        if block.kind == "content":
            return item | {"type": "message", "role": "assistant", "content": content}
        callee = self._callees[block.name]
        item |= {"call_id": f"call_{block.key}", "name": callee.name}
        item |= {"namespace": callee.namespace} if callee.namespace else {}
        if not callee.is_custom:
            return item | {"type": "function_call", "arguments": block.text}
        text = ""
        with suppress(ValueError, KeyError, RecursionError):  # it has just begun, or was cut off
            text = str(json.loads(block.text)[CUSTOM_INPUT])
        return item | {"type": "custom_tool_call", "input": text}


def _id_of(block: Block) -> str:
    return f"{_NAMES[block.kind][0]}_{block.key}"


def _part(block: Block) -> Json:
    part = {"type": _NAMES[block.kind][1], "text": block.text}
    return part | ({"annotations": [], "logprobs": []} if block.kind == "content" else {})


def _about(block: Block, kind: str, **fields: Any) -> Json:
    event = {"type": f"response.{kind}", "item_id": _id_of(block), "output_index": block.index}
    event |= {} if block.kind == "call" else {"content_index": 0}
    return event | ({"logprobs": []} if kind.startswith("output_text") else {}) | fields
