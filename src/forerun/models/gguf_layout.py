"""Turns a GGUF file's keys and tensors into those of the checkpoint that it was converted from."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.common.errors import ForerunError
from forerun.formats.config import Config, UnsupportedModelError
from forerun.formats.gguf import Gguf
from forerun.formats.tensors import FLOAT_TYPES, QUANTISED_TYPES, Tensor
from forerun.models.config import ModelConfig
from forerun.models.describe import describe
from forerun.models.families import FAMILIES, Family

ARCHITECTURES = {family.gguf: name for name, family in FAMILIES.items() if family.gguf}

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
# yarn_attn_factor is left out, as llama.cpp leaves it. The converter writes a scale or a multiplier
# of one there, and published models have the multiplier, which transformers ignores too.
_SCALING = {
    "rope.scale_linear": "factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
# Keys that would change the arithmetic, with the only value that we implement.
_UNIMPLEMENTED = {
    "expert_count": 0,
    "pooling_type": 0,
    "attention.causal": True,
    "attention.max_alibi_bias": 0,
    "attention.clamp_kqv": 0,
    "attention.scale": None,
    "attention.rope_pattern": None,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "rope.dimension_sections": None,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}
# Types that we lack, by the start of their names, and the nearest mix that works.
_INSTEAD = {"IQ1": "Q2_K", "IQ2": "Q2_K", "TQ": "Q2_K", "Q1": "Q2_K", "IQ3": "Q3_K_M"}
_NOT_TEXT = ("v.", "mm.", "a.")  # Ollama keeps the vision and audio towers in the same file
_KINDS = ("weight", "bias")
_ROPE_DIVISORS = "rope_freqs.weight"
_IGNORED = (_ROPE_DIVISORS, ".attn_rot_embd")


def read_config(gguf: Gguf) -> Config:
    """Returns the config.json that the file stands for, or refuses what we cannot run."""
    architecture = gguf.metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in ARCHITECTURES:
        raise UnsupportedModelError(
            f"{gguf.name} has the architecture {architecture!r:.60}; "
            f"Forerun runs GGUF files of {', '.join(ARCHITECTURES)}"
        )
    _refuse_other_types(gguf)
    keys, family = _own_keys(gguf, architecture), FAMILIES[ARCHITECTURES[architecture]]
    if not (embedding := gguf.tensors.get("token_embd.weight")):
        raise ForerunError(f"{gguf.name} has no weights: it lacks the tensor token_embd.weight")
    heads = keys.size("attention.head_count")
    head_dim = keys.size("attention.key_length", keys.size("embedding_length") // heads)
    if _is_ollamas_gemma3(gguf):  # its 1B states a cap that the model does not have
        keys = Config(keys.owner, {**keys.values, "final_logit_softcapping": None})
    same_as_keys = {"attention.value_length": head_dim, "rope.dimension_count": head_dim}
    for key, implemented in (_UNIMPLEMENTED | same_as_keys).items():
        if keys.get(key, implemented) != implemented:
            keys.refuse(key)
    if any(key.startswith("prism.hadamard") for key in gguf.metadata):
        raise UnsupportedModelError(f"{gguf.name} has rotated weights: use an ordinary GGUF file")

    values = {"head_dim": head_dim, "num_key_value_heads": heads, **_renamed(keys, _OPTIONS)}
    values |= {
        "model_type": ARCHITECTURES[architecture],
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in gguf.tensors,
        "attention_bias": "blk.0.attn_output.bias" in gguf.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in gguf.tensors,
        "rope_scaling": _rope_scaling(keys),
        **_windows(keys, family),
    }
    if architecture == "gemma3":
        values |= _unstated_in_gemma3(gguf, keys, head_dim)
    implied: dict[str, Any] = {
        "norm_adds_one": False,  # the converter has added it
        "transposed": False,
        "qkv_bias": any(f"blk.0.attn_{part}.bias" in gguf.tensors for part in ("q", "qkv")),
    }
    if stored := gguf.tensors.get(_ROPE_DIVISORS):
        fits = (stored.dtype, stored.shape) == ("F32", (head_dim // 2,))
        if not (fits and ((divisors := stored.floats()) > 0).all()):
            raise ForerunError(f"{gguf.name} has a damaged {_ROPE_DIVISORS}: download it again")
        implied["rope_divisors"] = divisors
    return Config(gguf.name, values, implied)


def read_tensors(gguf: Gguf, config: Config) -> dict[str, Tensor]:
    """Returns the text model's tensors under the checkpoint's names, with rows in its order.

    A converter writes only what the model uses, so a tensor that we do not know is refused.
    """
    model, family = describe(config), FAMILIES[config.get("model_type")]
    outer, inner = _tensor_names(model, family)
    tensors = {}
    for name, tensor in gguf.tensors.items():
        stem, _, kind = name.rpartition(".")
        found = re.fullmatch(r"blk\.(\d{1,4})\.(\w+)", stem)
        if found and found[2] in inner and kind in _KINDS and int(found[1]) < len(model.layers):
            own, prefix = model.layers[int(found[1])].mixer, model.names.layer.format(found[1])
            head_dim, parts = own.cache.head_dim, [tensor]
            widths = [n * head_dim for n in (own.heads, own.cache.kv_heads, own.cache.kv_heads)]
            if inner[found[2]][1:] and tensor.shape[0] == sum(widths):
                parts = [_rows(tensor, sum(widths[:i]), n) for i, n in enumerate(widths)]
            for original, part in zip(inner[found[2]], parts, strict=False):
                if family.gguf_interleaves_rope and original in model.names.qkv[:2]:
                    part = _unpermuted(part, head_dim)
                tensors[f"{prefix}{original}.{kind}"] = part
        elif not (name.startswith(_NOT_TEXT) or name.endswith(_IGNORED)):
            if stem not in outer or kind not in _KINDS:
                raise UnsupportedModelError(
                    f"{gguf.name} has the tensor {name!r:.80}, which Forerun does not implement"
                )
            tensors[f"{outer[stem]}.{kind}"] = tensor
    return tensors


def _refuse_other_types(gguf: Gguf) -> None:
    for name, tensor in gguf.tensors.items():
        if tensor.dtype not in (*FLOAT_TYPES, *QUANTISED_TYPES) and not name.startswith(_NOT_TEXT):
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


def _rope_scaling(keys: Config) -> dict[str, Any] | None:
    scaling, kind = _renamed(keys, _SCALING), keys.get("rope.scaling.type", "linear")
    if kind == "none" or (kind == "linear" and not scaling.get("factor")):
        return None
    return {"rope_type": kind, **scaling}


def _windows(keys: Config, family: Family) -> dict[str, Any]:
    window, pattern = (keys.get(f"attention.sliding_window{end}") for end in ("", "_pattern"))
    if not window:
        return {"sliding_window": None}
    if "sliding_window_pattern" not in family.options:
        if keys.size("attention.sliding_window") < keys.size("context_length"):
            keys.refuse("attention.sliding_window")
        return {}
    if isinstance(pattern, list):
        kinds = ["sliding_attention" if slides else "full_attention" for slides in pattern]
        return {"sliding_window": window, "layer_types": kinds}
    return {"sliding_window": window} | ({"sliding_window_pattern": pattern} if pattern else {})


def _is_ollamas_gemma3(gguf: Gguf) -> bool:
    marks = ("gemma3.mm.", "gemma3.rope.global.", "tokenizer.ggml.add_padding_token", *_NOT_TEXT)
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
        and not _rope_scaling(keys)
    ):
        values["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    return values


def _tensor_names(
    model: ModelConfig, family: Family
) -> tuple[dict[str, str], dict[str, tuple[str, ...]]]:
    """Maps GGUF's names to the family's: those outside the layers, and those within one."""
    names, norms = model.names, family.norms
    outer = {
        "token_embd": names.embedding,
        "position_embd": names.positions,
        "output_norm": names.final_norm,
        "output": names.head,
    }
    inner = {
        "attn_norm": norms.before_mixer,
        "post_attention_norm": norms.after_mixer,
        "ffn_norm": norms.before_mlp,
        "post_ffw_norm": norms.after_mlp,
        "attn_output": names.attention_out,
        "ffn_down": names.mlp_out,
        **dict(zip(("attn_q_norm", "attn_k_norm"), norms.qk or (), strict=False)),
        **dict(zip(("ffn_up", "ffn_gate"), reversed(names.mlp_in), strict=False)),
    }
    if len(names.qkv) == 3:
        inner |= zip(("attn_q", "attn_k", "attn_v"), names.qkv, strict=True)
    return (
        {name: ours for name, ours in outer.items() if ours},
        {name: (ours,) for name, ours in inner.items() if ours} | {"attn_qkv": names.qkv},
    )


def _rows(tensor: Tensor, first: int, count: int) -> Tensor:
    def read(start: int, stop: int) -> NDArray[Any]:
        return tensor.read(first + start, first + stop)

    return replace(tensor, shape=(count, *tensor.shape[1:]), read=read)


def _unpermuted(tensor: Tensor, head_dim: int) -> Tensor:
    """Undoes the interleaving of each head's halves. Whole rows move, so no block is touched."""
    if tensor.shape[0] % head_dim:
        return tensor  # its shape will be refused

    def read(start: int, stop: int) -> NDArray[Any]:
        first, last = start - start % head_dim, stop + -stop % head_dim
        order = np.arange(last - first).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel()
        return tensor.read(first, last)[order[start - first : stop - first]]

    return replace(tensor, read=read)
