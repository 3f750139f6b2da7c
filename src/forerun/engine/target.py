"""The target: the distribution that the text must follow. By default it is one model's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from forerun.backends.model import Floats, Model, Output
from forerun.engine.context import Context
from forerun.engine.events import Event, Reply
from forerun.sampling.grammar import Mask, masked
from forerun.sampling.options import Options

# Applies the request's repetition penalty to one model's logits, and returns them as a new array.
Penalise = Callable[[Floats], Floats]


class Abstention(Exception):
    """The target will give no token here. The message says why."""

    def __init__(self, message: str, scores: "Scores | None" = None) -> None:
        super().__init__(message)
        self.scores = scores


@dataclass(frozen=True)
class Scores:
    raw: Floats  # logits
    penalised: Floats  # and masked

    def proposal(self, context: Context) -> Floats | None:
        """Returns other logits like `penalised`, if a token that they pick is worth reporting."""
        return None


class Rejected(NamedTuple):
    token: int
    text: str


class Target:
    def __init__(self, model: Model) -> None:
        self.model = model

    def check(self, options: Options) -> None:
        """Refuses a request that would break one of this target's promises."""

    def score(
        self, output: Output, row: int, penalise: Penalise | None, allowed: Mask | None
    ) -> Scores:
        """Returns the logits after one row. Only rows that verification reaches are scored."""
        logits = output.logits[row]
        return Scores(logits, masked(penalise(logits) if penalise else logits, allowed))

    def annotate_event(
        self, event: Event, scores: Scores, rejected: Rejected | None, overruled: Rejected | None
    ) -> Event:
        """Adds what this target has to say about a token, the draft token that it replaced, and
        the different token that `scores.proposal` picked."""
        return event

    def annotate_reply(self, reply: Reply, events: list[Event]) -> Reply:
        """Adds what this target has to say about a reply that asked for drafts or a trace."""
        return reply
