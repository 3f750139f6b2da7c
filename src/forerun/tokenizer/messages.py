"""Validates a conversation, and rewrites the messages that the chat template would drop."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from forerun.common.errors import ForerunError
from forerun.common.textfiles import deeper_than, parse_json
from forerun.tokenizer.thoughts import CLOSING, OPENING

MAX_DEPTH = 128

Messages = list[dict[str, Any]]
WriteCalls = Callable[[Sequence[Mapping[str, Any]]], str]  # in the model's form

_INSTRUCTING = ("system", "developer")
_MEDIA = {"image": "an image", "audio": "audio", "video": "a video"}
_THOUGHTS = re.compile(rf"\A\s*{OPENING}.*?({CLOSING}\s*|\Z)", re.DOTALL)
_MARK = "73190528{:05}"  # digits pass unchanged through a template's filters


def checked_messages(messages: Sequence[Any]) -> Messages:
    """Validates messages, which may be objects of OpenAI's client, and returns them as dicts."""
    plain = [m.model_dump() if hasattr(m, "model_dump") else m for m in messages]
    return [_checked(message, number) for number, message in enumerate(plain, 1)]


def _checked(given: Any, number: int) -> dict[str, Any]:
    message = dict(given) if isinstance(given, Mapping) else {}
    message = {key: value for key, value in message.items() if value is not None}
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise ForerunError(f"message {number} has tool_calls that are not a list", "messages")
        message["tool_calls"] = [_call(call, number) for call in calls]
        message.setdefault("content", "")
    if kind := _medium(message):
        raise ForerunError(f"message {number} has {kind}, and Forerun reads only text", "messages")
    if isinstance(parts := message.get("content"), list) and all(map(_is_text, parts)):
        message["content"] = "\n".join(part["text"] for part in parts)
    if not all(isinstance(message.get(key), str) for key in ("role", "content")):
        raise ForerunError(f"message {number} needs a role and a content, both strings")
    if deeper_than(message, MAX_DEPTH):
        raise ForerunError(f"message {number} is nested deeper than {MAX_DEPTH}", "messages")
    return message


def _is_text(part: Any) -> bool:
    kinds = ("text", "input_text", "output_text")
    return (
        isinstance(part, Mapping)
        and part.get("type") in kinds
        and isinstance(part.get("text"), str)
    )


def _medium(message: Mapping[str, Any]) -> str | None:
    """Names what a message has beside text, in the forms of OpenAI, transformers and Ollama."""
    parts = message["content"] if isinstance(message.get("content"), list | tuple) else ()
    keys = [str(part.get("type", [*part])) for part in parts if isinstance(part, Mapping)]
    keys += [key for key in ("image", "images") if key in message and message[key] != []]
    return next((name for word, name in _MEDIA.items() if any(word in key for key in keys)), None)


def _call(given: Any, number: int) -> dict[str, Any]:
    call = given.model_dump(exclude_none=True) if hasattr(given, "model_dump") else given
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise ForerunError(f"message {number} has a tool call with no function's name", "messages")
    if isinstance(arguments := function.get("arguments", {}), str):
        # Templates write the arguments as JSON themselves. A call that was cut short stays text.
        with suppress(ForerunError):
            arguments = parse_json(arguments or "{}", "arguments")
    # Some templates write the whole call, so its keys get a fixed order.
    known = {key: call[key] for key in ("id", "type") if key in call}
    return {**known, **call, "function": {"name": function["name"], "arguments": arguments}}


def with_system_message(messages: Messages, default: str | None) -> Messages:
    if not default or messages[0]["role"] in _INSTRUCTING:
        return messages
    return [{"role": "system", "content": default}, *messages]


def without_thoughts(messages: Messages) -> Messages:
    return [
        {**each, "content": _answer_in(each["content"])} if each["role"] == "assistant" else each
        for each in messages
    ]


def _answer_in(reply: str) -> str:
    return reply and (_THOUGHTS.sub("", reply) or "...")  # some templates refuse an empty turn


def instructed(messages: Messages, instructions: Sequence[str]) -> Messages:
    """Returns the messages with `instructions` appended to the system message."""
    if not instructions:
        return messages
    own = messages[:1] if messages[0]["role"] in _INSTRUCTING else []
    text = "\n\n".join([*(message["content"] for message in own), *instructions])
    return [{"role": "system", **(own[0] if own else {}), "content": text}, *messages[len(own) :]]


