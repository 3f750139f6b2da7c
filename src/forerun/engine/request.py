"""A request, and its state inside the loop.

Tokens pass through here one at a time, drafted or not, so stop rules, penalties and limits cannot
tell speculation from plain decoding.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from forerun import _native
from forerun.backends.model import Floats, KVSequence, Output
from forerun.engine.accounting import Trace
from forerun.engine.context import Context
from forerun.engine.detokenizer import Detokenizer
from forerun.engine.events import Event, FinishReason, Logprob, Reply, Stats
from forerun.engine.target import Abstention, Rejected, Scores, Target
from forerun.engine.tree import VerifyTree
from forerun.sampling.accept import RULES, DraftToken, Visit
from forerun.sampling.grammar import Grammar
from forerun.sampling.options import Options
from forerun.sampling.processors import Processor, RepetitionPenalty, processors_for
from forerun.sampling.sampler import Sampler
from forerun.tokenizer.thoughts import Thoughts
from forerun.tokenizer.tokenizer import Tokenizer

# Gets a request's events, or the error that ended it. It must not block.
Listener = Callable[[Event | Exception], None]


@dataclass(frozen=True)
class Request:
    """Everything that the loop needs to write one reply."""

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
    # Makes a rule for one reply, which is fed each token and its text, and says when it is over.
    make_stop_rule: Callable[[], Callable[[int, str], bool]] = lambda: lambda token, text: False
    isolated: bool = False  # no draft token may come from another request
    show_drafts: bool = False
    trace: bool = False

    def only_read(self) -> "Request":
        """Returns a request that writes nothing, and leaves its prompt in the prefix cache."""
        return replace(self, options=replace(self.options, max_tokens=0))


class RequestState:
    """Holds a request's tokens, KV cache and statistics while the engine runs it."""

    def __init__(self, request: Request, listener: Listener, context_length: int) -> None:
        options, prompt = request.options, request.prompt
        self.request = request
        self._listener: Listener | None = listener
        isolated = request.isolated or self.fixed_chain
        seed, scope = options.seed, options.cache_salt
        header = request.tokenizer.header_start(prompt) if request.tokenizer else 0
        header = header or len(prompt) - 1
        self.context = Context(
            list(prompt), len(prompt), request.prediction, isolated, seed, scope, header
        )
        self.grammar = self.context.grammar = request.grammar and request.grammar.copy()
        self.sampler = Sampler(options)
        self.sequence: KVSequence | None = None
        self.stats = Stats(prompt_tokens=len(prompt))
        self.trace = Trace()
        self.finish_reason: FinishReason | None = None
        self.submitted_at = 0.0
        self.prefill_passes = 0
        self.is_parked = False  # its pass is still being computed, while others go on
        self.early_draft: list[int] = []  # shown meanwhile, and not yet compared with the text
        self.plain_s = 0.0  # what decoding would have taken without drafts
        before = prompt if request.continues_prompt else []
        thoughts = request.tokenizer and request.tokenizer.thoughts_after(prompt)
        self.text = Detokenizer(request.tokenizer, options.stop, before, thoughts is Thoughts.OPEN)
        self._stop_rule = request.make_stop_rule()
        self._limit = min(options.max_tokens, context_length - len(prompt))
        self._processors = [*processors_for(options, len(prompt)), *request.processors]
        self._repetition = RepetitionPenalty(options.repetition_penalty)
        self._events: list[Event] = []
        self._prompt_logprobs: list[Logprob] = []
        self._untold_prompt = options.prompt_logprobs is not None
        self._abstention: str | None = None
        self._detailed = request.show_drafts or request.trace

    def tell(self, event: Event | Exception) -> None:
        """Passes an event to the listener, unless that has already heard of an ending."""
        if listener := self._listener:
            if self._untold_prompt and isinstance(event, Event) and not event.draft:
                self._untold_prompt = False
                event = replace(event, prompt_logprobs=self._prompt_logprobs)
            if isinstance(event, Exception) or event.reply:
                self._listener = None
            listener(event)

    @property
    def fixed_chain(self) -> bool:
        """Whether the accept rule makes the text depend on the draft, so that timing must not."""
        return self.request.options.accept != "exact"

    @property
    def remaining(self) -> int:
        return self._limit - self.stats.tokens

    @property
    def num_uncomputed_tokens(self) -> int:
        """The tokens that are not in the KV cache yet. While decoding, that is the root alone."""
        return len(self.context.tokens) - (len(self.sequence.tokens) if self.sequence else 0)

    @property
    def to_prefill(self) -> int:
        """The tokens left to prefill. A preempted request's last one stays to be a tree's root."""
        return self.num_uncomputed_tokens - (self.stats.tokens > 0)

    @property
    def decoding(self) -> bool:
        return self.to_prefill == 0

    @property
    def is_scoring(self) -> bool:
        """Whether some of the prompt's log-probabilities are wanted, and not yet known."""
        wanted = self.request.options.prompt_logprobs is not None
        return wanted and len(self._prompt_logprobs) < self.context.prompt_length - 1

    def score_prompt(self, target: Target, output: Output, start: int, rows: int) -> None:
        """Takes the logits of the prompt's rows from position `start` on."""
        for position in range(len(self._prompt_logprobs), start + rows):
            try:
                logits = target.score(output, position - start, None, None).raw
            except Abstention as reason:  # a jury has a distribution even so
                if reason.scores is None:
                    raise
                logits = reason.scores.raw
            token, count = self.request.prompt[position + 1], self.request.options.prompt_logprobs
            self._prompt_logprobs.append(_logprob(logits, token, count or 0))

    def emit(self, target: Target, output: Output, tree: VerifyTree, row: int) -> Event:
        """Chooses the token that follows this row, and applies the stop rules.

        If the target abstains, the event has no token.
        """
        request, options, tokens = self.request, self.request.options, self.context.tokens
        penalise = partial(self._repetition, tokens) if options.repetition_penalty != 1 else None
        best, position = tree.best_draft_token(row), self.stats.tokens
        try:
            allowed = self.grammar.allowed() if self.grammar else None
            scores = target.score(output, row, penalise, allowed)
        except Abstention as reason:
            self.finish_reason, self._abstention = "abstain", str(reason)
            overruled = self._overruled(reason.scores, best, None)
            event = Event(self.text.finish(), [])
            if reason.scores:
                event = target.annotate_event(event, reason.scores, None, overruled)
            self._events.append(event)
            return event
        if position == 0:
            target.check(options)  # a function shows only now what kind of target it is
        forced = position < len(request.forced)
        token = request.forced[position] if forced else self._pick(scores.penalised, best)
        overruled = None if forced else self._overruled(scores, best, token)
        proposed = [*tree.children[row]] or self.early_draft[:1]
        drafted, rejected = token in proposed, None
        if proposed and not drafted and self._detailed:
            rejected = Rejected(proposed[0], self.text.preview(proposed[:1]))
        event = Event(
            self._append(token),
            [token],
            accepted=drafted and not self.finish_reason,
            rejected=rejected.text if rejected and request.show_drafts else None,
            logprob=None
            if options.logprobs is None
            else _logprob(scores.raw, token, options.logprobs),
        )
        if self.early_draft:
            self._count_early_draft(event.accepted, drafted)
        self._events.append(target.annotate_event(event, scores, rejected, overruled))
        return self._events[-1]

    def _pick(self, logits: Floats, best: DraftToken | None) -> int:
        options, logits = self.request.options, logits.copy() if self._processors else logits
        for processor in self._processors:
            logits = processor(self.context.tokens, logits)
        return RULES[options.accept](Visit(self.sampler, options, logits, self.stats.tokens), best)

    def _overruled(
        self, scores: Scores | None, best: DraftToken | None, token: int | None
    ) -> Rejected | None:
        """Returns what the scores' proposal picks with the same noise, unless that is `token`."""
        logits = scores.proposal(self.context) if scores and self._detailed else None
        if logits is None or (own := self._pick(logits, best)) == token:
            return None
        hidden = self.request.tokenizer.hidden if self.request.tokenizer else {}
        return Rejected(own, hidden.get(own) or self.text.preview([own]))

    def _count_early_draft(self, accepted: bool, drafted: bool) -> None:
        rejected = 0 if drafted else len(self.early_draft)
        self.early_draft = self.early_draft[1:] if drafted else []
        self.stats.accepted += accepted
        self.stats.rejected += rejected
        self.stats.drafted += accepted + rejected

    def _append(self, token: int) -> str:
        self.context.tokens.append(token)
        self.stats.tokens += 1
        ends = token in self.request.end_tokens
        text = "" if ends else self.text.push(token)
        if self.grammar and not ends:
            self.grammar.advance(token)
        stopped = self.text.stopped or self._stop_rule(token, text)
        if ends or stopped or (self.grammar and self.grammar.complete):
            self.finish_reason = "stop"
        elif self.remaining == 0:
            self.finish_reason = "length"
        return text + self.text.finish() if self.finish_reason else text

    def reply(self, target: Target) -> Reply:
        assert self.finish_reason
        request, events = self.request, self._events
        reply = Reply(
            text="".join(event.text for event in events),
            token_ids=self.context.tokens[self.context.prompt_length :],
            finish_reason=self.finish_reason,
            seed=request.options.seed,
            stats=self.stats,
            logprobs=[event.logprob for event in events if event.logprob] or None,
            trace=self.trace if request.trace else None,
            abstention=self._abstention,
            prompt_logprobs=None
            if request.options.prompt_logprobs is None
            else self._prompt_logprobs,
        )
        return target.annotate_reply(reply, events) if self._detailed else reply


def _logprob(logits: Floats, token: int, alternatives: int) -> Logprob:
    total = _native.log_sum_exp(logits)
    ids = _native.top_k(logits, alternatives)[0].tolist() if alternatives else []
    top = [(i, float(logits[i]) - total) for i in ids if logits[i] > -math.inf]
    own = float(logits[token]) if token < len(logits) else -math.inf  # a function may list fewer
    return Logprob(token, own - total, top)
