"""Puts a target, its drafters and a planner together from the model options."""

import math
import os
from collections.abc import KeysView, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

from forerun.api.drafter_loading import Drafting
from forerun.api.llm import LLM
from forerun.api.service import Service
from forerun.api.user_drafters import with_files_loaded
from forerun.backends.callables import Caller, name_of
from forerun.backends.choice import choose_placement
from forerun.backends.function import FunctionModel
from forerun.backends.model import Model
from forerun.backends.native.machine import Machine
from forerun.backends.placement import BACKENDS, CACHE_TYPES, Placement
from forerun.backends.source import Source, is_function
from forerun.common.errors import ForerunError, log
from forerun.common.validation import check_choice, real_number, whole_number
from forerun.drafters.forced import ForcedDrafter
from forerun.drafters.own import require_whole_model
from forerun.drafters.prediction import PredictionDrafter
from forerun.engine.loop import Engine
from forerun.engine.planner.planner import Planner
from forerun.engine.target import Target
from forerun.jury.drafter import drafted_by
from forerun.jury.ensemble import Member
from forerun.jury.loading import jury_of_functions, load_jury
from forerun.jury.target import FunctionTarget, Jury, Rule
from forerun.sampling.generation_config import GenerationConfig
from forerun.sampling.options import MAX_DRAFT_TOKENS
from forerun.tokenizer.gguf_vocabulary import end_markers
from forerun.tokenizer.tokenizer import Tokenizer
from forerun.tokenizer.tokenizer_files import read_template

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
WEIGHTS = ("stored", "f32", "bf16", "int8", "int4")
# These drafters are added to any others.
ALWAYS = {"the prediction": PredictionDrafter, "the grammar": ForcedDrafter}

Name = str | os.PathLike[str]


def load(
    model: Any = DEFAULT_MODEL,
    tokenizer: Any = None,
    *,
    revision: str | None = None,
    chat_template: Name | None = None,
    context_length: int | None = None,
    draft: Any = "auto",
    weights: str = "stored",
    draft_weights: str | None = None,
    draft_tokens: int | None = None,
    strict_drafts: bool = False,
    backend: str = "auto",
    device: str | None = None,
    threads: int | None = None,
    cache_mb: float | None = None,
    cache_type: str = "auto",
    jurors: Sequence[Any] = (),
    jury_rule: str | None = None,
    beta: float | None = None,
    veto_below: float | None = None,
    abstain_below: float | None = None,
) -> LLM:
    """Loads a model and what drafts for it. docs/reference.md describes the options."""
    check_draft_options(draft_weights, draft_tokens, strict_drafts)
    rule = {
        "jury_rule": jury_rule,
        "beta": beta,
        "veto_below": veto_below,
        "abstain_below": abstain_below,
    }
    target = load_target(
        model,
        weights,
        threads,
        backend,
        device,
        tokenizer,
        jurors,
        cache_mb,
        revision,
        chat_template,
        context_length,
        cache_type,
        **rule,
    )
    return target.with_draft(draft, draft_weights, draft_tokens, strict_drafts=strict_drafts)


def load_target(
    model: Any,
    weights: str = "stored",
    threads: int | None = None,
    backend: str = "auto",
    device: str | None = None,
    tokenizer: Any = None,
    jurors: Sequence[Any] = (),
    cache_mb: float | None = None,
    revision: str | None = None,
    chat_template: Name | None = None,
    context_length: int | None = None,
    cache_type: str = "auto",
    **jury: Any,
) -> "Loaded":
    template = None if chat_template is None else read_template(chat_template)
    if context_length is not None:
        whole_number("context_length", context_length, 2, 2**31 - 1)
    if cache_mb is not None:
        real_number("cache_mb", cache_mb, 0, math.inf, with_low=False)
    jurors = list(jurors) if isinstance(jurors, list | tuple | KeysView) else [jurors]
    judged = bool(jurors) or any(value is not None for value in jury.values())
    rule = Rule.of(jury.pop("jury_rule", None), **jury)
    check_choice("weights", weights, WEIGHTS)
    check_choice("backend", backend, BACKENDS)
    check_choice("cache_type", cache_type, CACHE_TYPES)
    caller = Caller()
    if is_function(model):
        if (weights, backend, device, revision) != ("stored", "auto", None, None):
            raise ForerunError(
                "a function runs as it is: give no revision, weights, backend or device"
            )
        if cache_type != "auto":
            raise ForerunError("a function has no KV cache: leave cache_type out")
        words, name = None if tokenizer is None else Tokenizer.of(tokenizer), name_of(model)
        placement = Placement(Machine.detect(threads), None)
        words, generation = _with_template(template, name, words, GenerationConfig())
        open_function = partial(FunctionModel, tokenizer=words, caller=caller)
        if judged:
            own = jury_of_functions([model, *jurors], rule, open_function)
            name = own.description
        else:
            own = FunctionTarget(open_function(model), [Member(name)], rule)
        loaded = Loaded(own.model, name, None, words, generation, placement, cache_mb, caller, own)
        return _capped(loaded, context_length)

    source = Source.of(model, "model", tokenizer, revision).for_context(context_length)
    require_whole_model(source)
    placement = choose_placement(source, backend, device, weights, threads)
    if context_length and placement.runs_graphs:  # before the weights are fetched or packed
        _require_context(source.name, source.model_config.longest_context, context_length)
    words, generation = source.tokenizer, GenerationConfig.read(source.generation_config())
    words, generation = _with_template(template, source.name, words, generation)

    def open_on(placement: Placement) -> Loaded:
        placement = placement.with_cache(cache_type)
        open_function = partial(FunctionModel, tokenizer=words, caller=caller)
        jury = None
        if judged:
            jury = load_jury(source, jurors, placement, weights, rule, open_function)
            opened, name = jury.model, jury.description
        else:
            placement.check(source, weights, "--weights")
            opened = placement.open(source, weights, "--weights")
            name = (source.adapter or source).name
        if not (opened.verifies_drafts or any(map(is_function, jurors))):
            log.warning(f"{name} runs on {opened.backend}")
        return Loaded(opened, name, source, words, generation, placement, cache_mb, caller, jury)

    on_cpu = partial(choose_placement, source, backend, "cpu", weights, threads)
    return _capped(placement.attempt(open_on, on_cpu), context_length)


