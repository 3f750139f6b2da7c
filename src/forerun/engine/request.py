"""One request inside the loop. Tokens pass through here one at a time, drafted or not, so stops,
penalties and limits cannot tell speculation from plain decoding."""

import math
from collections import Counter
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from functools import partial

from forerun import _native
from forerun.backends.model import Floats, KVSequence
from forerun.engine.detokenizer import Detokenizer
from forerun.engine.drafter import Context
from forerun.engine.events import Event, FinishReason, Logprob, Pass, Reply, Stats
from forerun.engine.target import Abstention, Penalise, Scores
from forerun.engine.views import jury_trace, objector_to, votes_for
from forerun.sampling.accept import RULES, DraftToken, Visit
from forerun.sampling.grammar import Grammar, Mask
from forerun.sampling.options import Options
from forerun.sampling.processors import Processor, RepetitionPenalty, processors_for
from forerun.sampling.sampler import Sampler
from forerun.tokenizer.tokenizer import Tokenizer

# Gets a request's events, or the error that ended it. It must not block.
Listener = Callable[[Event | Exception], None]


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    options: Options
    end_tokens: frozenset[int] = frozenset()
    tokenizer: Tokenizer | None = None
    continues_prompt: bool = True  # as text; a chat reply starts afresh
    prediction: list[int] = field(default_factory=list)
    grammar: Grammar | None = None
    forced: list[int] = field(default_factory=list)  # the reply's first tokens
    hidden_state_layers: tuple[int, ...] = ()  # those that `watch` needs
    # Gets the position of the first row that a pass committed, and those rows' hidden states.
    # After a preemption, positions come again.
    watch: Callable[[int, Mapping[int, Floats]], None] = lambda start, states: None
    max_cached_tokens: int | None = None  # tokens from the prefix cache never reach `watch`
    processors: tuple[Processor, ...] = ()
    before_release: Callable[[KVSequence], None] = lambda sequence: None
    # Makes a rule for one reply, which is fed its text and says when it is over.
    make_stop_rule: Callable[[], Callable[[str], bool]] = lambda: lambda text: False
    isolated: bool = False  # no guess may come from another request
    show_drafts: bool = False
    trace: bool = False


class RequestState:
    def __init__(self, request: Request, listener: Listener, context_length: int) -> None:
        options, prompt = request.options, request.prompt
        self.request = request
        self._listener: Listener | None = listener
        isolated = request.isolated or self.fixed_chain
        self.context = Context(
            list(prompt),
            len(prompt),
            request.prediction,
            isolated,
            options.seed,
            options.cache_salt,
        )
        self.grammar = request.grammar and request.grammar.copy()
        self.sampler = Sampler(options)
        self.sequence: KVSequence | None = None
        self.stats = Stats(prompt_tokens=len(prompt))
        self.trace: list[Pass] = []
        self.finish_reason: FinishReason | None = None
        self.submitted_at = 0.0
        self.prefill_passes = 0
        self.accepted_by: Counter[type] = Counter()  # draft tokens, by their drafters' classes
        self.plain_s = 0.0  # what decoding would have taken without drafts
        self.text = Detokenizer(
            request.tokenizer, options.stop, prompt if request.continues_prompt else []
        )
        self._stop_rule = request.make_stop_rule()
        self._limit = min(options.max_tokens, context_length - len(prompt))
        self._processors = [*processors_for(options, len(prompt)), *request.processors]
        self._repetition = RepetitionPenalty(options.repetition_penalty)
        self._events: list[Event] = []
        self._abstention: str | None = None

    def tell(self, event: Event | Exception) -> None:
        """The listener hears of one ending only."""
        if listener := self._listener:
            if isinstance(event, Exception) or event.reply:
                self._listener = None
            listener(event)

    @property
    def fixed_chain(self) -> bool:
        """Under these rules the text depends on the draft, so timing must have no say in it."""
        return self.request.options.accept != "exact"

    @property
    def remaining(self) -> int:
        return self._limit - self.stats.tokens

    @property
    def num_uncomputed_tokens(self) -> int:
        """Tokens that the target has not read. While decoding, that is the root alone."""
        return len(self.context.tokens) - (len(self.sequence.tokens) if self.sequence else 0)

    @property
    def to_prefill(self) -> int:
        """An evicted job's last token is left to be a tree's root, as it would have been."""
        return self.num_uncomputed_tokens - (self.stats.tokens > 0)

    @property
    def decoding(self) -> bool:
        return self.to_prefill == 0

    def emit(
        self,
        score: Callable[[Penalise | None, Mask | None], Scores],
        draft_token: DraftToken | None,
        drafted: Container[int],
    ) -> Event:
        """Chooses the next token from the target's scores, and applies the stop rules. `guess` is
        the best of those `guessed`. If the target abstains, the event has no token."""
        request, tokens = self.request, self.context.tokens
        options = request.options
        penalise = partial(self._repetition, tokens) if options.repetition_penalty != 1 else None
        try:
            scores = score(penalise, self.grammar.allowed() if self.grammar else None)
        except Abstention as reason:
            self.finish_reason, self._abstention = "abstain", str(reason)
            self._events.append(Event(self.text.finish(), []))
            return self._events[-1]
        logits = scores.penalised.copy() if self._processors else scores.penalised
        for processor in self._processors:
            logits = processor(tokens, logits)
        visit = Visit(self.sampler, options, logits, position := self.stats.tokens)
        forced = position < len(request.forced)
        token = request.forced[position] if forced else RULES[options.accept](visit, draft_token)
        replaced = (
            draft_token if token not in drafted and (request.show_drafts or request.trace) else None
        )
        rejected = self.text.preview([replaced.token]) if replaced else None
        text = self._append(token)
        event = Event(
            text,
            [token],
            accepted=token in drafted and not self.finish_reason,
            rejected=rejected if request.show_drafts or scores.member_logprobs else None,
            logprob=None
            if options.logprobs is None
            else _logprob(scores.raw, token, options.logprobs),
            votes=votes_for(scores, token),
            objector=objector_to(scores, replaced.token) if replaced else None,
        )
        self._events.append(event)
        return event

    def _append(self, token: int) -> str:
        self.context.tokens.append(token)
        self.stats.tokens += 1
        ends = token in self.request.end_tokens
        text = "" if ends else self.text.push(token)
        if self.grammar and not ends:
            self.grammar.advance(token)
        stopped = self.text.stopped or self._stop_rule(text)
        if ends or stopped or (self.grammar and self.grammar.complete):
            self.finish_reason = "stop"
        elif self.remaining == 0:
            self.finish_reason = "length"
        return text + self.text.finish() if self.finish_reason else text

    def reply(self) -> Reply:
        assert self.finish_reason
        request, events = self.request, self._events
        return Reply(
            text="".join(event.text for event in events),
            token_ids=self.context.tokens[self.context.prompt_length :],
            finish_reason=self.finish_reason,
            seed=request.options.seed,
            stats=self.stats,
            logprobs=[event.logprob for event in events if event.logprob] or None,
            trace=self.trace if request.trace else None,
            abstention=self._abstention,
            jury=jury_trace(events) if request.trace or request.show_drafts else None,
        )


def _logprob(logits: Floats, token: int, alternatives: int) -> Logprob:
    total = _native.log_sum_exp(logits)
    ids = _native.top_k(logits, alternatives)[0].tolist() if alternatives else []
    top = [(i, float(logits[i]) - total) for i in ids if logits[i] > -math.inf]
    return Logprob(token, float(logits[token]) - total, top)
