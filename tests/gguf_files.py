"""Writes tiny GGUF files as llama.cpp's converter lays them out. Importing this needs no torch."""

import math
import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

# Where each block keeps its f16 scales.
_SCALES = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q2_K": (80, 82)}
_SCALES |= {"Q3_K": (108,), "Q6_K": (208,), "MXFP4": ()}
_ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3", "ministral3": "mistral3"}
_ARCHITECTURES |= {"qwen3_moe": "qwen3moe", "gpt_oss": "gpt-oss", "granitemoehybrid": "granite"}
_ARCHITECTURES |= {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe"}
_ARCHITECTURES |= {"lfm2_moe": "lfm2moe", "gemma4_text": "gemma4"}
# Modules that the gguf package names otherwise, or not at all.
_OWN_NAMES = {"dt_bias": "ssm_dt.bias", "expert_bias": "exp_probs_b.bias"}
_OWN_NAMES |= {"router.scale": "ffn_gate_inp.scale", "per_expert_scale": "ffn_down_exps.scale"}
_OWN_NAMES |= {
    "layer_scalar": "layer_output_scale.weight",
    "router.proj.weight": "ffn_gate_inp.weight",
}
_PERMUTED = ("llama", "smollm3", "granite", "granitemoe", "mistral3")
_GRANITES = {"attention.scale": "attention_multiplier", "embedding_scale": "embedding_multiplier"}
_GRANITES |= {"residual_scale": "residual_multiplier", "logit_scale": "logits_scaling"}


def dequantised(stored, dtype):
    return gguf.dequantize(stored, GGMLQuantizationType[dtype]).astype(np.float32)


def random_blocks(dtype, outputs, inputs, random, size=0.05):
    """Random bytes with scales that make weights of about this size. gguf cannot make K types."""
    weights, block_bytes = gguf.GGML_QUANT_SIZES[GGMLQuantizationType[dtype]]
    blocks = random.integers(0, 256, (outputs * inputs // weights, block_bytes), np.uint8)

    def set_scales(scale):
        signs = random.choice([-1, 1], (len(blocks), 1))
        for at in _SCALES.get(dtype, (0,)):
            values = scale * signs * random.uniform(0.5, 1.5, signs.shape)
            blocks[:, at : at + 2] = values.astype("<f2").view(np.uint8)

    if dtype == "MXFP4":
        blocks[:, 0] = 125 + int(np.log2(size)) + random.integers(0, 3, len(blocks))
    set_scales(1)
    set_scales(size / dequantised(blocks[:1000], dtype).std())
    return blocks.reshape(outputs, -1)


def write_gguf(path, keys, tensors=None, **writing):
    """`keys` has general.architecture. `tensors` maps names to arrays, or to (array, type)."""
    writer = gguf.GGUFWriter(path, keys["general.architecture"], **writing)
    for key, value in keys.items():
        if value is None or key == "general.architecture":
            continue
        if type(value) is int:
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        array, dtype = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, array, raw_dtype=dtype and GGMLQuantizationType[dtype])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _architecture(config):
    if config.model_type == "granitemoehybrid" and config.num_local_experts:
        return "granitemoe"
    return _ARCHITECTURES.get(config.model_type, config.model_type)


def _keys(config, architecture):
    if architecture == "gemma4":
        return {f"gemma4.{key}": value for key, value in gemma_4_keys(config).items()}
    head_dim = getattr(config, "head_dim", None)
    rope = getattr(config, "rope_parameters", None) or {}
    full = rope.get("full_attention", rope)
    scaled = full.get("rope_type") in ("linear", "yarn")
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": inner,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": getattr(config, "num_key_value_heads", None),
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": getattr(config, "rms_norm_eps", None),
        "attention.layer_norm_epsilon": getattr(config, "layer_norm_epsilon", None),
        "rope.freq_base": full.get("rope_theta"),
        "rope.freq_base_swa": rope.get("sliding_attention", {}).get("rope_theta"),
        "rope.scaling.type": full["rope_type"] if scaled else None,
        "rope.scaling.factor": full["factor"] if scaled else None,
    }
    if full.get("rope_type") == "yarn":
        keys["rope.scaling.original_context_length"] = full["original_max_position_embeddings"]
        keys["rope.scaling.yarn_truncate"] = full.get("truncate") or None  # older files lack it
    if architecture in ("gemma3", "gpt-oss", "phi3"):
        keys["attention.sliding_window"] = config.sliding_window or 0
    keys |= {key: getattr(config, option, None) for key, option in _GRANITES.items()}
    keys |= {
        "expert_count": getattr(config, "num_local_experts", None),
        "expert_used_count": getattr(config, "num_experts_per_tok", None),
        "expert_shared_feed_forward_length": getattr(config, "shared_intermediate_size", None),
        "rope.scaling.yarn_log_multiplier": full.get("mscale_all_dim"),
        "attention.temperature_scale": full.get("llama_4_scaling_beta"),
    }
    keys |= hybrid_keys(config)
    if architecture == "phi3":
        original = keys["rope.scaling.original_context_length"] = (
            config.original_max_position_embeddings
        )
        width = config.hidden_size // config.num_attention_heads
        keys["rope.dimension_count"] = int(full["partial_rotary_factor"] * width)
        if "long_factor" in full:
            stretch = math.log(config.max_position_embeddings / original, original)
            keys["rope.scaling.attn_factor"] = math.sqrt(1 + stretch)
    return {f"{architecture}.{key}": value for key, value in keys.items()}


def hybrid_keys(config):
    kinds = getattr(config, "layer_types", None) or ()
    if "conv" in kinds:
        has_experts = config.model_type == "lfm2_moe"
        inner = config.intermediate_size
        if not has_experts:
            inner = 2 * inner // 3 + -(2 * inner // 3) % config.block_multiple_of
        return {
            "attention.head_count_kv": [config.num_key_value_heads * (k != "conv") for k in kinds],
            "attention.layer_norm_rms_epsilon": config.norm_eps,
            "feed_forward_length": inner,
            "shortconv.l_cache": config.conv_L_cache,
            "leading_dense_block_count": getattr(config, "num_dense_layers", None),
            "expert_count": getattr(config, "num_experts", None),
            "expert_gating_func": 2 if has_experts else None,
        }
    if "linear_attention" not in kinds:
        return {}
    return {
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "full_attention_interval": 4,
        "rope.dimension_count": config.head_dim // 4,
        "rope.dimension_sections": [11, 11, 10, 0],
        "expert_count": getattr(config, "num_experts", None),
    }


def gemma_4_keys(config):
    layers, ropes = list(config.per_layer_config), config.rope_parameters
    doubled = [config.use_double_wide_mlp and mode == "reuse" for mode in config.kv_sharing_modes]
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": [config.intermediate_size << wide for wide in doubled],
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        **{f"attention.{x}_length": layers[-1].head_dim for x in ("key", "value")},
        **{f"attention.{x}_length_swa": layers[0].head_dim for x in ("key", "value")},
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": [k == "sliding_attention" for k in config.layer_types],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "final_logit_softcapping": config.final_logit_softcapping,
        "rope.freq_base": ropes["full_attention"]["rope_theta"],
        "rope.freq_base_swa": ropes["sliding_attention"]["rope_theta"],
        "rope.dimension_count": layers[-1].head_dim,
        "rope.dimension_count_swa": layers[0].head_dim,
        "expert_count": config.num_experts,
        "expert_used_count": config.top_k_experts,
    }


