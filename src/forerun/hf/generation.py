"""A `generate` that takes transformers' own arguments, such as `assistant_model`."""

import inspect
import weakref
from functools import wraps
from types import MethodType
from typing import Any, TypeVar

from transformers import GenerationMixin, StoppingCriteriaList, StopStringCriteria

from forerun.backends.source import is_loaded_model
from forerun.common.errors import ForerunError
from forerun.hf.plugin import Assisted, assisted

_Model = TypeVar("_Model")

_last_used: weakref.WeakKeyDictionary[Any, tuple[Any, Assisted]] = weakref.WeakKeyDictionary()


def generate(model: Any, **arguments: Any) -> Any:
    """Runs `generate` with the plug-in. Unlike the callable, it gets every argument."""
    assistant = arguments.pop("assistant_model", None)
    if assistant is not None and "draft" in arguments:
        raise ForerunError("give assistant_model or draft, not both")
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


def enable(model: _Model) -> _Model:
    """Sends the model's `generate` calls that give `assistant_model` or `draft` to the plug-in."""
    if not (is_loaded_model(model) and hasattr(model, "generate")):
        raise ForerunError(f"enable takes a transformers model that generates, not {model!r:.60}")
    # peft prepares a call in its own `generate`, and hands it on to its base's.
    base: Any = getattr(model, "get_base_model", lambda: model)()
    base.generate = MethodType(_generate_if_assisted, base)
    return model


@wraps(GenerationMixin.generate)  # pickle finds a method by its name
def _generate_if_assisted(model: Any, *positional: Any, **arguments: Any) -> Any:
    usual = type(model).generate
    names = list(inspect.signature(usual).parameters)[1:]
    given = dict(zip(names, positional, strict=False)) | arguments
    is_assisted = given.get("assistant_model") is not None or "draft" in given
    if not is_assisted or given.pop("custom_generate", None):
        return usual(model, *positional, **arguments)
    return generate(model, **given)
