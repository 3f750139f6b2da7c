"""Counts and hashes a batch's input, and copies it so that it can be a pipe and cannot change."""

import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from typing import IO, Any

from forerun.api.prompt_files import KEYS, Record, Records
from forerun.common.errors import ForerunError
from forerun.engine.events import Reply

# A line's other keys are carried into its result, with a prefix if the result has such a key.
_RESULT_KEYS = {"batch", "line", "template_date", "error", "partial_text"}
_RESULT_KEYS |= {field.name for field in fields(Reply)}
_PREFIX = "input_"

# Only these counted in the stamp of format 1.
_FORMAT_1_KEYS = frozenset(
    """id prompt messages turns raw max_tokens temperature top_k top_p min_p seed stop logit_bias
    stop_token_ids repetition_penalty presence_penalty frequency_penalty logprobs accept prediction
    accept_threshold max_draft_tokens response_format chat_template_kwargs""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Line:
    number: int
    record: Record
    error: str | None  # why it has no record

    @classmethod
    def decode(cls, text: str) -> "Line":
        return cls(*json.loads(text))

    @property
    def has_new_keys(self) -> bool:
        """Returns whether the line has keys that were skipped when format 1 was written."""
        return bool(self.record.keys() & KEYS - _FORMAT_1_KEYS)

    def result(self, outcome: dict[str, Any]) -> dict[str, Any]:
        named = {"id": self.record["id"]} if "id" in self.record else {}
        result = {"line": self.number, **named, **outcome}
        for key in (key for key in self.record if key not in KEYS):
            name = key
            while name in _RESULT_KEYS or name in result or (name != key and name in self.record):
                name = _PREFIX + name
            result[name] = self.record[key]
        return result


@dataclass(frozen=True)
class Input:
    file: IO[str]
    count: int
    digests: dict[int, str]  # by format: of what the lines mean, however they were saved
    exact: bool  # no line asks for an accept rule under which the drafter changes the text

    def encoded(self) -> Iterator[str]:
        """Returns the lines from the start, as `Line.decode` takes them."""
        self.file.seek(0)
        return iter(self.file)


@contextmanager
def spooled(records: Records) -> Iterator[Input]:
    digests, count, exact = {1: hashlib.sha256(), 2: hashlib.sha256()}, 0, True
    file = tempfile.TemporaryFile("w+", encoding="ascii")  # noqa: SIM115
    try:
        try:
            for number, record in records:
                own, fault = ({}, str(record)) if isinstance(record, Exception) else (record, None)
                # An error's wording is left out, since it may differ in another release.
                for version, digest in digests.items():
                    keys = sorted(own.keys() & _FORMAT_1_KEYS if version == 1 else own)
                    digest.update(json.dumps([number, [(key, own[key]) for key in keys]]).encode())
                print(json.dumps([number, own, fault]), file=file)
                count += 1
                exact &= own.get("accept") in (None, "exact")
            file.flush()
        except OSError as error:
            raise ForerunError(
                f"cannot copy the input to {tempfile.gettempdir()} ({error.strerror}): set TMPDIR"
            ) from None
        yield Input(file, count, {n: digest.hexdigest() for n, digest in digests.items()}, exact)
    finally:
        with suppress(OSError):  # it would try again to write what did not fit
            file.close()