def original_tensors(model):
    """Yields each tensor's name in a file, a view of the model's weight in the file's shape, and
    the index that puts that view in the file's order."""
    config = model.config
    architecture = _architecture(config)
    (number,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    saved = ((n, x) for n, x in model.named_buffers() if n.endswith(tuple(_OWN_NAMES)))
    for original, weight in (*model.named_parameters(), *saved):
        if own := [name for ending, name in _OWN_NAMES.items() if original.endswith(ending)]:
            name = f"blk.{original.split('.')[2]}.{own[0]}"
            yield name, weight, _value_head_order(config, name, weight)
            continue
        if parts := _parts_of_experts(config, original, weight):
            yield from ((name, part, np.arange(len(part))) for name, part in parts.items())
            continue
        original += ".weight" * original.endswith("sinks")
        name = names.get_name(original, try_suffixes=(".weight", ".bias"))
        weight = weight[:, 0] if "conv" in original and weight.ndim == 3 else weight
        if architecture == "gpt-oss":
            name = name.replace("ffn_norm", "post_attention_norm")
        if architecture == "gpt2" and name.startswith("blk.") and weight.ndim == 2:
            weight = weight.T
        order = _value_head_order(config, name, weight)
        if architecture in _PERMUTED and name.split(".")[-2] in ("attn_q", "attn_k"):
            order = (
                order.reshape(-1, 2, model.model.layers[0].self_attn.head_dim // 2)
                .swapaxes(1, 2)
                .ravel()
            )
        yield name, weight, order


def _value_head_order(config, name, weight):
    """Qwen3.5's files have the first value head of each key head, then the second, and so on."""
    part, order = name.split(".")[2:3], np.arange(len(weight))
    if not hasattr(config, "linear_num_key_heads") or part in ([], ["ssm_norm"]):
        return order

    def tiled(places):
        keys, values = config.linear_num_key_heads, config.linear_num_value_heads
        return places.reshape(keys, values // keys, -1).swapaxes(0, 1).ravel()

    if part == ["ssm_out"]:
        return slice(None), tiled(np.arange(weight.shape[1]))
    if part in (["attn_qkv"], ["ssm_conv1d"]):
        first = 2 * config.linear_num_key_heads * config.linear_key_head_dim
        return np.concatenate([order[:first], tiled(order[first:])])
    return tiled(order) if part[0].startswith(("ssm_", "attn_gate")) else order


def _parts_of_experts(config, original, weight):
    """Names a router, or the parts of experts or of Granite's MLP, whose gate and up are fused."""
    if found := re.search(r"(\d+)\.\w+\.(router|gate)\.(\w+)", original):
        return {f"blk.{found[1]}.ffn_gate_inp.{found[3]}": weight}
    if found := re.search(r"(\d+)\.experts\.(\w+)_proj", original):  # Gemma 4's stay merged
        return {f"blk.{found[1]}.ffn_{found[2]}_exps.weight": weight}
    if not (found := re.search(r"(\d+)\.(shared_mlp|\w+\.experts)\.", original)):
        return {}
    kind, shared = "bias" if original.endswith("bias") else "weight", "shared" in original
    ending = "_shexp" * bool(config.num_local_experts) if shared else "_exps"
    name = f"blk.{found[1]}.ffn_{{}}{ending}.{kind}"
    alternates = config.model_type == "gpt_oss"
    weight = weight.mT if alternates and kind == "weight" else weight
    if re.search("down|output", original):
        return {name.format("down"): weight}
    gate, up = (weight[:, ::2], weight[:, 1::2]) if alternates else weight.chunk(2, int(not shared))
    return {name.format("gate"): gate, name.format("up"): up}


def is_quantisable(name, weight):
    return (
        weight.ndim > 1
        and name.endswith("weight")
        and not re.search("ffn_gate_inp|conv1d|conv\\.conv", name)
    )


def gguf_contents(model, type_of=lambda name, inputs: "F32", seed=0):
    """Returns the keys and tensors of a transformers model's file. A matrix whose type is quantised
    gets random blocks, and the model's own weights become their values."""
    import torch

    config, random = model.config, np.random.default_rng(seed)
    architecture, tensors = _architecture(config), {}
    for name, weight, order in original_tensors(model):
        dtype = type_of(name, weight.shape[-1]) if is_quantisable(name, weight) else "F32"
        if dtype in ("F32", "F16", "BF16"):
            stored = gguf.quantize(weight.numpy()[order].copy(), GGMLQuantizationType[dtype])
        else:
            *outer, inputs = weight.shape
            stored = random_blocks(dtype, math.prod(outer), inputs, random).reshape(*outer, -1)
        weight[order] = torch.from_numpy(dequantised(stored, dtype))
        if architecture.startswith(("gemma3", "qwen35")) and re.search(
            "(?<!ssm_)norm.weight", name
        ):
            stored = stored + 1
        tensors[name] = -weight[order].exp().numpy() if name.endswith("ssm_a") else stored, dtype
    if architecture == "gemma4":
        pairs = config.per_layer_config[-1].head_dim // 2
        tensors["rope_freqs.weight"] = np.float32(
            [1] * (pairs // 4) + [1e30] * (pairs - pairs // 4)
        )
    if (rope := getattr(config, "rope_parameters", None) or {}).get("rope_type") == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
        tensors["rope_freqs.weight"] = np.float32(plain / model.model.rotary_emb.inv_freq.numpy())
    for length in ("short", "long") if "long_factor" in rope else ():
        tensors[f"rope_factors_{length}.weight"] = np.float32(rope[f"{length}_factor"])
    return {"general.architecture": architecture, **_keys(config, architecture)}, tensors


def save_gguf(path, model, type_of=lambda name, inputs: "F32", keys=None, **writing):
    """Saves a transformers model. `keys` adds to the metadata, such as a tokenizer."""
    own, tensors = gguf_contents(model, type_of)
    return write_gguf(path, own | (keys or {}), tensors, **writing)