def in_turns(messages: Messages, render: Callable[[Messages], str]) -> Messages:
    """Helps a template that refuses or drops a later system message, or two user turns in a row.

    Agents send both. Each stays in its place, so that the prompt's start stays in the cache.
    """
    turns: list[Messages] = []
    for message in messages:
        is_late = (
            message["role"] in _INSTRUCTING and turns and turns[-1][0]["role"] not in _INSTRUCTING
        )
        message = {**message, "role": "user"} if is_late else message
        if turns and turns[-1][0]["role"] == message["role"] in ("user", *_INSTRUCTING):
            turns[-1].append(message)
        else:
            turns.append([message])
    if len(turns) == len(messages) and all(
        t[0]["role"] == m["role"] for t, m in zip(turns, messages, strict=True)
    ):
        return messages
    if (lost := _lost(messages, render, always=True)) is not None and lost.isdisjoint(_INSTRUCTING):
        return messages
    return [{**turn[0], "content": "\n\n".join(each["content"] for each in turn)} for turn in turns]


def tools_in_words(
    messages: Messages, write: WriteCalls, calls: bool = True, results: bool = True
) -> Messages:
    """Rewrites tool calls and results as plain text, for a template that cannot show them."""
    plain: Messages = []
    for previous, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool" and results:
            text = f"The function's result: {message['content']}"
            if previous.get("role") == "tool":  # some templates insist on turns
                plain[-1]["content"] += f"\n{text}"
            else:
                plain.append({**message, "role": "user", "content": text})
        elif "tool_calls" in message and calls:
            text = "\n".join(filter(None, [message["content"], write(message["tool_calls"])]))
            plain.append({**message, "content": text})
            del plain[-1]["tool_calls"]
        else:
            plain.append(message)
    return plain


def fitted(
    messages: Messages, render: Callable[[Messages], str], write: WriteCalls, is_instructed: bool
) -> Messages:
    """Returns the messages, with those rewritten that the template would silently drop.

    A template's refusal of a system message stands, unless we added the message (`is_instructed`).
    """
    lost = _lost(messages, render)
    if any("tool_calls" in m or m["role"] == "tool" for m in messages) and lost != set():
        calls, results = (lost is None or kind in lost for kind in ("tool_calls", "tool"))
        lost = _lost(messages := tools_in_words(messages, write, calls, results), render)
    moves_system = is_instructed if lost is None else not lost.isdisjoint(_INSTRUCTING)
    if moves_system:
        messages = _one_system_message(messages)
        lost = _lost(messages, render)
        if lost is None or "system" in lost:
            lost = _lost(messages := without_system_message(messages), render)
    if lost:
        raise ForerunError(
            f"the model's chat template leaves out messages whose role is {min(lost)!r:.40}: "
            "use system, user, assistant or tool",
            "messages",
        )
    return messages


def _lost(
    messages: Messages, render: Callable[[Messages], str], always: bool = False
) -> set[str] | None:
    """Returns the roles (and "tool_calls") that the template drops, or None if it raises."""
    kinds: list[str] = []

    def mark(kind: str) -> str:
        kinds.append(kind)
        return _MARK.format(len(kinds) - 1)

    marked = []  # the same conversation, with a unique mark in place of each text
    for message in messages:
        role = message["role"]
        marked.append({**message, "content": "-" if role in ("user", "assistant") else mark(role)})
        if "tool_calls" in message:
            marked[-1]["tool_calls"] = [
                {**call, "function": {**call["function"], "name": mark("tool_calls")}}
                for call in message["tool_calls"]
            ]
    if not (kinds or always):
        return set()
    try:
        shown = set(re.findall(_MARK[:8] + r"\d{5,}", render(marked)))
    except ForerunError:
        return None
    return {kind for index, kind in enumerate(kinds) if _MARK.format(index) not in shown}


def _one_system_message(messages: Messages) -> Messages:
    texts = [message["content"] for message in messages if message["role"] in _INSTRUCTING]
    others = [message for message in messages if message["role"] not in _INSTRUCTING]
    return [{"role": "system", "content": "\n\n".join(texts)}, *others]


def without_system_message(messages: Messages) -> Messages:
    """Moves the text of the system message to the start of the first user turn."""
    system, *others = messages
    own = others[:1] if others and others[0]["role"] == "user" else []
    text = "\n\n".join(message["content"] for message in (system, *own))
    return [{**(own[0] if own else {}), "role": "user", "content": text}, *others[len(own) :]]
