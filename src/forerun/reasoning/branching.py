"""Runs the branches as ordinary requests, which share one prefill and every pass."""

import itertools
import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from forerun.backends.model import ATTENTION, Floats
from forerun.common.errors import ForerunError
from forerun.common.validation import invalid, real_number, whole_number
from forerun.engine.events import Event, Reply, Stats
from forerun.engine.procedure import Procedure, Round, Rounds
from forerun.engine.request import Request
from forerun.engine.scheduler import MAX_RUNNING
from forerun.reasoning import scoring
from forerun.reasoning.answers import Answer, Finder
from forerun.reasoning.scoring import Branch, Conclusion, Reasoning
from forerun.tokenizer.thoughts import Thoughts

DEFAULT_TOKENS = 512
MAX_OPENING = 10  # tokens
_DEFAULTS = {"confidence": (8, 1.0), "entropy": (3, 0.9)}  # the defaults of branches and top_p


@dataclass(frozen=True)
class Method:
    select: str = "confidence"
    branches: int | None = None
    top_p: float | None = None
    pool: bool = True
    answer: str = "auto"
    answer_pattern: str | None = None
    entropy_weight: float = 0.8
    varentropy_weight: float = 0.2

    def __post_init__(self) -> None:
        if self.select not in list(_DEFAULTS):
            raise invalid("select", "confidence or entropy", self.select)
        if not isinstance(self.pool, Integral | np.bool_):
            raise invalid("pool", "true or false", self.pool)
        whole_number("branches", self.count, 1, MAX_RUNNING)
        real_number("top_p", self.mass, 0, 1)
        real_number("entropy_weight", self.entropy_weight, 0, 100)
        real_number("varentropy_weight", self.varentropy_weight, 0, 100)
        Finder(self.answer, self.answer_pattern, "")  # validates these two options

    @property
    def count(self) -> int:
        return _DEFAULTS[self.select][0] if self.branches is None else self.branches

    @property
    def mass(self) -> float:
        return _DEFAULTS[self.select][1] if self.top_p is None else self.top_p


