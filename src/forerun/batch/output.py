"""A batch's output, which is also all its state. Each line starts with a stamp of the format, the
input and the options, so the file says by itself whose it is and how far it got."""

import fcntl
import json
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from forerun.batch.lines import Input, Line
from forerun.batch.task import Result, Task
from forerun.errors import ForerunError

FORMAT = 1
_STAMP = re.compile(rb'\{"batch": "(\d+)-(\w+)-(\w+)", ')
_SYNC_S = 5  # a power cut costs about this much work
_LONGEST_LINE = 1 << 30


class Output:
    def __init__(self, file: BinaryIO, name: str, source: Input, task: Task) -> None:
        self.totals: Counter[str] = Counter()  # of lines, errors and tokens
        self._file, self._name = file, name
        self._stamp = f"{FORMAT}-{source.digest[:12]}-{task.digest(source.exact)[:12]}"
        self._synced_at = time.monotonic()
        self._durable = False

    def resume(self, source: Input) -> None:
        """Counts the whole lines, and drops one that was cut short. A refusal changes nothing."""
        start, whole, expected = f'{{"batch": "{self._stamp}", '.encode(), 0, source.encoded()
        with open(os.dup(self._file.fileno()), "rb") as stored:
            stored.seek(0)
            while first := stored.readline(len(start)):
                # A power cut can leave zeros.
                if not (start.startswith(first.rstrip(b"\0")) and (whole or first.strip(b"\0"))):
                    raise self._refusal(first)
                if not (text := first + stored.readline(_LONGEST_LINE)).endswith(b"\n"):
                    break
                self._count(self._checked(text, next(expected, None)))
                whole += len(text)
        self._file.truncate(whole)
        self._durable = True

    def write(self, result: Result) -> None:
        data = memoryview(json.dumps({"batch": self._stamp, **result}).encode() + b"\n")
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
        tokens = len(result.get("token_ids", ()))
        self.totals.update(lines=1, errors=int("error" in result), tokens=tokens)

    def _checked(self, text: bytes, expected: str | None) -> Result:
        try:
            result: Result = json.loads(text)
            if expected and result["line"] == Line.decode(expected).number:
                return result
        except (ValueError, KeyError):
            pass
        raise self._refusal(b"")

    def _refusal(self, first: bytes) -> ForerunError:
        found, (_, digest, _) = _STAMP.match(first), self._stamp.split("-")
        if self.totals["lines"] or not first:
            problem = f"has been changed at its line {self.totals['lines'] + 1}"
        elif not found:
            problem = "exists, and is not the output of a batch"
        elif int(found[1]) != FORMAT:
            problem = "was written by a newer Forerun"
        elif found[2].decode() != digest:
            problem = "holds the results of another input, or the input has changed"
        else:
            problem = "was written with other options"
        return ForerunError(f"{self._name} {problem}: remove it, or name another output")


@contextmanager
def opened(path: Path | None, source: Input, task: Task) -> Iterator[Output]:
    """None is standard output. Only a regular file can be resumed."""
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
