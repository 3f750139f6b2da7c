"""The jury: a target that combines several models' distributions, as docs/jury.md describes."""

import math
from dataclasses import dataclass, replace

import numpy as np

from forerun import _native
from forerun.backends.model import Floats, Output
from forerun.common.errors import ForerunError, log
from forerun.common.validation import real_number
from forerun.engine.events import Event, Reply
from forerun.engine.target import Abstention, Penalise, Rejected, Scores, Target
from forerun.jury.ensemble import EnsembleModel, EnsembleOutput
from forerun.jury.trace import jury_trace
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
        """Makes a rule, and refuses a setting that it would ignore: its user may rely on that."""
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


@dataclass(frozen=True)
class JuryScores(Scores):
    member_logprobs: dict[str, Floats]


class Jury(Target):
    model: EnsembleModel

    def __init__(self, model: EnsembleModel, names: list[str], rule: Rule) -> None:
        super().__init__(model)
        self.names, self.rule = names, rule

    def check(self, options: Options) -> None:
        if options.accept in LOSSY:
            raise ForerunError(f"accept {options.accept} is lossy, so a jury refuses it: use exact")

    def score(
        self, output: Output, row: int, penalise: Penalise | None, allowed: Mask | None
    ) -> Scores:
        assert isinstance(output, EnsembleOutput)
        logits = [member[row] for member in output.members]
        logprobs = self._normalised(logits)
        raw = penalised = self._combined(logprobs, logprobs)
        if penalise:
            with np.errstate(over="ignore"):
                penalised = self._combined(self._normalised(list(map(penalise, logits))), logprobs)
        penalised = masked(penalised, allowed)  # first, so that `min` keeps its bound
        if penalised.max() == -np.inf:
            raise Abstention(f"no token is acceptable to every member; {self._dissenter(logprobs)}")
        if self.rule.name == "min":
            shared, floor = math.exp(_native.log_sum_exp(penalised)), self.rule.abstain_below
            if shared < floor:
                raise Abstention(
                    f"the members have {shared:.2g} of their probability in common, "
                    f"below {floor:g}; {self._dissenter(logprobs)}"
                )
        return JuryScores(raw, penalised, dict(zip(self.names, logprobs, strict=True)))

    def annotate_event(self, event: Event, scores: Scores, rejected: Rejected | None) -> Event:
        assert isinstance(scores, JuryScores)
        members = scores.member_logprobs
        votes = {name: math.exp(own[event.token_ids[0]]) for name, own in members.items()}
        if rejected is None:
            return replace(event, votes=votes)
        objector = min(members, key=lambda name: members[name][rejected.token])
        return replace(event, votes=votes, rejected=rejected.text, objector=objector)

    def annotate_reply(self, reply: Reply, events: list[Event]) -> Reply:
        return replace(reply, jury=jury_trace(events))

    def _normalised(self, members: list[Floats]) -> Floats:
        """Turns the members' logits into log-probabilities, as [member, token]."""
        with np.errstate(over="ignore"):
            shifted = np.stack(members)
            for name, logits in zip(self.names, shifted, strict=True):
                if not np.isfinite(peak := logits.max()):
                    raise Abstention(f"{name} returned NaN or infinite logits")
                logits -= peak
                logits -= _native.log_sum_exp(logits)
        return shifted

    def _combined(self, logprobs: Floats, unpenalised: Floats) -> Floats:
        rule = self.rule
        if rule.name == "min":
            return logprobs.min(axis=0)  # type: ignore[no-any-return]
        with np.errstate(over="ignore"):
            weights: Floats = logprobs.sum(axis=0) * np.float32(rule.beta or 1 / len(logprobs))
        if rule.name == "veto":
            weights[unpenalised.min(axis=0) < math.log(rule.veto_below)] = -np.inf
        return weights

    def _dissenter(self, logprobs: Floats) -> str:
        chances = np.exp(logprobs)
        overlaps = [np.minimum(own, chances).sum() for own in chances]
        return f"{self.names[int(np.argmin(overlaps))]} agrees least with the rest"
