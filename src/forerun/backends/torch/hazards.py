"""Checks that a transformers model gives a row the same logits in a pass of any shape.

Speculation changes which rows share a call to the model. Code that looks at the shape of its input,
such as a hook that steers the last token, then gives another text. So only code that is known not
to do so counts as safe.
"""

import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

# peft's kinds of adapter that act on each token by itself.
_TOKENWISE = (
    *("lora", "adalora", "ia3", "loha", "lokr", "oft", "boft", "vera", "ln_tuning", "fourierft"),
    *("hra", "vblora", "randlora", "miss", "trainable_tokens"),
)
_KNOWN = (
    *("torch.nn.", "torch.utils._contextlib.", "torch.amp.", "transformers.", "kernels."),
    *("accelerate.hooks.", "bitsandbytes."),
    *("peft.peft_model.", "peft.utils.other.", "peft.tuners.tuners_utils."),
    *(f"peft.tuners.{kind}." for kind in (*_TOKENWISE, "lycoris_utils")),
)
_ATTENTION = ("eager", "sdpa", "flex_attention", *(f"flash_attention_{n}" for n in (2, 3, 4)))
_HELPERS = ("apply_rotary_pos_emb", "rotate_half", "eager_attention_forward", "repeat_kv")
_SHAPED_BY_THE_PASS = ("doge", "moshi")
_FIXED_ROPE = ("default", "linear", "yarn", "llama3", "proportional")


def hazard_in(model: Any) -> str | None:
    """Names the first thing in a model that is not known to be safe, if there is one."""
    if adapter := adapter_hazard_in(model):
        return adapter
    registry: Any = torch.nn.modules.module
    if registry._global_forward_hooks or registry._global_forward_pre_hooks:
        return "a global forward hook"
    for name, module in model.named_modules():
        place = name or "the model"
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        if not all(map(_is_known, hooks)):
            return f"a forward hook on {place}"
        if not all(
            map(_is_known, (module.forward, getattr(module, "_old_forward", module.forward)))
        ):
            return f"a forward method of its own in {place}"
        if module.training and _is_random_or_uncached(module):
            return f"dropout or checkpointing in {place}, which model.eval() switches off"
    config = model.config.get_text_config(decoder=True)
    attention = config._attn_implementation
    registered = ALL_ATTENTION_FUNCTIONS.get(attention, torch.nn.Module.forward)
    if attention not in _ATTENTION or not _is_known(registered):
        return f"an attention function of its own, as {attention}"
    if config.model_type in _SHAPED_BY_THE_PASS:
        return f"the attention of {config.model_type}, which depends on the shape of a pass"
    for home in {type(module).__module__ for module in model.modules()}:
        helpers = (getattr(sys.modules.get(home), name, None) for name in _HELPERS)
        if not all(_is_known(helper) for helper in helpers if inspect.isfunction(helper)):
            return f"a patched function in {home}"
    kinds = {rope.get("rope_type", "default") for rope in _ropes(config)}
    unknown = kinds - {*_FIXED_ROPE, "dynamic", "longrope"}
    return f"the RoPE type {min(unknown)}" if unknown else None


def adapter_hazard_in(model: Any) -> str | None:
    """Names an adapter, such as a soft prompt, that only peft's own `generate` applies."""
    for config in (getattr(model, "peft_config", None) or {}).values():
        kind = config.peft_type.value
        if kind.lower() not in _TOKENWISE:
            return f"a peft adapter of the kind {kind}"
        if getattr(config, "alora_invocation_tokens", None):
            return "a peft adapter of the kind aLoRA"
    return None


def fixed_rope_length(config: Any) -> int | None:
    """Returns the length past which RoPE's angles depend on a pass's longest row, if any."""
    lengths = [
        config.max_position_embeddings
        if rope["rope_type"] == "dynamic"
        else rope["original_max_position_embeddings"]
        for rope in _ropes(config)
        if rope.get("rope_type") in ("dynamic", "longrope")
    ]
    return min(lengths, default=None)


def ignores_window(model: Any) -> bool:
    """Returns whether a model's code makes only full masks, whatever window its config states."""
    homes = {sys.modules.get(type(module).__module__) for module in model.modules()}
    full, sliding = "create_causal_mask", "create_sliding_window_causal_mask"
    return any(hasattr(h, full) for h in homes) and not any(hasattr(h, sliding) for h in homes)


def homes_of(function: Any) -> Iterator[str]:
    """Yields the modules that hold a function's code and what it wraps. Unlike `__module__`, these
    are not disguised by `functools.wraps`."""
    while function is not None:
        while isinstance(function, functools.partial):
            function = function.func
        function = function if inspect.isroutine(function) else type(function).__call__
        yield getattr(function, "__globals__", {}).get("__name__", "")
        function = getattr(function, "__wrapped__", None)


def _is_known(function: Any) -> bool:
    return all(f"{home}.".startswith(_KNOWN) for home in homes_of(function))


def _is_random_or_uncached(module: Any) -> bool:
    rates = (getattr(module, name, 0) for name in ("p", "dropout", "attention_dropout"))
    dropout = any(isinstance(rate, float) and rate > 0 for rate in rates)
    return dropout or bool(getattr(module, "gradient_checkpointing", False))


def _ropes(config: Any) -> Iterator[dict[str, Any]]:
    """Yields the RoPE settings, of which some models have one for each type of layer."""
    given = getattr(config, "rope_parameters", None) or {}
    yield from [each for each in given.values() if isinstance(each, dict)] or [given]
