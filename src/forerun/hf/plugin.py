"""The plug-in's two forms: a callable, and the `generate` of a custom_generate folder."""

import math
import sys
import threading
import weakref
from types import FrameType
from typing import Any

import torch
from transformers import GenerationMixin, StoppingCriteriaList, StopStringCriteria

from forerun.checkpoints.source import is_loaded_model
from forerun.engine.events import Stats
from forerun.engine.loop import Engine
from forerun.errors import ForerunError
from forerun.hf.refusals import check_call
from forerun.hf.results import result_of
from forerun.hf.run import Run
from forerun.llm import service_of
from forerun.loading import check_draft_options, load_target


class Assisted:
    """Keeps each model's drafters and what the planner has learnt from one call to the next."""

    def __init__(self, draft: Any, tokenizer: Any, threads: int | None, **options: Any) -> None:
        self.stats: list[Stats] = []  # of the last call, by row
        self._draft, self._tokenizer, self._threads = draft, tokenizer, threads
        self._options = options
        self._engines: weakref.WeakKeyDictionary[Any, tuple[Any, Engine]] = (
            weakref.WeakKeyDictionary()
        )
        self._lock = threading.Lock()

    def __call__(
        self,
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        if streamer is None:
            streamer = _streamer_of(sys._getframe(1))
        try:
            mask = check_call(model, input_ids, logits_processor, generation_config, model_kwargs)
            with self._lock:
                engine = self._engine(model)
                run = Run(
                    engine, input_ids, mask, logits_processor, stopping_criteria, generation_config
                )
                try:
                    run.finish(streamer)
                    self.stats = [job.stats for job in run.jobs]
                    return result_of(run, model, generation_config, model_kwargs.get("cache"))
                finally:
                    run.close()
        finally:
            if streamer is not None:
                streamer.end()

    def _engine(self, model: Any) -> Engine:
        setup = (
            model.device,
            model.dtype,
            model.config._attn_implementation,
            model.config.vocab_size,
        )
        if model not in self._engines or self._engines[model][0] != setup:
            # Through a proxy, so that the user can free the model.
            proxy = weakref.proxy(model)
            # No row may be evicted, since the caller can ask for the cache.
            target = load_target(
                proxy, threads=self._threads, tokenizer=self._tokenizer, cache_mb=math.inf
            )
            llm = target.with_draft(self._draft, **self._options)
            self._engines[model] = setup, service_of(llm).engine
        return self._engines[model][1]


def _streamer_of(caller: FrameType) -> Any:
    """transformers gives a streamer the prompt and then keeps it from a callable, so that whoever
    reads it would wait for ever."""
    is_generate = caller.f_globals["__name__"] == GenerationMixin.__module__
    return caller.f_locals.get("streamer") if is_generate else None


def assisted(
    draft: Any = "auto",
    *,
    draft_weights: str | None = None,
    draft_tokens: int | None = None,
    tokenizer: Any = None,
    draft_tokenizer: Any = None,
) -> Assisted:
    """A value for `custom_generate`. `draft` is anything that `forerun.load` takes as one."""
    check_draft_options(draft_weights, draft_tokens)
    return Assisted(
        draft,
        tokenizer,
        torch.get_num_threads(),
        draft_weights=draft_weights,
        draft_tokens=draft_tokens,
        draft_tokenizer=draft_tokenizer,
    )


_last_used: weakref.WeakKeyDictionary[Any, tuple[Any, Assisted]] = weakref.WeakKeyDictionary()


def generate(model: Any, **arguments: Any) -> Any:
    """transformers prepares nothing for a folder, so this sends the call through it once more."""
    assistant = arguments.pop("assistant_model", None)
    draft = arguments.pop("draft", "auto") if assistant is None else assistant
    tokenizer = arguments.pop("tokenizer", None)
    draft_tokenizer = arguments.pop("assistant_tokenizer", None)
    loaded = is_loaded_model(draft)
    key = weakref.ref(draft) if loaded else draft
    if model not in _last_used or _last_used[model][0] != key:
        held = weakref.proxy(draft) if loaded else draft
        _last_used[model] = (
            key,
            assisted(held, tokenizer=tokenizer, draft_tokenizer=draft_tokenizer),
        )

    # transformers drops the tokenizer on the way to a callable, so stop strings become a criterion.
    config = arguments.get("generation_config") or model.generation_config
    if stops := arguments.get("stop_strings", config.stop_strings):
        if tokenizer is None:
            raise ForerunError("stop_strings needs tokenizer= as well")
        criteria = [
            *(arguments.get("stopping_criteria") or ()),
            StopStringCriteria(tokenizer, stops),
        ]
        arguments |= {"stop_strings": None, "stopping_criteria": StoppingCriteriaList(criteria)}
    mixin: Any = GenerationMixin
    return mixin.generate(model, custom_generate=_last_used[model][1], **arguments)
