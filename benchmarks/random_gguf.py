"""GGUF files of any size, with random blocks in the types of Q4_K_M."""

import math
import re
import string
from itertools import count, islice, product
from pathlib import Path

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from benchmarks.settings import from_tests
from forerun.formats.config import Config
from forerun.models.config import ModelConfig
from forerun.models.decoder import decoder_graph
from forerun.models.describe import describe
from forerun.models.families import FAMILIES
from forerun.models.own_drafter_graphs import MTP_LAYER, mtp_graph

GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_local_experts": 32,
}
# Qwen3-30B-A3B with half of its layers, so that a peer can map the file and repack it in 24 GB.
QWEN3_MOE_15B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "head_dim": 128,
}
QWEN_35_4B = {
    "model_type": "qwen3_5_text",
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "tie_word_embeddings": True,
}
GEMMA_4_E4B = {
    "model_type": "gemma4_text",
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_hidden_layers": 42,
    "num_key_value_heads": 2,
    "num_kv_shared_layers": 18,
    "final_logit_softcapping": 30.0,
}

# Tensors that the gguf package does not find by our names for them.
_NAMES = {
    "decay_rate": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
}
_MTP_NAMES = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
_MTP_NAMES |= {"norm": "shared_head_norm"}
_FALLBACKS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}  # for rows that are no multiple of 256
_TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
# The vocabulary starts with this many ASCII characters, so greedy replies have no others. Some
# builds of llama-server fail on a reply that is not UTF-8.
_DISTINCT_ROWS = 94


