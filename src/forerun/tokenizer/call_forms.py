"""The forms in which models write tool calls, as data for one writer, grammar and parser.

In a form's texts, a line break stands for a little white space or none, except beside a `$value`.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

MARKER = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")  # which many vocabularies have as one token
# Any other key is put in quotes.
BARE_KEY = r"""[^\s"'<>()\[\]{},:=\\](?:[^\x00-\x1f"'<>()\[\]{},:=\\]*[^\s"'<>()\[\]{},:=\\])?"""


@dataclass(frozen=True)
class Notation:
    """How values are spelled. JSON's spellings are understood in each one."""

    comma: str = ", "
    colon: str = ": "
    quote: str = ""  # a marker around strings, which then have no escapes, while keys are bare
    python: bool = False  # also True, False, None and single quotes

    def written(self, value: Any, control: Callable[[str], str] = str) -> str:
        if self.quote and isinstance(value, str):
            return control(self.quote) + value + control(self.quote)
        if isinstance(value, Mapping):
            pairs = (
                self._key(str(k), control) + self.written(v, control) for k, v in value.items()
            )
            return "{" + self.comma.join(pairs) + "}"
        if isinstance(value, list | tuple):
            return "[" + self.comma.join(self.written(item, control) for item in value) + "]"
        return json.dumps(value, ensure_ascii=False, default=str)

    def _key(self, key: str, control: Callable[[str], str]) -> str:
        is_bare = self.quote and re.fullmatch(BARE_KEY, key)
        return (key if is_bare else self.written(key, control)) + self.colon


JSON, PYTHON = Notation(), Notation(python=True)


@dataclass(frozen=True)
class CallForm:
    """A reply's calls are `opening`, then each `call` with `between`, and then `closing`."""

    name: str
    opening: str
    call: str  # with $name and $arguments, and maybe an $id that the model makes up
    closing: str = ""
    between: str | None = None  # by default, each call has the opening
    parallel: bool = True
    other_calls: tuple[str, ...] = ()  # the ways in which models stray from `call`
    other_trigger: str = ""  # what some models spell, in ordinary tokens, for the opening's marker
    notation: Notation = JSON
    argument: str = ""  # with $key and $value. Without it, the arguments are one object.
    separator: str = ""  # between two of those
    raw: bool = False  # an argument that is a string has no quotes
    opens: bool = True  # False if the opening is usually left out
    ending: str = ""  # a token that may follow, to ask for the results
    headers: tuple[str, ...] = ()  # if a call is a message of its own, the ways to start that
    comment: str = ""  # the header of a message to the user before such a call

    @property
    def trigger(self) -> str:
        """The start of the opening, at which the content ends."""
        found = MARKER.match(self.opening)
        return found[0] if found else self.opening

    @property
    def joint(self) -> str:
        return "\n" + self.opening if self.between is None else self.between

    @property
    def heads(self) -> list[str]:
        return self._sides(0)

    @property
    def tails(self) -> list[str]:
        return self._sides(1)

    @property
    def bare_heads(self) -> list[str]:
        """The heads that show by themselves that a reply is a call, should it lack the opening."""
        heads = [head.lstrip() for head in self.heads if self.opening == self.trigger]
        return [head for head in heads if head.startswith(('{"', "<function="))]

    @property
    def markers(self) -> set[str]:
        texts = (self.opening, self.call, self.closing, self.joint, self.argument, self.ending)
        return {*MARKER.findall(" ".join([*texts, self.notation.quote, *self.headers]))}

    def written(
        self, calls: Sequence[Mapping[str, Any]], control: Callable[[str], str] = str
    ) -> str:
        """Writes calls that have OpenAI's shape. `control` gets the form's own texts."""
        texts = [
            _filled(
                control(self.call),
                name=call["function"]["name"],
                id=call.get("id", number),
                arguments=self._arguments(call["function"]["arguments"], control),
            )
            for number, call in enumerate(calls)
        ]
        opening, joint = (self.opening, self.joint) if self.opens else ("", "\n")
        return control(opening) + control(joint).join(texts) + control(self.closing)

    def _arguments(self, arguments: Any, control: Callable[[str], str]) -> str:
        if not isinstance(arguments, Mapping):  # the text of a call that was cut short
            return str(arguments)
        if not self.argument:
            return self.notation.written(arguments, control)
        return self.separator.join(
            _filled(
                control(self.argument),
                key=argument_key(str(key)),
                id=json.dumps(is_text := isinstance(value, str)),
                value=value if self.raw and is_text else self.notation.written(value, control),
            )
            for key, value in arguments.items()
        )

    def _sides(self, side: int) -> list[str]:
        calls = (self.call, *self.other_calls)
        return list(dict.fromkeys(call.split("$arguments")[side] for call in calls))


def argument_key(key: str) -> str:
    return key if re.fullmatch(BARE_KEY, key) else json.dumps(key)


def _filled(text: str, **values: object) -> str:
    return re.sub(rf"\$({'|'.join(values)})", lambda found: str(values[found[1]]), text)


_OBJECT = '{"name": "$name", "arguments": $arguments}'
_WITH_ID = '{"name": "$name", "arguments": $arguments, "id": "$id"}'
_LLAMAS = '{"name": "$name", "parameters": $arguments}'
_TO = " to=functions.$name"


