"""Provides the prompts for measurements: from the user's file, or a small built-in set."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from forerun.api.prompt_files import conversation_of, prompt_of, rows_in
from forerun.api.prompt_templates import EmptyRowError, PromptTemplate
from forerun.common.errors import ForerunError, log
from forerun.common.textfiles import read_lines
from forerun.tokenizer.prompts import Prompt

MAX_PROMPTS = 10_000


@dataclass(frozen=True)
class Case:
    task: str
    prompt: Prompt
    bare: Prompt | None = None  # as a file gave it, without a system message from another key


_HARBOUR = (
    "The harbour at Velden closed to cargo ships in 1987, after the river mouth silted up and the "
    "council declined to pay for dredging. For twenty years the warehouses stood empty. In 2008 a "
    "cooperative of boat builders leased the north quay, and a ferry to the islands followed two "
    "years later. The ferry now carries 90,000 passengers a year, most of them between May and "
    "September. Last spring the council voted to reopen the south quay as a fish market, on the "
    "condition that the old cranes stay in place as monuments. Residents welcome the jobs, but "
    "many worry about parking and about rising rents near the water."
)

_FUNCTION = """def mean(values):
    total = 0
    for value in values:
        total += value
    return total / len(values)
"""

BUILT_IN = (
    Case("chat", "I have a free weekend and little money. Suggest a few things to do in a city."),
    Case("facts", "Why do leaves change colour in autumn?"),
    Case(
        "math", "A baker makes 14 trays of 12 rolls and sells all but 23. How many does she sell?"
    ),
    Case("code", "Write a Python function that merges two sorted lists into one."),
    Case("summary", f"Summarize this text.\n\n{_HARBOUR}"),
    Case(
        "story", "Write the opening of a story about a lighthouse keeper who gets a strange letter."
    ),
    Case("chat", "Write a polite email that asks my landlord to repair the heating."),
    Case("facts", "What is the difference between a virus and a bacterium?"),
    Case(
        "math",
        "A train covers 210 km in 3 hours. How long does it need for 350 km? Show the steps.",
    ),
    Case("code", f"Add a docstring and type hints, and handle an empty list:\n\n{_FUNCTION}"),
    Case("summary", f"{_HARBOUR}\n\nWhat happened to the harbour between 1987 and 2010?"),
    Case("story", "Tell a short fable about a crow and a very patient snail."),
)


def read_cases(path: Path, limit: int = MAX_PROMPTS, template: str | None = None) -> list[Case]:
    """Reads a file of prompts. A line's `task` or `category` groups it in the results."""
    cases = []
    filling = None if template is None else PromptTemplate(template)
    # All are read first, so that a misspelt column is reported as such and not as a bad line.
    rows = list(islice(rows_in(read_lines(path), str(path), filling)[1], limit + 1))
    filled = [row for row in rows if not isinstance(row.record, EmptyRowError)]
    if empty := len(rows) - len(filled):
        log.warning(f"left out the rows that have nothing for the template ({empty})")
    for number, record, cells in filled:
        try:
            if isinstance(record, ForerunError):
                raise record
            # In a measurement a second text beside the prompt is only a data set's column.
            if any(record.get(key) is not None for key in ("prompt", "messages", "turns")):
                record = {**record, "input": None}
            data = {key.lower(): value for key, value in (cells or record).items()}
            task = data.get("task") or data.get("category") or "prompts"
            cases.append(Case(str(task)[:40], conversation_of(record), prompt_of(record)))
        except ForerunError as error:
            raise ForerunError(f"{path}, line {number}: {error}") from None
    if not cases or len(rows) > limit:
        raise ForerunError(f"{path} should hold from 1 to {limit} prompts")
    return cases
