"""Every kernel compiles for each supported GPU at real shapes. That needs no GPU."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from support import slow

SHARED_BYTES = 99 << 10  # for a program, on sm_89 and sm_120


def shape(family, vocabulary, hidden, inner, heads, kv_heads, **others):
    keys = "vocab_size", "hidden_size", "intermediate_size", "num_attention_heads"
    sizes = dict(zip(keys, (vocabulary, hidden, inner, heads), strict=True))
    others = {"num_hidden_layers": 1, "max_position_embeddings": 8192} | others
    return {"model_type": family, "num_key_value_heads": kv_heads} | sizes | others


GEMMA = {"head_dim": 256, "sliding_window": 1024, "query_pre_attn_scalar": 256}
SHAPES = {
    "Llama-3-8B": shape("llama", 128256, 4096, 14336, 32, 8),
    "SmolLM2-1.7B": shape("llama", 49152, 2048, 8192, 32, 32),
    "SmolLM2-135M": shape("llama", 49152, 576, 1536, 9, 3),
    "Qwen2.5-7B": shape("qwen2", 152064, 3584, 18944, 28, 4),
    "Gemma-3-4B": shape("gemma3_text", 262208, 2560, 10240, 8, 4, **GEMMA),
    "GPT-2": {"model_type": "gpt2", "vocab_size": 50257, "n_embd": 768, "n_head": 12, "n_layer": 1}
    | {"n_positions": 1024},
}
CASES = [
    *(("bf16", name) for name in ("Llama-3-8B", "SmolLM2-1.7B", "SmolLM2-135M", "Gemma-3-4B")),
    ("f16", "Qwen2.5-7B"),
    ("f32", "Llama-3-8B"),
    ("f32", "GPT-2"),
]


@pytest.mark.parametrize(
    ("capability", "weights", "name"),
    [
        case if case == (90, *CASES[0]) else slow(*case)
        for case in ((capability, *rest) for capability in (80, 89, 90, 120) for rest in CASES)
    ],
)
def test_no_spills_and_one_matrix_instruction_for_all_buckets(capability, weights, name):
    script, config = Path(__file__).with_name("compile_kernels.py"), json.dumps(SHAPES[name])
    done = subprocess.run(
        [sys.executable, script, str(capability), weights, config],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    instructions = defaultdict(set)
    for kernel in map(json.loads, done.stdout.splitlines()):
        assert (kernel["spilled"], kernel["shared"] <= SHARED_BYTES) == (0, True), kernel
        if kernel["name"] in ("matmul", "attend_far"):
            assert kernel["instructions"], kernel
            assert not kernel["narrow_loads"], kernel
        instructions[kernel["name"], kernel["launch"]].add(tuple(kernel["instructions"]))
    kernels = {"embed", "norm", "matmul", "rotate_and_cache", "attend_far", "attend_near"}
    assert kernels <= {own for own, _ in instructions}
    assert all(len(each) == 1 for each in instructions.values()), instructions
