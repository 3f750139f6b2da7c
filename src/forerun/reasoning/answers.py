"""Finds the answer in a reply, and normalises it so that equal answers compare equal."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from typing import Any

from forerun.common.errors import ForerunError
from forerun.common.patterns import Pattern
from forerun.reasoning.quantities import QUANTITY, value_of
from forerun.reasoning.questions import kind_for, next_questions
from forerun.tokenizer.thoughts import THINK, ThoughtFormat

KINDS = ("auto", "number", "choice", "boxed", "whole")

_MARKUP = r"(?:[ \t*_:$€£~≈]|\\[$(\[]|\\text\w*\{)"
_STATEMENT = r"(?i:\banswer(?: to [\w ]{1,30}?)?(?: is| would be| must be|\**:| =)|####)"
_STATED_NUMBER = re.compile(
    rf"{_STATEMENT}(?:{_MARKUP}|\n(?!\s*\d+[.)] )|about|approximately|exactly|[a-z] =){{0,20}}"
)
_CLAUSE_END = re.compile(r"[.,;!?](?:\s|\Z)|\n|\b(?:since|because)\b|\Z")
_GOES_ON = re.compile(
    r"[^\d=]{0,30}?(?:[-+*/\u00d7÷]|\bx|\\times|\\cdot|\\div|plus|minus|times)[ $(]*\d"
)
_RESULT = re.compile(rf"(?:=|\bis\b|\bequals\b){_MARKUP}*")
_LETTER = (
    r"\(?(?P<letter>[A-J])\b(?!['\u2019])(?!(?<=[AI]) (?!is\b|because\b|since\b|and\b|as\b)[a-z])"
)
_STATED_CHOICE = re.compile(
    rf"(?:{_STATEMENT}|(?i:\b(?:correct|best|right) (?:option|choice|one)(?: is|:))"
    r"|\bI(?: would)? (?:choose|pick|select))"
    rf"(?:{_MARKUP}|\n|(?i:option|choice)){{0,20}}{_LETTER}"
)
_AFFIRMED_CHOICE = re.compile(r"\b([A-J])\)?\**,? is (?:the )?(?:correct|right|best|answer)\b")
_LEADING_CHOICE = re.compile(r"^[^\w\n]*([A-J])(?:[).:]|[^\w\n]*$)", re.MULTILINE)
_CHOICE = re.compile(
    r"(?:\(([A-J])\)|(?i:option|choice)[:\s*]+([A-J])\b|^[^\w\n]*([A-J])(?:[).:]|\W*\Z))"
    r"(?![^.,\n(]{0,60}\b(?:wrong|incorrect|false|is not|isn't)\b)",
    re.MULTILINE,
)
_WRAPPER = re.compile(r"\\(?:text\w*|math[a-z]+|mbox)\{([^{}]*)\}")
_UNIT = re.compile(
    r"\\?[%€£$°]|\^\{?\\circ\}?|(?:\\[ ,;]|[ ~])+(?:[mgsLh]|[^\W\d]{2,})[^\d+=-]*(\^\{?\d\}?)?"
)


@dataclass(frozen=True)
class Answer:
    start: int
    end: int
    value: str


_Find = Callable[[str], Answer | None]


class Finder:
    def __init__(
        self,
        kind: str,
        pattern: str | None,
        question: str,
        continues: bool = False,
        thoughts: ThoughtFormat = THINK,
    ) -> None:
        """Picks the search rules. A reply that `continues` raw text may invent a new question."""
        if kind not in KINDS:
            raise ForerunError(
                f"answer must be one of {', '.join(KINDS)}, not {kind!r:.60}", "answer"
            )
        self._question, self._continues, self._thoughts = question, continues, thoughts
        self._falls_back = kind == "auto" and pattern is None
        # `_stated` finds an explicit answer ("The answer is 7"), and `_implied` the last candidate.
        self._stated: list[_Find] = [_boxed] if kind in ("auto", "boxed") else []
        self._implied: list[_Find] = []
        match kind_for(question) if kind == "auto" else kind:
            case "number":
                self._stated += [_boxed_number, _stated_number]
                self._implied = [_last_number]
            case "choice":
                self._stated, self._implied = [_stated_choice, *self._stated], [_last_choice]
            case "whole":
                self._implied = [_whole]
        if pattern is not None:
            self._stated, self._implied = (
                [partial(_last, Pattern("answer_pattern", pattern).matches)],
                [],
            )

    def find_all(
        self, texts: list[str], cut: Sequence[bool] = (), thinking: bool = False
    ) -> list[Answer | None]:
        """Returns each text's answer. Under `auto`, if none has one, each whole text counts.

        A text that was `cut` off must have stated its answer. `thinking` means that the prompt has
        opened the thoughts.
        """
        pairs = list(zip(texts, cut or [False] * len(texts), strict=True))
        found = [self._find(*pair, thinking, self._implied) for pair in pairs]
        if any(found) or not self._falls_back:
            return found
        return [self._find(*pair, thinking, [_whole]) for pair in pairs]

    def _find(self, text: str, cut: bool, thinking: bool, implied: list[_Find]) -> Answer | None:
        opening, closing = self._thoughts.in_text
        for tag in self._thoughts.around_answer or ():
            text = text.replace(tag, " " * len(tag))
        thoughts = "".join(text.rpartition(closing)[:2])
        if cut and not thoughts and (thinking or text.lstrip().startswith(opening)):
            return None
        text = " " * len(thoughts) + text[len(thoughts) :]
        for end in next_questions(text, self._question) if self._continues else ():
            if answer := _first(self._stated + implied, text[:end]):
                return answer
        if not cut:
            return _first(self._stated + implied, text)
        answer = _first(self._stated, text)
        # More digits, or the rest of a sum, may have been on their way.
        return answer if answer and re.search(r"[.,;!?]\s|[})\n]", text[answer.end :]) else None


def normalised(text: str, units: bool = False) -> str:
    """Returns an answer's canonical form. `units` drops a leading "x =" and a trailing unit."""
    text = " ".join(_WRAPPER.sub(r" \1", text).split()).rstrip(".")
    bare = re.sub(r"^\\?[$€£] ?", "", re.sub(r"^[a-zA-Z] ?= ?", "", text) if units else text)
    if (found := QUANTITY.match(bare)) and (
        found.end() == len(bare) or (units and _UNIT.fullmatch(bare, found.end()))
    ):
        return value_of(found)
    return text


