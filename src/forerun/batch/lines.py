"""A batch's input. It is copied to a temporary file first, which counts and identifies it, lets it
come from a pipe, and keeps it from changing under the run."""

import difflib
import hashlib
import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

from forerun.errors import ForerunError, log
from forerun.promptfiles import Record
from forerun.records import OPTIONS

_KEYS = OPTIONS | {"id", "prompt", "messages", "turns", "raw"}
_MOST_NOTICES = 10


@dataclass(frozen=True)
class Line:
    number: int
    record: Record
    error: str | None  # why it has no record

    @classmethod
    def decode(cls, text: str) -> "Line":
        return cls(*json.loads(text))

    def result(self, outcome: dict[str, Any]) -> dict[str, Any]:
        named = {"id": self.record["id"]} if "id" in self.record else {}
        return {"line": self.number, **named, **outcome}


@dataclass(frozen=True)
class Input:
    file: IO[str]
    count: int
    digest: str  # of what the lines mean, however they were saved
    exact: bool  # no line asks for an accept rule under which the drafter changes the text

    def encoded(self) -> Iterator[str]:
        """For `Line.decode`."""
        self.file.seek(0)
        return iter(self.file)


@contextmanager
def spooled(records: Iterable[tuple[int, Record | ForerunError]]) -> Iterator[Input]:
    digest, count, noticed, exact = hashlib.sha256(), 0, set[str](), True
    file = tempfile.TemporaryFile("w+", encoding="ascii")  # noqa: SIM115
    try:
        try:
            for number, record in records:
                bad = isinstance(record, ForerunError)
                own = {} if isinstance(record, ForerunError) else _known(record, noticed)
                # An error's wording is left out, since it may differ in another release.
                digest.update(json.dumps([number, sorted(own.items())]).encode())
                print(json.dumps([number, own, str(record) if bad else None]), file=file)
                count += 1
                exact &= own.get("accept") in (None, "exact")
            file.flush()
        except OSError as error:
            raise ForerunError(
                f"cannot copy the input to {tempfile.gettempdir()} ({error.strerror}): set TMPDIR"
            ) from None
        yield Input(file, count, digest.hexdigest(), exact)
    finally:
        with suppress(OSError):  # it would try again to write what did not fit
            file.close()


def _known(record: Record, noticed: set[str]) -> Record:
    """Data sets have other columns, so those are no error. But one may be a misspelt option."""
    notices = {key: f"the key {key!r:.60} is not used" for key in record.keys() - _KEYS}
    if isinstance(turns := record.get("turns"), list) and len(turns) > 1:
        notices["turns"] = "only the first of a line's turns is answered"
    for key in sorted(notices.keys() - noticed)[: _MOST_NOTICES - len(noticed)]:
        noticed.add(key)
        close = difflib.get_close_matches(key[:60], _KEYS - {"turns"}, n=1, cutoff=0.75)
        log.warning(notices[key] + (f": did you mean {close[0]}?" if close else ""))
    return {key: value for key, value in record.items() if key in _KEYS}
