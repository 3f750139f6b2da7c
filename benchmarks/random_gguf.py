"""Llama GGUF files of any size, with random blocks in the types of Q4_K_M."""

import string
from itertools import count, islice, product
from pathlib import Path

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from benchmarks.random_model import shapes
from benchmarks.settings import from_tests

_FALLBACKS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}  # for rows that are no multiple of 256
_TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
# The vocabulary starts with this many ASCII characters, so greedy replies have no others. Some
# builds of llama-server fail on a reply that is not UTF-8.
_DISTINCT_ROWS = 94


def write(path: Path, config: dict) -> Path:
    """Holds one tensor in memory at a time. A file that is already there is kept."""
    if path.exists():
        return path
    layers, random = config["num_hidden_layers"], np.random.default_rng(0)
    writer = gguf.GGUFWriter(partial := path.with_suffix(".partial"), "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_block_count(layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(1e-5)
    _add_tokenizer(writer, config["vocab_size"])
    names, tiles = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers), []
    random_blocks = from_tests("gguf_files.py", "random_blocks")
    for original, shape in shapes(config):
        name, kind, tile = names.get_name(original), "F32", np.ones(1, np.float32)
        if len(shape) == 2:
            kind = _type_of(name, shape[1], config)
            tile = random_blocks(kind, _DISTINCT_ROWS, shape[1], random, 0.02)
        tiles.append((tile, stored := (shape[0], *tile.shape[1:])))
        size, raw_dtype = shape[0] * tile[0].nbytes, gguf.GGMLQuantizationType[kind]
        writer.add_tensor_info(f"{name}.weight", stored, tile.dtype, size, raw_dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tile, stored in tiles:
        writer.write_tensor_data(np.resize(tile, stored))
    writer.close()
    return partial.rename(path)


def _type_of(name: str, inputs: int, config: dict) -> str:
    head = "token_embd" if config.get("tie_word_embeddings") else "output"
    finer = name.endswith(("attn_v", "ffn_down")) and int(name.split(".")[1]) % 2 == 0
    kind = "Q6_K" if finer or name == head else "Q4_K"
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
