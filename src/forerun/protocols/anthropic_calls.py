"""Translates the calls of Anthropic's Messages API."""

import json
import secrets
from collections.abc import Iterator
from contextlib import suppress

from forerun.chat.tools import Toolbox
from forerun.engine.procedure import Work
from forerun.protocols.anthropic_bodies import MessagesBody, Metadata, OutputConfig
from forerun.protocols.blocks import Block, BlockCall
from forerun.protocols.bodies import Json, overriding, scope_of, with_effort
from forerun.protocols.call import Call
from forerun.protocols.errors import ApiError

# For each kind of block: the type of its deltas, and their field.
_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "forerun"  # clients drop thoughts that have none


class MessagesCall(BlockCall[MessagesBody]):
    schema = MessagesBody
    keep_alive = 'event: ping\ndata: {"type": "ping"}\n\n'

    def _chat(self, key_number: int | None) -> tuple[list[Json], Json, Toolbox]:
        self._id = f"msg_{secrets.token_hex(12)}"
        return self._body.chat(), _options(self._body, key_number), self._body.toolbox()

    def requests(self, key_number: int | None) -> list[Work]:
        super().requests(key_number)
        return [self._request.only_read() if self._body.max_tokens == 0 else self._request]

    def opening(self) -> str:
        usage = {"input_tokens": len(self._request.prompt), "output_tokens": 0}
        message = self._message([], {"stop_reason": None, "stop_sequence": None}, usage)
        return self._events({"type": "message_start", "message": message})

    def _opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _shown(block)}

    def _grown(self, block: Block, text: str) -> Iterator[Json]:
        yield _delta(block, *_DELTAS[block.kind], text)

    def _closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "thought":
            yield _delta(block, "signature_delta", "signature", _SIGNATURE)
        yield {"type": "content_block_stop", "index": block.index}

    def closing(self) -> str:
        delta = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return self._events(delta | self._details(), {"type": "message_stop"})

    def failure(self, error: ApiError) -> str:
        return self._events(error.anthropic_body)

    def whole(self) -> Json:
        content = [_shown(block) for block in self._blocks]
        return self._message(content, self._ending(), self._usage()) | self._details()

    def _message(self, content: list[Json], ending: Json, usage: Json) -> Json:
        heading = {"id": self._id, "type": "message", "role": "assistant", "model": self._model}
        return {**heading, "content": content, **ending, "usage": usage}

    def _ending(self) -> Json:
        reply, stop = self._reply, self._parser.stop
        stop = stop if stop in (self._body.stop_sequences or ()) else None
        if reply.finish_reason == "abstain":
            reason = "refusal"
        elif reply.finish_reason == "length":
            reason = "max_tokens"
        elif any(block.kind == "call" for block in self._blocks) and not self._parser.inside_call:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if stop else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        stats = self._reply.stats
        return {
            "input_tokens": stats.prompt_tokens - stats.cached_tokens,
            "cache_read_input_tokens": stats.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": stats.tokens,
        }


class CountTokensCall(Call[MessagesBody]):
    schema = MessagesBody

    def requests(self, key_number: int | None) -> list[Work]:
        body, self.stream = self._body, False
        options = overriding(self._defaults, _options(body, key_number))
        self._count = len(self._service.tokens_of(body.chat(), options, toolbox=body.toolbox()))
        return []

    def whole(self) -> Json:
        return {"input_tokens": self._count}


def _options(body: MessagesBody, key_number: int | None) -> Json:
    config, user = body.output_config or OutputConfig(), (body.metadata or Metadata()).user_id
    own = {
        "max_tokens": 1 if body.max_tokens == 0 else None,  # which only fills the cache
        "stop": body.stop_sequences,
        "response_format": config.format or body.output_format,
        "think": body.thinking and body.thinking.type != "disabled",
        "cache_salt": scope_of(key_number, user, None, None, body.cache_salt),
    }
    return with_effort(overriding(body.options(), own), config.effort)


def _delta(block: Block, kind: str, field: str, text: str) -> Json:
    delta = {"type": kind, field: text}
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _shown(block: Block) -> Json:
    if block.kind == "thought":
        return {
            "type": "thinking",
            "thinking": block.text,
            "signature": _SIGNATURE * bool(block.text),
        }
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    arguments = {}
    with suppress(ValueError, RecursionError):  # the call has just begun, or was cut off
        arguments = json.loads(block.text)
    return {"type": "tool_use", "id": f"toolu_{block.key}", "name": block.name, "input": arguments}
