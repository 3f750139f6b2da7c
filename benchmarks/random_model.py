"""Llama checkpoints of any size, and adapters for them, with random weights."""

import json
import math

import numpy as np
import safetensors.numpy

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}

SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


def shapes(config):
    width, inner = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "input_layernorm": [width],
        "post_attention_layernorm": [width],
        "self_attn.q_proj": [width, width],
        "self_attn.k_proj": [keys, width],
        "self_attn.v_proj": [keys, width],
        "self_attn.o_proj": [width, width],
        "mlp.gate_proj": [inner, width],
        "mlp.up_proj": [inner, width],
        "mlp.down_proj": [width, inner],
    }
    yield "model.embed_tokens", [config["vocab_size"], width]
    for index in range(config["num_hidden_layers"]):
        yield from ((f"model.layers.{index}.{name}", shape) for name, shape in layer.items())
    yield "model.norm", [width]
    if not config.get("tie_word_embeddings"):
        yield "lm_head", [config["vocab_size"], width]


def write(folder, config):
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    header, size = {}, 0
    for name, shape in shapes(config):
        span = [size, size := size + 2 * math.prod(shape)]
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": span}
    values = np.random.default_rng(0).normal(0, 0.02, 30_000_001).astype(np.float32)
    noise = (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()
    with (folder / "model.safetensors").open("wb") as file:
        text = json.dumps(header).encode()
        file.write(len(text).to_bytes(8, "little") + text)
        for written in range(0, size, len(noise)):
            file.write(noise[: size - written])
    fixed = {"model_type": "llama", "dtype": "bfloat16", "max_position_embeddings": 8192}
    (folder / "config.json").write_text(json.dumps(config | fixed))
    return folder


def write_adapter(folder, base, config, seed):
    """Rank 8 on the MLPs of the last three layers, and small enough to leave the text sensible."""
    random, tensors = np.random.default_rng(seed), {}
    for name, shape in shapes(config):
        if ".mlp." in name and int(name.split(".")[2]) >= config["num_hidden_layers"] - 3:
            for part, size in (("A", (8, shape[1])), ("B", (shape[0], 8))):
                values = random.normal(0, 0.04, size).astype(np.float32)
                tensors[f"base_model.model.{name}.lora_{part}.weight"] = values
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "base_model_name_or_path": base}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder
