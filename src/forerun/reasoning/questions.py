"""Tells what kind of answer a question asks for, and where a reply starts a new question."""

import re

_MOST_STARTS = 50

_OPTIONS = re.compile(r"(?<!\w)\(?A[).:] .+?(?<!\w)\(?B[).:] ", re.DOTALL)
_LABELS = r"Q|Question|Problem|Exercise|[Uu]ser|Human"
_COMMANDS = r"calculate|compute|solve|evaluate|simplify|convert|count"
_MEASURES = (
    r"number|year|age|time|percent|percentage|fraction|total|sum|difference|product|average|mean"
    r"|probability|cost|price|value|area|volume|length|distance|speed|ratio|square root|profit"
    r"|amount|weight|height"
)
_ASKS_FOR_A_NUMBER = re.compile(
    rf"\bhow (many|much|long|old|far|fast|tall|high|big|heavy|wide|deep|often)\b|\b({_COMMANDS})\b"
    rf"|\b(what|which) ({_MEASURES})\b"
    rf"|\b(what is|what's|what was|what are|what will be|find) ([\w']+ ){{1,3}}({_MEASURES})\b",
    re.IGNORECASE,
)
_VERBS = r"(?:is|are|was|were|do|does|did|will|would|should)\b"
_ASKS_FOR_WORDS = re.compile(
    rf"(^|, )\W*(who|whom|whose|where|why|name|explain|describe|write|translate|{_VERBS}"
    rf"|which (?!{_VERBS}|of\b|one\b|(?:{_MEASURES})\b)\w+)\b",
    re.IGNORECASE,
)
_WHAT_THING = re.compile(rf"\bwhat (?!{_VERBS})\w+", re.IGNORECASE)
_NUMBERS = re.compile(
    r"(?<![\dA-Za-z])(?!(?:1[5-9]|20)\d\d(?!\d))\d+"  # but not a year
    r"|\b(?:two|three|four|five|six|seven|eight|nine|ten|twelve|twenty|half|twice|dozen)\b",
    re.IGNORECASE,
)
_ARITHMETIC = re.compile(r"\d ?[+*/^=\u00d7÷] ?\d|\d - \d")


def kind_for(question: str) -> str:
    """Returns `choice`, `number` or `whole` for the last question in the prompt."""
    question = re.split(rf"(?:^|\n)(?:{_LABELS}) ?\d*:", question[-4000:])[-1]
    options = _OPTIONS.search(question)
    if options and not re.search(r"\bhow (many|much)\b", question[options.end() :], re.IGNORECASE):
        return "choice"
    sentences = re.split(r"(?<=[.?!:])\s+|\n", question.strip())
    asked = next((each for each in reversed(sentences) if each.endswith("?")), sentences[-1])
    wants_words = _ASKS_FOR_WORDS.search(asked)
    wants_number = _ASKS_FOR_A_NUMBER.search(asked)
    if wants_words and not (wants_number and not re.match(r"\W*(wh|name)", wants_words[2].lower())):
        return "whole"
    numbers = len(_NUMBERS.findall(question))
    has_sums = numbers > bool(_WHAT_THING.search(asked)) or _ARITHMETIC.search(question)
    says_nothing = len(re.findall(r"\w", question)) < 4
    return "number" if has_sums or says_nothing or _ASKS_FOR_A_NUMBER.search(question) else "whole"


def next_questions(reply: str, question: str) -> list[int]:
    """Returns the offsets at which a base model's reply may start a new question."""
    own = re.match(r"\s*([^\W\d][\w ]{0,19}?) ?\d*:", question)
    labels = f"{_LABELS}|{re.escape(own[1])}" if own else _LABELS
    starts = [found.start() for found in re.finditer(rf"(?<!\w)(?:{labels}) ?\d*:", reply)]
    # Without a label, a new question asks about other numbers or opens as the prompt did.
    asking = rf"(?:^|(?<=[.!?] ))[^\n.!?]{{1,500}}\?|(?<=\n\n)(?i:{_COMMANDS}|find) .*"
    for found in re.finditer(asking, reply, re.MULTILINE):
        line = reply.rfind("\n", 0, found.start()) + 1  # a question's facts precede it
        alike = found[0].split()[:1] == question.split()[:1]
        numbered = re.search(r"\d", reply[line or found.start() : found.end()])
        if found[0].strip() not in question and (alike or numbered):
            starts += [line, found.start()] if line else [found.start()]
    return sorted(starts)[:_MOST_STARTS]
