"""Runs a batch's lines on a model, here or on another machine."""

import hashlib
import json
import os
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

from forerun.api import fingerprints
from forerun.api.drafter_loading import DRAFT_WORDS
from forerun.api.llm import LLM, service_of
from forerun.api.loading import DEFAULT_MODEL
from forerun.api.reasoning import merged_options, procedure_for
from forerun.api.records import concurrency_for
from forerun.api.service import Service
from forerun.api.trained_heads import trained_heads
from forerun.api.user_drafters import file_and_name
from forerun.backends.source import Source, read_member
from forerun.batch.jobs import Job, PromptJob, Result
from forerun.batch.lines import Line
from forerun.common.errors import ForerunError, MachineError
from forerun.engine.procedure import Work
from forerun.formats.lora import Adapter

_DEFAULTS = {"model": DEFAULT_MODEL, "weights": "stored", "backend": "auto", "accept": "exact"}
_SPEED_ONLY = ("threads", "cache_mb", "cache_salt", "strict_drafts")
_DRAFTING = ("draft", "draft_weights", "draft_tokens")


@dataclass(frozen=True)
class Task:
    loading: dict[str, Any]  # this and `options` hold only what the user gave
    options: dict[str, Any]
    raw: bool
    concurrency: int | None
    expected: str | None = None  # the column of expected answers
    is_openai: bool = False
    date: datetime = field(default_factory=lambda: datetime.now().replace(microsecond=0))

    def digest(self, lines_are_exact: bool) -> str:
        """Hashes the options that can change a text. Stored batches need it never to change."""
        ignored = (*_SPEED_ONLY, *(_DRAFTING if self._is_exact(lines_are_exact) else ()))
        given = _DEFAULTS | self.loading_from_anywhere() | self.options | {"raw": self.raw}
        given |= {} if self.expected is None else {"expected": self.expected}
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
        for draft in () if self._is_exact(lines_are_exact) else loading.get("draft", ["auto"]):
            if draft == "auto":
                heads = (Source.of(head, "draft") for head in trained_heads(model)[:1])
                parts += [fingerprints.of_weights(head, "head") for head in heads]
            elif own := file_and_name(draft):
                parts.append(fingerprints.of_file(Path(own[0]).expanduser()))
            elif draft.partition(":")[0] not in DRAFT_WORDS:
                parts.append(fingerprints.of_weights(Source.of(draft, "draft"), "head"))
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
        branches, options = merged_options(self.options, {})
        if not branches:
            service.request([0], options)  # a mistake in the shared options fails the whole batch
        else:
            procedure_for(service, [0], options)
        jobs, ahead = tee(self._prepared(service, Line.decode(line)) for line in encoded)
        work = chain.from_iterable(own for _, own in ahead)
        concurrency = concurrency_for(service, self.concurrency)
        with closing(service.run_in_order(work, concurrency, stream=self.is_openai)) as results:
            for job, own in jobs:
                outcomes = list(islice(results, len(own)))
                errors = [each for each in outcomes if isinstance(each, ForerunError)]
                events = [each for each in outcomes if isinstance(each, list)]
                yield (job.failure(errors[0]) if errors else job.result(events)) | dated

    def _prepared(self, service: Service, line: Line) -> tuple[Job, Sequence[Work | ForerunError]]:
        job: Job
        if self.is_openai:
            from forerun.batch.openai_jobs import OpenAiJob

            job = OpenAiJob(service, line, self.options, self.loading.get("model", DEFAULT_MODEL))
        else:
            job = PromptJob(service, line, self.options, self.raw, self.expected)
        try:
            return job, [ForerunError(line.error)] if line.error else job.work()
        except MachineError:
            raise
        except ForerunError as error:
            return job, [error]


def _absolute(name: Any) -> Any:
    if isinstance(name, list):
        return [_absolute(each) for each in name]
    if name in ("", *DRAFT_WORDS):
        return name
    file, *rest = file_and_name(name) or [name]
    path = Path(file).expanduser()
    if not rest and os.path.isfile(path):  # a split file's other parts lie beside the link
        return str(path.parent.resolve() / path.name)
    return ":".join([str(path.resolve()), *rest]) if os.path.exists(path) else name
