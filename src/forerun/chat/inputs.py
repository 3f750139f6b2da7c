"""Turns messages, tools and a response format into a prompt, a grammar and a parser."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

from forerun.chat.output_parser import OutputParser
from forerun.chat.tools import Toolbox
from forerun.common.errors import require_extra
from forerun.engine.request import Request
from forerun.sampling.grammar import Syntax
from forerun.sampling.json_rules import answer_rules
from forerun.sampling.response_format import Format
from forerun.tokenizer.messages import checked_messages, tools_in_words
from forerun.tokenizer.prompts import Encoded, Prompt, PromptEncoder
from forerun.tokenizer.thoughts import Thoughts
from forerun.tokenizer.tokenizer import Tokenizer


def encode(
    encoder: PromptEncoder,
    prompt: Prompt,
    raw: bool,
    variables: Mapping[str, Any],
    answer: Format | None,
    toolbox: Toolbox | None = None,
    think: bool | None = None,
) -> Encoded:
    """Encodes a prompt. A chat is told of its tools, and of the schema that `answer` has."""
    instructions = answer.instructions if answer else []
    if toolbox and not toolbox.form.in_template:
        # A model that is to write our form of call must see its past calls in that form too.
        prompt = tools_in_words(checked_messages(cast(list[Any], prompt)))
        instructions = [*toolbox.instructions(), *instructions]
    elif toolbox and toolbox.names:
        variables = {**variables, "tools": toolbox.described()}
    return encoder.encode(prompt, raw, variables, instructions, think)


def syntax_for(
    tokenizer: Tokenizer | None, answer: Format | None, toolbox: Toolbox | None
) -> Syntax | None:
    """Returns the grammar that the reply must follow after its thoughts, or None for free text."""
    if toolbox and toolbox.names and tokenizer:
        return toolbox.syntax(tokenizer, answer)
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


def with_parser(request: Request, toolbox: Toolbox) -> tuple[Request, Callable[[], OutputParser]]:
    """Returns the request with its stop strings limited to content, and its parsers' factory."""
    thoughts = thoughts_after(request.tokenizer, request.prompt, bool(request.grammar))
    stops, make = request.options.stop, partial(OutputParser, thoughts, request.tokenizer, toolbox)
    if request.tokenizer and (toolbox.names or thoughts is not Thoughts.NONE):
        # Content never has special tokens, so they stop anywhere, but for those around thoughts.
        special = {*request.tokenizer.hidden.values()} - {
            *request.tokenizer.thought_tokens.values()
        }
        anywhere = tuple(stop for stop in stops if any(token in stop for token in special))
        if in_content := [stop for stop in stops if stop not in anywhere]:
            make, options = partial(make, in_content), replace(request.options, stop=anywhere)
            request = replace(request, options=options, make_stop_rule=lambda: make().stops_at)
    return request, make
