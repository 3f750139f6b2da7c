"""Drafts with the user's function, which gets the tokens so far and returns ids or text."""

from collections.abc import Callable
from itertools import islice
from typing import Any

from forerun.backends.callables import Caller, Tokens
from forerun.engine.draft import Draft
from forerun.engine.drafter import Drafter
from forerun.sampling.options import MAX_DRAFT_TOKENS
from forerun.tokenizer.tokenizer import Tokenizer

_CONFIDENCE = 0.7  # the planner learns the real figure


class FunctionDrafter(Drafter):
    scoped = True  # it is told of no other request

    def __init__(
        self, function: Callable[[Tokens], Any], tokenizer: Tokenizer | None, caller: Caller
    ) -> None:
        self._function, self._tokenizer, self._caller = function, tokenizer, caller

    @property
    def name(self) -> str:
        return getattr(self._function, "__name__", type(self._function).__name__)

    def propose(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            if 0 in draft.frontier:
                node = 0
                for token in self._draft_tokens(draft.context.tokens):
                    node = draft.add(node, token, _CONFIDENCE)

    def _draft_tokens(self, tokens: list[int]) -> list[int]:
        proposal = self._caller.call(self._function, Tokens(tokens, self._tokenizer))
        if isinstance(proposal, str):
            if self._tokenizer is None:
                raise ValueError("it returned text, but there is no tokenizer")
            proposal = self._tokenizer.encode_after(tokens, proposal[: 100 * MAX_DRAFT_TOKENS])
        return [] if proposal is None else list(islice(proposal, MAX_DRAFT_TOKENS))
