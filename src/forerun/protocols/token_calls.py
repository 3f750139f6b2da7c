"""Translates `/tokenize` and `/detokenize`, with the fields of both llama.cpp and vLLM."""

from functools import cache
from typing import Annotated

from pydantic import Field

from forerun.engine.procedure import Work
from forerun.protocols.bodies import FAIL_FAST, MAX_MESSAGES, Body, Json, overriding
from forerun.protocols.call import Call
from forerun.protocols.errors import ApiError
from forerun.protocols.openai_bodies import Message, Tools, chat_toolbox


class TokenizeBody(Body):
    content: str | None = None  # llama.cpp's
    add_special: bool = False
    with_pieces: bool = False
    parse_special: bool = True
    prompt: str | None = None  # vLLM's
    add_special_tokens: bool = True
    messages: Annotated[list[Message], Field(max_length=MAX_MESSAGES, fail_fast=True)] | None = None
    tools: Tools | None = None
    chat_template_kwargs: Json | None = None


class DetokenizeBody(Body):
    tokens: Annotated[list[int], FAIL_FAST]


class TokenizeCall(Call[TokenizeBody]):
    schema = TokenizeBody

    def requests(self, key_number: int | None) -> list[Work]:
        body, service = self._body, self._service
        if sum(given is not None for given in (body.content, body.prompt, body.messages)) != 1:
            raise ApiError(400, "give one of content, prompt and messages", "content")
        if body.messages is not None:
            messages = [message.for_template() for message in body.messages]
            options = overriding(
                self._defaults, {"chat_template_kwargs": body.chat_template_kwargs}
            )
            self._ids = service.tokens_of(messages, options, chat_toolbox(body.tools, None, None))
        else:
            add = body.add_special if body.prompt is None else body.add_special_tokens
            text = body.content or body.prompt or ""
            self._ids = service.counting.encode_text(text, "the text", add, not body.parse_special)
        return []

    def whole(self) -> Json:
        ids, length = self._ids, self._service.encoder.context_length
        tokens = list(map(cache(self._with_piece), ids)) if self._body.with_pieces else ids
        return {"tokens": tokens, "count": len(ids), "max_model_len": length}

    def _with_piece(self, token: int) -> Json:
        assert self._service.tokenizer
        data = self._service.tokenizer.token_bytes(token)
        text = data.decode(errors="ignore")
        return {"id": token, "piece": text if text.encode() == data else list(data)}


class DetokenizeCall(Call[DetokenizeBody]):
    schema = DetokenizeBody

    def whole(self) -> Json:
        encoder = self._service.counting
        if len(self._body.tokens) > encoder.context_length:
            raise ApiError(400, f"the limit is {encoder.context_length} tokens", "tokens")
        text = encoder.decode(self._body.tokens)
        return {"content": text, "prompt": text}
