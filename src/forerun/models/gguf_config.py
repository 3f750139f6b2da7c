"""Turns a GGUF file's keys into the config of the checkpoint that it was converted from."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from forerun.common.errors import ForerunError
from forerun.formats import dflash
from forerun.formats.config import Config, UnsupportedModelError
from forerun.formats.gguf import Gguf
from forerun.formats.tensors import FLOAT_TYPES, QUANTISED_TYPES
from forerun.models.families import FAMILIES, Family
from forerun.models.gguf_dflash import split_dflash_keys
from forerun.models.gguf_layers import LAYER_OPTIONS, inputs_of
from forerun.models.mixers import MAX_LAYERS
from forerun.models.rope import FULL, SLIDING

_NAMED = [(family.gguf, name) for name, family in FAMILIES.items() if family.gguf]
ARCHITECTURES = {gguf: next(name for own, name in _NAMED if own == gguf) for gguf, _ in _NAMED}
ARCHITECTURES["gptoss"] = "gpt_oss"  # as Ollama spells it
_ASSISTANT = "gemma4-assistant"
ARCHITECTURES[_ASSISTANT] = "gemma4_text"
ARCHITECTURES[dflash.ARCHITECTURE] = "qwen3"
# Ollama keeps the vision and audio towers in the same file.
NOT_TEXT = ("v.", "mm.", "a.", "model.vision_tower.")
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")

# Keys under the architecture's name. Of two that mean the same, the later wins.
_OPTIONS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_epsilon": "rms_norm_eps",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.global.freq_base": "rope_theta",
    "rope.freq_base": "rope_theta",
    "rope.local.freq_base": "rope_local_base_freq",
    "rope.freq_base_swa": "rope_local_base_freq",
}
# Keys that are refused in a family that lacks their option, unless they are 0.
_OF_SOME_FAMILIES = {
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attention.rope_pattern": "no_rope_layers",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention.shared_kv_layers": "num_kv_shared_layers",
}
# yarn_attn_factor is left out, as llama.cpp leaves it. The converter writes a scale or a multiplier
# of one there, and published models have the multiplier, which transformers ignores too.
_SCALING = {
    "rope.scale_linear": "factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.beta_fast": "beta_fast",
    "rope.scaling.beta_slow": "beta_slow",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
_MINISTRAL_SCALING = {
    "rope.scaling.mscale": "mscale",  # this and the next two are Ollama's
    "rope.scaling.mscale_all_dim": "mscale_all_dim",
    "rope.scaling_beta": "llama_4_scaling_beta",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "attention.temperature_scale": "llama_4_scaling_beta",
}
# Keys that would change the arithmetic, with the only value that we implement.
_UNIMPLEMENTED = {
    "pooling_type": 0,
    "attention.causal": True,
    "attention.max_alibi_bias": 0,
    "attention.clamp_kqv": 0,
    "attn_logit_softcapping": 0,
    "rope.dimension_sections": None,
    "rope.scaling.yarn_ext_factor": 1,
}
# Types that we lack, by the start of their names, and the nearest mix that works.
_INSTEAD = {"IQ1": "Q2_K", "IQ2": "Q2_K", "TQ": "Q2_K", "Q1": "Q2_K", "IQ3": "Q3_K_M"}


def read_config(gguf: Gguf) -> Config:
    """Returns the config.json that the file stands for, or refuses what we cannot run."""
    architecture = gguf.metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in ARCHITECTURES:
        raise UnsupportedModelError(
            f"{gguf.name} has the architecture {architecture!r:.60}; "
            f"Forerun runs GGUF files of {', '.join(ARCHITECTURES)}"
        )
    is_dflash = architecture == dflash.ARCHITECTURE
    if is_dflash and (kin := dflash.kin_among(gguf.tensors)):  # it is refused where it is used
        return Config(gguf.name, {"model_type": kin.replace(" ", "")})
    _refuse_other_types(gguf)
    keys, family = _own_keys(gguf, architecture), FAMILIES[ARCHITECTURES[architecture]]
    keys, of_dflash = split_dflash_keys(gguf, keys) if is_dflash else (keys, {})
    if not ((embedding := gguf.tensors.get("token_embd.weight")) or is_dflash):
        raise ForerunError(f"{gguf.name} has no weights: it lacks the tensor token_embd.weight")
    heads = keys.size("attention.head_count")
    head_dim = keys.size("attention.key_length", keys.size("embedding_length") // heads)
    if _is_ollamas_gemma3(gguf):  # its 1B states a cap that the model does not have
        keys = Config(keys.owner, {**keys.values, "final_logit_softcapping": None})
    for key, implemented in _implemented(family, head_dim).items():
        if keys.get(key, implemented) != implemented:
            keys.refuse(key)
    if any(key.startswith("prism.hadamard") for key in gguf.metadata):
        raise UnsupportedModelError(f"{gguf.name} has rotated weights: use an ordinary GGUF file")

    values = {"head_dim": head_dim, "num_key_value_heads": heads, **_renamed(keys, _OPTIONS)}
    values |= {option: keys.get(key) or None for key, option in _OF_SOME_FAMILIES.items()}
    values |= {
        "model_type": ARCHITECTURES[architecture],
        "vocab_size": embedding and embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in gguf.tensors,
        "attention_bias": _has_bias(gguf, "attn_output", "attn_out"),
        "mlp_bias": _has_bias(gguf, "ffn_down"),
        **_rope(gguf, keys, family, head_dim),
        **_windows(keys, family),
        **of_dflash,
    }
    if architecture == "gemma3":
        values |= _unstated_in_gemma3(gguf, keys, head_dim)
    implied: dict[str, Any] = {
        "norm_adds_one": False,  # the converter has added it
        "transposed": False,
        "interleaved_experts": False,
        "qkv_bias": _has_bias(gguf, "attn_q", "attn_qkv"),
        "rope_freqs": _listed(gguf, ROPE_TENSORS[0]),
        **_experts(gguf, keys, family),
    }
    if architecture.startswith("granite"):
        implied |= _unstated_in_granite(keys)
    if architecture in LAYER_OPTIONS:
        implied |= LAYER_OPTIONS[architecture](gguf, keys)
    if architecture == _ASSISTANT:
        width = {"backbone_hidden_size": keys.size("embedding_length_out")}
        values = {"model_type": "gemma4_assistant", "text_config": values, **width}
    return Config(gguf.name, values, implied)


def _has_bias(gguf: Gguf, *modules: str) -> bool:
    endings = tuple(f".{module}.bias" for module in modules)
    return any(name.startswith("blk.") and name.endswith(endings) for name in gguf.tensors)


def _implemented(family: Family, head_dim: int) -> dict[str, Any]:
    """Returns the keys of which this family implements one value alone."""
    only = {**_UNIMPLEMENTED, "attention.value_length": head_dim}
    only |= {key: 0 for key, option in _OF_SOME_FAMILIES.items() if option not in family.options}
    only |= {} if "partial_rope" in family.fixed else {"rope.dimension_count": head_dim}
    if family.fixed.get("gated_attention"):  # for text, Qwen3.5's sections all have one position
        del only["rope.dimension_sections"]
    only |= {} if "long_rope" in family.fixed else {"rope.scaling.attn_factor": 1}
    return only if "scales_queries" in family.fixed else only | dict.fromkeys(_MINISTRAL_SCALING, 0)


def _refuse_other_types(gguf: Gguf) -> None:
    for name, tensor in gguf.tensors.items():
        if tensor.dtype not in (*FLOAT_TYPES, *QUANTISED_TYPES) and not name.startswith(NOT_TEXT):
            fitting = (mix for start, mix in _INSTEAD.items() if tensor.dtype.startswith(start))
            raise UnsupportedModelError(
                f"{gguf.name} stores {name:.60} as {tensor.dtype}, which Forerun has no kernels "
                f"for: use the model's {next(fitting, 'Q4_K_M')} file"
            )


def _own_keys(gguf: Gguf, architecture: str) -> Config:
    keys = {}
    for key, value in gguf.metadata.items():
        if key.startswith(f"{architecture}."):
            if isinstance(value, np.ndarray):  # a value per layer, which is often all the same
                value = value[:10_000].tolist()
                if "pattern" not in key and len(set(value)) == 1:
                    value = value[0]
            keys[key.removeprefix(f"{architecture}.")] = value
    return Config(gguf.name, keys)


def _renamed(keys: Config, names: Mapping[str, str]) -> dict[str, Any]:
    return {new: keys.get(key) for key, new in names.items() if keys.get(key) is not None}


def _listed(gguf: Gguf, name: str) -> list[float] | None:
    """Returns a tensor that stands for a list in the config."""
    if (tensor := gguf.tensors.get(name)) is None:
        return None
    if tensor.dtype != "F32" or tensor.shape[1:] or tensor.shape[0] > 4096:
        raise ForerunError(f"{gguf.name} has a damaged {name}: download it again")
    return list(map(float, tensor.floats()))


def _rope(gguf: Gguf, keys: Config, family: Family, head_dim: int) -> dict[str, Any]:
    turning = keys.size("rope.dimension_count", head_dim, high=head_dim)
    short, long = (_listed(gguf, name) for name in ROPE_TENSORS[1:])
    scaling = _rope_scaling(keys, family)
    if short or long:
        scaling = {"rope_type": "longrope", "short_factor": short, "long_factor": long}
        scaling["attention_factor"] = keys.get("rope.scaling.attn_factor", 1)
    return {
        "rope_scaling": scaling or {"rope_type": "default"},
        # The half keeps the product from being rounded down.
        "partial_rotary_factor": (turning + 0.5) / head_dim if turning < head_dim else 1,
        "original_max_position_embeddings": keys.get("rope.scaling.original_context_length")
        or None,
    }


def _rope_scaling(keys: Config, family: Family) -> dict[str, Any]:
    """Files seldom state `truncate` or `mscale`, so those default to the published models'."""
    scaling = _renamed(keys, _SCALING | _MINISTRAL_SCALING)
    usual = family.fixed.get("usual_rope", {})
    kind = keys.get("rope.scaling.type") or usual.get("rope_type", "linear")
    if kind in ("none", "default") or not (keys.get("rope.scaling.type") or scaling.get("factor")):
        return {}
    if kind == "linear" and not scaling.get("factor"):
        return {}
    kept = {key: usual[key] for key in ("truncate", "mscale") if key in usual}
    return {"rope_type": kind, **kept, **scaling}


