"""Holds a chat's messages, saves and loads them, and fits them to the model's context."""

import json
import os
from bisect import bisect_left
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forerun.api.llm import LLM
from forerun.api.records import seed_for
from forerun.common.errors import ForerunError, log
from forerun.common.storage import write_whole
from forerun.common.textfiles import parse_json, read_text
from forerun.sampling.options import prompt_options
from forerun.tokenizer.messages import Messages, checked_messages
from forerun.tokenizer.prompts import PromptTooLongError

_REPLY_ROOM = 1024  # tokens, or a quarter of a short context


class Conversation:
    def __init__(self, system: str | None = None) -> None:
        self.system = system
        self.messages: Messages = []  # those after the system message
        self.asked: Messages = []  # the messages up to the last question, answered or not
        self.files: list[Path] = []  # where it was loaded from and saved, the latest last
        self._forgotten = 0  # how many of the messages the model no longer sees
        self._requests = 0

    @classmethod
    def load(cls, path: Path) -> "Conversation":
        value = parse_json(read_text(path), str(path))
        value = value.get("messages") if isinstance(value, dict) else value
        if not isinstance(value, list):
            raise ForerunError(f"{path} should hold a JSON array of messages")
        try:
            messages = checked_messages(value)
        except ForerunError as error:
            raise ForerunError(f"in {path}, {error}") from None
        has_system = messages and messages[0]["role"] == "system"
        loaded = cls(messages.pop(0)["content"] if has_system else None)
        loaded.messages, loaded.files = messages, [Path(os.path.realpath(path))]
        loaded._requests = len(starts := _turn_starts(messages))
        loaded.asked = messages[: starts[-1] + 1] if starts else []
        return loaded

    def save(self, path: Path) -> None:
        path = Path(os.path.realpath(path))
        if os.path.exists(path) and path not in self.files:
            raise ForerunError(f"{path} exists, and is not this conversation's: name another file")
        text = json.dumps(self._after_system(self.messages), ensure_ascii=False, indent=2) + "\n"
        write_whole(path, lambda to: to.write_text(text, "utf-8", "backslashreplace"))
        self.files.append(path)

    def ask(self, question: str) -> None:
        self.asked = [*self.messages, {"role": "user", "content": question}]

    def answer(self, content: str, thoughts: str = "") -> None:
        """Records the answer to the last question, in place of any earlier one."""
        # Some templates refuse an empty turn.
        message = {"role": "assistant", "content": content.strip() or "..."}
        self.messages = [
            *self.asked,
            message | ({"reasoning_content": thoughts} if thoughts else {}),
        ]

    def next_seed(self, seed: int | None) -> int | None:
        """Returns the next turn's seed. With one seed for all, replies would be much the same."""
        self._requests += 1
        return seed if seed is None or self._requests == 1 else seed_for(seed, self._requests)

    def prompt(self, llm: LLM, request: Mapping[str, Any]) -> Messages:
        """Returns the messages to send, without the oldest turns if the reply would lack room."""

        def length(start: int) -> int:
            return len(
                llm.encode(self._after_system(self.asked[start:]), **prompt_options(request))
            )

        def fits(start: int, limit: int) -> bool:
            try:
                return length(start) <= limit
            except PromptTooLongError:
                return False

        room = min(request.get("max_tokens", _REPLY_ROOM), _REPLY_ROOM, llm.context_length // 4)
        starts, limit = _turn_starts(self.asked), llm.context_length - room
        length(starts[-1])  # a question that cannot fit by itself raises here, and costs no turns
        if self._forgotten < starts[-1] and not fits(self._forgotten, limit):
            # Make room for several turns, since each cut means a prefill of the whole chat.
            cut = bisect_left(starts[:-1], True, key=lambda start: fits(start, limit * 3 // 4))
            self._forgotten = starts[cut]
            log.warning(f"the context is full: the model no longer sees the oldest {cut} turns")
        return self._after_system(self.asked[min(self._forgotten, starts[-1]) :])

    def _after_system(self, messages: Messages) -> Messages:
        own = [] if self.system is None else [{"role": "system", "content": self.system}]
        return [*own, *messages]


def _turn_starts(messages: Messages) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == "user"]
