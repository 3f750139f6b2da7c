"""Scores the branches, and defines what `reason` returns."""

import math
import statistics
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from forerun.engine.events import Event, FinishReason, Reply, Stats
from forerun.reasoning.answers import Answer

_OVERCONFIDENT, _OVERCONFIDENCE_PENALTY = 0.9, 0.2
_PATH_EXPONENT = 0.33


@dataclass(frozen=True)
class Branch:
    """One candidate reply. Under `entropy`, a losing branch has only its first token."""

    first_token: str
    text: str
    token_ids: list[int]
    answer: str | None = None
    confidence: float | None = None
    entropy: float | None = None
    varentropy: float | None = None
    weighted: float | None = None
    finish_reason: FinishReason | None = None


@dataclass(frozen=True)
class Reasoning:
    reply: Reply  # the winning branch's reply
    answer: str | None
    score: float
    winner: int
    branches: list[Branch]

    @property
    def text(self) -> str:
        return self.reply.text

    def to_dict(self) -> dict[str, Any]:
        """Returns the object that `--json` prints."""
        return self.reply.to_dict() | verdict_of(self)


def verdict_of(reasoning: Reasoning) -> dict[str, Any]:
    """Returns the fields other than the reply, as JSON."""
    return {name: value for name, value in asdict(reasoning).items() if name != "reply"}


@dataclass(frozen=True, kw_only=True)
class Conclusion(Event):
    """The last event of the winning branch."""

    reasoning: Reasoning
    spent: Stats  # the prompt's counts, and the tokens of all branches
    greedy_answer: str | None


def margins(events: list[Event]) -> list[float]:
    """Returns, for each token, the top probability minus the second."""
    tops = (event.logprob.top for event in events if event.logprob)
    return [math.exp(top[0][1]) - sum(math.exp(p) for _, p in top[1:2]) for top in tops]


def answer_confidence(events: list[Event], answer: Answer | None) -> float:
    """Returns the mean margin of the tokens that spell the answer."""
    if answer is None:
        return 0.0
    inside, start = [], 0
    for event, margin in zip(events, margins(events), strict=False):
        # A token with no text of its own is part of the next character.
        if start < answer.end and start + max(len(event.text), 1) > answer.start:
            inside.append(margin)
        start += len(event.text)
    return statistics.fmean(inside) if inside else 0.0


def most_confident(branches: list[Branch], pool: bool) -> tuple[int, float]:
    """Returns the winner's index and score. In a tie, the likelier first token wins."""
    own = [branch.confidence or 0.0 for branch in branches]
    totals: Counter[str | None] = Counter()
    for branch, confidence in zip(branches, own, strict=True):
        totals[branch.answer] += confidence  # type: ignore[assignment]
    scores = [float(totals[branch.answer]) for branch in branches] if pool else own
    winner = max(range(len(own)), key=lambda i: (branches[i].answer is not None, scores[i], own[i]))
    return winner, scores[winner]


def path_score(confidence: float, weighted: float, length: int, limit: int) -> float:
    """Returns the score that `entropy` reports for its one decoded branch. It selects nothing."""
    if confidence >= _OVERCONFIDENT:
        confidence -= _OVERCONFIDENCE_PENALTY
    return float((confidence**weighted * length / limit) ** _PATH_EXPONENT)