def _windows(keys: Config, family: Family) -> dict[str, Any]:
    window, pattern = (keys.get(f"attention.sliding_window{end}") for end in ("", "_pattern"))
    if not window:
        return {"sliding_window": None}
    if "sliding_window" not in family.options or "use_sliding_window" in family.options:
        if keys.size("attention.sliding_window") < keys.size("context_length"):
            keys.refuse("attention.sliding_window")
        return {}
    if pattern is None:
        return {"sliding_window": window}
    if "layer_types" not in family.options:
        keys.refuse("attention.sliding_window_pattern")
    if not isinstance(pattern, list):
        period = keys.size("attention.sliding_window_pattern")
        pattern = [(i + 1) % period for i in range(keys.size("block_count", high=MAX_LAYERS))]
    kinds = [SLIDING if slides else FULL for slides in pattern]
    return {"sliding_window": window, "layer_types": kinds}


def _experts(gguf: Gguf, keys: Config, family: Family) -> dict[str, Any]:
    """Not all files state the experts' width, and llama.cpp renormalises in all these families."""
    usual = {
        "expert_gating_func": 2 if "sigmoid_router" in family.fixed else 1,
        "expert_group_count": 1,
    }
    usual |= {} if "routed_scaling_factor" in family.options else {"expert_weights_scale": 1}
    for key, value in usual.items():
        if keys.get(key, 0) not in (0, value):
            keys.refuse(key)
    if not (width := inputs_of(gguf, "ffn_down_exps")):
        return {}
    return {
        "moe_intermediate_size": width,
        "norm_topk_prob": keys.flag("expert_weights_norm", True),
    }


