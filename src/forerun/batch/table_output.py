"""Writes a batch's results as a table: the input's columns, and then the reply.

The results themselves go to a file beside the table, with the hash of each table that was written.
So a user may edit, rename or delete the table, and neither an edit nor a result is lost."""

import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from forerun.api.fingerprints import of_contents
from forerun.api.prompt_templates import as_text
from forerun.api.tables import plain_key
from forerun.batch.jobs import Outcome
from forerun.batch.lines import Input, Line
from forerun.batch.output import StoredOutput
from forerun.batch.result_files import beside, replace
from forerun.batch.results import FORMAT, Result, encoded
from forerun.batch.spreadsheets import MAX_CELL, MAX_COLUMNS, fits, write_table
from forerun.batch.task import Task
from forerun.common.errors import ForerunError, log

STATE = ".forerun"
# These stand in place of a stamp, on the lines of that file that are no results.
_TABLE = f"{FORMAT}-table"  # the hash of a table that was written
_ROW = f"{FORMAT}-row"  # the new hash of a reply's row, whose other cells have changed
_ADDED = ("", "_answer", "_correct", "_problem")  # each after `reply`, if some row has it
_LEAST_PAUSE_S = 10  # between two writings of an unfinished table
_PAUSE_PER_SECOND = 30  # of writing, so that a long table takes a small share of the time


class TableOutput(StoredOutput):
    def __init__(self, path: Path, source: Input, task: Task) -> None:
        super().__init__(str(path), source, task, beside(path, STATE))
        self._path, self._titles = path, _titles(source)
        self._written = {hashlib.sha256().hexdigest()}  # an empty file holds nothing to lose
        self._due, self._is_behind = 0.0, False
        self._guarded = 0  # cells of the last table that would have been formulas

    def write(self, line: Line, outcome: Outcome) -> None:
        super().write(line, outcome)
        self._is_behind = True
        if self.totals["lines"] < self._source.count and (began := time.monotonic()) > self._due:
            self._save_if_possible()
            now = time.monotonic()
            self._due = now + max(_LEAST_PAUSE_S, _PAUSE_PER_SECOND * (now - began))

    def finish(self) -> None:
        self._save()
        if self._guarded:
            log.warning(f"cells that start like a formula have a ' before them ({self._guarded})")
        if left := sum(1 for _ in self._matches.left_over()):
            log.warning(
                f"the results of rows that were removed or changed ({left}) stay in "
                f"{self._file.path}"
            )

    def close(self) -> None:
        try:
            if self._is_behind:
                self._save_if_possible()
        finally:
            super().close()

    def _read(self) -> None:
        super()._read()
        self._require_unedited()

    def _take(self, offset: int, result: Result) -> None:
        if result["batch"] == _TABLE:
            self._written.add(result["sha256"])
        elif result["batch"] == _ROW:
            self._matches.hand_over(str(result["reply"]), str(result["content"]))
        else:
            super()._take(offset, result)

    def _refusal(self, problem: str, name: str | None = None) -> ForerunError:
        if name:
            return super()._refusal(problem, name)
        if not self._path.exists():
            return super()._refusal(problem, str(self._file.path))
        return ForerunError(
            f"{self._name} {problem}: remove it and {self._file.path}, or name another output"
        )

    def _require_unedited(self) -> None:
        if not self._path.exists() or of_contents(self._path) in self._written:
            return
        if not self._file.count:
            raise ForerunError(
                f"{self._name} exists, and has no {self._file.path.name} beside it to show that a "
                "batch wrote it: name another output"
            )
        raise ForerunError(
            f"{self._name} was edited after the batch wrote it: rename it, and the same command "
            "will write a new one from the results that it has"
        )

    def _save_if_possible(self) -> None:
        """The batch goes on while the user has the table open, which on Windows locks it."""
        with suppress(ForerunError, OSError):
            self._save()

    def _save(self) -> None:
        self._is_behind = False
        # Otherwise rows with one prompt would swap their replies when they are sorted.
        for identity, content in self._matches.taken_over():
            self._file.append(encoded({"batch": _ROW, "reply": identity, "content": content}))
            self._matches.hand_over(identity, content)
        replace(self._path, self._write_table)

    def _write_table(self, path: Path) -> None:
        header = self._source.header
        # A spreadsheet expects semicolons only where the user's own files have them.
        delimiter = ";" if header and header.delimiter == ";" else ","
        delimiter = delimiter if self._path.suffix.lower() == ".csv" else "\t"
        self._guarded = write_table(path, delimiter, self._rows())
        if (digest := of_contents(path)) not in self._written:
            self._file.append(encoded({"batch": _TABLE, "sha256": digest}))
            self._written.add(digest)
        self._file.sync()  # before the table is replaced, or it could pass for an edited one
        self._require_unedited()

    def _rows(self) -> Iterator[list[str]]:
        used, cells = {""}, set[str]()
        for line, added in self._added():
            used.update(added)
            cells.update(line.cells)
        # Spreadsheets save empty columns with no title beside the real ones.
        titles = {key: title for key, title in self._titles.items() if title or key in cells}
        taken, ends = set(map(plain_key, titles)), [end for end in _ADDED if end in used]
        names = (f"reply_{n}" if n > 1 else "reply" for n in count(1))
        name = next(name for name in names if taken.isdisjoint(name + end for end in _ADDED))
        yield [*titles.values(), *(name + end for end in ends)]
        for line, added in self._added():
            own = (as_text(line.cells.get(key)) for key in titles)
            yield [*own, *(added.get(end, "") for end in ends)]

    def _added(self) -> Iterator[tuple[Line, dict[str, str]]]:
        """Yields each line with the cells that the batch adds, by the ends of their titles."""
        for line, place in self._matches.in_order():
            result = json.loads(self._file.at(place.offset)) if place else {}
            added = {"": result.get("reply", "")}
            if "answer" in result:
                added["_answer"] = result["answer"] or ""
            if "correct" in result:
                added["_correct"] = str(result["correct"]).upper()
            if problems := list(self._problems(line, result)):
                added["_problem"] = "; ".join(problems)
            yield line, added

    def _problems(self, line: Line, result: Result) -> Iterator[str]:
        if not result:
            yield "not run yet"
        elif "error" in result:
            yield f"failed{'' if line.cells else f' in line {line.number}'}: {result['error']}"
        elif result["finish_reason"] == "length":
            yield "cut off at the token limit"
        elif result["finish_reason"] == "abstain":
            yield f"cut off when the jury abstained: {result['abstention']}"
        if not fits(result.get("reply", "")):
            yield f"cut to a cell's {MAX_CELL} characters: {self._file.path.name} has all of it"
        if not all(fits(as_text(cell)) for cell in line.cells.values()):
            yield f"a cell of the input is shown cut to {MAX_CELL} characters"


def _titles(source: Input) -> dict[str, str]:
    """Returns the title of each of the input's columns, by its key in a line's cells."""
    titles = (
        dict(zip(source.header.keys, source.header.cells, strict=True)) if source.header else {}
    )
    for line in () if source.header else source.lines():
        titles |= {key: key for key in line.cells}
        if len(titles) + len(_ADDED) > MAX_COLUMNS:
            raise ForerunError(
                f"the lines have more keys than a table's {MAX_COLUMNS} columns: write JSON Lines"
            )
    return titles
