"""How thinking models mark the thoughts that they write before an answer."""

import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

# A reply's text has these in place of a model's own tokens, which it would otherwise leave out.
OPENING, CLOSING = "<think>", "</think>"
_LONGEST_HEADER = 100  # characters. A longer one is an answer whose header was never ended.
_RECIPIENT = re.compile(r" to=\S{1,160}")


class Thoughts(enum.Enum):
    """Whether the reply to a prompt can start with thoughts."""

    NONE = enum.auto()
    POSSIBLE = enum.auto()  # the reply may open them
    OPEN = enum.auto()  # the chat template has opened them


class Place(NamedTuple):
    """Where a reply is, if it consists of messages with headers."""

    thinking: bool = False
    header: str | None = None  # the text so far, within one

    @property
    def unshown(self) -> str:
        """What a reply that ends here still holds back, unless that is a role or a channel."""
        return self.header if self.header and " " in self.header.strip() else ""


@dataclass(frozen=True)
class ThoughtFormat:
    opening: str
    closing: str
    skipping: str  # how a reply without thoughts starts
    # A model has the format if these are its tokens, or else if its chat template has `sign`.
    tokens: tuple[str, ...] = ()
    sign: str = ""
    # If set, a reply is messages with headers, and thoughts have this in theirs. The first token
    # then ends a message, the last ends a header, and the others start one.
    channel: str = ""
    around_answer: tuple[str, str] | None = None
    when_off: Mapping[str, str] = field(default_factory=dict)  # variables for the chat template

    @property
    def in_text(self) -> tuple[str, str]:
        """The opening and the closing, as a reply's text has them."""
        return (OPENING, CLOSING) if self.tokens else (self.opening, self.closing)

    def after(self, prompt_tail: str) -> Thoughts:
        tail = prompt_tail.rstrip()
        if tail.endswith((self.closing, self.skipping.rstrip())):
            return Thoughts.NONE
        return Thoughts.OPEN if tail.endswith(self.opening.rstrip()) else Thoughts.POSSIBLE

    def skipped(self, prompt: str, is_invited: bool) -> str:
        """Returns the prompt with the thoughts closed, where its template has no switch for them.

        Many models that never think have the tokens, so the template must show that this one does.
        """
        thoughts = self.after(prompt)
        if thoughts is Thoughts.OPEN:
            return prompt.rstrip().removesuffix(self.opening.rstrip()) + self.skipping
        thinks = thoughts is Thoughts.POSSIBLE and (is_invited or self.channel)
        return prompt + self.skipping if thinks else prompt

    def shown(self, place: Place, text: str, is_marker: bool) -> tuple[Place, str]:
        """Returns the place after a token, and what the reply's text has for that token."""
        if not self.channel:
            return self._shown_without_channels(place, text, is_marker)
        if not is_marker and place.header is None:
            return place, text
        if not is_marker:
            header = f"{place.header}{text}"
            is_short = len(_RECIPIENT.sub("", header)) <= _LONGEST_HEADER
            return (Place(header=header), "") if is_short else (Place(), header)
        # Of a header, only the recipient shows, since that makes the message a tool call.
        recipient = "".join(_RECIPIENT.findall(header := place.header or "")[:1])
        thinking = text == self.tokens[-1] and self.channel in header and not recipient
        header_so_far = _RECIPIENT.sub("", header) if text in self.tokens[1:-1] else None
        shown = CLOSING * place.thinking + OPENING * thinking + recipient
        return Place(thinking, header_so_far), shown

    def _shown_without_channels(
        self, place: Place, text: str, is_marker: bool
    ) -> tuple[Place, str]:
        """Words that follow the token in the opening are held back as a header, and dropped."""
        if is_marker:
            opens = text == self.tokens[0]
            header = "" if opens and text != self.opening else None
            return Place(header=header), OPENING if opens else CLOSING
        if place.header is None:
            return place, text
        words, header = self.opening.removeprefix(self.tokens[0]), place.header + text
        if words.startswith(header) and header != words:
            return Place(header=header), ""
        return Place(), header.removeprefix(words)


THINK = ThoughtFormat(OPENING, CLOSING, f"{OPENING}\n\n{CLOSING}\n\n", (OPENING, CLOSING), OPENING)
_FINAL = "<|channel|>final<|message|>"

# The first that a model has is its own.
FORMATS = (
    ThoughtFormat(  # gpt-oss
        "<|channel|>analysis<|message|>",
        f"<|end|><|start|>assistant{_FINAL}",
        _FINAL,
        tokens=("<|end|>", "<|start|>", "<|channel|>", "<|message|>"),
        channel="analysis",
        when_off={"reasoning_effort": "low"},
    ),
    ThoughtFormat("[THINK]", "[/THINK]", "[THINK][/THINK]", ("[THINK]", "[/THINK]")),  # Ministral
    ThoughtFormat(  # Gemma 4
        "<|channel>thought\n",
        "<channel|>",
        "<|channel>thought\n<channel|>",
        tokens=("<|channel>", "<channel|>"),
    ),
    ThoughtFormat(  # Granite 3.3
        OPENING,
        CLOSING,
        OPENING + CLOSING,
        sign="<response></response>",
        around_answer=("<response>", "</response>"),
    ),
    ThoughtFormat(  # Granite 3.2
        "Here is my thought process:",
        "Here is my response:",
        "Here is my response:",
        sign="Here is my thought process:",
    ),
    THINK,
)
