"""A multimodal checkpoint gives its text model alone."""

import numpy as np
import peft
import pytest
import torch
from references import IDS, edited, expected_logits
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import (
    GEMMA,
    SIZES,
    logits_of,
    randomised,
    save_adapter,
)
from tiny_families import FAMILIES, GEMMA_ROPES, MINISTRAL
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from forerun.api.loading import load_target


@pytest.mark.parametrize("text_type", ["ministral3", "mistral"])
def test_mistrals_text_model_comes_out_of_a_multimodal_checkpoint(tmp_path, caplog, text_type):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    text = SIZES | {"model_type": text_type} | (MINISTRAL if text_type == "ministral3" else {})
    config = AutoConfig.for_model(
        "mistral3", text_config=text, vision_config=vision | {"num_attention_heads": 2}
    )
    torch.manual_seed(0)
    reference = randomised(AutoModelForImageTextToText.from_config(config))
    reference.save_pretrained(tmp_path)
    model = load_target(tmp_path).model
    assert model.backend.startswith("native")
    np.testing.assert_allclose(logits_of(model, IDS), expected_logits(reference), atol=1e-4, rtol=0)
    assert "does not use" not in caplog.text


@pytest.fixture(scope="module")
def multimodal(tmp_path_factory):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    text = SIZES | GEMMA | {"rope_parameters": GEMMA_ROPES}
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    torch.manual_seed(0)
    reference = randomised(AutoModelForCausalLM.from_config(config))
    reference.save_pretrained(folder := tmp_path_factory.mktemp("multimodal"))
    return reference, folder


@pytest.mark.parametrize("source", ["published names", "module's names", "loaded"])
def test_gemma_3s_text_model_comes_out_of_a_multimodal_checkpoint(
    multimodal, tmp_path, caplog, source
):
    reference, folder = multimodal
    if source == "module's names":
        reference.save_pretrained(folder := tmp_path, save_original_format=False)
    with safe_open(folder / "model.safetensors", "np") as file:
        published = "language_model.model.norm.weight" in set(file.keys())
    assert published == (source != "module's names")
    given = {"model": reference, "backend": "native"} if source == "loaded" else {"model": folder}
    model = load_target(**given, weights="f32", device="cpu").model
    assert model.backend.startswith("native")
    np.testing.assert_allclose(logits_of(model, IDS), expected_logits(reference), atol=1e-4, rtol=0)
    assert "does not use" not in caplog.text


@pytest.mark.parametrize("thetas", [{}, {"rope_theta": 5000, "rope_local_base_freq": 70}])
def test_a_published_gemma_3_config_leaves_out_its_defaults(multimodal, tmp_path, thetas):
    text = {key: value for key, value in (SIZES | GEMMA).items() if key != "query_pre_attn_scalar"}
    text |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, **thetas}
    folder = edited(multimodal[1], tmp_path, text_config=text | {"model_type": "gemma3_text"})
    expected = expected_logits(AutoModelForCausalLM.from_pretrained(folder))
    assert np.abs(expected - expected_logits(multimodal[0])).max() > 0.1
    found = logits_of(load_target(folder, backend="native").model, IDS)
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model."])
def test_an_adapter_of_a_multimodal_model_applies_to_its_text_model(
    multimodal, tmp_path, backend, prefix
):
    reference, folder = multimodal
    save_adapter(tmp_path, folder, layers_to_transform=None)  # the vision tower has q_proj too
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), tmp_path)
    expected = expected_logits(adapted)
    assert np.abs(expected - expected_logits(reference)).max() > 0.1
    tensors = load_file(file := tmp_path / "adapter_model.safetensors")
    save_file(
        {name.replace("model.language_model.", prefix): t for name, t in tensors.items()}, file
    )
    found = logits_of(load_target(tmp_path, backend=backend, device="cpu").model, IDS)
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5 moe", "gemma 4 small"])
def test_the_newer_families_text_models_come_out_of_multimodal_checkpoints(
    family, tmp_path, caplog
):
    kind, settings = FAMILIES[family]
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    towers = {"vision_config": vision | {"out_hidden_size": 72}} if "qwen" in kind else {}
    settings = settings | {"pad_token_id": 0}
    config = AutoConfig.for_model(
        kind.removesuffix("_text"), text_config=SIZES | settings, **towers
    )
    torch.manual_seed(0)
    reference = randomised(AutoModelForImageTextToText.from_config(config))
    reference.save_pretrained(tmp_path / "saved")
    # The published configs state layers and sizes in these older ways.
    text = (
        SIZES | settings | ({"layer_types": None, "full_attention_interval": 4} if towers else {})
    )
    folder = edited(tmp_path / "saved", tmp_path, text_config=text)
    tensors = load_file(file := folder / "model.safetensors")
    if not towers:  # and have keys for layers that share them
        spare = tensors["model.language_model.layers.0.self_attn.k_proj.weight"].clone()
        save_file(tensors | {"model.language_model.layers.3.self_attn.k_proj.weight": spare}, file)
    for model in (load_target(at).model for at in (tmp_path / "saved", folder)):
        assert model.backend.startswith("native")
        np.testing.assert_allclose(
            logits_of(model, IDS), expected_logits(reference), atol=2e-4, rtol=0
        )
    assert "does not use" not in caplog.text
