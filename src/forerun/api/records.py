"""Turns a record, a prompt with options of its own such as a batch's line, into work."""

import difflib
import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from forerun.api.prompt_files import (
    BRANCHING_KEYS,
    KEYS,
    PROMPT_KEYS,
    Record,
    conversation_of,
    known_keys,
    options_of,
    question_keys,
)
from forerun.api.reasoning import merged_options, procedure_for
from forerun.api.service import Service
from forerun.common.errors import ForerunError
from forerun.common.textfiles import parse_json
from forerun.common.validation import whole_number
from forerun.engine.events import Reply
from forerun.engine.procedure import Work
from forerun.engine.scheduler import MAX_RUNNING
from forerun.reasoning.answers import KINDS
from forerun.sampling.options import checked
from forerun.sampling.response_format import format_of
from forerun.tokenizer.thoughts import FORMATS

MAX_CONCURRENCY = 1024

# Other tools' keys, with their neutral values. Skipping one would answer another question.
_UNIMPLEMENTED: dict[str, Any] = {
    **dict.fromkeys(("instruction", "context", "history", "image", "images", "audio")),
    **dict.fromkeys(("tools", "functions", "schema", "json_schema", "guided_json", "grammar")),
    **dict.fromkeys(("stop_sequences", "stop_strings", "num_predict", "n_predict", "max_length")),
    **dict.fromkeys(("options", "body", "sampling_params", "generation_config", "extra_body")),
    **dict.fromkeys(("reasoning_effort", "documents", "do_sample", "bad_words", "bad_words_ids")),
    **dict.fromkeys(("n", "best_of", "num_beams", "num_return_sequences"), 1),
    **dict.fromkeys(("repeat_penalty", "typical_p"), 1),
    **dict.fromkeys(("min_new_tokens", "no_repeat_ngram_size", "top_logprobs"), 0),
    **dict.fromkeys(("echo", "continue_final_message"), False),
    "tool_choice": "none",
}


def work_of(
    service: Service,
    record: Record,
    number: int,
    shared: Mapping[str, Any],
    raw: bool,
    with_greedy: bool = False,
) -> Work:
    """Builds a record's work. Its options override `shared`, and its other keys are data."""
    for key, value in record.items():
        if refusal := _refusal(key, value):
            raise refusal
    if isinstance(turns := record.get("turns"), list) and turns[1:]:
        raise ForerunError(
            f"turns has {len(turns)} turns, and a line gets one reply: give one, or messages"
        )
    raw = raw if record.get("raw") is None else record["raw"]
    if not isinstance(raw, bool):
        raise ForerunError("raw must be true or false")
    branches, options = merged_options(
        for_line(shared, number), options_of(record) | _asked(record)
    )
    if not branches:
        return service.request(conversation_of(record, raw), options, raw)
    if isinstance(record.get("pool"), bool):
        options["pool"] = record["pool"]
    if isinstance(record.get("answer"), str) and record["answer"] in KINDS:
        options["answer"] = record["answer"]
    return procedure_for(service, conversation_of(record, raw), options, raw, with_greedy)


def without_data(record: Record) -> dict[str, Any]:
    """Returns the part of a record that decides its work, or its error."""
    keys = known_keys(record).union(question_keys(record)) - {"id"}
    if isinstance(record.get("answer"), str) and record["answer"] in KINDS:
        keys.add("answer")
    return {key: value for key, value in record.items() if key in keys or _refusal(key, value)}


def reasons(record: Record, shared: Mapping[str, Any]) -> bool:
    return merged_options(shared, _asked(record))[0]


def _asked(record: Record) -> dict[str, Any]:
    """Returns the record's options that switch reasoning on or off."""
    own = {key: record[key] for key in BRANCHING_KEYS if record.get(key) is not None}
    return own | {"reason": record["reason"]} if isinstance(record.get("reason"), bool) else own


def for_line(shared: Mapping[str, Any], number: int) -> Mapping[str, Any]:
    """Returns the shared options, with the seed that this line derives from theirs."""
    if shared.get("seed") is None:
        return shared
    return {**shared, "seed": seed_for(checked("seed", shared["seed"], 0), number)}


def unfinished_json(reply: Reply, response_format: Mapping[str, Any] | None) -> str | None:
    """Returns an error message if the reply had to be JSON and was cut off, or else None."""
    if not format_of(response_format):
        return None
    if reply.finish_reason == "stop":
        for text in (reply.text, *(reply.text.partition(own.in_text[1])[2] for own in FORMATS)):
            with suppress(ForerunError):
                parse_json(text, "the reply")
                return None
    cause = {
        "length": "at the token limit: raise max_tokens",
        "stop": "by a stop string or token: leave that out",
        "abstain": f"when the jury abstained: {reply.abstention}",
    }
    return f"the reply's JSON was cut off {cause[reply.finish_reason]}"


def concurrency_for(service: Service, given: int | None) -> int:
    if given is None:
        return min(service.engine.target.model.busy_rows, MAX_RUNNING)
    return whole_number("concurrency", given, 1, MAX_CONCURRENCY)


def _refusal(key: Any, value: Any) -> ForerunError | None:
    """Returns an error if the key is no option of ours, and yet looks like one."""
    if key in KEYS or value is None or (isinstance(value, str | list | dict) and not value):
        return None
    name = str(key).lower()
    if name in _UNIMPLEMENTED and str(value).lower() != str(_UNIMPLEMENTED[name]).lower():
        return ForerunError(
            f"{key} is not supported in a line: work it into the prompt or the options, or rename "
            "it if it is only data"
        )
    if name not in _UNIMPLEMENTED and (meant := _misspelt(str(key)[:60])):
        return ForerunError(
            f"there is no option {key!r:.60}: did you mean {meant}? Rename it if it is only data"
        )
    return None


@lru_cache(1024)
def _misspelt(key: str) -> str | None:
    bare = {name.replace("_", ""): name for name in KEYS - {"id", *PROMPT_KEYS}}
    close = difflib.get_close_matches(re.sub("[-_ ]", "", key.lower()), bare, n=1, cutoff=0.9)
    # A plural or a participle, such as `predictions`, is more likely a column of data.
    return bare[close[0]] if close and key not in (f"{close[0]}s", f"{close[0]}ed") else None


def seed_for(seed: int, number: int) -> int:
    """Derives a line's seed by hashing. Stored batches resume with it, so it must not change."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{number}".encode()).digest()[:4], "big") >> 1
