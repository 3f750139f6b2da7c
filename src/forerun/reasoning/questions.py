"""What kind of answer a question asks for, and where a base model has gone on to another."""

import re
from collections.abc import Iterator

_OPTIONS = re.compile(r"(?<!\w)\(?A[).:] .+?(?<!\w)\(?B[).:] ", re.DOTALL)
_LABELS = r"Q|Question|Problem|Exercise|[Uu]ser|Human"
_ASKS_FOR_A_NUMBER = re.compile(
    r"\bhow (many|much|long|old|far|fast|tall|high|big|heavy|wide|deep|often)\b"
    r"|\b(calculate|compute|solve|evaluate|simplify|convert|count)\b"
    r"|\b(what|which|find)\b[^.?]{0,40}\b(number|year|age|time|percent|percentage|fraction|total"
    r"|sum|difference|product|average|mean|probability|cost|price|value|area|volume|length"
    r"|distance|speed|ratio|root|profit|amount|weight|height)\b",
    re.IGNORECASE,
)
_ASKS_FOR_WORDS = re.compile(
    r"(^|, )\W*(who|whom|whose|where|why|name|explain|describe|write|translate|is|are|was|were|do"
    r"|does|did|can|will|should"
    r"|(which|what) (?!is|are|was|were|do|does|did|will|would|of|one)\w+)\b",
    re.IGNORECASE,
)
_NUMBERS = re.compile(
    r"\b(?!(?:1[5-9]|20)\d\d\b)\d+"  # but not a year
    r"|\b(?:two|three|four|five|six|seven|eight|nine|ten|twelve|twenty|half|twice|dozen)\b",
    re.IGNORECASE,
)
_ARITHMETIC = re.compile(r"\d ?[+*/^=\u00d7÷] ?\d|\d - \d|\d[!%]")


def kind_for(question: str) -> str:
    """`choice`, `number` or `whole`. Of a prompt with examples, the last question counts."""
    question = re.split(rf"(?:^|\n)(?:{_LABELS}) ?\d*:", question[-4000:])[-1]
    if _OPTIONS.search(question):
        return "choice"
    sentences = re.split(r"(?<=[.?!:])\s+|\n", question.strip())
    asked = next((each for each in reversed(sentences) if each.endswith("?")), sentences[-1])
    if _ASKS_FOR_A_NUMBER.search(asked) and not re.match(r"\W*(who|why)\b", asked, re.IGNORECASE):
        return "number"
    if _ASKS_FOR_WORDS.search(asked):
        return "whole"
    has_sums = len(_NUMBERS.findall(question)) > 1 or _ARITHMETIC.search(question)
    says_nothing = len(re.findall(r"\w", question)) < 4
    return "number" if has_sums or says_nothing or _ASKS_FOR_A_NUMBER.search(question) else "whole"


def next_questions(reply: str, question: str) -> Iterator[int]:
    """Where the reply may have started another question: at a label such as the prompt's own, or at
    a sentence that asks about other numbers or opens as the question did."""
    own = re.match(r"\s*([^\W\d][\w ]{0,19}?) ?\d*:", question)
    labels = f"{_LABELS}|{re.escape(own[1])}" if own else _LABELS
    starts = [found.start() for found in re.finditer(rf"(?<!\w)(?:{labels}) ?\d*:", reply)]
    for found in re.finditer(r"(?:^|(?<=[.!?] ))[^\n.!?]{1,500}\?", reply, re.MULTILINE):
        alike = found[0].split()[:1] == question.split()[:1]
        if found[0].strip() not in question and (alike or re.search(r"\d", found[0])):
            line = reply.rfind("\n", 0, found.start()) + 1  # its facts come first
            starts += [line, found.start()] if line else [found.start()]
    return iter(sorted(starts))
