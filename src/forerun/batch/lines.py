"""Counts and hashes a batch's input, and copies it so that it can be a pipe and cannot change."""

import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from typing import IO, Any

from forerun.api.prompt_files import KEYS, PROMPT_KEYS, Record, Records, known_keys
from forerun.common.errors import ForerunError
from forerun.engine.events import Reply
from forerun.reasoning.scoring import Reasoning

# A line's other keys are carried into its result, with a prefix if the result has such a key.
_RESULT_KEYS = {"batch", "line", "template_date", "error", "partial_text"}
_RESULT_KEYS |= {field.name for field in fields(Reply)}
_REASONING_KEYS = {"correct", "greedy_answer", "greedy_correct"}
_REASONING_KEYS |= {field.name for field in fields(Reasoning)} - {"reply"}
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
        return bool(known_keys(self.record) - _FORMAT_1_KEYS)

    def result(self, outcome: dict[str, Any], reasons: bool) -> dict[str, Any]:
        taken = _RESULT_KEYS | _REASONING_KEYS if reasons else _RESULT_KEYS
        named = {"id": self.record["id"]} if "id" in self.record else {}
        result = {"line": self.number, **named, **outcome}
        for key in (key for key in self.record if key not in KEYS):
            name = key
            while name in taken or name in result or (name != key and name in self.record):
                name = _PREFIX + name
            result[name] = self.record[key]
        return result


@dataclass(frozen=True)
class Input:
    file: IO[str]
    count: int
    digests: dict[int, str]  # by format: of what the lines mean, however they were saved
    exact: bool  # no line asks for an accept rule under which the drafter changes the text
    is_openai: bool  # it is in OpenAI's batch format, as its first record shows

    def encoded(self) -> Iterator[str]:
        """Returns the lines from the start, as `Line.decode` takes them."""
        self.file.seek(0)
        return iter(self.file)


@contextmanager
def spooled(records: Records) -> Iterator[Input]:
    digests, count, exact = {1: hashlib.sha256(), 2: hashlib.sha256()}, 0, True
    is_openai = None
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
                if is_openai is None and own:
                    is_openai = len(own.keys() & {"custom_id", "url", "body"}) > 1
                    is_openai &= own.keys().isdisjoint(PROMPT_KEYS)
                options = own.get("body") if is_openai else own
                exact &= not isinstance(options, dict) or options.get("accept") in (None, "exact")
            file.flush()
        except OSError as error:
            raise ForerunError(
                f"cannot copy the input to {tempfile.gettempdir()} ({error.strerror}): set TMPDIR"
            ) from None
        hashes = {version: digest.hexdigest() for version, digest in digests.items()}
        yield Input(file, count, hashes, exact, bool(is_openai))
    finally:
        with suppress(OSError):  # it would try again to write what did not fit
            file.close()