def write(path: Path, sizes: dict) -> Path:
    """Writes a Llama, unless `sizes` has another model_type. A file that is there is kept."""
    if path.exists():
        return path
    config = describe(Config(path.name, sizes := {"model_type": "llama"} | sizes))
    architecture, random = FAMILIES[sizes["model_type"]].gguf, np.random.default_rng(0)
    writer = gguf.GGUFWriter(partial := path.with_suffix(".partial"), architecture)
    _add_sizes(writer, config, sizes["intermediate_size"])
    _add_tokenizer(writer, config.vocab_size)
    random_blocks, experts = from_tests("gguf_files.py", "random_blocks"), config.layers[0].experts
    tiles = []
    for name, shape in _shapes(config, architecture).items():
        shape = (experts.count, shape[0] // experts.count) if "exps.bias" in name else shape
        kind, tile = "F32", np.full(shape[-1], name.endswith("weight"), np.float32)
        if name.endswith(("ssm_a", "rope_freqs.weight")):
            tile = np.full(shape, -0.1 if "ssm" in name else 1, np.float32)
        elif "ffn_gate_inp.weight" in name or "conv1d" in name:
            tile = random.normal(0, 0.02 if experts else 1, shape).astype(np.float32)
        elif "per_layer_model_proj" in name:  # which llama-quantize leaves in 16 bits
            kind, tile = "F16", random.normal(0, 0.02, shape).astype(np.float16)
        elif shape[1:] and name.endswith("weight"):
            # With small embeddings, all rows would soon be alike, and choose the same experts.
            kind, size = (
                _type_of(name, shape[-1], config),
                8 if experts and "embd" in name else 0.02,
            )
            tile = random_blocks(kind, _DISTINCT_ROWS, shape[-1], random, size)
        tiles.append((tile, stored := (*shape[:-1], tile.shape[-1])))
        size = math.prod(stored) * tile.itemsize
        writer.add_tensor_info(name, stored, tile.dtype, size, gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tile, stored in tiles:  # one tensor is in memory at a time
        writer.write_tensor_data(np.resize(tile, stored))
    writer.close()
    return partial.rename(path)


def _shapes(config: ModelConfig, architecture: str) -> dict[str, tuple[int, ...]]:
    """Returns the file's tensors. A hybrid gets an MTP layer."""
    (number,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    last = len(config.layers)
    names, shapes = gguf.get_tensor_name_map(number, last + 1), {}
    mtp = mtp_graph(config, config).tensor_shapes() if config.is_hybrid else {}
    for original, shape in (decoder_graph(config).tensor_shapes() | mtp).items():
        original = original.replace(MTP_LAYER, config.names.layer.format(last))
        *path, module, _ = original.split(".")
        if path == ["mtp"]:
            name = f"blk.{last}.nextn.{_MTP_NAMES[module]}.weight"
        elif module in _NAMES:
            name = f"blk.{path[2]}.{_NAMES[module]}"
        else:
            original += ".weight" * original.endswith("sinks")
            name = names.get_name(original, (".weight", ".bias"))
        name = name.replace("ffn_norm", "post_attention_norm") if config.names.sinks else name
        shapes[name] = (shape[0] // 4, 4) if module == "conv1d" else shape
    if config.names.layer_scale:
        shapes["rope_freqs.weight"] = (config.layers[-1].mixer.cache.head_dim // 2,)
    return shapes


def _add_sizes(writer: gguf.GGUFWriter, config: ModelConfig, intermediate_size: int) -> None:
    attention, experts = config.layers[-1].mixer, config.layers[0].experts
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_block_count(len(config.layers) + config.is_hybrid)
    writer.add_context_length(32768)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(intermediate_size)
    writer.add_head_count(attention.heads)
    writer.add_head_count_kv(attention.cache.kv_heads)
    writer.add_key_length(attention.cache.head_dim)
    writer.add_value_length(attention.cache.head_dim)
    writer.add_layer_norm_rms_eps(1e-5)
    first = config.layers[0].mixer
    if config.is_hybrid:
        writer.add_nextn_predict_layers(1)
        writer.add_ssm_conv_kernel(first.taps)
        writer.add_ssm_state_size(first.key_dim)
        writer.add_ssm_group_count(first.key_heads)
        writer.add_ssm_time_step_rank(first.value_heads)
        writer.add_ssm_inner_size(first.value_heads * first.value_dim)
        writer.add_rope_dimension_count(attention.cache.head_dim // 4)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
    elif first.cache.window:
        writer.add_sliding_window(first.cache.window)
    if config.names.layer_scale:
        mixers = config.attention.values()
        writer.add_sliding_window_pattern([bool(own.cache.window) for own in mixers])
        writer.add_shared_kv_layers(sum(own.shared for own in mixers))
        writer.add_key_length_swa(first.cache.head_dim)
        writer.add_value_length_swa(first.cache.head_dim)
        writer.add_rope_dimension_count(attention.cache.head_dim)
        writer.add_rope_dimension_count_swa(first.cache.head_dim)
        writer.add_embedding_length_per_layer_input(config.per_layer_size)
        writer.add_final_logit_softcapping(config.logit_cap)
    if experts:
        writer.add_expert_count(experts.count)
        writer.add_expert_used_count(experts.chosen)
        writer.add_expert_feed_forward_length(experts.mlp.intermediate_size)


def _type_of(name: str, inputs: int, config: ModelConfig) -> str:
    if config.names.sinks and "_exps" in name:  # gpt-oss's experts stay as they were published
        return "MXFP4"
    head = "token_embd.weight" if config.tied else "output.weight"
    finer = re.search("attn_v|attn_qkv|ffn_down", name) and int(name.split(".")[1]) % 2 == 0
    kind = "Q6_K" if finer or name in (head, "per_layer_token_embd.weight") else "Q4_K"
    return _FALLBACKS[kind] if inputs % 256 else kind


def _add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    """Byte-level BPE. As in Llama 3's, a large vocabulary has about two merges for each token."""
    spellings = (letters for n in count(2) for letters in product(string.ascii_letters, repeat=n))
    words = ["".join(letters) for letters in islice(spellings, size - 257)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list([*sorted(ByteLevel.alphabet()), *words, "<|eot_id|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * (size - 1) + [gguf.TokenType.CONTROL])
    writer.add_token_merges([f"{w[:at]} {w[at:]}" for w in words for at in range(1, len(w))])
    writer.add_bos_token_id(size - 1)
    writer.add_eos_token_id(size - 1)
    writer.add_chat_template(_TEMPLATE)
