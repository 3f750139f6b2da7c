"""Files made by llama.cpp's own converter and quantiser match transformers and llama.cpp itself."""

import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import tiny_families
import torch
from dflash_drafters import DFlash
from gguf_files import dequantised, gguf_contents, is_quantisable, original_tensors
from llama_cpp_source import llama_cpp_source
from own_drafters import (
    assistant_for,
    assistant_gguf_contents,
    check,
    loaded,
    mtp_for,
    mtp_gguf_contents,
    record_draft_logits,
    save_with_mtp,
)
from support import ROOT, eager, logits_of, random_ids, typical_error
from tiny_gguf_models import FAMILIES, LLAMA_3, wide_model
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import TokenizersBackend

from forerun.api.loading import load_target

pytestmark = pytest.mark.slow
IDS = random_ids(40)
CASES = {family: (family, 256, {}) for family in FAMILIES}
CASES["narrow llama 3"] = "llama", 192, {"rope_parameters": LLAMA_3, "tie_word_embeddings": True}
CASES |= {family: (family, 256, {}) for family in tiny_families.FAMILIES}
# llama.cpp ignores Phi's window, always truncates YaRN's range, and has a context of 512.
CASES["gpt-oss"] = "gpt-oss", 256, {"rope_parameters": tiny_families.YARN | {"truncate": True}}
CASES["phi 3"] = "phi 3", 256, {"sliding_window": None}
CASES["phi 4 mini"] = "phi 4 mini", 256, tiny_families.long_rope(24, 0.75, original=32)
# The converter knows only published tokenizers, whose large vocabularies would take minutes.
CONVERT = """
import os, runpy, sys
source, *files = sys.argv[1:]
sys.path[:0] = source, f"{source}/gguf-py"
import conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
from conversion.phi import Phi3MiniModel
from conversion.gemma import Gemma4Model
from conversion.qwen import Qwen3_5TextModel
for kind in (Phi3MiniModel, Gemma4Model):
    kind.set_vocab = kind._set_vocab_gpt2
merges = Qwen3_5TextModel._SHARED_INPUT_MERGES  # which older builds of llama.cpp cannot read
for file in files:
    Qwen3_5TextModel._SHARED_INPUT_MERGES = merges if "merged" in file else ()
    sys.argv[1:] = os.path.dirname(file), "--outtype=f32", "--outfile", file
    if os.path.isdir(target := f"{os.path.dirname(file)}/../target"):
        sys.argv += "--target-model-dir", target
    runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
"""


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]


def with_weights_of(model, path):
    """Gives a model the file's dequantised matrices, and returns the types that the file has."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, weight, order in original_tensors(model):
        if is_quantisable(name, weight):
            weight[order] = torch.from_numpy(
                dequantised(stored[name].data, stored[name].tensor_type.name)
            )
    return {tensor.tensor_type.name for tensor in stored.values()}


def small_tokenizer():
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator(["the same text, sooner"] * 2, special_tokens=["<|endoftext|>"])
    return TokenizersBackend(tokenizer_object=Tokenizer.from_str(backend.to_str()))


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Returns each case's model and its F32 file."""
    if not shutil.which("llama-quantize"):
        pytest.fail("install llama-quantize: conda-forge has it in llama.cpp")
    tokenizer, models = small_tokenizer(), {}
    for name, (family, width, settings) in (CASES | {"merged": CASES["qwen3.5"]}).items():
        model = wide_model(family, width, vocab_size=len(tokenizer), n_ctx=512, **settings)
        for part in (model, tokenizer):
            part.save_pretrained(folder := tmp_path_factory.getbasetemp() / f"converted {name}")
        if model.config.model_type.startswith("qwen3_5"):
            save_with_mtp(folder, model, mtp_for(model))
        if model.config.model_type == "granitemoehybrid":  # as the published configs spell it
            config = json.loads((folder / "config.json").read_text())
            (folder / "config.json").write_text(
                json.dumps(config | {"layer_types": ["attention"] * 2})
            )
        models[name] = model, folder / "F32.gguf"
    sizes = {"head_dim": 64, "global_head_dim": 128}
    assistant = assistant_for(models["gemma 4 small"][0], **sizes)
    for part in (assistant, tokenizer):
        part.save_pretrained(folder := tmp_path_factory.getbasetemp() / "converted assistant")
    models["assistant"] = assistant, folder / "F32.gguf"
    run(sys.executable, "-c", CONVERT, llama_cpp_source(), *(path for _, path in models.values()))
    return models


