import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import SMOL, logits_of, random_ids, save_tiny, tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import forerun
from forerun.backends import placement
from forerun.backends.torch.model import TorchModel


def test_an_architecture_that_native_lacks_goes_to_torch(run, tmp_path):
    save_tiny(tmp_path / "model", "gpt_neox")
    options = "--prompt-ids=1,2,3", "--temperature=0", "--max-tokens=20", "--json"
    _, out, err = run("generate", "--model", tmp_path / "model", *options)
    expected = tiny_model("gpt_neox").generate(torch.tensor([[1, 2, 3]]), max_new_tokens=20)
    assert json.loads(out)["token_ids"] == expected[0, 3:].tolist()
    assert "back end: torch" in err
    assert "can differ from plain decoding" in err


def test_a_loaded_model_and_tokenizer():
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    llm = forerun.load(model, AutoTokenizer.from_pretrained(SMOL))
    expected = forerun.load(SMOL, weights="f32").generate("Name a fruit.", seed=3, max_tokens=16)
    assert llm.generate("Name a fruit.", seed=3, max_tokens=16).text == expected.text


def test_one_forward_serves_all_sequences(monkeypatch):
    llm, calls, run = forerun.load(tiny_model(), draft="none"), [], TorchModel._run
    monkeypatch.setattr(TorchModel, "_run", lambda *a, **k: calls.append(1) or run(*a, **k))
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda n: llm.generate(random_ids(5, n), max_tokens=50), range(6)))
    assert 50 <= len(calls) < 150


def test_a_drafts_default_follows_the_device(tiny_folder):
    source = forerun.api.loading.Source.of(tiny_folder, "draft")
    for device, expected in (("cpu", (None, "int8")), ("cuda", ("cuda", "stored"))):
        chosen, weights = placement.Placement(None, device).for_draft(None, source)
        assert (chosen.device, weights) == expected


@pytest.mark.parametrize("family", ["mamba", "lfm2"])
def test_a_state_that_cannot_be_rolled_back_is_refused(family):
    settings = {"layer_types": ["conv", "full_attention"]} if family == "lfm2" else {}
    with pytest.raises(forerun.ForerunError, match=f"{family}.*rolled back"):
        forerun.load(tiny_model(family, **settings))


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({}, ["--backend=torch", "--weights=int8"], "int8 needs the native"),
        ({}, ["--backend=torch", "--weights=int4"], "int4 needs the native"),
        ({}, ["--device=abacus"], "abacus"),
        ({}, ["--backend=native", "--device=cuda"], "runs on the cpu"),
        ({}, ["--backend=jax"], "native, torch"),
        ({"num_hidden_layers": 3}, ["--backend=torch"], "lacks the tensor"),
        ({"intermediate_size": 10**10}, ["--backend=torch"], "GB"),
        ({"quantization_config": {"quant_method": "awq"}}, [], "awq"),
        ({"model_type": "theirs", "auto_map": {"AutoConfig": "theirs.Config"}}, [], "theirs"),
        ({"model_type": "t5"}, [], "t5"),
    ],
)
def test_refusals_name_their_cause(refused, tiny_folder, tmp_path, changes, options, cause):
    config = json.loads((tiny_folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    (tmp_path / "model.safetensors").symlink_to(tiny_folder / "model.safetensors")
    (tmp_path / "theirs.py").write_text("raise SystemExit('a checkpoint ran its code')")
    assert cause in refused("generate", "--prompt-ids=1", "--model", tmp_path, *options)


@pytest.mark.parametrize("family", ["llama", "mistral", "starcoder2", "phi3"])
def test_a_window_applies_only_if_the_models_own_code_has_one(family):
    reference, ids = tiny_model(family, sliding_window=16), random_ids(40)
    found = logits_of(forerun.api.loading.load_target(reference).model, ids)
    expected = reference(torch.tensor([ids]), use_cache=False).logits[0]
    torch.testing.assert_close(torch.from_numpy(found), expected, atol=1e-4, rtol=0)
