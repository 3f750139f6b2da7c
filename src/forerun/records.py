"""One of many prompts, with options of its own, as a request."""

import hashlib
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from forerun.engine.job import Request
from forerun.engine.scheduler import MAX_RUNNING
from forerun.errors import ForerunError
from forerun.promptfiles import Record, prompt_of
from forerun.sampling.options import Options, checked, whole_number
from forerun.service import Service

MAX_CONCURRENCY = 1024
OPTIONS = frozenset(option.name for option in fields(Options))


def request_of(
    service: Service, record: Record, number: int, shared: Mapping[str, Any], raw: bool
) -> Request:
    """The record's options come before the shared ones. Its other keys are its owner's business."""
    options = dict(shared)
    if options.get("seed") is not None:
        options["seed"] = _seed_for(checked("seed", options["seed"], 0), number)
    options |= {key: record[key] for key in OPTIONS if record.get(key) is not None}
    raw = raw if record.get("raw") is None else record["raw"]
    if not isinstance(raw, bool):
        raise ForerunError("raw must be true or false")
    return service.request(prompt_of(record), options, raw)


def concurrency_for(service: Service, given: int | None) -> int:
    if given is None:
        return min(service.engine.target.model.busy_rows, MAX_RUNNING)
    return whole_number("concurrency", given, 1, MAX_CONCURRENCY)


def _seed_for(seed: int, number: int) -> int:
    """Hashed, so that the seeds 1 and 2 do not share their lines' seeds. Stored batches resume with
    this, so it must not change."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{number}".encode()).digest()[:4], "big") >> 1
