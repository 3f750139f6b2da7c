"""Copies a batch's input to a temporary database, so that it can be a pipe and cannot change."""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from forerun.api.prompt_files import PROMPT_KEYS, Record, Row, known_keys
from forerun.api.tables import Header
from forerun.batch.jobs import Question
from forerun.common.errors import ForerunError

# Only these counted in the stamp of format 1.
_FORMAT_1_KEYS = frozenset(
    """id prompt messages turns raw max_tokens temperature top_k top_p min_p seed stop logit_bias
    stop_token_ids repetition_penalty presence_penalty frequency_penalty logprobs accept prediction
    accept_threshold max_draft_tokens response_format chat_template_kwargs""".split()  # noqa: SIM905
)
_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA temp_store = FILE;
CREATE TABLE lines (
    number INTEGER PRIMARY KEY,
    question TEXT,  -- the hash of what decides its result
    content TEXT,  -- the hash of all of it
    is_exact INTEGER,
    so_far TEXT,  -- format 1's hash of an input that ends here
    line TEXT
)"""


@dataclass(frozen=True)
class Line:
    number: int
    record: Record  # with a template, its cells
    question: Question
    cells: Record

    @classmethod
    def decode(cls, text: str) -> "Line":
        number, record, question, cells = json.loads(text)
        return cls(number, record, Question(*question), record if cells is None else cells)

    @property
    def has_new_keys(self) -> bool:
        """Returns whether the line has keys that were skipped when format 1 was written."""
        return bool(known_keys(self.record) - _FORMAT_1_KEYS)


class Input:
    def __init__(self, database: sqlite3.Connection, header: Header | None) -> None:
        self.database, self.header, self.count = database, header, 0
        self.exact = True  # no line asks for an accept rule under which a drafter changes the text
        self.is_openai = False  # it is in OpenAI's batch format, as its first record shows

    def lines(self) -> Iterator[Line]:
        texts = self.database.execute("SELECT line FROM lines ORDER BY number")
        return (Line.decode(text) for (text,) in texts)

    def line(self, number: int) -> Line:
        query = "SELECT line FROM lines WHERE number = ?"
        return Line.decode(*self.database.execute(query, [number]).fetchone())

    def copy(self, rows: Iterable[Row], ask: Callable[[Row], Question], templated: bool) -> None:
        format_1, has_begun = hashlib.sha256(), False
        for row in rows:
            number, own = row.number, {} if isinstance(row.record, Exception) else row.record
            if own and not has_begun:
                has_begun = True
                self.is_openai = len(own.keys() & {"custom_id", "url", "body"}) > 1
                self.is_openai &= own.keys().isdisjoint(PROMPT_KEYS)
            old = [(key, own[key]) for key in sorted(own.keys() & _FORMAT_1_KEYS)]
            format_1.update(json.dumps([number, old]).encode())
            question = Question(own) if self.is_openai and own else ask(row)
            options = own.get("body") if self.is_openai else question.record
            exact = not isinstance(options, dict) or options.get("accept") in (None, "exact")
            record = (row.cells or {}) if templated else own
            line = json.dumps([number, record, question, None if templated else row.cells])
            hashes = _hash(question.record, *question[1:])[:20], _hash(record)[:8]
            values = number, *hashes, exact, format_1.hexdigest()[:12], line
            self.database.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?)", values)
            self.count += 1
            self.exact &= exact


def _hash(record: Record, *rest: Any) -> str:
    """Hashes what a line means, however it was saved. Stored batches need it never to change."""
    # Only the names are sorted: the order inside a schema is the order of the reply.
    return hashlib.sha256(json.dumps([sorted(record.items()), *rest]).encode()).hexdigest()


@contextmanager
def empty_input(header: Header | None) -> Iterator[Input]:
    """SQLite keeps a database with no name in a file of its own, which not even a kill leaves."""
    try:
        with closing(sqlite3.connect("")) as database:
            database.executescript(_SCHEMA)
            yield Input(database, header)
    except sqlite3.OperationalError as error:
        raise ForerunError(
            f"cannot keep a copy of the input in the temporary folder ({error}): make room there, "
            "or set TMPDIR"
        ) from None