def contents_of(case, model):
    if case.startswith("qwen3.5"):
        return mtp_gguf_contents(model, mtp_for(model))
    return assistant_gguf_contents(model) if case == "assistant" else gguf_contents(model)


@pytest.mark.parametrize("case", [*tiny_families.FAMILIES, "assistant"])
def test_the_other_tests_files_are_laid_out_as_the_converters(converted, case):
    reference, path = converted[case]
    (keys, tensors), theirs = contents_of(case, reference), gguf.GGUFReader(path)
    assert {tensor.name for tensor in theirs.tensors} == tensors.keys()
    for tensor in theirs.tensors:
        ours = tensors[tensor.name]
        ours = ours[0] if isinstance(ours, tuple) else ours
        assert np.array_equal(tensor.data.squeeze(), ours.squeeze()), tensor.name
    for key, value in keys.items():
        if value is not None and not key.endswith(("key_length", "value_length")):
            # A value that is the same in all layers may stand once, or once for each.
            found, wanted = np.broadcast_arrays(theirs.fields[key].contents(), value)
            assert found.tolist() == pytest.approx(wanted.tolist()), key


def test_converted_dflash_drafters_match_transformers(tmp_path, monkeypatch):
    mixed = [tiny_families.SLIDING, tiny_families.FULL]
    scaled = {"output_multiplier": 0.5, "final_logit_softcapping": 2.0, "causal": False}
    cases = {"qwen3.5": {"kinds": mixed}, "gemma 4 small": {"kinds": mixed, **scaled}}
    tokenizer, drafters = small_tokenizer(), {}
    for family, settings in cases.items():
        target = wide_model(family, 256, vocab_size=len(tokenizer))
        for part in (target, tokenizer):
            part.save_pretrained(tmp_path / family / "target")
        own = DFlash.of(target, **settings)
        drafters[own.save(tmp_path / family / "dflash") / "F32.gguf"] = own
    run(sys.executable, "-c", CONVERT, llama_cpp_source(), *drafters)
    rows = record_draft_logits(monkeypatch)
    for path, own in drafters.items():
        eager(*loaded(path.parents[1] / "target", path), chain=5).generate(IDS, max_tokens=8)
        check(rows, own.logits, count=4)


def test_qwens_merged_projections_give_the_same_bits(converted):
    paths = [converted[case][1] for case in ("merged", "qwen3.5")]
    assert "blk.0.ssm_beta_alpha.weight" in {t.name for t in gguf.GGUFReader(paths[0]).tensors}
    assert len({logits_of(load_target(path).model, IDS).tobytes() for path in paths}) == 1


@pytest.mark.parametrize("case", CASES)
def test_logits_match_llama_cpps(converted, case, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import libllama

    library, path = libllama.library_of(Path(shutil.which("llama-quantize"))), converted[case][1]
    (expected,) = libllama.logits(library, path, [IDS], threads=1)
    found = logits_of(load_target(path, context_length=512).model, IDS)
    assert typical_error(found, expected) < 0.01  # its KV cache is f16


@pytest.mark.parametrize("case", CASES)
def test_real_mixes_match_transformers(converted, case, tmp_path):
    (reference, plain), width = copy.deepcopy(converted[case]), CASES[case][1]

    def check(path):
        expected = reference(torch.tensor([IDS])).logits[0].numpy()
        widened, kept = (
            load_target(path, weights, context_length=512).model for weights in ("f32", "stored")
        )
        np.testing.assert_allclose(logits_of(widened, IDS), expected, atol=2e-3, rtol=0)
        found = logits_of(kept, IDS)
        error = (
            typical_error(found, expected)
            if kept.sparsity
            else (found - expected).std() / expected.std()
        )
        assert error < 0.15

    check(plain)
    types = set()
    for mix in ("Q4_K_M", "Q3_K_M", "IQ4_XS"):
        run("llama-quantize", plain, path := tmp_path / f"{mix}.gguf", mix)
        types |= with_weights_of(reference, path)
        check(path)
    assert types >= ({"Q4_K", "Q6_K", "Q3_K", "IQ4_XS"} if width == 256 else {"Q5_0", "IQ4_NL"})
