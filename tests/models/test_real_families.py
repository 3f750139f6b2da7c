"""Real checkpoints match transformers and hold a chat, also as Q4_K_M from llama.cpp's tools."""

import gc
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from llama_cpp_source import llama_cpp_source
from support import ROOT, logits_of, slow
from transformers import AutoModelForCausalLM, AutoTokenizer

import forerun
from forerun.api.loading import load_target

GRANITE, SMOLLM3 = "ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM3-3B"
MODELS = [GRANITE, "ibm-granite/granite-3.1-1b-a400m-instruct", SMOLLM3]
CHATS = [
    [{"role": "user", "content": "Explain why the sky is blue, in café French or 日本語."}],
    [
        {"role": "system", "content": "You write Python."},
        {"role": "user", "content": "def area(r):\n\treturn 3.14159 * r**2  # 12345?"},
        {"role": "assistant", "content": "That is a circle's area."},
        {"role": "user", "content": "And a sphere's?"},
    ],
]


def assert_holds_a_chat(llm):
    chat, options = [], {"temperature": 0, "max_tokens": 300, "think": False}
    for question, answer in (
        ("What is the capital of France?", "Paris"),
        ("And of Italy?", "Rome"),
    ):
        chat.append({"role": "user", "content": question})
        reply = llm.generate(chat, **options)
        assert (answer in reply.text, "<" in reply.text, reply.finish_reason) == (
            True,
            False,
            "stop",
        )
        assert reply.token_ids == llm.generate(chat, max_draft_tokens=0, **options).token_ids
        chat.append({"role": "assistant", "content": reply.text})


@pytest.mark.parametrize("name", [GRANITE, *map(slow, MODELS[1:])])
def test_a_checkpoint_matches_transformers_and_holds_a_chat(name):
    tokenizer, llm = AutoTokenizer.from_pretrained(name), forerun.load(name)
    assert "native" in llm.description
    texts = [
        tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, enable_thinking=False
        ).input_ids
        for chat in CHATS
    ]
    assert [llm.encode(chat, think=False) for chat in CHATS] == texts
    assert_holds_a_chat(llm)
    del llm
    gc.collect()  # in f32, the largest fits in memory only alone
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(
        False
    )
    expected = [reference(torch.tensor([ids])).logits[0].numpy() for ids in texts]
    del reference
    gc.collect()
    model = load_target(name, "f32").model
    for ids, own in zip(texts, expected, strict=True):
        np.testing.assert_allclose(logits_of(model, ids), own, atol=5e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_q4_k_m_stays_near_its_checkpoint_and_holds_a_chat(name, tmp_path, monkeypatch):
    folder = snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.jinja", "*.txt"])
    whole, path = tmp_path / "BF16.gguf", tmp_path / "Q4_K_M.gguf"
    convert = sys.executable, llama_cpp_source() / "convert_hf_to_gguf.py", folder, "--outtype=bf16"
    for command in ([*convert, "--outfile", whole], ["llama-quantize", whole, path, "Q4_K_M"]):
        subprocess.run(command, check=True, capture_output=True)
    original = load_target(name)
    texts = [original.with_draft("none").encode(chat, think=False) for chat in CHATS]
    expected = np.concatenate([logits_of(original.model, ids) for ids in texts])
    del original
    errors = {}
    for file in (whole, path):
        loaded = load_target(file)
        errors[file] = (
            np.concatenate([logits_of(loaded.model, ids) for ids in texts]) - expected
        ).std()
    assert errors[whole] < 0.01 * expected.std()
    # How much Q4_K_M loses depends on the model, so the measure is llama.cpp on the same file.
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import libllama

    library = libllama.library_of(Path(shutil.which("llama-quantize")))
    theirs = np.concatenate(libllama.logits(library, path, texts, threads=2))
    assert errors[path] < 1.1 * (theirs - expected).std()
    for file in (whole, path):
        file.unlink()
    llm = loaded.with_draft("auto")
    assert [llm.encode(chat, think=False) for chat in CHATS] == texts
    assert_holds_a_chat(llm)


@pytest.mark.slow
def test_smollm3_thinks_unless_it_is_told_not_to():
    llm = forerun.load(SMOLLM3, weights="int8", draft="none")
    usual, off = (llm.generate("Hi!", temperature=0, max_tokens=4, think=t) for t in (None, False))
    assert usual.text.startswith("<think>")
    assert "think>" not in off.text
