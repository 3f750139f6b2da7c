"""A jury: the text follows a combination of several models' distributions. docs/jury.md says what
each rule guarantees."""

import math
from dataclasses import dataclass

import numpy as np

from forerun import _native
from forerun.backends.model import Floats, Model, Output
from forerun.common.errors import ForerunError, log
from forerun.common.validation import real_number
from forerun.engine.target import Abstention, Penalise, Scores, Target
from forerun.sampling.accept import LOSSY
from forerun.sampling.grammar import Mask, masked
from forerun.sampling.options import Options

RULES = ("veto", "min", "product")
MAX_MEMBERS = 64


@dataclass(frozen=True)
class Rule:
    name: str = "veto"
    beta: float | None = None  # by default one over the number of members
    veto_below: float = 1e-4
    abstain_below: float = 0.05

    @classmethod
    def of(cls, name: str | None, **settings: float | None) -> "Rule":
        """A setting that the rule would ignore is refused: its user may be relying on it."""
        name = cls.name if name is None else name
        if name not in RULES:
            raise ForerunError(f"jury_rule must be one of {', '.join(RULES)}, not {name!r:.60}")
        used = {"product": ["beta"], "veto": ["beta", "veto_below"], "min": ["abstain_below"]}[name]
        given = {key: value for key, value in settings.items() if value is not None}
        for key, value in given.items():
            if key not in used:
                raise ForerunError(f"{key} does not apply to the jury rule {name}: set jury_rule")
            given[key] = real_number(key, value, 0, 100 if key == "beta" else 1, with_low=False)
        if name == "product":
            log.warning(
                "the jury rule product lets one poisoned member force a token: veto does not"
            )
        return cls(name, **given)


class Jury(Target):
    def __init__(self, model: Model, names: list[str], rule: Rule) -> None:
        super().__init__(model)
        self._names, self._rule = names, rule

    def check(self, options: Options) -> None:
        if options.accept in LOSSY:
            raise ForerunError(f"accept {options.accept} is lossy, so a jury refuses it: use exact")

    def score(
        self, output: Output, row: int, penalise: Penalise | None, allowed: Mask | None
    ) -> Scores:
        logits = [member[row] for member in output.members]
        member_logprobs = self._normalised(logits)
        raw = penalised = self._combined(member_logprobs, member_logprobs)
        if penalise:
            with np.errstate(over="ignore"):
                penalised = self._combined(
                    self._normalised(list(map(penalise, logits))), member_logprobs
                )
        penalised = masked(penalised, allowed)  # first, so that `min` keeps its bound
        if penalised.max() == -np.inf:
            raise Abstention(
                f"no token is acceptable to every member; {self._dissenter(member_logprobs)}"
            )
        if self._rule.name == "min":
            shared, floor = math.exp(_native.log_sum_exp(penalised)), self._rule.abstain_below
            if shared < floor:
                raise Abstention(
                    f"the members have {shared:.2g} of their probability in common, "
                    f"below {floor:g}; {self._dissenter(member_logprobs)}"
                )
        return Scores(raw, penalised, dict(zip(self._names, member_logprobs, strict=True)))

    def _normalised(self, members: list[Floats]) -> Floats:
        """Log-probabilities, [member, token]."""
        with np.errstate(over="ignore"):
            shifted = np.stack(members)
            for name, logits in zip(self._names, shifted, strict=True):
                if not np.isfinite(peak := logits.max()):
                    raise Abstention(f"{name} returned NaN or infinite logits")
                logits -= peak
                logits -= _native.log_sum_exp(logits)
        return shifted

    def _combined(self, member_logprobs: Floats, unpenalised: Floats) -> Floats:
        rule = self._rule
        if rule.name == "min":
            return member_logprobs.min(axis=0)  # type: ignore[no-any-return]
        with np.errstate(over="ignore"):
            weights: Floats = member_logprobs.sum(axis=0) * np.float32(
                rule.beta or 1 / len(member_logprobs)
            )
        if rule.name == "veto":
            weights[unpenalised.min(axis=0) < math.log(rule.veto_below)] = -np.inf
        return weights

    def _dissenter(self, member_logprobs: Floats) -> str:
        chances = np.exp(member_logprobs)
        overlaps = [np.minimum(own, chances).sum() for own in chances]
        return f"{self._names[int(np.argmin(overlaps))]} agrees least with the rest"
