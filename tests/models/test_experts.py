"""Mixtures of experts: their stored forms, adapters and cache type."""

import numpy as np
import peft
import pytest
from references import IDS, expected_logits
from safetensors.torch import load_file, save_file
from support import (
    logits_of,
    save_adapter,
    save_tiny,
    tiny_model,
)
from tiny_families import FAMILIES, QWEN3_MOE
from transformers import (
    AutoModelForCausalLM,
)

import forerun
from forerun.api.loading import load_target
from forerun.backends.native.program import NativeProgram


@pytest.mark.parametrize("variant", ["granite moe", "granite 4 experts", "qwen3 moe", "gpt-oss"])
def test_experts_are_read_in_each_form_that_transformers_has(variant, tmp_path, caplog):
    reference = tiny_model(FAMILIES[variant][0], **FAMILIES[variant][1])
    reference.save_pretrained(tmp_path / "published")
    reference.save_pretrained(tmp_path / "module's", save_original_format=False)
    sources = tmp_path / "published", tmp_path / "module's", reference
    found = {logits_of(load_target(at, backend="native").model, IDS).tobytes() for at in sources}
    assert len(found) == 1
    assert "does not use" not in caplog.text


def test_an_adapter_may_change_attention_beside_experts_but_no_expert(tmp_path):
    base = save_tiny(tmp_path / "base", "qwen3_moe", **QWEN3_MOE)
    save_adapter(tmp_path, base, target_modules=["q_proj"], layers_to_transform=None)
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path)
    found = logits_of(load_target(tmp_path).model, IDS)
    np.testing.assert_allclose(found, expected_logits(adapted), atol=1e-4, rtol=0)
    assert load_target(base, jurors=[tmp_path]).model.sparsity.chosen == 3 / 7
    tensors = load_file(file := tmp_path / "adapter_model.safetensors")
    save_file({n.replace("self_attn.q", "mlp.experts.0.up"): t for n, t in tensors.items()}, file)
    with pytest.raises(forerun.ForerunError, match="LoRA on the expert"):
        load_target(tmp_path)


def test_a_row_that_rounding_sends_to_another_expert_costs_no_f32_cache(tmp_path, monkeypatch):
    folder, run = save_tiny(tmp_path, "qwen3_moe", **QWEN3_MOE), NativeProgram.run

    def bytes_per_token(strays):
        def straying(program, batch):
            outputs = run(program, batch)
            if next(iter(batch[0].sequence.tables)).page_bytes == half_page:
                outputs[0].logits[strays] *= -1
            return outputs

        monkeypatch.setattr(NativeProgram, "run", straying)
        return load_target(folder, "bf16").model.bytes_per_token

    half_page = load_target(folder, "bf16", cache_type="f16").model.pools[0].page_bytes
    assert bytes_per_token([]) == bytes_per_token([0, -1]) == bytes_per_token(slice(None)) / 2
