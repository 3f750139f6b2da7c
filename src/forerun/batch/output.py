"""Writes and resumes a batch's results as JSON Lines."""

import json
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import BinaryIO

from forerun.batch.jobs import Outcome, tally
from forerun.batch.lines import Input, Line
from forerun.batch.matching import Matches, Place
from forerun.batch.result_files import ResultFile, beside, replace
from forerun.batch.results import Result, Stamp, encoded, outcome_of, result_of
from forerun.batch.task import Makers, Task
from forerun.common.errors import ForerunError, log

REMOVED = ".removed"


class Output:
    """Writes each result as it comes. By itself it cannot resume, as on a pipe."""

    def __init__(self, name: str, source: Input, task: Task, stream: BinaryIO | None) -> None:
        self.totals: Counter[str] = Counter()  # of lines, and of what `tally` counts
        self.model: str | None = None  # the fingerprint in its stamps
        self.date: datetime | None = None  # the date that the first run gave the chat template
        self._name, self._source, self._task, self._stream = name, source, task, stream
        self._matches, self._options = Matches(source), task.digest(True)[:12]
        self._drafter: str | None = None

    def unanswered(self) -> Iterator[tuple[Line, int]]:
        return self._matches.unanswered(self._task.options.get("seed", 0))

    def require(self, makers: Makers) -> None:
        """Refuses to mix two models' results. Call it before `write`."""
        if self.model not in (None, makers.model):
            raise self._refusal(
                "was written by another model: its weights, adapter, tokenizer, chat template or "
                "generation config have changed"
            )
        if makers.drafter != self._drafter and self._matches.drafters() - {None, makers.drafter}:
            raise self._refusal("was written with another drafter, which some lines' accept allows")
        if self.model is None and self.totals["lines"]:
            log.warning(
                f"{self._name} began in format 1, which names its model but not the model's "
                "contents: the new results get a stamp that does"
            )
        self.model, self._drafter = makers

    def write(self, line: Line, outcome: Outcome) -> None:
        stamp = Stamp(*self._matches.hashes(line.number), self._options, self.model, self._drafter)
        self._store(encoded(result_of(stamp, line, outcome, self._task)), stamp, line, outcome)
        self.totals.update(tally(outcome), lines=1)

    def finish(self) -> None:
        """Is called once every line has its result."""

    def close(self) -> None:
        pass

    def _store(self, text: bytes, stamp: Stamp, line: Line, outcome: Outcome) -> None:
        assert self._stream
        self._stream.write(text)
        self._stream.flush()

    def _refusal(self, problem: str, name: str | None = None) -> ForerunError:
        return ForerunError(f"{name or self._name} {problem}: remove it, or name another output")


class StoredOutput(Output):
    """Appends results to a file, in which a later run finds them."""

    def __init__(self, name: str, source: Input, task: Task, file: Path) -> None:
        super().__init__(name, source, task, None)
        self._file = ResultFile(file, partial(self._refusal, name=str(file)))
        self._format_1: tuple[Stamp, int] | None = None  # its stamp, and its input's last line
        self._answered_last = self._misread = 0  # of the results in that format

    def resume(self) -> None:
        """Validates the stored results and gives them to their lines. It changes no file."""
        self._read()
        self._matches.match()
        self.totals = self._matches.totals()
        shares_a_line = self.totals["lines"] > self.totals["errors"] or self._format_1
        if not shares_a_line and any(self._matches.left_over()):
            raise self._refusal("holds the results of another input, as no line is the same")
        if self._misread:
            log.warning(
                f"{self._misread} results in {self._name} were made without keys such as system, "
                "so their lines run again"
            )

    def close(self) -> None:
        self._file.close()

    def _read(self) -> None:
        self._file.read(self._take)

    def _take(self, offset: int, result: Result) -> None:
        stamp, outcome = Stamp.parse(result["batch"]), outcome_of(result, self._task)
        written_for, number = int(result["line"]), None
        if stamp.content is None:
            number = self._line_in_format_1(stamp, written_for)
        elif stamp.options != self._options:
            raise self._refusal("was written with other options, or another template")
        self.model = self.model or stamp.model
        if stamp.model not in (None, self.model):
            raise ValueError(stamp.model)
        if self.date is None and "template_date" in outcome:
            self.date = datetime.fromisoformat(outcome["template_date"])
        self._matches.add(Place(False, offset), stamp, written_for, outcome, number)

    def _line_in_format_1(self, stamp: Stamp, number: int) -> int | None:
        """Format 1 has one hash for the whole input, so that input can only have grown."""
        self._format_1 = self._format_1 or (stamp, self._matches.last_line_of(stamp.question))
        if not self._format_1[1]:
            raise self._refusal(
                "is in format 1, and holds the results of another input, of this one before it was "
                "changed, or of a table that was read as lines"
            )
        if stamp.options != self._task.digest(self._source.exact)[:12]:
            raise self._refusal("was written with other options")
        if stamp != self._format_1[0] or not self._answered_last < number <= self._format_1[1]:
            raise ValueError(number)
        self._answered_last = number
        is_misread = self._source.line(number).has_new_keys
        self._misread += is_misread
        return None if is_misread else number

    def _store(self, text: bytes, stamp: Stamp, line: Line, outcome: Outcome) -> None:
        place = Place(False, self._file.append(text))
        self._matches.add(place, stamp, line.number, outcome, line.number)


class LinesOutput(StoredOutput):
    """The file is the output, so at the end it gets the input's order. Replies whose lines are gone
    move to a file beside it, and come back from there if their lines do."""

    def __init__(self, path: Path, source: Input, task: Task) -> None:
        super().__init__(str(path), source, task, path)
        removed = beside(path, REMOVED)
        self._removed = ResultFile(removed, partial(self._refusal, name=str(removed)))

    def finish(self) -> None:
        if self._matches.is_as_written():
            self._file.drop_partial_line()
            return
        moved = 0
        for offset, is_there in self._matches.left_over():
            if not is_there:
                self._removed.append(self._file.at(offset))
            moved += 1
        self._removed.sync()  # before the output loses them
        replace(self._file.path, self._write_in_order)
        if moved:
            log.warning(
                f"the results of lines that were removed or changed ({moved}) are in "
                f"{self._removed.path}"
            )

    def close(self) -> None:
        super().close()
        self._removed.close()

    def _read(self) -> None:
        super()._read()
        if self._file.count:  # whoever has removed the output wants a new start
            self._removed.read(self._take_removed)

    def _take_removed(self, offset: int, result: Result) -> None:
        """The file may have outlived an output of other options, so some results may not count."""
        stamp = Stamp.parse(result["batch"])
        if stamp.options == self._options and stamp.model in (None, self.model):
            outcome = outcome_of(result, self._task)
            self._matches.add(Place(True, offset), stamp, result["line"], outcome, None)

    def _write_in_order(self, path: Path) -> None:
        with path.open("wb") as file:
            for line, place in self._matches.in_order():
                assert place
                old = json.loads((self._removed if place.is_removed else self._file).at(place[1]))
                was = Stamp.parse(old["batch"])
                stamp = Stamp(*self._matches.hashes(line.number), self._options, *was[3:])
                new = result_of(stamp, line, outcome_of(old, self._task), self._task)
                # A result that only moves keeps any key that the user has added to it.
                file.write(encoded(old | new if was.content in (None, stamp.content) else new))
        self.close()  # Windows cannot replace a file that is open
