"""A request, and its state inside the loop.

Tokens pass through here one at a time, drafted or not, so stop rules, penalties and limits cannot
tell speculation from plain decoding.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from forerun import _native
from forerun.backends.model import Floats, KVSequence, Output
from forerun.engine.context import Context
from forerun.engine.detokenizer import Detokenizer
from forerun.engine.events import Event, FinishReason, Logprob, Pass, Reply, Stats
from forerun.engine.target import Abstention, Rejected, Target
from forerun.engine.tree import VerifyTree
from forerun.sampling.accept import RULES, Visit
from forerun.sampling.grammar import Grammar
from forerun.sampling.options import Options
from forerun.sampling.processors import Processor, RepetitionPenalty, processors_for
from forerun.sampling.sampler import Sampler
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


class RequestState:
    """Holds a request's tokens, KV cache and statistics while the engine runs it."""

    def __init__(self, request: Request, listener: Listener, context_length: int) -> None:
        options, prompt = request.options, request.prompt
        self.request = request
        self._listener: Listener | None = listener
        isolated = request.isolated or self.fixed_chain
        seed, scope = options.seed, options.cache_salt
        self.context = Context(list(prompt), len(prompt), request.prediction, isolated, seed, scope)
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
        before = prompt if request.continues_prompt else []
        self.text = Detokenizer(request.tokenizer, options.stop, before)
        self._stop_rule = request.make_stop_rule()
        self._limit = min(options.max_tokens, context_length - len(prompt))
        self._processors = [*processors_for(options, len(prompt)), *request.processors]
        self._repetition = RepetitionPenalty(options.repetition_penalty)
        self._events: list[Event] = []
        self._abstention: str | None = None
        self._detailed = request.show_drafts or request.trace

    def tell(self, event: Event | Exception) -> None:
        """Passes an event to the listener, unless that has already heard of an ending."""
        if listener := self._listener:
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

    def emit(self, target: Target, output: Output, tree: VerifyTree, row: int) -> Event:
        """Chooses the token that follows this row, and applies the stop rules.

        If the target abstains, the event has no token.
        """
        request, options, tokens = self.request, self.request.options, self.context.tokens
        penalise = partial(self._repetition, tokens) if options.repetition_penalty != 1 else None
        try:
            allowed = self.grammar.allowed() if self.grammar else None
            scores = target.score(output, row, penalise, allowed)
        except Abstention as reason:
            self.finish_reason, self._abstention = "abstain", str(reason)
            self._events.append(Event(self.text.finish(), []))
            return self._events[-1]
        logits = scores.penalised.copy() if self._processors else scores.penalised
        for processor in self._processors:
            logits = processor(tokens, logits)
        visit = Visit(self.sampler, options, logits, position := self.stats.tokens)
        best, forced = tree.best_draft_token(row), position < len(request.forced)
        token = request.forced[position] if forced else RULES[options.accept](visit, best)
        drafted, rejected = token in tree.children[row], None
        if best and not drafted and self._detailed:
            rejected = Rejected(best.token, self.text.preview([best.token]))
        event = Event(
            self._append(token),
            [token],
            accepted=drafted and not self.finish_reason,
            rejected=rejected.text if rejected and request.show_drafts else None,
            logprob=_logprob(scores.raw, token, options.logprobs),
        )
        self._events.append(target.annotate_event(event, scores, rejected))
        return self._events[-1]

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
        )
        return target.annotate_reply(reply, events) if self._detailed else reply


def _logprob(logits: Floats, token: int, alternatives: int | None) -> Logprob | None:
    if alternatives is None:
        return None
    total = _native.log_sum_exp(logits)
    ids = _native.top_k(logits, alternatives)[0].tolist() if alternatives else []
    top = [(i, float(logits[i]) - total) for i in ids if logits[i] > -math.inf]
    return Logprob(token, float(logits[token]) - total, top)
