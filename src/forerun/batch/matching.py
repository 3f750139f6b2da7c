"""Finds each line's stored result by its question, wherever the line has moved."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from forerun.api.records import seed_for
from forerun.batch.jobs import COUNTS, Outcome, tally
from forerun.batch.lines import Input, Line
from forerun.batch.results import Stamp

_SCHEMA = f"""
CREATE TABLE results (
    is_removed INTEGER,  -- it is in the file of removed results
    offset INTEGER,
    written_for INTEGER,  -- the line number that it has there
    number INTEGER,  -- of the line that it answers now
    question TEXT, content TEXT, drafter TEXT, seed TEXT,
    identity TEXT,  -- the hash of its outcome, by which a copy is known
    {", ".join(COUNTS)}
);
CREATE INDEX by_number ON results (number);
CREATE INDEX by_seed ON results (question, seed);
CREATE INDEX by_identity ON results (identity, is_removed);
CREATE INDEX free_by_question ON results (question) WHERE number IS NULL;
CREATE INDEX free_by_content ON results (question, content) WHERE number IS NULL;
"""
_UNANSWERED = "FROM lines WHERE NOT EXISTS (SELECT 1 FROM results WHERE number = lines.number)"
_PAST_ANY_LINE = 1 << 40


class Place(NamedTuple):
    is_removed: bool
    offset: int


class Matches:
    """Lives in the input's database, so that a long batch takes no more memory than a short one."""

    def __init__(self, source: Input) -> None:
        source.database.executescript(_SCHEMA)
        self._run = source.database.execute

    def add(
        self, place: Place, stamp: Stamp, written_for: int, outcome: Outcome, number: int | None
    ) -> None:
        counts = tally(outcome)
        identity = hashlib.sha256(json.dumps(outcome).encode()).hexdigest()[:24]
        own = stamp.question, stamp.content, stamp.drafter, str(outcome.get("seed")), identity
        values = *place, written_for, number, *own, *(counts[name] for name in COUNTS)
        self._run(f"INSERT INTO results VALUES ({', '.join('?' * len(values))})", values)

    def match(self) -> None:
        """Of the results of one question, a line prefers those made for the same data, in order."""
        # A result that was removed and came back is in both files, and must answer only one line.
        self._run(
            "UPDATE results SET question = NULL WHERE is_removed AND EXISTS (SELECT 1 FROM results "
            "other WHERE other.identity = results.identity AND other.rowid < results.rowid)"
        )
        for index, same in (
            ("free_by_content", "question = :question AND content = :content"),
            ("free_by_question", "question = :question"),
        ):
            first = (
                f"SELECT rowid FROM results INDEXED BY {index} WHERE number IS NULL AND {same} "
                "ORDER BY rowid LIMIT 1"
            )
            left = self._run(f"SELECT number, question, content {_UNANSWERED} ORDER BY number")
            for number, question, content in left:
                given = {"number": number, "question": question, "content": content}
                self._run(f"UPDATE results SET number = :number WHERE rowid = ({first})", given)

    def taken_over(self) -> Iterator[tuple[str, str]]:
        """Yields the identity of each reply that answers a line with other data than it was made
        for, and the hash of that line."""
        query = (
            "SELECT identity, lines.content FROM lines CROSS JOIN results USING (number) "
            "WHERE results.content != lines.content AND NOT errors"
        )
        return iter(self._run(query))

    def hand_over(self, identity: str, content: str) -> None:
        self._run("UPDATE results SET content = ? WHERE identity = ?", [content, identity])

    def unanswered(self, seed: int) -> Iterator[tuple[Line, int]]:
        """Yields each line that has no result, with the number that its seed derives from."""
        self._run(f"CREATE TEMP TABLE due AS SELECT number, question {_UNANSWERED} ORDER BY number")
        taken = "SELECT 1 FROM results WHERE question = ? AND seed = ? AND rowid <= ?"
        (stored,) = self._run("SELECT max(rowid) FROM results").fetchone()
        due = (
            "SELECT due.question, line FROM due CROSS JOIN lines USING (number) ORDER BY due.rowid"
        )
        for question, text in self._run(due):
            number = (line := Line.decode(text)).number
            # An equal line that has moved away took this seed along, and would get the same text.
            while self._run(taken, [question, str(seed_for(seed, number)), stored]).fetchone():
                number += _PAST_ANY_LINE
            yield line, number

    def hashes(self, number: int) -> tuple[str, str]:
        query = "SELECT question, content FROM lines WHERE number = ?"
        question, content = self._run(query, [number]).fetchone()
        return question, content

    def last_line_of(self, digest: str) -> int:
        """Returns where an input ended that had this digest of format 1, or 0 if it was another."""
        query = "SELECT coalesce(max(number), 0) FROM lines WHERE so_far = ?"
        return int(self._run(query, [digest]).fetchone()[0])

    def totals(self) -> Counter[str]:
        sums = ", ".join(f"coalesce(sum({name}), 0)" for name in COUNTS)
        found = self._run(f"SELECT count(*), {sums} FROM results WHERE number IS NOT NULL")
        return Counter(dict(zip(("lines", *COUNTS), found.fetchone(), strict=True)))

    def drafters(self) -> set[str | None]:
        """Returns the drafters that had a say in the results that are kept."""
        query = "SELECT DISTINCT drafter FROM results JOIN lines USING (number) WHERE NOT is_exact"
        return {drafter for (drafter,) in self._run(query)}

    def in_order(self) -> Iterator[tuple[Line, Place | None]]:
        query = "SELECT line, is_removed, offset FROM lines LEFT JOIN results USING (number)"
        for text, is_removed, offset in self._run(f"{query} ORDER BY lines.number"):
            yield Line.decode(text), None if offset is None else Place(is_removed, offset)

    def is_as_written(self) -> bool:
        """Returns whether the output has each line's result in order, as the line now stands."""
        query = (
            "SELECT written_for, NOT is_removed AND written_for = number AND results.content = "
            "lines.content FROM results LEFT JOIN lines USING (number) "
            "WHERE NOT is_removed OR number IS NOT NULL ORDER BY results.rowid"
        )
        last = 0
        for number, is_current in self._run(query):
            if not is_current or number <= last:
                return False
            last = number
        return True

    def left_over(self) -> Iterator[tuple[int, bool]]:
        """Yields the offset of each reply in the output that answers no line, and whether the
        file of removed results has it already."""
        query = (
            "SELECT offset, EXISTS (SELECT 1 FROM results other WHERE other.identity = "
            "results.identity AND other.is_removed = 1) FROM results "
            "WHERE number IS NULL AND NOT is_removed AND NOT errors ORDER BY rowid"
        )
        return iter(self._run(query))
