"""Finds out how a chat template tells of tools and writes their calls, by trying it."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

from forerun.common.errors import ForerunError
from forerun.tokenizer.call_forms import FORMS, HERMES, CallForm
from forerun.tokenizer.template import ChatTemplate

IN_SYSTEM = "system"  # the system message has the tools, as JSON text under the key `tools`
_VARIABLES = ("tools", "xml_tools")

_TEXT = {"type": "string", "description": "-"}
_PARAMETERS = {"type": "object", "properties": {"zkey": _TEXT}, "required": ["zkey"]}
_FUNCTION = {"name": "zname", "description": "ztold", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_QUESTION = {"role": "user", "content": "zasked"}
_ARGUMENTS = {"zkey": "zvalue"}
_ID = "zid000000"  # Mistral's templates insist on nine characters

Render = Callable[[list[dict[str, Any]], dict[str, Any]], str]


@dataclass(frozen=True)
class ToolUse:
    form: CallForm = HERMES
    is_own: bool = False  # False if Forerun teaches the form
    listed_by: str = ""  # the variable through which the template lists tools, or IN_SYSTEM


def tool_use_of(template: ChatTemplate | None, tokens: Collection[str]) -> ToolUse:
    """`tokens` are the vocabulary's added tokens."""

    def render(messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        with suppress(ForerunError):
            return template.render(messages, variables) if template else ""
        return ""

    listed_by = next(
        (name for name in _VARIABLES if "ztold" in render([_QUESTION], {name: _TOOLS})), ""
    )
    system = {"role": "system", "content": "-", "tools": json.dumps(_TOOLS)}
    listed_by = listed_by or IN_SYSTEM * ("ztold" in render([system, _QUESTION], {}))
    if turn := next((turn for turn in _turns_with_a_call(render) if "zvalue" in turn), ""):
        found = (form for form in FORMS if _is_written_in(turn, form))
    else:  # it leaves past calls out, so only the tokens and its own words tell
        source = template.source if template and listed_by else None
        found = (form for form in FORMS if source and _has_markers(form, tokens, source))
    form = next(found, None)
    return ToolUse(form, True, listed_by) if form else ToolUse()


def _call(arguments: Any) -> dict[str, Any]:
    return {"id": _ID, "type": "function", "function": {"name": "zname", "arguments": arguments}}


def _turns_with_a_call(render: Render) -> Iterator[str]:
    """Some templates want the arguments as text, and some write a call only if content is None."""
    result = {"role": "tool", "tool_call_id": _ID, "name": "zname", "content": "-"}
    for arguments, content in product((_ARGUMENTS, json.dumps(_ARGUMENTS)), ("", None)):
        reply = {"role": "assistant", "content": content, "tool_calls": [_call(arguments)]}
        yield render([_QUESTION, reply, result], {"tools": _TOOLS}).partition("zasked")[2]


def _is_written_in(turn: str, form: CallForm) -> bool:
    def plain(text: str) -> str:
        return re.sub(r"\s", "", text).replace("'", '"')

    texts = [h.replace("$name", "zname") + json.dumps(_ARGUMENTS) for h in form.headers]
    texts = texts or [form.written([_call(_ARGUMENTS)])]
    patterns = (re.escape(plain(text)).replace(_ID, r"\w+") for text in texts)
    # With no opening, a form must not be taken for the inside of another's list or tag.
    start = "" if form.opens else r"(?<![\[,])(?<!call>)(?<!calls>)"
    return any(re.search(start + pattern, plain(turn)) for pattern in patterns)


def _has_markers(form: CallForm, tokens: Collection[str], source: str) -> bool:
    return form.trigger in form.markers and all(m in tokens or m in source for m in form.markers)
