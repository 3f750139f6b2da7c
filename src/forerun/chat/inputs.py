"""Turns messages, tools and a response format into a prompt, a grammar and a parser."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

from forerun.chat.call_grammar import call_syntax
from forerun.chat.output_parser import OutputParser
from forerun.chat.tools import Toolbox
from forerun.common.errors import ForerunError, require_extra
from forerun.engine.request import Request
from forerun.sampling.grammar import Syntax
from forerun.sampling.json_rules import answer_rules
from forerun.sampling.options import Options
from forerun.sampling.response_format import Format, format_of
from forerun.tokenizer.infill import Infill
from forerun.tokenizer.messages import (
    Messages,
    checked_messages,
    tools_in_words,
    with_system_message,
)
from forerun.tokenizer.prompts import Encoded, Prompt, PromptEncoder
from forerun.tokenizer.thoughts import Thoughts
from forerun.tokenizer.tokenizer import Tokenizer
from forerun.tokenizer.tool_use import IN_SYSTEM


def encode(
    encoder: PromptEncoder,
    prompt: Prompt | Infill,
    raw: bool,
    options: Options,
    toolbox: Toolbox | None = None,
) -> Encoded:
    """Encodes a prompt. A chat is told of its tools, and of the schema that its reply must fit."""
    if options.suffix and not isinstance(prompt, Infill):
        if not isinstance(prompt, str):
            raise ForerunError(
                "a suffix needs a prompt that is text, not messages or ids", "suffix"
            )
        prompt = Infill(prompt, options.suffix)
    if isinstance(prompt, Infill):
        return encoder.encode_infill(prompt)
    variables, answer = options.chat_template_kwargs, format_of(options.response_format)
    instructions = answer.instructions if answer else []
    tokenizer = encoder.tokenizer
    if toolbox and tokenizer and (toolbox.tools or tokenizer.tool_use.is_own):
        use = tokenizer.tool_use
        prompt = _linked(checked_messages(cast(list[Any], prompt)), tokenizer)
        if not use.is_own:  # a model that is to write our form must see its past calls in it too
            prompt = tools_in_words(prompt, tokenizer.written_calls)
        if toolbox.names and use.listed_by == IN_SYSTEM:
            prompt = with_system_message(prompt, tokenizer.system or "You can call these tools.")
            functions = [tool["function"] for tool in toolbox.described()]
            prompt[0] = {**prompt[0], "tools": json.dumps(functions, ensure_ascii=False)}
        elif toolbox.names and use.listed_by:
            variables = {**variables, use.listed_by: toolbox.described()}
        elif toolbox.names:
            instructions = [toolbox.instructions(use.form, tokenizer.as_control), *instructions]
    return encoder.encode(prompt, raw, variables, instructions, options.think)


def _linked(messages: Messages, tokenizer: Tokenizer) -> Messages:
    """Numbers the calls, so that the prompt is the same in every protocol and the ids suit every
    template. Results get the same ids, and their tools' names."""
    known: dict[Any, dict[str, str]] = {}
    count = 0
    for message in messages:
        for call in message.get("tool_calls", ()):
            own = f"call{(count := count + 1):05}"
            known[call.get("id")] = {"tool_call_id": own, "name": call["function"]["name"]}
            call |= {"id": own, "type": "function"}
        if message["role"] == "tool":
            message |= known.get(message.get("tool_call_id"), {})
        elif tokenizer.thought_format.channel and (thought := message.get("reasoning_content")):
            message |= {} if message["content"] else {"thinking": thought}  # gpt-oss's name for it
    return messages


def syntax_for(
    tokenizer: Tokenizer | None, answer: Format | None, toolbox: Toolbox | None
) -> Syntax | None:
    """Returns the grammar that the reply must follow after its thoughts, or None for free text."""
    if toolbox and toolbox.names and tokenizer:
        require_extra("tools", "server", "llguidance")
        return call_syntax(toolbox, tokenizer, answer)
    if answer is None:
        return None
    require_extra("response_format", "server", "llguidance")
    return Syntax(answer_rules("answer", answer), "response_format")


def thoughts_after(tokenizer: Tokenizer | None, prompt: list[int], has_grammar: bool) -> Thoughts:
    """Returns whether the reply may start with thoughts. Some models spell theirs in ordinary
    tokens, unasked, but a grammar must not lead a model into thoughts that it knows nothing of."""
    if tokenizer is None or (has_grammar and not tokenizer.may_think(prompt)):
        return Thoughts.NONE
    return tokenizer.thoughts_after(prompt)


def parser_for(request: Request) -> OutputParser:
    """Returns a parser for a reply that has no tool calls."""
    return OutputParser(thoughts_after(request.tokenizer, request.prompt, False), request.tokenizer)


def with_parser(request: Request, toolbox: Toolbox) -> tuple[Request, Callable[[], OutputParser]]:
    """Returns the request with its stop strings limited to content, and its parsers' factory."""
    thoughts = thoughts_after(request.tokenizer, request.prompt, bool(request.grammar))
    stops, make = request.options.stop, partial(OutputParser, thoughts, request.tokenizer, toolbox)
    if request.tokenizer:
        # Content never has special tokens, so they stop anywhere, but for those around thoughts.
        special = {*request.tokenizer.hidden.values()} - {
            *request.tokenizer.thought_tokens.values()
        }
        anywhere = tuple(stop for stop in stops if any(token in stop for token in special))
        if in_content := [stop for stop in stops if stop not in anywhere]:
            make, options = partial(make, in_content), replace(request.options, stop=anywhere)
            request = replace(request, options=options, make_stop_rule=lambda: make().stops_at)
    return request, make
