"""A chat's messages, kept within the model's context."""

from collections.abc import Mapping
from typing import Any

from forerun.api.llm import LLM
from forerun.api.records import seed_for
from forerun.common.errors import log
from forerun.tokenizer.prompts import PromptTooLongError

_REPLY_ROOM = 1024  # tokens, or a quarter of a short context


class Conversation:
    def __init__(self, llm: LLM, system: str | None, request: Mapping[str, Any]) -> None:
        self._llm = llm
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._shaping: dict[str, Any] = {
            key: request.get(key) for key in ("chat_template_kwargs", "response_format")
        }
        self._seed = request.get("seed")
        self._asked = 0
        room = min(request.get("max_tokens", _REPLY_ROOM), _REPLY_ROOM, llm.context_length // 4)
        self._limit = llm.context_length - room
        self._turns: list[tuple[str, str]] = []

    def clear(self) -> None:
        self._turns.clear()
        self._asked = 0

    def next_seed(self) -> int | None:
        """With one seed, every turn would get the same noise, and so much the same reply."""
        self._asked += 1
        return (
            self._seed
            if self._seed is None or self._asked == 1
            else seed_for(self._seed, self._asked)
        )

    def add(self, question: str, answer: str) -> None:
        self._turns.append((question, answer.strip()))

    def prompt_for(self, question: str) -> list[dict[str, str]]:
        """Drops the oldest turns if the reply would lack room. It then drops enough for several
        more, because each cut means reading the whole conversation again."""
        # A question that cannot fit by itself raises here, and costs no turns.
        self._llm.encode(self._messages([], question), **self._shaping)
        if self._turns and not self._fits(question, self._limit):
            before = len(self._turns)
            while self._turns and not self._fits(question, self._limit * 3 // 4):
                del self._turns[0]
            dropped = before - len(self._turns)
            log.warning(f"the context is full: dropped the oldest {dropped} of {before} turns")
        return self._messages(self._turns, question)

    def _messages(self, turns: list[tuple[str, str]], question: str) -> list[dict[str, str]]:
        messages = list(self._system)
        for asked, answered in turns:
            messages.append({"role": "user", "content": asked})
            messages.append({"role": "assistant", "content": answered})
        return [*messages, {"role": "user", "content": question}]

    def _fits(self, question: str, limit: int) -> bool:
        messages = self._messages(self._turns, question)
        try:
            return len(self._llm.encode(messages, **self._shaping)) <= limit
        except PromptTooLongError:
            return False
