"""The jury: a target that combines several models' distributions, as docs/jury.md describes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from forerun import _native
from forerun.backends.function import StackedOutput
from forerun.backends.model import Floats, Model, Output
from forerun.common.errors import ForerunError, log
from forerun.common.validation import real_number
from forerun.engine.context import Context
from forerun.engine.events import Event, Reply
from forerun.engine.target import Abstention, Penalise, Rejected, Scores, Target
from forerun.jury.ensemble import EnsembleOutput, Member, logits_by_name
from forerun.jury.trace import jury_trace
from forerun.sampling.accept import LOSSY
from forerun.sampling.grammar import Mask, masked
from forerun.sampling.options import Options

RULES = ("veto", "min", "product")
MAX_MEMBERS = 64

Drafting = Callable[[Context], str | None]  # names the member that drafts for a request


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
    member_penalised: dict[str, Floats]
    allowed: Mask | None
    drafting: Drafting

    def proposal(self, context: Context) -> Floats | None:
        """Returns the drafting member's logits, or the first member's if none drafts."""
        name = self.drafting(context) or next(iter(self.member_penalised))
        logits = masked(self.member_penalised[name], self.allowed)
        return logits if np.isfinite(logits.max()) else None


@dataclass
class Jury(Target):
    model: Model
    members: list[Member]  # a function counts as one, whatever it returns
    rule: Rule
    drafting: Drafting = lambda context: None

    @property
    def description(self) -> str:
        return f"{' + '.join(member.name for member in self.members)}, under {self.rule.name}"

    def check(self, options: Options) -> None:
        if options.accept in LOSSY:
            raise ForerunError(f"accept {options.accept} is lossy, so a jury refuses it: use exact")

    def score(
        self, output: Output, row: int, penalise: Penalise | None, allowed: Mask | None
    ) -> Scores:
        assert isinstance(output, EnsembleOutput)
        if len(output.members) > MAX_MEMBERS:
            raise ForerunError(f"a jury has at most {MAX_MEMBERS} members")
        logits = {name: own[row] for name, own in output.members.items()}
        logprobs = each_penalised = self._normalised(logits)
        raw = penalised = self._combined(logprobs, logprobs)
        if penalise:
            with np.errstate(over="ignore"):
                each_penalised = self._normalised({n: penalise(own) for n, own in logits.items()})
                penalised = self._combined(each_penalised, logprobs)
        own, own_penalised = (dict(zip(logits, t, strict=True)) for t in (logprobs, each_penalised))
        # The mask comes before the tests, so that `min` keeps its bound.
        scores = JuryScores(
            raw, masked(penalised, allowed), own, own_penalised, allowed, self.drafting
        )
        if reason := self._reason_to_abstain(scores.penalised):
            dissenter = list(logits)[_least_agreeing(logprobs)]
            raise Abstention(f"{reason}; {dissenter} agrees least with the rest", scores)
        return scores

    def annotate_event(
        self, event: Event, scores: Scores, rejected: Rejected | None, overruled: Rejected | None
    ) -> Event:
        assert isinstance(scores, JuryScores)
        members = scores.member_logprobs
        for token in event.token_ids:
            event = replace(event, votes={n: math.exp(own[token]) for n, own in members.items()})
        if (refused := overruled or rejected) is None:
            return event
        return replace(
            event,
            rejected=rejected.text if rejected else None,
            overruled=overruled.text if overruled else None,
            objector=min(members, key=lambda name: members[name][refused.token]),
        )

    def annotate_reply(self, reply: Reply, events: list[Event]) -> Reply:
        return replace(reply, jury=jury_trace(events))

    def _reason_to_abstain(self, weights: Floats) -> str | None:
        if weights.max() == -np.inf:
            return "no token is acceptable to every member"
        if self.rule.name == "min":
            shared, floor = math.exp(_native.log_sum_exp(weights)), self.rule.abstain_below
            if shared < floor:
                return (
                    f"the members have {shared:.2g} of their probability in common, below {floor:g}"
                )
        return None

    def _normalised(self, members: dict[str, Floats]) -> Floats:
        """Turns the members' logits into log-probabilities, as [member, token].

        Each is normalised over all its tokens: what it gives to one that others lack must not be
        handed on to the rest.
        """
        width = min(self.model.vocab_size, max(map(len, members.values())))
        table = np.full((len(members), width), -np.inf, np.float32)
        for row, (name, logits) in zip(table, members.items(), strict=True):
            if not np.isfinite(peak := logits.max()):
                raise Abstention(f"{name} returned NaN or infinite logits")
            with np.errstate(over="ignore"):
                shifted = logits - peak
            row[: len(logits)] = shifted[:width] - np.float32(_native.log_sum_exp(shifted))
        return table

    def _combined(self, logprobs: Floats, unpenalised: Floats) -> Floats:
        rule = self.rule
        if rule.name == "min":
            return logprobs.min(axis=0)  # type: ignore[no-any-return]
        with np.errstate(over="ignore"):
            weights: Floats = logprobs.sum(axis=0) * np.float32(rule.beta or 1 / len(logprobs))
        if rule.name == "veto":
            weights[unpenalised.min(axis=0) < math.log(rule.veto_below)] = -np.inf
        return weights


@dataclass
class FunctionTarget(Jury):
    """A function with no jury options. It is a jury if it returns several models' logits."""

    is_jury: bool = False

    def check(self, options: Options) -> None:
        if self.is_jury:
            super().check(options)

    def score(
        self, output: Output, row: int, penalise: Penalise | None, allowed: Mask | None
    ) -> Scores:
        if not isinstance(output, StackedOutput):
            return Target.score(self, output, row, penalise, allowed)
        self.is_jury, members = True, logits_by_name(self.members, output)
        return super().score(EnsembleOutput(output.logits, members=members), row, penalise, allowed)

    def annotate_event(
        self, event: Event, scores: Scores, rejected: Rejected | None, overruled: Rejected | None
    ) -> Event:
        is_jurys = isinstance(scores, JuryScores)
        return super().annotate_event(event, scores, rejected, overruled) if is_jurys else event


def _least_agreeing(logprobs: Floats) -> int:
    probs = np.exp(logprobs)
    return int(np.argmin([np.minimum(own, probs).sum() for own in probs]))