def _unstated_in_granite(keys: Config) -> dict[str, Any]:
    """Granite 4.0's files have the architectures of Granite 3."""
    return {
        "shared_intermediate_size": keys.get("expert_shared_feed_forward_length") or None,
        "position_embedding_type": "rope" if keys.flag("rope.scaling.finetuned", True) else None,
    }


def _is_ollamas_gemma3(gguf: Gguf) -> bool:
    marks = ("gemma3.mm.", "gemma3.rope.global.", "tokenizer.ggml.add_padding_token", *NOT_TEXT)
    names = (*gguf.metadata, *gguf.tensors)
    return gguf.metadata["general.architecture"] == "gemma3" and any(
        name.startswith(marks) for name in names
    )


def _unstated_in_gemma3(gguf: Gguf, keys: Config, head_dim: int) -> dict[str, Any]:
    """Returns what the published models have, and their files leave out."""
    is_27b = keys.get("block_count") == 62
    scalar = keys.size("embedding_length") // keys.size("attention.head_count")
    values: dict[str, Any] = {"query_pre_attn_scalar": scalar if is_27b else head_dim}
    if (
        _is_ollamas_gemma3(gguf)
        and keys.size("context_length") >= 131072
        and not _rope_scaling(keys, FAMILIES["gemma3_text"])
    ):
        values["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    return values
