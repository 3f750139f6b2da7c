"""Runs a batch's lines on a model, here or on another machine."""

import hashlib
import json
import os
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import tee
from pathlib import Path
from typing import Any

from forerun.api import fingerprints
from forerun.api.drafter_loading import DRAFT_WORDS
from forerun.api.llm import LLM, service_of
from forerun.api.loading import DEFAULT_MODEL
from forerun.api.records import concurrency_for, request_of, unfinished_json
from forerun.backends.source import Source, read_member
from forerun.batch.lines import Line
from forerun.common.errors import ForerunError, MachineError
from forerun.engine.events import Reply
from forerun.engine.request import Request
from forerun.formats.heads import head_kind
from forerun.formats.lora import Adapter

Result = dict[str, Any]

_DEFAULTS = {"model": DEFAULT_MODEL, "weights": "stored", "backend": "auto", "accept": "exact"}
_SPEED_ONLY = ("threads", "cache_mb", "cache_salt")
_DRAFTING = ("draft", "draft_weights", "draft_tokens")


@dataclass(frozen=True)
class Task:
    loading: dict[str, Any]  # this and `options` hold only what the user gave
    options: dict[str, Any]
    raw: bool
    concurrency: int | None
    date: datetime = field(default_factory=lambda: datetime.now().replace(microsecond=0))

    def digest(self, lines_are_exact: bool) -> str:
        """Hashes the options that can change a text. Stored batches need it never to change."""
        ignored = (*_SPEED_ONLY, *(_DRAFTING if self._is_exact(lines_are_exact) else ()))
        given = _DEFAULTS | self.loading_from_anywhere() | self.options | {"raw": self.raw}
        # Only the names are sorted: the order inside a schema is the order of the reply.
        relevant = [(name, given[name]) for name in sorted(given) if name not in ignored]
        return hashlib.sha256(json.dumps(relevant).encode()).hexdigest()

    def fingerprint(self, lines_are_exact: bool) -> str:
        """Hashes the contents of every model that can change a text."""
        loading, name = self.loading, self.loading.get("model", DEFAULT_MODEL)
        model = Source.of(name, "model", None, loading.get("revision"))
        parts = [fingerprints.of_model(model)]
        if "chat_template" in loading:
            parts.append(fingerprints.of_file(Path(loading["chat_template"]).expanduser()))
        for juror in (read_member(name, "each juror") for name in loading.get("jurors", ())):
            source = replace(model, adapter=juror) if isinstance(juror, Adapter) else juror
            parts.append(fingerprints.of_weights(source))
        for draft in () if self._is_exact(lines_are_exact) else loading.get("draft", ()):
            if ".py:" in draft:
                parts.append(fingerprints.of_file(Path(draft.rpartition(":")[0]).expanduser()))
            elif draft.partition(":")[0] not in DRAFT_WORDS:
                source = Source.of(draft, "draft")
                kind = "head" if head_kind(source.config) else "model"
                parts.append(fingerprints.of_weights(source, kind))
        return fingerprints.of_value(parts)

    def _is_exact(self, lines_are_exact: bool) -> bool:
        return lines_are_exact and self.options.get("accept", "exact") == "exact"

    def loading_from_anywhere(self) -> dict[str, Any]:
        """Returns the model options with each local path made absolute."""
        names = ("model", "draft", "jurors", "chat_template")
        return self.loading | {n: _absolute(self.loading[n]) for n in names if n in self.loading}

    def run(self, llm: LLM, encoded: Iterable[str]) -> Generator[Result, None, None]:
        service = service_of(llm)
        service.encoder = replace(service.encoder, now=self.date)
        template = service.tokenizer and service.tokenizer.template
        dated = {"template_date": self.date.isoformat()} if template and template.is_dated else {}
        service.request([0], self.options)  # a mistake in the shared options fails the whole batch
        lines, lines_ahead = tee(map(Line.decode, encoded))

        def request(line: Line) -> Request | ForerunError:
            try:
                if line.error:
                    raise ForerunError(line.error)
                return request_of(service, line.record, line.number, self.options, self.raw)
            except MachineError:
                raise
            except ForerunError as error:
                return error

        concurrency = concurrency_for(service, self.concurrency)
        with closing(service.run_in_order(map(request, lines_ahead), concurrency)) as results:
            for result, line in zip(results, lines, strict=True):
                yield line.result(self._outcome(line, result) | dated)

    def _outcome(self, line: Line, result: Reply | ForerunError) -> Result:
        if isinstance(result, ForerunError):
            return {"error": str(result)}
        asked = line.record.get("response_format") or self.options.get("response_format")
        if problem := unfinished_json(result, asked):
            return {"error": problem, "partial_text": result.text}
        return result.to_dict()


def _absolute(name: Any) -> Any:
    if isinstance(name, list):
        return [_absolute(each) for each in name]
    if name in ("", *DRAFT_WORDS):
        return name
    file, colon, rest = name.rpartition(":") if ".py:" in name else (name, "", "")
    path = Path(file).expanduser()
    if not colon and os.path.isfile(path):  # a split file's other parts lie beside the link
        return str(path.parent.resolve() / path.name)
    return f"{path.resolve()}{colon}{rest}" if os.path.exists(path) else name
