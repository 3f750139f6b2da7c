"""Constrains a reply to a grammar, which is written in llguidance's dialect of Lark."""

import json
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import NDArray

from forerun.common.errors import ForerunError, first_line
from forerun.sampling.processors import Floats
from forerun.sampling.schemas import reason_in
from forerun.tokenizer.thoughts import Thoughts
from forerun.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

T = TypeVar("T")
Mask = NDArray[np.bool_]  # for each token of the vocabulary, whether it may come next

_MOST_CHOICES = 20_000  # at one place in a reply. An optional key takes up to three.
SPACE = r"/[ \n]{0,2}/"
ANYTHING = "/(?s:.*)/"


@dataclass(frozen=True)
class Syntax:
    rules: str  # Lark rules that define `answer`. They may use `thoughts`, which ends in another.
    option: str  # the request option that an error names if llguidance refuses the rules
    may_be_text: bool = False  # so the reply may also end within its thoughts
    has_header: bool = False  # where a reply is messages, `answer` starts with its own header


def masked(logits: Floats, allowed: Mask | None) -> Floats:
    return logits if allowed is None else np.where(allowed[: len(logits)], logits, -np.inf)


def marker_rule(marker: str, tokenizer: Tokenizer) -> str:
    """Returns the rule for a marker. llguidance matches an added token by its id, not its text."""
    token = tokenizer.marker_id(marker)
    return json.dumps(marker) if token is None else f"<[{token}]>"


def text_without(marker: str) -> str:
    return f"{ANYTHING} & ~({ANYTHING} {json.dumps(marker)} {ANYTHING})"


def up_to(name: str, text: str, marker: str) -> str:
    """Defines `name` as a text and then a marker, given the rules of both."""
    if marker.startswith("<"):
        return f"{name}: {text} {marker}"
    return f"{name}[lazy]: {text} {marker}"  # the lexer must be told to stop at the first one


class Grammars:
    """Compiles grammars for one model."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._end_tokens = sorted(token for token in end_tokens if token < tokenizer.size)
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, syntax: Syntax, thoughts: Thoughts) -> "Grammar":
        """Compiles a grammar that leaves the model's thoughts free and constrains its answer."""
        import llguidance

        source = "\n".join([*self._thoughts_before(syntax, thoughts), syntax.rules])
        limits = llguidance.LLParserLimits(max_items_in_row=_MOST_CHOICES, verbose_errors=False)
        matcher = llguidance.LLMatcher(self._read_vocabulary(), source, log_level=0, limits=limits)
        return Grammar(matcher, self._vocab_size, syntax.option)

    def _thoughts_before(self, syntax: Syntax, thoughts: Thoughts) -> list[str]:
        tokenizer, own = self._tokenizer, self._tokenizer.thought_format
        closing = own.closing.removesuffix(own.skipping) if syntax.has_header else own.closing
        opening = self._rule(own.opening)
        closed = "closed" if syntax.has_header else f"closed {SPACE}"
        # Even an answer has a header.
        directly = self._rule(own.skipping) if own.channel and not syntax.has_header else '""'
        left_open = " | THOUGHTS" * syntax.may_be_text
        space = SPACE * syntax.may_be_text
        start = {
            Thoughts.NONE: "answer",
            Thoughts.POSSIBLE: f"{space} {opening} thoughts | ({directly})? answer",
            Thoughts.OPEN: "thoughts",
        }[thoughts]
        # Thoughts may speak of a call, or even make one.
        ids = {*map(tokenizer.marker_id, tokenizer.tool_use.form.markers - {*own.tokens})} - {None}
        marks = " | ".join(f"<[{token}]>" for token in ids if token not in self._end_tokens)
        earlier = f"(THOUGHTS ({marks}))*" if marks else ""
        return [
            f"start: {start}",
            f"thoughts: {earlier} ({closed} answer{left_open})",
            up_to("closed", "THOUGHTS", self._rule(closing)),
            f"THOUGHTS: {text_without(own.closing)}",
        ]

    def _rule(self, markers: str) -> str:
        tokens = "|".join(map(re.escape, self._tokenizer.thought_format.tokens))
        parts = filter(None, re.split(f"({tokens})", markers)) if tokens else [markers]
        return " ".join(marker_rule(part, self._tokenizer) for part in parts)

    def _read_vocabulary(self) -> "LLTokenizer":
        import llguidance

        with self._lock:
            try:
                self._vocabulary = self._vocabulary or llguidance.LLTokenizer(
                    _with_tags_as_text(self._tokenizer),
                    n_vocab=max(self._vocab_size, self._tokenizer.size),
                    eos_token=self._end_tokens or None,
                )
            except ValueError as error:
                reason = first_line(error)
                raise ForerunError(f"this tokenizer cannot follow a grammar: {reason}") from None
            return self._vocabulary


def _with_tags_as_text(tokenizer: Tokenizer) -> str:
    """Returns the tokenizer as JSON. To llguidance, any added token in angle brackets is special,
    which would keep Gemma's tokens for HTML tags out of every string."""
    markers = {*tokenizer.tool_use.form.markers, *tokenizer.thought_format.tokens}
    tags = {
        token
        for token, text in tokenizer.added_tokens().items()
        if re.fullmatch(r"</?\w+>", text) and text not in markers and token not in tokenizer.hidden
    }
    return tokenizer.to_json(as_ordinary=tags)


class Grammar:
    """The state of one reply in its grammar."""

    def __init__(self, matcher: "LLMatcher", vocab_size: int, option: str) -> None:
        self._matcher, self._vocab_size, self._option = matcher, vocab_size, option
        self._check()
        self._draft_matcher: LLMatcher | None = None

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._vocab_size, self._option)

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def allowed(self) -> Mask:
        mask = self._mask(self._matcher)
        self._check()
        return mask

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()
        if self._draft_matcher:
            self._draft_matcher.consume_token(token)

    def allowed_after(self, draft_tokens: list[int]) -> Mask | None:
        """Returns the mask that would follow these draft tokens, or None if it is unknown."""
        return self._after(draft_tokens, self._mask)

    def forced_after(self, draft_tokens: list[int]) -> list[int]:
        """Returns the tokens that must follow these draft tokens, as far as there is no choice."""
        return self._after(draft_tokens, lambda matcher: matcher.compute_ff_tokens()) or []

    def _after(self, draft_tokens: list[int], ask: "Callable[[LLMatcher], T]") -> T | None:
        # Drafts have their own matcher, so that hitting a limit there cannot fail the reply.
        matcher = self._draft_matcher = self._draft_matcher or self._matcher.deep_copy()
        n = matcher.try_consume_tokens(draft_tokens)
        answer = ask(matcher) if n == len(draft_tokens) and not matcher.is_stopped() else None
        matcher.rollback(n)
        return None if matcher.is_error() else answer

    def _mask(self, matcher: "LLMatcher") -> Mask:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = reason_in(self._matcher.get_error())
            raise ForerunError(f"{self._option} cannot be enforced: {reason}", self._option)
