"""The Drafter interface: all that the loop knows of whatever makes the guesses."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from forerun.backends.model import Floats
from forerun.sampling.options import MAX_DRAFT_TOKENS

if TYPE_CHECKING:
    from forerun.engine.draft import Draft


@dataclass(eq=False)
class Context:
    """One request, for as long as it runs. Drafters key their state by it, and never change it."""

    tokens: list[int]  # the prompt and the reply so far
    prompt_length: int
    prediction: list[int]
    isolated: bool  # guesses must not depend on other requests
    seed: int
    scope: str = ""  # what is remembered from one scope must not shape the guesses for another


@dataclass(frozen=True)
class Outcome:
    """One pass, as one request saw it."""

    tokens: list[int]  # of the rows that have logits; the first is the root
    parents: list[int]  # -1 for the root
    logits: Floats
    path: list[int]  # the rows that were kept, from the root on


class Drafter(ABC):
    reads: tuple[int, ...] = ()  # hidden states: i for those entering layer i, -1 for the last
    by_levels = False  # the frontier has only nodes whose parents this drafter has expanded
    max_depth = MAX_DRAFT_TOKENS  # of its guesses
    scoped = False  # it keeps what it remembers apart by `context.scope`, or remembers nothing

    @property
    def name(self) -> str:
        return type(self).__name__

    @abstractmethod
    def propose(self, drafts: list["Draft"]) -> None:
        """Adds guesses below the `frontier` of each draft.

        The planner calls again, with the new nodes that are worth it, for as long as that pays.
        """

    def applies_to(self, context: Context) -> bool:
        """A drafter is neither asked nor judged on requests that it has nothing for."""
        return True

    def observe(self, context: Context, outcome: Outcome) -> None:  # noqa: B027
        """Called after each pass that gave tokens, whether or not this drafter took part."""

    def read(self, context: Context, start: int, states: Mapping[int, Floats]) -> None:  # noqa: B027
        """Gets the hidden states of kept tokens, a row each from position `start` on, in order."""

    def reusable(self, context: Context) -> int:
        """How many of the prompt's tokens the target may take from its cache, unread by `read`."""
        return len(context.tokens)

    def backlog(self, context: Context) -> int:
        """How many tokens this drafter would have to read, at some cost, before it can guess."""
        return 0

    def catch_up(self, context: Context, tokens: int) -> None:  # noqa: B027
        """Reads this many tokens of the backlog."""

    def release(self, context: Context) -> None:  # noqa: B027
        """The request has ended, or has been evicted from the cache and will be read anew."""
