"""Chat templates, rendered in Jinja's sandbox with the helpers that transformers gives them."""

import io
import json
import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from forerun.errors import ForerunError, first_line

Message = Mapping[str, Any]

# Where a model without a template has started to speak for somebody else.
NEXT_SPEAKER = ("\nuser:", "\nassistant:", "\nsystem:")

# The sandbox keeps a template from the machine, but not from looping for ever.
MAX_SECONDS = 5  # of the processor, so a busy machine does not count
MAX_CHARACTERS = 2**27
_DEADLINE = "the deadline"  # a name that no template can spell


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens
        self._compiled: jinja2.Template | None = None

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        own = {"messages": messages, _DEADLINE: time.thread_time() + MAX_SECONDS}
        try:
            self._compiled = self._compiled or _compile(self.source)
            values = {**self._special_tokens, **defaults, **variables, **own}
            text = io.StringIO(newline="")
            for piece in self._compiled.generate(values):
                if text.tell() + len(piece) > MAX_CHARACTERS:
                    raise jinja2.TemplateError(f"it wrote over {MAX_CHARACTERS:,} characters")
                text.write(piece)
            return text.getvalue()
        except Exception as error:  # a template can fail in any way that Python can
            raise ForerunError(f"the model's chat template failed: {first_line(error)}") from None


def render_plainly(messages: Sequence[Message]) -> str:
    lines = [f"{message['role']}: {message['content']}\n" for message in messages]
    return "".join(lines) + "assistant:"


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _TimedSandbox(ImmutableSandboxedEnvironment):
    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        if time.thread_time() > context.parent[_DEADLINE]:
            raise jinja2.TemplateError(f"it ran for over {MAX_SECONDS} seconds")
        return super().call(context, function, *arguments, **options)

    def turn(self) -> None:
        """Each turn of a loop calls this, so as to pass through `call`."""


def _compile(source: str) -> jinja2.Template:
    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = _TimedSandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    tree = environment.parse(source)
    for loop in list(tree.find_all(nodes.For)):
        turn = nodes.Call(nodes.EnvironmentAttribute("turn"), [], [], None, None)
        loop.body.insert(0, nodes.ExprStmt(turn, lineno=loop.lineno).set_environment(environment))
    return environment.from_string(tree)
