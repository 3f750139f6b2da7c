"""Turns a prompt (text, messages or ids) into validated token ids."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from forerun.common.errors import ForerunError
from forerun.common.textfiles import deeper_than
from forerun.common.validation import whole_number
from forerun.tokenizer.messages import (
    MAX_DEPTH,
    Messages,
    checked_messages,
    fitted,
    instructed,
    with_system_message,
    without_system_message,
    without_thoughts,
)
from forerun.tokenizer.template import NEXT_SPEAKER, Message
from forerun.tokenizer.thoughts import ThoughtFormat
from forerun.tokenizer.tokenizer import Tokenizer

Prompt = str | Sequence[Message] | Sequence[int]

# Real text has about four. A huge prompt is refused first, since tokenising it could take minutes.
MAX_CHARACTERS_PER_TOKEN = 100
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # chat templates' names for it


class PromptTooLongError(ForerunError):
    pass


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    continues: bool = True  # the reply continues the prompt's text, and is not a chat turn
    stops: tuple[str, ...] = ()


@dataclass(frozen=True)
class PromptEncoder:
    tokenizer: Tokenizer | None
    vocab_size: int
    context_length: int
    now: datetime | None = None  # the date that a chat template writes; None means the present
    longest_context: int = 0  # that the model could be loaded with

    def encode(
        self,
        prompt: Prompt,
        raw: bool,
        variables: Mapping[str, Any],
        instructions: Sequence[str] = (),
        think: bool | None = None,
    ) -> Encoded:
        """Encodes a prompt. `instructions` go into a chat's system message, never into raw text."""
        given: Any = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
        if isinstance(given, bytes) or not isinstance(given, Sequence):
            raise ForerunError("a prompt is a string, a list of messages or a list of token ids")
        if len(given) == 0 or (isinstance(given, str) and not raw and given.isspace()):
            raise ForerunError("the prompt is empty: give some text")
        if isinstance(given[0], Integral):
            encoded = Encoded(list(given))
        elif isinstance(given, str) and (raw or not (self.tokenizer and self.tokenizer.template)):
            encoded = Encoded(self.encode_text(given, "the prompt", add_special_tokens=True))
        else:
            given = [{"role": "user", "content": given}] if isinstance(given, str) else given
            encoded = self._encode_chat(checked_messages(given), variables, instructions, think)
        if not encoded.ids:
            raise ForerunError("the prompt has no tokens: give some text")
        if len(encoded.ids) >= self.context_length:
            raise self._too_long("the prompt", f"{len(encoded.ids)} tokens")
        return Encoded(self._checked_ids(encoded.ids), encoded.continues, encoded.stops)

    def encode_text(self, text: str, what: str, add_special_tokens: bool = False) -> list[int]:
        return self._tokenizer_for(text, what).encode(text, add_special_tokens)

    def decode(self, token_ids: Sequence[int]) -> str:
        if self.tokenizer is None:
            raise ForerunError("this model has no tokenizer, so ids cannot be turned into text")
        return self.tokenizer.decode(self._checked_ids(token_ids), skip_special_tokens=False)

    def _checked_ids(self, ids: Sequence[int]) -> list[int]:
        return [whole_number("each token id", i, 0, self.vocab_size - 1) for i in ids]

    def _encode_chat(
        self,
        chat: Messages,
        variables: Mapping[str, Any],
        instructions: Sequence[str],
        think: bool | None,
    ) -> Encoded:
        tokenizer = self._tokenizer_for("", "the prompt")
        if deeper_than(variables, MAX_DEPTH):
            raise ForerunError(
                f"chat_template_kwargs is nested deeper than {MAX_DEPTH}", "chat_template_kwargs"
            )
        thoughts = tokenizer.thought_format
        if think is not None:
            own = {} if think else thoughts.when_off
            variables = {**dict.fromkeys(_THINKING_SWITCHES, think), **own, **variables}
        if tokenizer.thought_tokens:  # such a template would not know the markers of our text
            chat = without_thoughts(chat)
        render = partial(tokenizer.render_chat, variables=variables, now=self.now)
        system = tokenizer.system if tokenizer.template else None
        whole = instructed(own_chat := with_system_message(chat, system), instructions)
        # Some templates ask for thoughts in a default system message, which ours would replace.
        if (
            len(whole) > len(own_chat)
            and think is not False
            and _asks_for_thoughts(thoughts, render)
        ):
            whole = without_system_message(whole)
        text = render(fitted(whole, render, instructed=whole != chat))
        if think is False and tokenizer.template and variables.get("add_generation_prompt", True):
            text = thoughts.skipped(text, _asks_for_thoughts(thoughts, render))
        ids = self._tokenizer_for(text, "the prompt").encode_chat(text)
        if tokenizer.template:
            return Encoded(ids, continues=False)
        return Encoded(ids, stops=NEXT_SPEAKER)

    def _tokenizer_for(self, text: str, what: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ForerunError(f"this model has no tokenizer, so {what} cannot be text: give ids")
        if len(text) > MAX_CHARACTERS_PER_TOKEN * self.context_length:
            raise self._too_long(what, f"{len(text)} characters")
        return self.tokenizer

    def _too_long(self, what: str, size: str) -> PromptTooLongError:
        remedy = "shorten it"
        if self.longest_context > self.context_length:
            remedy += f", or load the model with a context_length of up to {self.longest_context}"
        return PromptTooLongError(
            f"{what} has {size}, which leaves no room for a reply in the model's context of "
            f"{self.context_length} tokens: {remedy}"
        )


def _asks_for_thoughts(thoughts: ThoughtFormat, render: Callable[[Messages], str]) -> bool:
    """Returns whether the template tells the model how to think, before the user's first turn."""
    try:
        return thoughts.opening in render([{"role": "user", "content": "\0"}]).partition("\0")[0]
    except ForerunError:
        return False
