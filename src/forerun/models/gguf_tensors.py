"""Gives a GGUF file's tensors the names and layouts of the checkpoint that it was made from."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.formats.config import Config, UnsupportedModelError
from forerun.formats.gguf import Gguf
from forerun.formats.tensors import Tensor
from forerun.models.config import LayerConfig, ModelConfig, TensorNames
from forerun.models.describe import describe
from forerun.models.expert_tensors import stacked_experts
from forerun.models.families import FAMILIES
from forerun.models.gguf_config import NOT_TEXT, ROPE_TENSORS

_IGNORED = (*ROPE_TENSORS, ".attn_rot_embd")


def read_tensors(gguf: Gguf, config: Config) -> dict[str, Tensor]:
    """Returns the text model's tensors under the checkpoint's names, with rows in its order.

    A converter writes only what the model uses, so a tensor that we do not know is refused.
    """
    model, family = describe(config), FAMILIES[config.get("model_type")]
    outer, inner = _outer_names(model), [_inner_names(model.names, own) for own in model.layers]
    if (
        gguf.metadata["general.architecture"] == "gptoss"
        and "blk.0.ffn_gate_up_exps.weight" in gguf.tensors
    ):
        # There gate and up alternate, where any other file has them in halves.
        raise UnsupportedModelError(
            f"{gguf.name} has Ollama's first layout of gpt-oss: pull it again"
        )
    tensors = {}
    for name, tensor in gguf.tensors.items():
        found = re.fullmatch(r"blk\.(\d{1,4})\.(.+)", name)
        if found and (index := int(found[1])) < len(inner) and found[2] in inner[index]:
            own, originals = model.layers[index].mixer, inner[index][found[2]]
            head_dim, parts = own.cache.head_dim, [tensor]
            widths = [n * head_dim for n in (own.heads, own.cache.kv_heads, own.cache.kv_heads)]
            if originals[1:] and tensor.shape[0] == sum(widths):
                parts = [_rows(tensor, sum(widths[:i]), n) for i, n in enumerate(widths)]
            for original, part in zip(originals, parts, strict=False):
                if family.gguf_interleaves_rope and original.startswith(model.names.qkv[:2]):
                    part = _unpermuted(part, head_dim)
                tensors[model.names.layer.format(index) + original] = part
        elif name in outer:
            tensors[outer[name]] = tensor
        elif not (name.startswith(NOT_TEXT) or name.endswith(_IGNORED)):
            raise UnsupportedModelError(
                f"{gguf.name} has the tensor {name!r:.80}, which Forerun does not implement"
            )
    return stacked_experts(tensors, interleaved=False)


def _outer_names(model: ModelConfig) -> dict[str, str]:
    names = model.names
    modules = {
        "token_embd": names.embedding,
        "position_embd": names.positions,
        "output_norm": names.final_norm,
        "output": names.head,
    }
    return _with_kinds(modules)


def _inner_names(names: TensorNames, layer: LayerConfig) -> dict[str, tuple[str, ...]]:
    """Maps GGUF's names within a layer to the family's. A merged tensor has several."""
    norms = layer.norms
    modules = {
        "attn_norm": norms.before_mixer,
        "post_attention_norm": norms.after_mixer or norms.before_mlp,
        "ffn_norm": norms.before_mlp,
        "post_ffw_norm": norms.after_mlp,
        "attn_output": names.attention_out,
        "attn_out": names.attention_out,  # Ollama's
        **dict(zip(("attn_q_norm", "attn_k_norm"), norms.qk or (), strict=False)),
    }
    if len(names.qkv) == 3:
        modules |= zip(("attn_q", "attn_k", "attn_v"), names.qkv, strict=True)
    if layer.mlp:
        ending, ours = "_shexp" if layer.experts else "", (names.mlp_out, *reversed(names.mlp_in))
        modules |= zip(
            (f"ffn_{part}{ending}" for part in ("down", "up", "gate")), ours, strict=False
        )
    if layer.experts:
        modules["ffn_gate_inp"] = names.router
        for part in ("gate", "up", "gate_up", "down"):
            modules[f"ffn_{part}_exps"] = f"{names.experts}.{part}_proj"
    inner: dict[str, tuple[str, ...]] = {name: (own,) for name, own in _with_kinds(modules).items()}
    for kind in ("weight", "bias"):
        inner[f"attn_qkv.{kind}"] = tuple(f"{name}.{kind}" for name in names.qkv)
    if names.sinks:  # Ollama's have no ending
        inner |= dict.fromkeys(("attn_sinks.weight", "attn_sinks"), (f"{names.sinks}.sinks",))
    return inner


def _with_kinds(modules: dict[str, str | None]) -> dict[str, str]:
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
