"""Renders chat templates in a sandbox, with the helpers that transformers gives them."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2 import nodes

from forerun.common.errors import ForerunError, first_line
from forerun.tokenizer.sandbox import Sandbox, limited

Message = Mapping[str, Any]

# Stop strings for a model with no chat template, which would go on to write the next turn.
NEXT_SPEAKER = ("\nuser:", "\nassistant:", "\nsystem:")


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source, self._special_tokens = source, special_tokens
        self._compiled: jinja2.Template | None = None

    @cached_property
    def source(self) -> str:
        return self._source

    def mentions(self, text: str) -> bool:
        """Unlike `source`, this never fetches a template."""
        return text in self._source

    @property
    def is_dated(self) -> bool:
        return "strftime_now" in self.source

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any], now: datetime | None = None
    ) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        own = {"messages": messages, "strftime_now": (now or datetime.now()).strftime}
        values = {**self._special_tokens, **defaults, **variables, **own}
        try:
            with limited(values):  # compiling evaluates constants
                self._compiled = self._compiled or _compile(self.source)
                return self._compiled.render(values)
        except Exception as error:  # a template can fail in any way that Python can
            raise ForerunError(f"the model's chat template failed: {first_line(error)}") from None


def check_template(source: str, name: str) -> None:
    """Refuses text that is no chat template, so that the mistake shows before any chat."""
    remedy = "give a chat template in Jinja, as in a model's chat_template.jinja"
    try:
        with limited({}):
            _compile(source)
    except Exception as error:
        raise ForerunError(f"{name} does not compile ({first_line(error)}): {remedy}") from None
    if "messages" not in source:
        raise ForerunError(f"{name} never uses `messages`: {remedy}")


def render_plainly(messages: Sequence[Message]) -> str:
    lines = [f"{message['role']}: {message['content']}\n" for message in messages]
    return "".join(lines) + "assistant:"


class _GenerationTag(jinja2.ext.Extension):
    """Ignores the tag `{% generation %}`, which marks the assistant's text for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _compile(source: str) -> jinja2.Template:
    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    sandbox = Sandbox([_GenerationTag, jinja2.ext.loopcontrols], {"tojson": to_json})
    sandbox.globals["raise_exception"] = raise_exception
    return sandbox.template(source)