def is_correct(answer: str | None, expected: Any) -> bool:
    """Compares an answer with a data set's: a value, a worked solution, or a list of either."""
    if isinstance(expected, list):
        return any(is_correct(answer, each) for each in expected)
    if isinstance(expected, bool):
        return is_correct(answer, ["true", "yes"] if expected else ["false", "no"])
    if answer is None:
        return False
    text = format(Decimal(repr(expected)), "f") if isinstance(expected, float) else str(expected)
    text = text.rpartition("####")[2].strip()
    boxed, letter = _boxed(text), re.match(r"\(?([A-Ja-j])[).:](\s|$)", text)
    if letter and len(answer) == 1:  # as in "(B) Pear"
        text = letter[1]
    value = boxed.value if boxed else normalised(text, units=True)
    return normalised(answer, units=True).casefold() == value.casefold()


def _first(finders: list[_Find], text: str) -> Answer | None:
    return next(filter(None, (find(text) for find in finders)), None)


def _last(matches: Callable[[str], Iterable[Any]], text: str) -> Answer | None:
    """Returns the last match as an answer, using its first matched group if it has one."""
    for match in reversed(list(matches(text))):
        group = next((n for n, part in enumerate(match.groups(), 1) if part is not None), 0)
        if match[group].strip():
            return Answer(match.start(group), match.end(group), normalised(match[group]))
    return None


def _quantity(found: re.Match[str]) -> Answer:
    return Answer(*found.span(), value_of(found))


def _last_number(text: str) -> Answer | None:
    return next(map(_quantity, reversed(list(QUANTITY.finditer(text)))), None)


def _stated_number(text: str) -> Answer | None:
    """Returns the last number that is stated as the answer, or a stated calculation's result."""
    for statement in reversed(list(_STATED_NUMBER.finditer(text))):
        if not (found := QUANTITY.match(text, statement.end())):
            continue
        end = next(_CLAUSE_END.finditer(text, found.end())).start()
        if _GOES_ON.match(text, found.end(), end):
            for equals in reversed(list(_RESULT.finditer(text, found.end(), end))):
                if result := QUANTITY.match(text, equals.end()):
                    return _quantity(result)
            continue
        # A bare "Answer:" may open the working, as in "Answer: 20 people were on the bus."
        is_label = ":" in statement[0] and " is" not in statement[0]
        is_final = text[: statement.start()].lower().endswith("final ")
        if is_final or not is_label or len(re.findall(r"[^\W\d]+", text[found.end() : end])) < 2:
            return _quantity(found)
    return None


def _boxed_number(text: str) -> Answer | None:
    boxed = _boxed(text)
    return boxed if boxed and QUANTITY.fullmatch(boxed.value) else None


def _stated_choice(text: str) -> Answer | None:
    if (boxed := _boxed(text)) and (letter := re.match(r"\(?([A-J])(?:[).:]|$)", boxed.value)):
        return replace(boxed, value=letter[1])
    return _last(_STATED_CHOICE.finditer, text) or _last(_AFFIRMED_CHOICE.finditer, text)


def _last_choice(text: str) -> Answer | None:
    """Returns the letter that opens the reply, unless it starts a list, or else the last letter."""
    leading = list(_LEADING_CHOICE.finditer(text))
    only = leading[0] if len(leading) == 1 else None
    if only and not text[: only.start()].strip() and _CHOICE.match(text, only.start()):
        return Answer(*only.span(1), only[1])
    return _last(_CHOICE.finditer, text)


def _boxed(text: str) -> Answer | None:
    if (at := text.rfind("\\boxed{")) < 0:
        return None
    start, depth = at + len("\\boxed{"), 1
    for end in range(start, len(text)):
        depth += {"{": 1, "}": -1}.get(text[end], 0)
        if depth == 0:
            return Answer(start, end, normalised(text[start:end], True)) if end > start else None
    return None


def _whole(text: str) -> Answer | None:
    start = len(text) - len(text.lstrip())
    return Answer(start, len(text), normalised(text).casefold()) if text.strip() else None
