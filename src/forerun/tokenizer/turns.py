"""Rewrites a prompt from one model's chat template into another's."""

import re
from dataclasses import dataclass

from forerun.common.errors import ForerunError
from forerun.common.prefixes import common_length
from forerun.tokenizer.tokenizer import Tokenizer

_TEXT = "ZZTEXTZZ"


@dataclass(frozen=True)
class Turns:
    """The text that a chat template writes around the messages."""

    start: str  # up to the first question, with any default system message
    around_system: tuple[str, str]  # the same before and after a system message
    before_reply: str
    after_reply: str  # up to the next question

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Turns | None":
        if tokenizer.template is None:
            return None
        around = _around(tokenizer, "user", "assistant", "user")
        if len(around) != 4:
            return None
        start, earlier, after, last = around
        before = last[: common_length(earlier, last)]  # thoughts may open only the last reply
        first, second, *_ = *_around(tokenizer, "system", "user"), "", ""
        return cls(start, (first, second), before, after) if before and after else None

    @property
    def user_header(self) -> str:
        shared = common_length(self.start[::-1], self.after_reply[::-1])
        return self.start[len(self.start) - shared :]

    def _message_in(self, system: str) -> str:
        before, after = self.around_system
        return (system + self.user_header).removeprefix(before).removesuffix(after)

    def rewritten(self, prompt: str, other: "Turns") -> str:
        """Returns a chat as the other template writes it. A system message that is not the default
        one goes before the first question."""
        start = ""
        if self.user_header.strip() and self.user_header in prompt:
            system, _, prompt = prompt.partition(self.user_header)
            own = "" if system + self.user_header == self.start else self._message_in(system)
            start = other.start + (own + "\n\n" if own else "")
        marks = {self.before_reply: other.before_reply, self.after_reply: other.after_reply}
        return start + re.sub("|".join(map(re.escape, marks)), lambda mark: marks[mark[0]], prompt)


def _around(tokenizer: Tokenizer, *roles: str) -> list[str]:
    try:
        chat = tokenizer.render_chat([{"role": role, "content": _TEXT} for role in roles], {}, None)
    except ForerunError:
        return []
    return tokenizer.decode(tokenizer.encode_chat(chat), False).split(_TEXT)


class PromptTranslator:
    def __init__(self, source: Tokenizer, target: Tokenizer) -> None:
        self._source, self._target = source, target
        self._turns = Turns.of(source), Turns.of(target)

    def __call__(self, prompt: list[int]) -> list[int]:
        ours, theirs = self._turns
        if ours and theirs and ours.before_reply in (chat := self._source.decode(prompt, False)):
            return self._target.encode_chat(ours.rewritten(chat, theirs))
        return self._target.encode(self._source.decode(prompt), add_special_tokens=True)
