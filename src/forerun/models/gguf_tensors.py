"""Gives a GGUF file's tensors the names and layouts of the checkpoint that it was made from."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.formats import dflash
from forerun.formats.config import Config, UnsupportedModelError
from forerun.formats.gguf import Gguf
from forerun.formats.tensors import Tensor
from forerun.models.config import (
    DeltaNetConfig,
    LayerConfig,
    ModelConfig,
    ShortConvConfig,
    TensorNames,
)
from forerun.models.describe import describe
from forerun.models.expert_tensors import stacked_experts
from forerun.models.families import FAMILIES
from forerun.models.gguf_config import NOT_TEXT, ROPE_TENSORS
from forerun.models.gguf_dflash import DFLASH_TENSORS
from forerun.models.own_drafter_graphs import MTP_LAYER
from forerun.models.recurrent import DELTA_NET, SHORT_CONV, delta_net_inputs
from forerun.models.small_tensors import as_weights, changed

_IGNORED = (*ROPE_TENSORS, ".attn_rot_embd", "masked_embd_centroids.weight", "masked_embd_ordering")
_IN_LAYER = re.compile(r"(blk|mtp\.layers)\.(\d{1,4})\.(.+)")
_OUTER = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "nextn.pre_projection": "pre_projection",
    "nextn.post_projection": "post_projection",
}
_PER_LAYER = {
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_DELTA_NET = {"attn_qkv": "in_proj_qkv", "attn_gate": "in_proj_z", "ssm_out": "out_proj"}
_DELTA_NET |= {"ssm_beta": "in_proj_b", "ssm_alpha": "in_proj_a"}
_DELTA_NET |= {"ssm_conv1d": "conv1d", "ssm_norm": "norm"}
_MTP = {
    "nextn.eh_proj.weight": "mtp.fc.weight",
    "nextn.enorm.weight": "mtp.pre_fc_norm_embedding.weight",
    "nextn.hnorm.weight": "mtp.pre_fc_norm_hidden.weight",
    "nextn.shared_head_norm.weight": "mtp.norm.weight",
}

# A stored tensor's parts, by name, each with its rows. A single part has all rows.
_Parts = dict[str, int]


def read_tensors(gguf: Gguf, config: Config) -> dict[str, Tensor]:
    """Returns the text model's tensors under the checkpoint's names, with rows in its order.

    A converter writes only what the model uses, so a tensor that we do not know is refused.
    """
    model, family = describe(config), FAMILIES[config.get("model_type")]
    outer, inner = _outer_names(model), [_inner_names(model, own) for own in model.layers]
    if gguf.metadata["general.architecture"] == dflash.ARCHITECTURE:
        outer |= _with_kinds(DFLASH_TENSORS)
    if (
        gguf.metadata["general.architecture"] == "gptoss"
        and "blk.0.ffn_gate_up_exps.weight" in gguf.tensors
    ):
        # There gate and up alternate, where any other file has them in halves.
        raise UnsupportedModelError(
            f"{gguf.name} has Ollama's first layout of gpt-oss: pull it again"
        )
    tensors, attention = dict[str, Tensor](), model.attention
    for name, tensor in gguf.tensors.items():
        found = _IN_LAYER.fullmatch(name)
        index = int(found[2]) if found and found[1] == "blk" else -1
        if family.has_mtp and attention and (index >= len(inner) or name.startswith("mtp.")):
            tensors |= _of_mtp(name, tensor, len(inner), inner[max(attention)])
        elif found and index in range(len(inner)) and found[3] in inner[index]:
            for original, part in _split(tensor, inner[index][found[3]]).items():
                if family.gguf_interleaves_rope and original.startswith(model.names.qkv[:2]):
                    part = _unpermuted(part, attention[index].cache.head_dim)
                tensors[model.names.layer.format(index) + original] = part
        elif name in outer:
            tensors[outer[name]] = tensor
        elif not (name.startswith(NOT_TEXT) or name.endswith(_IGNORED)):
            raise UnsupportedModelError(
                f"{gguf.name} has the tensor {name!r:.80}, which Forerun does not implement"
            )
    return as_weights(stacked_experts(tensors, interleaved=False))


def _of_mtp(name: str, tensor: Tensor, block: int, inner: dict[str, _Parts]) -> dict[str, Tensor]:
    """Names a tensor of the first MTP layer. A stray one must not stop the model from running."""
    if name.startswith("mtp.") and "norm" in name:  # Ollama's older files have not added the 1
        tensor = changed(tensor, tensor.shape, lambda weight: weight + 1)
    own = name.removeprefix(f"blk.{block}.").removeprefix(MTP_LAYER)
    if own in inner:
        return {MTP_LAYER + original: part for original, part in _split(tensor, inner[own]).items()}
    name = _MTP.get(own, name).replace("mtp.shared_head.norm.", "mtp.norm.")
    return {name: tensor} if name.startswith("mtp.") else {}


def _split(tensor: Tensor, parts: _Parts) -> dict[str, Tensor]:
    if len(parts) == 1 or tensor.shape[0] != sum(parts.values()):  # then its shape will be refused
        return {next(iter(parts)): tensor}
    starts = accumulate(parts.values(), initial=0)
    return {
        name: _rows(tensor, at, n) for (name, n), at in zip(parts.items(), starts, strict=False)
    }


def _outer_names(model: ModelConfig) -> dict[str, str]:
    names = model.names
    modules = {
        "token_embd": names.embedding,
        "position_embd": names.positions,
        "output_norm": names.final_norm,
        "output": names.head,
    }
    if any(isinstance(layer.mixer, ShortConvConfig) for layer in model.layers):
        modules["token_embd_norm"] = names.final_norm  # despite its name
    return _with_kinds({**modules, **(_OUTER if names.layer_scale else {})})


def _inner_names(model: ModelConfig, layer: LayerConfig) -> dict[str, _Parts]:
    """Maps GGUF's names within a layer to the family's."""
    names, norms = model.names, layer.norms
    modules = {
        "attn_norm": norms.before_mixer,
        "post_attention_norm": norms.after_mixer or norms.before_mlp,
        "ffn_norm": norms.before_mlp,
        "post_ffw_norm": norms.after_mlp,
        "layer_output_scale": names.layer_scale,
        **(_PER_LAYER if model.per_layer_size else {}),
    }
    if layer.mlp:
        ending = "_shexp" if layer.experts and not norms.after_dense else ""
        ours = names.mlp_out, *reversed(names.mlp_in)
        modules |= zip(
            (f"ffn_{part}{ending}" for part in ("down", "up", "gate")), ours, strict=False
        )
    others: dict[str, str | None] = {}
    if layer.experts:
        modules |= {
            "ffn_gate_inp": names.router,
            "ffn_gate_inp_shexp": names.shared_gate,
            "post_ffw_norm_1": norms.after_dense,
            "pre_ffw_norm_2": norms.before_experts,
            "post_ffw_norm_2": norms.after_experts,
        }
        for part in ("gate", "up", "gate_up", "down"):
            modules[f"ffn_{part}_exps"] = f"{names.experts}.{part}_proj"
        others = {
            "exp_probs_b.bias": names.choice_bias,
            "ffn_gate_inp.scale": norms.before_router,
            "ffn_down_exps.scale": names.expert_scales,
            "ffn_gate_inp.per_expert_scale": names.expert_scales,  # Ollama's
        }
    whole = _with_kinds(modules) | {name: f"{own}.weight" for name, own in others.items() if own}
    return _whole(whole) | _mixer_names(names, layer)


def _mixer_names(names: TensorNames, layer: LayerConfig) -> dict[str, _Parts]:
    own = layer.mixer
    if isinstance(own, ShortConvConfig):
        parts = ("in_proj", "conv", "out_proj")
        return _whole({f"shortconv.{part}.weight": f"{SHORT_CONV}{part}.weight" for part in parts})
    if isinstance(own, DeltaNetConfig):
        modules = {f"{name}.weight": ours for name, ours in _DELTA_NET.items()}
        # Ollama's ssm_dt has no ending.
        modules |= {"ssm_a": "decay_rate", "ssm_dt.bias": "dt_bias", "ssm_dt": "dt_bias"}
        inputs = [(f"{DELTA_NET}{name}.weight", n) for name, n in delta_net_inputs(own).items()]
        merged = {
            "attn_qkv_gate.weight": dict(inputs[:2]),
            "ssm_beta_alpha.weight": dict(inputs[2:]),
        }
        return (
            _whole({name: f"{DELTA_NET}{ours}.weight" for name, ours in modules.items()}) | merged
        )
    modules = dict.fromkeys(("attn_output", "attn_out"), names.attention_out)  # or as Ollama has it
    modules |= zip(("attn_q_norm", "attn_k_norm"), layer.norms.qk or (), strict=False)
    if len(names.qkv) == 3:
        modules |= zip(("attn_q", "attn_k", "attn_v"), names.qkv, strict=True)
    inner, cache = _whole(_with_kinds(modules)), own.cache
    rows = [n * cache.head_dim for n in (own.heads << own.gated, cache.kv_heads, cache.kv_heads)]
    for kind in ("weight", "bias"):
        inner[f"attn_qkv.{kind}"] = {
            f"{n}.{kind}": r for n, r in zip(names.qkv, rows, strict=False)
        }
    if names.sinks:  # Ollama's have no ending
        inner |= _whole(dict.fromkeys(("attn_sinks.weight", "attn_sinks"), f"{names.sinks}.sinks"))
    return inner


def _whole(names: dict[str, str]) -> dict[str, _Parts]:
    return {name: {ours: 0} for name, ours in names.items()}


def _with_kinds(modules: Mapping[str, str | None]) -> dict[str, str]:
    return {
        f"{name}.{kind}": f"{ours}.{kind}"
        for name, ours in modules.items()
        for kind in ("weight", "bias")
        if ours
    }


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
