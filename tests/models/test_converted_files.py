"""Files made by llama.cpp's own converter and quantiser match transformers, for every family."""

import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from gguf_files import dequantised, original_tensors
from llama_cpp_source import llama_cpp_source
from support import SMOL, logits_of, random_ids
from tiny_gguf_models import FAMILIES, LLAMA_3, wide_model
from transformers import AutoTokenizer

from forerun.api.loading import load_target

pytestmark = pytest.mark.slow
IDS = random_ids(40)


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]


def with_weights_of(model, path):
    """Gives a model the file's dequantised matrices, and returns the types that the file has."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, weight, order in original_tensors(model):
        if weight.ndim == 2:
            weight[order] = torch.from_numpy(
                dequantised(stored[name].data, stored[name].tensor_type.name)
            )
    return {tensor.tensor_type.name for tensor in stored.values()}


@pytest.mark.parametrize(
    ("family", "width", "settings"),
    [
        *((family, 256, {}) for family in FAMILIES),
        ("llama", 192, {"rope_parameters": LLAMA_3, "tie_word_embeddings": True}),
    ],
)
def test_real_mixes_match_transformers(family, width, settings, tmp_path):
    if not shutil.which("llama-quantize"):
        pytest.fail("install llama-quantize: conda-forge has it in llama.cpp")
    tokenizer = AutoTokenizer.from_pretrained(
        SMOL
    )  # the converter refuses one that it does not know
    sizes = {"vocab_size": len(tokenizer), "n_ctx": 512} | settings
    reference = wide_model(family, width, **sizes)
    for part in (reference, tokenizer):
        part.save_pretrained(tmp_path)
    converter, plain = llama_cpp_source() / "convert_hf_to_gguf.py", tmp_path / "F32.gguf"
    run(sys.executable, converter, tmp_path, "--outtype=f32", "--outfile", plain)

    def check(path):
        expected = reference(torch.tensor([IDS])).logits[0].numpy()
        widened, kept = (load_target(path, weights).model for weights in ("f32", "stored"))
        np.testing.assert_allclose(logits_of(widened, IDS), expected, atol=2e-3, rtol=0)
        assert (logits_of(kept, IDS) - expected).std() < 0.15 * expected.std()

    check(plain)
    types = set()
    for mix in ("Q4_K_M", "Q3_K_M", "IQ4_XS"):
        run("llama-quantize", plain, path := tmp_path / f"{mix}.gguf", mix)
        types |= with_weights_of(reference, path)
        check(path)
    assert types >= ({"Q4_K", "Q6_K", "Q3_K", "IQ4_XS"} if width == 256 else {"Q5_0", "IQ4_NL"})
