"""The Drafter interface, which is all that the loop knows of whatever proposes draft tokens."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from forerun.backends.logits import Logits
from forerun.backends.model import Floats, Model
from forerun.backends.prefix_cache import PrefixCache
from forerun.engine.context import Context
from forerun.engine.draft import Draft
from forerun.sampling.options import MAX_DRAFT_TOKENS


@dataclass(frozen=True)
class Outcome:
    """The result of one pass for one request."""

    tokens: list[int]  # of the rows that have logits; the first is the root
    parents: list[int]  # -1 for the root
    table: Logits  # where the pass left them, which may be a GPU
    path: list[int]  # the root's row, and those of the accepted draft tokens

    @property
    def logits(self) -> Floats:
        return np.asarray(self.table)


class Drafter(ABC):
    """Proposes the tokens that the target is likely to write next."""

    reads: tuple[int, ...] = ()  # hidden states: i for those entering layer i, -1 for the last
    by_levels = False  # the frontier has only nodes whose parents this drafter has expanded
    max_depth = MAX_DRAFT_TOKENS  # of its draft tokens
    scoped = False  # it keeps what it remembers apart by `context.scope`, or remembers nothing
    _made_by = ""  # the call, if `file.py:Name(...)` gave it arguments

    @property
    def name(self) -> str:
        return self._made_by or type(self).__name__

    @abstractmethod
    def propose(self, drafts: list[Draft]) -> None:
        """Adds draft tokens below the `frontier` of each draft.

        The planner calls again, with the new nodes that are worth it, for as long as that pays.
        """

    def applies_to(self, context: Context) -> bool:
        """Returns False for a request that this drafter should not be asked about or judged on."""
        return True

    def observe(self, context: Context, outcome: Outcome) -> None:  # noqa: B027
        """Hears the result of each pass that gave tokens, whether or not this drafter took part."""

    def read(self, context: Context, start: int, states: Mapping[int, Floats]) -> None:  # noqa: B027
        """Gets the hidden states of committed tokens, a row each from position `start` on."""

    def reusable(self, context: Context) -> int:
        """Returns how many prompt tokens may come from the prefix cache, and never reach `read`."""
        return len(context.tokens)

    def is_promising(self, context: Context) -> bool:
        """Returns quickly whether its next draft is unusually likely to be right.

        Where planning each pass costs more than it gains, the planner rests until one says so.
        """
        return False

    def backlog(self, context: Context) -> int:
        """Returns how many tokens this drafter must prefill, at some cost, before it can draft."""
        return 0

    def catch_up(self, context: Context, tokens: int) -> None:  # noqa: B027
        """Prefills this many tokens of the backlog."""

    def release(self, context: Context) -> None:  # noqa: B027
        """Forgets a request that has ended, or has been preempted and will be prefilled again."""


class CachingDrafter(Drafter):
    """A drafter that runs a model, whose KV cache counts in the engine's budget."""

    scoped = True

    def __init__(self, model: Model) -> None:
        self.model, self.cache = model, PrefixCache(model)
