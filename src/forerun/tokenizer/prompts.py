"""Turns a prompt (text, messages or ids) into validated token ids."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from forerun.common.errors import ForerunError
from forerun.common.textfiles import deeper_than
from forerun.common.validation import whole_number
from forerun.tokenizer.infill import Infill
from forerun.tokenizer.messages import (
    MAX_DEPTH,
    Messages,
    checked_messages,
    fitted,
    in_turns,
    instructed,
    with_system_message,
    without_system_message,
    without_thoughts,
)
from forerun.tokenizer.template import NEXT_SPEAKER, Message
from forerun.tokenizer.thoughts import ThoughtFormat
from forerun.tokenizer.tokenizer import Tokenizer

Prompt = str | Sequence[Message] | Sequence[int]

MAX_CHARACTERS_PER_TOKEN = 100  # real text has about four
_STRETCH = 1 << 15  # characters of a long text whose tokens are counted at a time
_TOKENS_OF_A_CUT = 64  # more than cutting a text can add
_END = "61803398874989484820"  # digits pass unchanged through a template's filters
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # chat templates' names for it


class PromptTooLongError(ForerunError):
    pass


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    continues: bool = True  # the reply continues the prompt's text, and is not a chat turn
    stops: tuple[str, ...] = ()
    end_tokens: frozenset[int] = frozenset()  # beside the model's own
    is_begun: bool = False  # the prompt ends inside the message that the reply continues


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
        return self._checked(encoded)

    def encode_infill(self, infill: Infill) -> Encoded:
        tokenizer = self._tokenizer_for("the prompt")
        layout = tokenizer.infill
        encode = partial(tokenizer.encode_quoted, add_special_tokens=True, controls=layout.controls)
        ids = self._encoded(encode, layout.render(infill), "the prompt")
        return self._checked(Encoded(ids, end_tokens=layout.end_tokens))

    def _checked(self, encoded: Encoded) -> Encoded:
        if not encoded.ids:
            raise ForerunError("the prompt has no tokens: give some text")
        if len(encoded.ids) >= self.context_length:
            raise self._too_long("the prompt", f"{len(encoded.ids)} tokens")
        return replace(encoded, ids=self._checked_ids(encoded.ids))

    def encode_text(
        self, text: str, what: str, add_special_tokens: bool = False, plainly: bool = False
    ) -> list[int]:
        tokenizer = self._tokenizer_for(what)
        encode = tokenizer.encode_plainly if plainly else tokenizer.encode
        return self._encoded(partial(encode, add_special_tokens=add_special_tokens), text, what)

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
        tokenizer = self._tokenizer_for("the prompt")
        if deeper_than(variables, MAX_DEPTH):
            raise ForerunError(
                f"chat_template_kwargs is nested deeper than {MAX_DEPTH}", "chat_template_kwargs"
            )
        thoughts = tokenizer.thought_format
        if think is not None:
            own = {} if think else thoughts.when_off
            variables = {**dict.fromkeys(_THINKING_SWITCHES, think), **own, **variables}
        if continues := _continues(chat[-1], variables):
            variables = {**variables, "add_generation_prompt": False}
            chat = [*chat[:-1], {**chat[-1], "content": chat[-1]["content"] + _END}]
        if tokenizer.thought_tokens:  # such a template would not know the markers of our text
            chat = without_thoughts(chat[: len(chat) - continues]) + chat[len(chat) - continues :]
        stops = () if tokenizer.template else NEXT_SPEAKER
        render = partial(tokenizer.render_chat, variables=variables, now=self.now)
        system = tokenizer.system if tokenizer.template else None
        whole = instructed(own_chat := with_system_message(chat, system), instructions)
        is_instructed, has_our_system = whole != chat, len(whole) > len(own_chat)
        whole = in_turns(whole, render)
        # Some templates ask for thoughts in a default system message, which ours would replace.
        if has_our_system and think is not False and _asks_for_thoughts(thoughts, render):
            whole = without_system_message(whole)
        text = render(fitted(whole, render, tokenizer.written_calls, is_instructed))
        if continues:
            ids = self._encoded(tokenizer.encode_chat, _up_to_the_end(text), "the prompt")
            return Encoded(ids, stops=stops, is_begun=True)
        # Where a call has a header of its own, the header of an answer would rule it out.
        may_skip = tokenizer.template and not (thoughts.channel and variables.get("tools"))
        if think is False and may_skip and variables.get("add_generation_prompt", True):
            text = thoughts.skipped(text, _asks_for_thoughts(thoughts, render))
        ids = self._encoded(tokenizer.encode_chat, text, "the prompt")
        return Encoded(ids, continues=not tokenizer.template, stops=stops)

    def _encoded(self, encode: Callable[[str], list[int]], text: str, what: str) -> list[int]:
        """Encodes a text, but refuses one that is far too long after a context's worth of it."""
        most, count = self.context_length, 0
        for at in range(0, len(text), _STRETCH) if len(text) > max(_STRETCH, most) else ():
            count += len(encode(text[at : at + _STRETCH])) - _TOKENS_OF_A_CUT
            if count > most or len(text) > MAX_CHARACTERS_PER_TOKEN * most:
                raise self._too_long(what, f"{len(text)} characters")
        return encode(text)

    def _tokenizer_for(self, what: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ForerunError(f"this model has no tokenizer, so {what} cannot be text: give ids")
        return self.tokenizer

    def _too_long(self, what: str, size: str) -> PromptTooLongError:
        remedy = "shorten it"
        if self.longest_context > self.context_length:
            remedy += f", or load the model with a context_length of up to {self.longest_context}"
        return PromptTooLongError(
            f"{what} has {size}, which leaves no room for a reply in the model's context of "
            f"{self.context_length} tokens: {remedy}"
        )


def _continues(last: Message, variables: Mapping[str, Any]) -> bool:
    """Returns whether the reply continues the last message, as by default an assistant's."""
    if (asked := variables.get("continue_final_message")) is not None:
        return bool(asked)
    is_unfinished = last["role"] == "assistant" and "tool_calls" not in last and last["content"]
    return bool(is_unfinished) and "add_generation_prompt" not in variables


def _up_to_the_end(text: str) -> str:
    before, found, _ = text.rpartition(_END)
    if not found:
        raise ForerunError("the chat template leaves out the message to continue", "messages")
    return before


def _asks_for_thoughts(thoughts: ThoughtFormat, render: Callable[[Messages], str]) -> bool:
    """Returns whether the template tells the model how to think, before the user's first turn."""
    try:
        return thoughts.opening in render([{"role": "user", "content": "\0"}]).partition("\0")[0]
    except ForerunError:
        return False
