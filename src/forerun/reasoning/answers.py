"""Finds the answer in a reply, and puts it in a form in which equal answers are equal."""

import re
from dataclasses import dataclass
from fractions import Fraction

from forerun.errors import ForerunError

KINDS = ("auto", "number", "choice", "boxed", "whole")
MAX_PATTERN_LENGTH = 1000

_DIGITS = r"(?:\d{1,3}(?:,\d{3}){1,9}(?!\d)|\d{1,30})(?:\.\d{1,30})?|(?<!\w)\.\d{1,30}"
# A hyphen after a word, a number or a bracket is no minus sign.
_NUMBER = re.compile(rf"(?:(?<![\w)])[-\u2212][$€£]?)?(?:{_DIGITS})(?:/(?!0+\b)\d{{1,30}})?")
_CHOICE = re.compile(
    r"\(([A-J])\)|(?i:answer|option|choice)(?: is)?[:\s*]+([A-J])\b|^\W*([A-J])(?:[).:]|\W*\Z)",
    re.MULTILINE,
)
_OPTIONS = re.compile(r"(?<!\w)\(?A[).:] .+?(?<!\w)\(?B[).:] ", re.DOTALL)
_THOUGHTS_END = "</think>"


@dataclass(frozen=True)
class Answer:
    start: int
    end: int
    value: str


class Finder:
    def __init__(self, kind: str, pattern: str | None, question: str) -> None:
        if kind not in KINDS:
            raise ForerunError(f"answer must be one of {', '.join(KINDS)}, not {kind!r:.60}")
        self._finders = {
            "auto": [_boxed, _choice if _OPTIONS.search(question[-4000:]) else _number],
            "number": [_number],
            "choice": [_choice],
            "boxed": [_boxed],
            "whole": [_whole],
        }[kind]
        self.falls_back = kind == "auto" and pattern is None
        if pattern is not None:
            compiled = _compiled(pattern)
            self._finders = [lambda text: _last(compiled, text)]

    def find_all(self, texts: list[str]) -> list[Answer | None]:
        """Under `auto`, if no text has an answer, each is its own."""
        found = [self._find(text) for text in texts]
        return found if any(found) or not self.falls_back else [_whole(text) for text in texts]

    def _find(self, text: str) -> Answer | None:
        thoughts = "".join(text.rpartition(_THOUGHTS_END)[:2])
        hidden = " " * len(thoughts) + text[len(thoughts) :]
        return next(filter(None, (find(hidden) for find in self._finders)), None)


def normalised(text: str) -> str:
    text = re.sub(r"\\d?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text).strip().rstrip(".").lstrip("\\$")
    if not _NUMBER.fullmatch(text):
        return " ".join(text.split())
    above, _, below = re.sub("[,$€£]", "", text).replace("\u2212", "-").partition("/")
    number = Fraction(above) / Fraction(below or 1)
    exact = number.denominator == 1 or Fraction(str(float(number))) != number
    return str(number if exact else float(number))


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        if len(pattern) > MAX_PATTERN_LENGTH:
            raise ForerunError(f"answer_pattern is longer than {MAX_PATTERN_LENGTH} characters")
        return re.compile(pattern)
    except (re.error, TypeError, RecursionError, OverflowError) as error:
        raise ForerunError(f"answer_pattern is not a regular expression: {error}") from None


def _last(pattern: re.Pattern[str], text: str) -> Answer | None:
    """The last match, or its first group that took part."""
    for match in reversed(list(pattern.finditer(text))):
        group = next((n for n, part in enumerate(match.groups(), 1) if part is not None), 0)
        if match[group].strip():
            return Answer(*match.span(group), normalised(match[group]))
    return None


def _number(text: str) -> Answer | None:
    return _last(_NUMBER, text)


def _choice(text: str) -> Answer | None:
    return _last(_CHOICE, text)


def _boxed(text: str) -> Answer | None:
    if (at := text.rfind("\\boxed{")) < 0:
        return None
    start, depth = at + len("\\boxed{"), 1
    for end in range(start, len(text)):
        depth += {"{": 1, "}": -1}.get(text[end], 0)
        if depth == 0:
            return Answer(start, end, normalised(text[start:end])) if end > start else None
    return None


def _whole(text: str) -> Answer | None:
    return Answer(0, len(text), normalised(text).casefold()) if text.strip() else None