def _with_template(
    template: str | None, name: str, tokenizer: Tokenizer | None, generation: GenerationConfig
) -> tuple[Tokenizer | None, GenerationConfig]:
    """Applies the user's chat template. Its end of a turn then ends a reply too."""
    if template is None:
        return tokenizer, generation
    if tokenizer is None:
        raise ForerunError(f"{name} has no tokenizer, so leave chat_template out")
    markers = end_markers(lambda text: text in template and tokenizer.marker_id(text) is not None)
    ends = generation.end_tokens.union(cast(int, tokenizer.marker_id(text)) for text in markers)
    return tokenizer.with_template(template), replace(generation, end_tokens=ends)


def _capped(loaded: "Loaded", context_length: int | None) -> "Loaded":
    if context_length is not None:
        _require_context(loaded.name, loaded.model.context_length, context_length)
        loaded.model.context_length = context_length
    return loaded


def _require_context(name: str, trained: int, wanted: int) -> None:
    if wanted > trained:
        raise ForerunError(
            f"context_length is {wanted}, but {name} was made for {trained} tokens: "
            "give at most that, or leave it out"
        )


@dataclass(frozen=True)
class Loaded:
    """A target's weights and files. Several engines can share them."""

    model: Model
    name: str
    source: Source | None
    tokenizer: Tokenizer | None
    generation_config: GenerationConfig
    placement: Placement
    cache_mb: float | None = None
    caller: Caller = field(default_factory=Caller)
    jury: Jury | None = None

    @property
    def target(self) -> Target:
        return self.jury or Target(self.model)

    def with_draft(
        self,
        draft: Any,
        draft_weights: str | None = None,
        draft_tokens: int | None = None,
        draft_tokenizer: Any = None,
        strict_drafts: bool = False,
    ) -> LLM:
        check_draft_options(draft_weights, draft_tokens, strict_drafts)
        named = Drafting(
            self.model,
            self.source,
            self.tokenizer,
            self.placement,
            self.caller,
            self.jury,
            draft_weights,
            draft_tokenizer,
        ).drafters(with_files_loaded(draft))
        drafters = [*(make() for make in ALWAYS.values()), *named.values()] if named else []
        budget = self.cache_mb * 2**20 if self.cache_mb else self.placement.free_memory() / 2
        shown = [*ALWAYS, *named] if named else []
        planner = Planner(
            self.model, drafters, draft_tokens, names=shown, strict_drafts=strict_drafts
        )
        target = drafted_by(self.jury, drafters) if self.jury else self.target
        engine = Engine(target, planner, budget, fill=bool(self.cache_mb))
        service = Service(engine, self.tokenizer, self.generation_config, self.caller)
        model, names = self.model, " + ".join(named) or "none"
        description = f"{self.name} ({model.weights}), draft: {names}, back end: {model.backend}"
        return LLM(service, description)


def check_draft_options(
    draft_weights: str | None, draft_tokens: int | None, strict_drafts: bool = False
) -> None:
    if not isinstance(strict_drafts, bool):
        raise ForerunError(f"strict_drafts must be True or False, not {strict_drafts!r:.40}")
    if draft_tokens is not None:
        whole_number("draft_tokens", draft_tokens, 0, MAX_DRAFT_TOKENS)
    if draft_weights is not None:
        check_choice("draft_weights", draft_weights, WEIGHTS)
