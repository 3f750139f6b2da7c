"""The Target interface. By itself it is the usual target: the distribution of one model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from forerun.backends.model import Floats, Model, Output
from forerun.backends.prefix_cache import PrefixCache
from forerun.sampling.grammar import Mask, masked
from forerun.sampling.options import Options

# Applies the request's repetition penalty to one model's logits, and returns them as a new array.
Penalise = Callable[[Floats], Floats]


class Abstention(Exception):
    """The target will give no token here. The message says why."""


@dataclass(frozen=True)
class Scores:
    raw: Floats  # logits
    penalised: Floats  # and masked
    member_logprobs: Mapping[str, Floats] = field(
        default_factory=dict
    )  # members' log-probabilities


class Target:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.sequences = PrefixCache(model)

    def check(self, options: Options) -> None:
        """Refuses a request that would break one of this target's promises."""

    def score(
        self, output: Output, row: int, penalise: Penalise | None, allowed: Mask | None
    ) -> Scores:
        """Called only for the rows that the walk visits."""
        if output.failure:
            raise output.failure
        logits = output.logits[row]
        return Scores(logits, masked(penalise(logits) if penalise else logits, allowed))