class Branching:
    def __init__(self, request: Request, question: str, method: Method, with_greedy: bool) -> None:
        """`with_greedy` asks for the greedy answer even where that takes one more branch."""
        if request.tokenizer is None:
            raise ForerunError("this model has no tokenizer, so its answers cannot be read")
        self._request, self._method, self._with_greedy = request, method, with_greedy
        self._spell = partial(request.tokenizer.decode, skip_special_tokens=False)
        self._finder = Finder(
            method.answer,
            method.answer_pattern,
            question,
            request.continues_prompt,
            request.tokenizer.thought_format,
        )
        self._thinking = request.tokenizer.thoughts_after(request.prompt) is Thoughts.OPEN
        self._marker = request.tokenizer.thought_format.opening
        self._decoded: dict[int, list[Event]] = {}  # by branch. The first is the greedy reply.

    def procedure(self) -> Procedure:
        has_pattern = self._method.answer_pattern is not None
        return Procedure(self._request, self._rounds(), self._method.count, has_pattern)

    def _rounds(self) -> Rounds[list[Event]]:
        (first,) = yield from self._probe([[]])
        opening, probe = yield from self._opening(first)
        if probe.logprobs:
            top = self._allowed(opening, probe.logprobs[0].top)
            before = [0.0, *itertools.accumulate(math.exp(logprob) for _, logprob in top)]
            mass = self._method.mass
            count = len(top) if mass == 1 else max(1, sum(total < mass for total in before))
            select = self._by_entropy if self._method.select == "entropy" else self._by_confidence
            result = yield from select([[*opening, token] for token, _ in top[:count]])
        else:  # a jury abstained
            empty = Branch("", "", [], finish_reason=probe.finish_reason)
            result = Reasoning(probe, None, 0.0, 0, [empty])

        greedy = self._answers([self._reply(0)])[0] if 0 in self._decoded else None
        tokens = sum(len(branch.token_ids) for branch in result.branches)
        *events, last = self._decoded.get(result.winner, [Event("", [])])
        conclusion = Conclusion(
            last.text,
            last.token_ids,
            reply=result.reply,
            reasoning=result,
            spent=Stats(first.stats.prompt_tokens, first.stats.cached_tokens, tokens),
            greedy_answer=greedy.value if greedy else None,
        )
        return [*(replace(event, logprob=None) for event in events), conclusion]

    def _allowed(self, opening: list[int], top: list[tuple[int, float]]) -> list[tuple[int, float]]:
        """Returns `top` without the tokens that the model's generation config forbids."""
        logits = np.zeros(max(token for token, _ in top) + 1, np.float32)
        for processor in self._request.processors:
            logits = processor(self._request.prompt + opening, logits)
        if allowed := [entry for entry in top if logits[entry[0]] > -np.inf]:
            return allowed
        raise ForerunError("the model's config forbids each likely first token: give more branches")

    def _answers(self, replies: list[Reply]) -> list[Answer | None]:
        cut = [reply.finish_reason != "stop" for reply in replies]
        return self._finder.find_all([reply.text for reply in replies], cut, self._thinking)

    def _opening(self, first: Reply) -> Rounds[tuple[list[int], Reply]]:
        """Returns a thinking model's tokens that open thoughts, and the probe of the next token."""
        opening: list[int] = []
        probe = first
        longest = min(MAX_OPENING, self._request.options.max_tokens - 1)
        while probe.token_ids and len(opening) < longest:
            text = self._spell(opening + probe.token_ids).strip()
            if not (text and self._marker.startswith(text)):
                break
            opening = opening + probe.token_ids
            (probe,) = yield from self._probe([opening])
        return (opening, probe) if self._spell(opening).strip() == self._marker else ([], first)

    def _probe(
        self, starts: list[list[int]], watchers: list[Any] | None = None
    ) -> Rounds[list[Reply]]:
        base = self._request
        options = replace(base.options, max_tokens=1, logprobs=self._method.count)
        requests = [replace(base, prompt=base.prompt + start, options=options) for start in starts]
        if watchers:
            requests = [
                replace(request, hidden_state_layers=(ATTENTION,), watch=watch)
                for request, watch in zip(requests, watchers, strict=True)
            ]
        events = yield Round(requests)
        return [own[-1].reply for own in events if own[-1].reply]

    def _decode(self, starts: dict[int, list[int]]) -> Rounds[None]:
        base = replace(self._request, options=replace(self._request.options, logprobs=2))
        events = yield Round([replace(base, forced=start) for start in starts.values()], shown=True)
        self._decoded = dict(zip(starts, events, strict=True))

    def _reply(self, branch: int) -> Reply:
        reply = self._decoded[branch][-1].reply
        assert reply
        return replace(reply, logprobs=None)

    def _by_confidence(self, starts: list[list[int]]) -> Rounds[Reasoning]:
        yield from self._decode(dict(enumerate(starts)))
        events, replies = self._decoded.values(), list(map(self._reply, self._decoded))
        answers = self._answers(replies)
        branches = [
            Branch(
                self._spell(start[-1:]),
                reply.text,
                reply.token_ids,
                answer.value if answer else None,
                scoring.answer_confidence(own, answer),
                finish_reason=reply.finish_reason,
            )
            for start, own, reply, answer in zip(starts, events, replies, answers, strict=True)
        ]
        winner, score = scoring.most_confident(branches, self._method.pool)
        return Reasoning(replies[winner], branches[winner].answer, score, winner, branches)

    def _by_entropy(self, starts: list[list[int]]) -> Rounds[Reasoning]:
        by_head: dict[int, Floats] = {}

        def watch(index: int, start: int, states: Mapping[int, Floats]) -> None:
            by_head[index] = states[ATTENTION][-1].astype(np.float64)

        yield from self._probe(starts, [partial(watch, index) for index in range(len(starts))])
        method, branches, weighted = self._method, [], []
        for index, start in enumerate(starts):
            entropy = float(by_head[index].mean())
            spread = float(by_head[index].var(ddof=1)) if len(by_head[index]) > 1 else 0.0
            weighted.append(method.entropy_weight * entropy + method.varentropy_weight * spread)
            first, text = self._spell(start[-1:]), self._spell(start)
            branches.append(Branch(first, text, start, None, None, entropy, spread, weighted[-1]))
        winner = weighted.index(min(weighted))
        yield from self._decode({i: starts[i] for i in (winner, *[0] * self._with_greedy)})
        events, reply = self._decoded[winner], self._reply(winner)
        (answer,) = self._answers([reply])
        value = answer.value if answer else None
        confidence = statistics.fmean(scoring.margins(events))
        branches[winner] = replace(
            branches[winner],
            text=reply.text,
            token_ids=reply.token_ids,
            answer=value,
            confidence=confidence,
            finish_reason=reply.finish_reason,
        )
        limit = self._request.options.max_tokens
        score = scoring.path_score(confidence, weighted[winner], len(reply.token_ids), limit)
        return Reasoning(reply, value, score, winner, branches)
