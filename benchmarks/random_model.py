"""Llama checkpoints of any size, with random weights, and jury members for real ones."""

import json
import math
import os
import shutil
import zlib

import numpy as np
import safetensors.numpy

from forerun.formats.hub import locate

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
LLAMA_3_1B = LLAMA_3_8B | {"hidden_size": 2048, "intermediate_size": 8192}
LLAMA_3_1B |= {"num_hidden_layers": 16, "tie_word_embeddings": True}
SMOLLM2_1_7B = LLAMA_3_1B | {"vocab_size": 49152, "num_hidden_layers": 24}
SMOLLM2_1_7B |= {"num_key_value_heads": 32}
SMOLLM2_135M = SMOLLM2_1_7B | {"hidden_size": 576, "intermediate_size": 1536}
SMOLLM2_135M |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
TINY = {"vocab_size": 600, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}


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
    values = np.random.default_rng(0).normal(0, 0.02, min(size, 30_000_001)).astype(np.float32)
    noise = (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()
    with (folder / "model.safetensors").open("wb") as file:
        text = json.dumps(header).encode()
        file.write(len(text).to_bytes(8, "little") + text)
        for written in range(0, size, len(noise)):
            file.write(noise[: size - written])
    fixed = {"model_type": "llama", "dtype": "bfloat16", "max_position_embeddings": 8192}
    (folder / "config.json").write_text(json.dumps(config | fixed))
    return folder


def _config(model):
    return json.loads((locate(model).folder / "config.json").read_text())


def sizes_of(model):
    config = _config(model)
    return {key: config[key] for key in (*LLAMA_3_8B, "tie_word_embeddings")}


def name_for(config):
    return f"random-{zlib.crc32(str(config).encode()):08x}"


def useless_draft(settings):
    """Writes a model with the draft model's shape, whose draft tokens are almost never accepted."""
    config = sizes_of(settings.draft_model)
    return str(write(settings.work_file(name_for(config)), config))


def adapters(settings, count):
    """Writes LoRA adapters for the last three MLPs, small enough to leave the text sensible."""
    config, folders = (
        _config(settings.model),
        [settings.work_file(f"juror-{n}") for n in range(count)],
    )
    lora = {
        "peft_type": "LORA",
        "r": 8,
        "lora_alpha": 16,
        "base_model_name_or_path": settings.model,
    }
    for seed, folder in enumerate(folders):
        random, tensors = np.random.default_rng(seed), {}
        for name, shape in shapes(config):
            if ".mlp." in name and int(name.split(".")[2]) >= config["num_hidden_layers"] - 3:
                for part, size in (("A", (8, shape[1])), ("B", (shape[0], 8))):
                    values = random.normal(0, 0.04, size).astype(np.float32)
                    tensors[f"base_model.model.{name}.lora_{part}.weight"] = values
        folder.mkdir(exist_ok=True)
        safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(lora))
    return folders


def hydra(settings, count):
    """Writes whole models with noise in their last three layers, small enough to leave the text
    sensible. Returns their folders, and the bytes of those layers in each."""
    import safetensors.torch
    import torch

    checkpoint, first = locate(settings.model), _config(settings.model)["num_hidden_layers"] - 3
    trunk = {}
    for path in checkpoint.weight_files():
        trunk |= safetensors.torch.load_file(path)
    layers = tuple(f"model.layers.{index}." for index in range(first, first + 3))
    head = {name: trunk.pop(name) for name in list(trunk) if name.startswith(layers)}
    shards = dict.fromkeys(trunk, "trunk.safetensors") | dict.fromkeys(head, "head.safetensors")
    folders = [settings.work_file(f"hydra-{n}") for n in range(count)]
    for seed, folder in enumerate(folders):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(checkpoint.folder, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        torch.manual_seed(seed)
        own = {n: (t * (1 + 0.1 * torch.randn(t.shape))).to(t.dtype) for n, t in head.items()}
        safetensors.torch.save_file(own, folder / "head.safetensors")
        if seed:  # the link only saves disk space, since Forerun compares the values
            os.link(folders[0] / "trunk.safetensors", folder / "trunk.safetensors")
        else:
            safetensors.torch.save_file(trunk, folder / "trunk.safetensors")
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return folders, sum(tensor.nbytes for tensor in head.values())
