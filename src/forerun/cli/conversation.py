"""Holds a chat's messages, and drops old ones to fit the model's context."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import Any

from forerun.api.llm import LLM
from forerun.api.records import seed_for
from forerun.common.errors import log
from forerun.sampling.options import prompt_options
from forerun.tokenizer.messages import Messages
from forerun.tokenizer.prompts import PromptTooLongError

_REPLY_ROOM = 1024  # tokens, or a quarter of a short context


class Conversation:
    def __init__(self, llm: LLM, system: str | None, request: Mapping[str, Any]) -> None:
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._encode: Callable[..., list[int]] = partial(llm.encode, **prompt_options(request))
        self._seed = request.get("seed")
        self._asked = 0
        room = min(request.get("max_tokens", _REPLY_ROOM), _REPLY_ROOM, llm.context_length // 4)
        self._limit = llm.context_length - room
        self._turns: list[Messages] = []  # each a question and its answer

    def clear(self) -> None:
        self._turns.clear()
        self._asked = 0

    def next_seed(self) -> int | None:
        """Returns the next turn's seed. With one seed for all, replies would be much the same."""
        self._asked += 1
        seed = self._seed
        return seed if seed is None or self._asked == 1 else seed_for(seed, self._asked)

    def add(self, question: str, answer: str) -> None:
        asked = {"role": "user", "content": question}
        self._turns.append([asked, {"role": "assistant", "content": answer.strip()}])

    def prompt_for(self, question: str) -> Messages:
        """Returns the messages to send, without the oldest turns if the reply would lack room."""
        # A question that cannot fit by itself raises here, and costs no turns.
        self._encode(self._messages([], question))
        if self._turns and not self._fits(question, self._limit):
            before = len(self._turns)
            # Make room for several turns, since each cut means a prefill of the whole chat.
            while self._turns and not self._fits(question, self._limit * 3 // 4):
                del self._turns[0]
            dropped = before - len(self._turns)
            log.warning(f"the context is full: dropped the oldest {dropped} of {before} turns")
        return self._messages(self._turns, question)

    def _messages(self, turns: list[Messages], question: str) -> Messages:
        return [*self._system, *chain(*turns), {"role": "user", "content": question}]

    def _fits(self, question: str, limit: int) -> bool:
        try:
            return len(self._encode(self._messages(self._turns, question))) <= limit
        except PromptTooLongError:
            return False
