"""Writes and resumes a batch's output, which is also all its state.

Each line starts with a stamp of the format, the input, the options and the model's contents. A file
may begin with lines of format 1, whose stamps have no model."""

import fcntl
import json
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

from forerun.batch.jobs import Result, tally
from forerun.batch.lines import Input, Line
from forerun.batch.task import Task
from forerun.common.errors import ForerunError, log

FORMAT = 2
_STAMP = re.compile(rb'\{"batch": "(\d+)-(\w+)-(\w+)(?:-(\w+))?", ')
_STAMP_BYTES = 80
_SYNC_S = 5  # a power cut costs about this much work
_LONGEST_LINE = 1 << 30


class Output:
    def __init__(self, file: BinaryIO, name: str, source: Input, task: Task) -> None:
        self.totals: Counter[str] = Counter()  # of lines, and of what `tally` counts
        self.model: str | None = None  # the fingerprint in its stamps
        self.date: datetime | None = None  # the date that the first run gave the chat template
        self._file, self._name, self._is_openai = file, name, source.is_openai
        options = task.digest(source.exact)[:12]
        self._stamps = {n: f"{n}-{digest[:12]}-{options}" for n, digest in source.digests.items()}
        self._durable, self._synced_at = False, time.monotonic()
        self._misread: list[int] = []
        self._whole: int | None = None  # the complete lines' size, until the rest is truncated

    def resume(self, source: Input) -> None:
        """Validates and counts the file's complete lines, without changing it."""
        whole, expected = 0, source.encoded()
        with open(os.dup(self._file.fileno()), "rb") as stored:
            stored.seek(0)
            while first := stored.readline(_STAMP_BYTES):
                self._check_start(first, is_first=not whole)
                if not (text := first + stored.readline(_LONGEST_LINE)).endswith(b"\n"):
                    break
                self._take_stored(text, next(expected, None))
                whole += len(text)
        self._whole, self._durable = whole, True
        if self._misread:
            log.warning(
                f"{len(self._misread)} results in {self._name}, from line {self._misread[0]} on, "
                "were made without keys such as system: name another output to redo them"
            )

    def require_model(self, fingerprint: str) -> None:
        """Refuses another model's file, and drops a partial last line. Call it before `write`."""
        if self.model not in (None, fingerprint[:12]):
            raise self._refusal(
                "was written by another model: its weights, adapter, tokenizer, chat template or "
                "generation config have changed"
            )
        if self.model is None and self.totals["lines"]:
            log.warning(
                f"{self._name} is in format 1, which names its model but not the model's contents: "
                "the new results get a stamp that does"
            )
        self.model = fingerprint[:12]
        if self._whole is not None:
            self._file.truncate(self._whole)
            self._whole = None

    def write(self, result: Result) -> None:
        stamp = f"{self._stamps[FORMAT]}-{self.model}"
        data = memoryview(json.dumps({"batch": stamp, **result}).encode() + b"\n")
        try:
            while data:
                data = data[self._file.write(data) :]
            self._file.flush()
            if self._durable and time.monotonic() - self._synced_at > _SYNC_S:
                os.fsync(self._file.fileno())
                self._synced_at = time.monotonic()
        except OSError as error:
            if not self._durable:
                raise
            raise ForerunError(
                f"cannot write {self._name} ({error.strerror}): mend that, and the same command "
                f"will go on after the {self.totals['lines']} results that it has"
            ) from None
        self._count(result)

    def _count(self, result: Result) -> None:
        counts = tally(result, self._is_openai)
        self.totals.update(counts, lines=1)

    def _check_start(self, first: bytes, is_first: bool) -> None:
        begun = first.rstrip(b"\0")  # a power cut can leave zeros
        starts = [f'{{"batch": "{stamp}'.encode() for stamp in self._stamps.values()]
        if (begun or not is_first) and any(begun[: len(s)] == s[: len(begun)] for s in starts):
            return
        found = _STAMP.match(first)
        if not is_first:
            raise self._changed()
        if (version := re.match(rb'\{"batch": "(\d+)-', first)) and int(version[1]) > FORMAT:
            raise self._refusal("was written by a newer Forerun")
        if not (found and int(found[1]) in self._stamps):
            raise self._refusal("exists, and is not the output of a batch")
        if found[2].decode() != self._stamps[int(found[1])].split("-")[1]:
            misread = ", or is a table that was read as lines" * (found[1] == b"1")
            raise self._refusal(
                f"holds the results of another input, or the input has changed{misread}"
            )
        raise self._refusal("was written with other options")

    def _take_stored(self, text: bytes, expected: str | None) -> None:
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            result: Result = json.loads(text)
            found, line = _STAMP.match(text), expected and Line.decode(expected)
            if line and found and result["line"] == line.number:
                model = found[4] and found[4].decode()
                if self.model in (None, model) and (model is None) == (found[1] == b"1"):
                    self.model = model or None
                    if not model and "error" not in result and line.has_new_keys:
                        self._misread.append(result["line"])
                    if self.date is None and "template_date" in result:
                        self.date = datetime.fromisoformat(result["template_date"])
                    return self._count(result)
        raise self._changed()

    def _changed(self) -> ForerunError:
        return self._refusal(f"has been changed at its line {self.totals['lines'] + 1}")

    def _refusal(self, problem: str) -> ForerunError:
        return ForerunError(f"{self._name} {problem}: remove it, or name another output")


@contextmanager
def opened(path: Path | None, source: Input, task: Task) -> Iterator[Output]:
    """Opens the file, or standard output for None. Only a regular file is resumed."""
    if path is None:
        yield Output(sys.stdout.buffer, "standard output", source, task)
        return
    regular = path.is_file() or not path.exists()
    with path.open("a+b" if regular else "wb", buffering=0) as file:
        output = Output(file, str(path), source, task)
        if regular:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ForerunError(f"another batch is writing {path}: wait for it") from None
            output.resume(source)
        yield output
