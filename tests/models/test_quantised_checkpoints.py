"""FP8 and MXFP4 checkpoints give the logits of their dequantised weights."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import logits_of, random_ids, tiny_model, typical_error
from tiny_families import GPT_OSS, MINISTRAL, QWEN3_MOE
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import forerun
from forerun.api.loading import load_target
from forerun.backends.native.weights import weight_bytes
from forerun.backends.source import Source
from forerun.models.decoder import decoder_graph

IDS = random_ids(40)


def rewritten(folder, change, settings):
    tensors = load_file(folder / "model.safetensors")
    for name in list(tensors):
        tensors |= change(name, tensors.pop(name))
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def test_gpt_osss_mxfp4_experts_match_transformers(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(
        "forerun.backends.choice._sees_a_gpu", lambda: True
    )  # which could not run it
    reference = tiny_model("gpt_oss", **GPT_OSS, hidden_size=96, intermediate_size=64)
    reference.save_pretrained(tmp_path)

    def packed(name, weight):
        if not name.endswith("_proj"):
            return {name: weight}
        shape = len(weight), weight.shape[2], weight.shape[1] // 32
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, shape, dtype=torch.uint8)
        reference.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales))
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}

    rewritten(tmp_path, packed, {"quant_method": "mxfp4"})
    expected = reference(torch.tensor([IDS])).logits[0].numpy()
    widened, kept = (load_target(tmp_path, weights).model for weights in ("f32", "stored"))
    np.testing.assert_allclose(logits_of(widened, IDS), expected, atol=2e-4, rtol=0)
    assert kept.weights == "MXFP4"
    assert typical_error(logits_of(kept, IDS), expected) < 0.03
    assert not caplog.text
    # Whether it will fit is judged by the config, before any download.
    source = Source.of(tmp_path, "model")
    assert (
        weight_bytes(decoder_graph(source.model_config), source, "stored", None) < kept.weight_bytes
    )


@pytest.mark.parametrize(
    ("family", "sizes", "settings", "ending", "block"),
    [
        ("ministral3", MINISTRAL, {"quant_method": "fp8", "weight_block_size": None}, "_inv", None),
        (
            "qwen3_moe",
            QWEN3_MOE,
            {"quant_method": "fp8", "weight_block_size": [32, 48]},
            "_inv",
            (32, 48),
        ),
        (
            "llama",
            {},
            {"quant_method": "compressed-tensors", "format": "float-quantized"},
            "",
            (1, 999),
        ),
    ],
)
def test_fp8_is_read_as_bf16(tmp_path, caplog, family, sizes, settings, ending, block):
    tiny_model(family, **sizes).save_pretrained(tmp_path / "fp8")
    tiny_model(family, **sizes).save_pretrained(tmp_path / "bf16")
    values = {}

    def to_fp8(name, weight):
        if "_proj" not in name:
            return {name: weight}
        spans = block or weight.shape
        scales = (
            torch.rand([-(-n // span) for n, span in zip(weight.shape, spans, strict=True)]) + 1
        ) / 256
        spread = scales.repeat_interleave(spans[0], 0).repeat_interleave(spans[1], 1)
        spread = spread[: len(weight), : weight.shape[1]]
        stored = (weight / spread).to(torch.float8_e4m3fn)
        values[name] = (stored.float() * spread).bfloat16().float()
        unused = {name.replace("weight", "activation_scale"): torch.tensor(2.0)}
        return {name: stored, f"{name}_scale{ending}": scales if block else scales[0, 0], **unused}

    rewritten(tmp_path / "fp8", to_fp8, settings)
    rewritten(tmp_path / "bf16", lambda name, weight: {name: values.get(name, weight)}, None)
    config = json.loads((path := tmp_path / "bf16/config.json").read_text())
    path.write_text(json.dumps({key: value for key, value in config.items() if "quant" not in key}))
    expected = AutoModelForCausalLM.from_pretrained(tmp_path / "bf16")(torch.tensor([IDS])).logits[
        0
    ]
    found = logits_of(load_target(tmp_path / "fp8", "f32").model, IDS)
    np.testing.assert_allclose(found, expected.detach(), atol=1e-4, rtol=0)
    assert load_target(tmp_path / "fp8").model.weights == "bf16"
    assert "does not use" not in caplog.text


@pytest.mark.parametrize("backend", ["auto", "native"])
@pytest.mark.parametrize(
    ("method", "scale"), [("modelopt", (1, 1)), ("fp8", None), ("fp8", (5, 5))]
)
def test_fp8_that_cannot_be_read_is_refused_with_its_original(tmp_path, backend, method, scale):
    def to_fp8(name, weight):
        scales = {f"{name}_scale": torch.ones(scale)} if scale else {}
        return (
            {name: weight.to(torch.float8_e4m3fn), **scales} if "_proj" in name else {name: weight}
        )

    tiny_model().save_pretrained(folder := tmp_path / "Tiny-8B-Instruct-FP8-dynamic")
    with pytest.raises(forerun.ForerunError, match=r"original, Tiny-8B-Instruct\b(?!-)"):
        load_target(rewritten(folder, to_fp8, {"quant_method": method}), backend=backend)
