"""Reads the keys of GGUF architectures whose layers differ in kind or in size."""

from collections.abc import Callable
from typing import Any

from forerun.common.errors import ForerunError
from forerun.formats.config import Config
from forerun.formats.gguf import Gguf
from forerun.models.mixers import MAX_LAYERS
from forerun.models.rope import FULL

Options = dict[str, Any]
_KV_HEADS = "attention.head_count_kv"


def _by_layer(keys: Config, key: str, count: int, default: Any = None) -> list[int]:
    value = keys.get(key, default)
    values = value[:count] if isinstance(value, list) else [value] * count
    if len(values) < count or not all(isinstance(each, int) for each in values):
        keys.invalid(key, "a whole number, or one for each layer")
    return values


def _qwen35(gguf: Gguf, keys: Config) -> Options:
    count = keys.size("block_count", high=MAX_LAYERS)
    # The count includes the MTP layers, except in Ollama's older files, which call them "mtp.".
    if not any(name.startswith("mtp.") for name in gguf.tensors):
        count -= keys.size("nextn_predict_layers", 0, low=0, high=count - 1)
    kv_heads, period = _by_layer(keys, _KV_HEADS, count), keys.size("full_attention_interval", 4)
    usual = [not n if 0 in kv_heads else (i + 1) % period for i, n in enumerate(kv_heads)]
    recurrent = _by_layer(keys, "attention.recurrent_layers", count, usual)
    heads = keys.size("ssm.time_step_rank")
    return {
        "num_hidden_layers": count,
        "num_key_value_heads": max(kv_heads),
        "layer_types": ["linear_attention" if own else FULL for own in recurrent],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_value_head_dim": keys.size("ssm.inner_size") // heads,
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_num_value_heads": heads,
        "tiled_value_heads": keys.flag("ssm.v_head_reordered", True),
        "shared_intermediate_size": inputs_of(gguf, "ffn_down_shexp"),
        "intermediate_size": inputs_of(gguf, "ffn_down"),
    }


def _lfm2(gguf: Gguf, keys: Config) -> Options:
    kv_heads = _by_layer(keys, _KV_HEADS, keys.size("block_count", high=MAX_LAYERS))
    return {
        "num_key_value_heads": max(kv_heads),
        "layer_types": [FULL if own else "conv" for own in kv_heads],
        "conv_L_cache": keys.size("shortconv.l_cache"),
        "intermediate_size": inputs_of(gguf, "ffn_down"),  # some of Ollama's files state another
        "block_auto_adjust_ff_dim": False,
        "num_dense_layers": keys.size("leading_dense_block_count", 0, low=0),
        "use_expert_bias": any(name.endswith(".exp_probs_b.bias") for name in gguf.tensors),
        "routed_scaling_factor": keys.get("expert_weights_scale") or None,
    }


def _gemma4(gguf: Gguf, keys: Config) -> Options:
    count, narrow = keys.size("block_count", high=MAX_LAYERS), keys.size("attention.key_length_swa")
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        if keys.get(key, narrow) != narrow:
            keys.refuse(key)
    slides = _by_layer(keys, "attention.sliding_window_pattern", count)
    sizes = {
        "head_dim": [narrow if own else keys.size("attention.key_length") for own in slides],
        "num_key_value_heads": _by_layer(keys, _KV_HEADS, count),
        "intermediate_size": _by_layer(keys, "feed_forward_length", count),
    }
    if "rope_freqs.weight" not in gguf.tensors:
        raise ForerunError(f"{gguf.name} lacks the tensor rope_freqs.weight: download it again")
    first_full = f"blk.{next((i for i, own in enumerate(slides) if not own), 0)}."
    return {
        "per_layer_config": {i: {key: own[i] for key, own in sizes.items()} for i in range(count)},
        "attention_k_eq_v": f"{first_full}attn_k.weight" in gguf.tensors
        and f"{first_full}attn_v.weight" not in gguf.tensors,
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": gguf.tensors["token_embd.weight"].shape[0],
        "usual_rope": {},  # that tensor stops the pairs that do not turn
        "enable_moe_block": bool(keys.get("expert_count")),
    }


def inputs_of(gguf: Gguf, module: str) -> int | None:
    """Returns the inputs of the first layer's matmul that has this name, if any has."""
    found = (
        t
        for n, t in gguf.tensors.items()
        if n.startswith("blk.") and n.endswith(f".{module}.weight")
    )
    return next((tensor.shape[-1] for tensor in found), None)


# Each returns options that override the family's own.
LAYER_OPTIONS: dict[str, Callable[[Gguf, Config], Options]] = {
    **dict.fromkeys(("qwen35", "qwen35moe"), _qwen35),
    **dict.fromkeys(("lfm2", "lfm2moe"), _lfm2),
    **dict.fromkeys(("gemma4", "gemma4-assistant"), _gemma4),
}
