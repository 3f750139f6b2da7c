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
from typing import Any, NamedTuple

from forerun.api import fingerprints
from forerun.api.drafter_loading import DRAFT_WORDS
from forerun.api.llm import LLM, service_of
from forerun.api.loading import DEFAULT_MODEL
from forerun.api.prompt_files import Row, has_system
from forerun.api.reasoning import merged_options, procedure_for
from forerun.api.records import concurrency_for, reasons, without_data
from forerun.api.service import Service
from forerun.api.tables import plain_key
from forerun.api.trained_heads import trained_heads
from forerun.api.user_drafters import file_and_name
from forerun.backends.source import Source, read_member
from forerun.batch.jobs import Job, Outcome, PromptJob, Question, expected_answer
from forerun.common.errors import ForerunError, MachineError
from forerun.engine.procedure import Work
from forerun.formats.lora import Adapter

_DEFAULTS = {"model": DEFAULT_MODEL, "weights": "stored", "backend": "auto", "accept": "exact"}
_SPEED_ONLY = ("threads", "cache_mb", "cache_salt", "strict_drafts")
_DRAFTING = ("draft", "draft_weights", "draft_tokens")


class Makers(NamedTuple):
    """The hashes of the contents of what writes a batch's texts."""

    model: str
    drafter: str | None  # with its options, if some line's accept rule lets it change a text


@dataclass(frozen=True)
class Task:
    loading: dict[str, Any]  # this and `options` hold only what the user gave
    options: dict[str, Any]
    raw: bool
    concurrency: int | None
    expected: str | None = None  # the column of expected answers
    template: str | None = None
    system: str | None = None
    is_openai: bool = False
    for_table: bool = False
    date: datetime = field(default_factory=lambda: datetime.now().replace(microsecond=0))

    def digest(self, lines_are_exact: bool) -> str:
        """Hashes the options that can change a text. Stored batches need it never to change."""
        ignored = (*_SPEED_ONLY, *(_DRAFTING if self._is_exact(lines_are_exact) else ()))
        given = _DEFAULTS | self.loading_from_anywhere() | self.options | {"raw": self.raw}
        own = {"expected": self.expected, "template": self.template, "system": self.system}
        given |= {name: value for name, value in own.items() if value is not None}
        # Only the names are sorted: the order inside a schema is the order of the reply.
        relevant = [(name, given[name]) for name in sorted(given) if name not in ignored]
        return hashlib.sha256(json.dumps(relevant).encode()).hexdigest()

    def makers(self, lines_are_exact: bool) -> Makers:
        model = self._fingerprint(True)[:12]
        if lines_are_exact:
            return Makers(model, None)
        drafter = fingerprints.of_value([self.digest(False), self._fingerprint(False)])
        return Makers(model, drafter[:12])

    def _fingerprint(self, lines_are_exact: bool) -> str:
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

    def question_of(self, row: Row) -> Question:
        if isinstance(row.record, ForerunError):
            return Question({}, str(row.record))
        record, data = dict(row.record), row.cells or {}
        if self.template is None:
            # The named column is neither an option nor a part of the question.
            named, data = self.expected and plain_key(self.expected), row.record
            record = without_data({k: v for k, v in data.items() if plain_key(k) != named})
        if self.system and not has_system(record):
            record["system"] = self.system
        if not reasons(record, self.options):
            return Question(record)
        return Question(record, None, expected_answer(data, self.expected))

    @staticmethod
    def order(number: int, question: Question, seed_number: int) -> str:
        """Encodes a line's question for `run`, with the number that its seed derives from."""
        return json.dumps([number, question, seed_number])

    def run(self, llm: LLM, orders: Iterable[str]) -> Generator[tuple[int, Outcome], None, None]:
        """Yields each line's number and outcome, in order."""
        service = service_of(llm)
        service.encoder = replace(service.encoder, now=self.date)
        template = service.tokenizer and service.tokenizer.template
        dated = {"template_date": self.date.isoformat()} if template and template.is_dated else {}
        branches, options = merged_options(self.options, {})
        if not branches:
            service.request([0], options)  # a mistake in the shared options fails the whole batch
        else:
            procedure_for(service, [0], options)
        jobs, ahead = tee(self._prepared(service, order) for order in orders)
        work = chain.from_iterable(own for *_, own in ahead)
        concurrency = concurrency_for(service, self.concurrency)
        with closing(service.run_in_order(work, concurrency, stream=self.is_openai)) as results:
            for number, job, own in jobs:
                outcomes = list(islice(results, len(own)))
                errors = [each for each in outcomes if isinstance(each, ForerunError)]
                events = [each for each in outcomes if isinstance(each, list)]
                yield number, (job.failure(errors[0]) if errors else job.outcome(events)) | dated

    def _prepared(
        self, service: Service, order: str
    ) -> tuple[int, Job, Sequence[Work | ForerunError]]:
        number, parts, seed_number = json.loads(order)
        job: Job
        question = Question(*parts)
        if self.is_openai:
            from forerun.batch.openai_jobs import OpenAiJob

            model = self.loading.get("model", DEFAULT_MODEL)
            job = OpenAiJob(service, question.record, seed_number, self.options, model)
        else:
            job = PromptJob(service, question, seed_number, self.options, self.raw, self.for_table)
        try:
            return number, job, [ForerunError(question.error)] if question.error else job.work()
        except MachineError:
            raise
        except ForerunError as error:
            return number, job, [error]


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