def _listed(name: str, opening: str, closing: str, call: str = _OBJECT) -> CallForm:
    others = (_OBJECT,) if call == _WITH_ID else ()
    return CallForm(name, f"{opening}\n[", call, f"]{closing}", ", ", other_calls=others)


def _tagged(name: str, opening: str, call: str, argument: str, closing: str = "") -> CallForm:
    form = CallForm(name, opening, call, closing, "" if closing else None)
    return replace(form, notation=PYTHON, argument=argument, raw=True)


def _invoked(name: str, tag: str, prefix: str = "", more: str = "") -> CallForm:
    call = f'\n<{prefix}invoke name="$name">$arguments\n</{prefix}invoke>'
    argument = f'\n<{prefix}parameter name="$key"{more}>$value</{prefix}parameter>'
    return _tagged(name, f"<{prefix}{tag}>", call, argument, f"\n</{prefix}{tag}>")


def _deepseeks(name: str, call: str) -> CallForm:
    begin, end, all_begin, all_end, sep = (
        "<\uff5ctool▁{}\uff5c>".format(word.replace(" ", "▁"))
        for word in ("call begin", "call end", "calls begin", "calls end", "sep")
    )
    return CallForm(name, all_begin, begin + call.replace("$sep", sep) + end, all_end, "\n")


# Forerun teaches this one to a model whose own form it does not know.
HERMES = CallForm("Hermes", "<tool_call>", f"\n{_OBJECT}\n</tool_call>")

# A model has the first form in which its template writes calls, or else whose tokens it has.
FORMS = (
    HERMES,
    _tagged(
        "Qwen3.5",
        "<tool_call>",
        "\n<function=$name>$arguments\n</function>\n</tool_call>",
        "\n<parameter=$key>\n$value\n</parameter>",
    ),
    _tagged(
        "Seed-OSS",
        "<seed:tool_call>",
        "\n<function=$name>$arguments\n</function>\n</seed:tool_call>",
        "\n<parameter=$key>$value</parameter>",
    ),
    _tagged(
        "GLM",
        "<tool_call>",
        "$name$arguments\n</tool_call>",
        "\n<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>",
    ),
    CallForm(
        "Gemma 4",
        "<|tool_call>",
        "call:$name$arguments<tool_call|>",
        notation=Notation(",", ":", '<|"|>', python=True),
        ending="<|tool_response>",
    ),
    CallForm(
        "gpt-oss",
        "to=functions.",
        "$name$arguments",
        parallel=False,
        headers=tuple(
            f"{recipient} {kind}json<|message|>"
            for recipient in (f"{_TO}<|channel|>commentary", f"<|channel|>commentary{_TO}")
            for kind in ("", "<|constrain|>")
        ),
        comment="<|channel|>commentary<|message|>",
    ),
    CallForm("Mistral", "[TOOL_CALLS]", "$name[ARGS]$arguments"),
    CallForm("Mistral Small 3.2", "[TOOL_CALLS]", "$name[CALL_ID]$id[ARGS]$arguments"),
    _listed("Mistral NeMo", "[TOOL_CALLS]", "", _WITH_ID),
    CallForm(
        "LFM2",
        "<|tool_call_start|>[",
        "$name($arguments)",
        "]<|tool_call_end|>",
        ", ",
        notation=PYTHON,
        argument="$key=$value",
        separator=", ",
    ),
    _listed("Phi", "<|tool_call|>", "<|/tool_call|>"),
    replace(_listed("Granite 3", "<|tool_call|>", ""), other_trigger="<tool_call>"),
    _listed("Apriel", "<tool_calls>", "</tool_calls>", _WITH_ID),
    _listed("Nemotron 2", "<TOOLCALL>", "</TOOLCALL>"),
    _listed("Apertus", "<|tools_prefix|>", "<|tools_suffix|>", '{"$name": $arguments}'),
    CallForm(
        "Command R7B",
        "<|START_ACTION|>[",
        '\n    {"tool_call_id": "$id", "tool_name": "$name", "parameters": $arguments}',
        "\n]<|END_ACTION|>",
        ",",
    ),
    _deepseeks("DeepSeek V3.1", "$name$sep$arguments"),
    _deepseeks("DeepSeek R1", "function$sep$name\n```json\n$arguments\n```"),
    _invoked("DeepSeek V3.2", "function_calls", "\uff5cDSML\uff5c", ' string="$id"'),
    _invoked("DeepSeek V4", "tool_calls", "\uff5cDSML\uff5c", ' string="$id"'),
    CallForm("MiniMax M1", "<tool_calls>", f"\n{_OBJECT}", "\n</tool_calls>", ""),
    _invoked("MiniMax M2", "minimax:tool_call"),
    CallForm(
        "Kimi K2",
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>$arguments"
        "<|tool_call_end|>",
        "<|tool_calls_section_end|>",
        "",
    ),
    CallForm(
        "Solar",
        "<|tool_calls|>",
        "<|tool_call:begin|>$id<|tool_call:name|>$name<|tool_call:args|>$arguments"
        "<|tool_call:end|>",
        between="",
    ),
    CallForm("GigaChat", "<|function_call|>", _OBJECT, parallel=False),
    CallForm("Functionary", "<function=", "$name>$arguments</function>"),
    CallForm(
        "Llama 3",
        "<|python_tag|>",
        _LLAMAS,
        parallel=False,
        other_calls=('{"type": "function", ' + _LLAMAS[1:], _LLAMAS.replace(" ", "")),
        opens=False,
    ),
)
