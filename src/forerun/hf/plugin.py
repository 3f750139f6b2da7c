"""The plug-in as a callable, for `custom_generate`."""

import math
import sys
import threading
import weakref
from collections.abc import Mapping
from contextlib import closing
from types import FrameType
from typing import Any

import torch
from transformers import GenerationMixin

from forerun.api.llm import service_of
from forerun.api.loading import Loaded, check_draft_options
from forerun.backends.choice import choose_placement
from forerun.backends.source import Source
from forerun.backends.torch.model import TorchModel
from forerun.common.errors import log
from forerun.engine.events import Stats
from forerun.engine.loop import Engine
from forerun.formats.config import UnsupportedModelError
from forerun.hf.fallback import generate_plainly, mask_of, obstacle_in
from forerun.hf.results import result_of
from forerun.hf.run import Run
from forerun.sampling.generation_config import GenerationConfig


class Assisted:
    """The `custom_generate` callable. It reuses each model's drafters and planner across calls."""

    def __init__(self, draft: Any, tokenizer: Any, threads: int | None, **options: Any) -> None:
        self.stats: list[Stats] = []  # of the last call, by row
        self._draft, self._tokenizer, self._threads = draft, tokenizer, threads
        self._options = options
        self._engines: weakref.WeakKeyDictionary[Any, tuple[Any, Engine | str]] = (
            weakref.WeakKeyDictionary()
        )
        self._lock = threading.Lock()
        self._noticed: set[str] = set()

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
        withheld = _withheld_by(sys._getframe(1))
        streamer = withheld.get("streamer") if streamer is None else streamer
        synced = bool(withheld.get("synced_gpus"))
        call = input_ids, logits_processor, generation_config, model_kwargs
        try:
            with self._lock:
                engine = (
                    "synced_gpus" if synced else obstacle_in(model, *call) or self._engine(model)
                )
                cache = model_kwargs.get("cache")
                if isinstance(engine, Engine) and engine.drafters.reads and cache is not None:
                    engine = "a head, and a filled cache" if cache.get_seq_length() else engine
                if isinstance(engine, Engine):
                    mask = mask_of(input_ids, model_kwargs)
                    run = Run(
                        engine,
                        input_ids,
                        mask,
                        logits_processor,
                        stopping_criteria,
                        generation_config,
                    )
                    return self._speculate(run, model, generation_config, cache, streamer)
            self._notice(engine)
            result = generate_plainly(
                model,
                input_ids,
                logits_processor=logits_processor,
                stopping_criteria=stopping_criteria,
                generation_config=generation_config,
                synced_gpus=synced,
                **({} if streamer is None else {"streamer": streamer}),
                **model_kwargs,
            )
        except BaseException:
            if streamer is not None:
                streamer.end()
            raise
        rows, prompt = getattr(result, "sequences", result), input_ids.shape[1]
        steps = rows.shape[1] - prompt
        self.stats = [Stats(prompt_tokens=prompt, tokens=steps, passes=steps) for _ in rows]
        return result

    def _speculate(self, run: Run, model: Any, config: Any, cache: Any, streamer: Any) -> Any:
        with closing(run):
            run.finish(cache, streamer)
            self.stats = [req.stats for req in run.requests]
            result = result_of(run, model, config, cache)
        if streamer is not None:
            streamer.end()
        return result

    def _notice(self, obstacle: str) -> None:
        if obstacle not in self._noticed:
            self._noticed.add(obstacle)
            log.warning(f"generating without speculation, since the call has {obstacle}")

    def _engine(self, model: Any) -> Engine | str:
        """Returns the model's engine, or the reason why the model cannot have one."""
        setup = (
            model.device,
            model.dtype,
            model.config._attn_implementation,
            repr(model.config.to_dict()),
        )
        if model not in self._engines or self._engines[model][0] != setup:
            self._engines[model] = setup, self._new_engine(model)
        return self._engines[model][1]

    def _new_engine(self, model: Any) -> Engine | str:
        # Through a proxy, so that the user can free the model.
        source = Source.of(weakref.proxy(model), "model", self._tokenizer)
        placement = choose_placement(source, "auto", None, "stored", self._threads)
        try:
            opened = placement.open(source, "stored", "--weights")
        except UnsupportedModelError as error:
            return f"a model that cannot take drafts ({error})"
        assert isinstance(opened, TorchModel)
        if opened.hazard:
            return opened.hazard
        opened.watched = False  # nothing is cached from one call to the next
        # transformers applies the generation config itself. No row may be preempted, since the
        # caller can ask for the KV cache.
        target = Loaded(
            opened, source.name, source, source.tokenizer, GenerationConfig(), placement, math.inf
        )
        return service_of(target.with_draft(self._draft, **self._options)).engine


def _withheld_by(caller: FrameType) -> Mapping[str, Any]:
    """Returns the locals of `generate`, which does not pass its streamer on to a callable.

    The streamer already has the prompt, so its reader would otherwise wait for ever.
    """
    is_generate = caller.f_globals["__name__"] == GenerationMixin.__module__
    return caller.f_locals if is_generate else {}


def assisted(
    draft: Any = "auto",
    *,
    draft_weights: str | None = None,
    draft_tokens: int | None = None,
    tokenizer: Any = None,
    draft_tokenizer: Any = None,
) -> Assisted:
    """Returns a value for `custom_generate`. `draft` takes the same values as in `forerun.load`."""
    check_draft_options(draft_weights, draft_tokens)
    return Assisted(
        draft,
        tokenizer,
        torch.get_num_threads(),
        draft_weights=draft_weights,
        draft_tokens=draft_tokens,
        draft_tokenizer=draft_tokenizer,
    )
