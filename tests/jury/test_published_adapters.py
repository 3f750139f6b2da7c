"""Adapters as people publish them give peft's logits, as a model and as a juror."""

import json

import numpy as np
import peft
import pytest
import torch
from support import VOCABULARY, eager, logits_of, random_ids, save_tiny, with_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

import forerun
from forerun.api.loading import load_target
from forerun.backends.model import ForwardInput

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TABLES = ["q_proj", "embed_tokens", "lm_head"]
KINDS = {
    "dora": {"use_dora": True, "target_modules": "all-linear"},
    "dora on the tables": {"use_dora": True, "target_modules": TABLES},
    "lora on the tables": {"target_modules": TABLES},
    "lora on tied tables": {"target_modules": TABLES[:2], "ensure_weight_tying": True},
    "a saved head and norms": {"modules_to_save": ["lm_head", "norm"]},
    "a saved embedding": {"modules_to_save": ["embed_tokens"]},
    "a saved mlp": {"modules_to_save": ["mlp"]},
    "biases": {"bias": "all", "lora_bias": True},
    "patterns": {"alpha_pattern": {r"layers\.[1-9]\..*_proj": 30}, "rank_pattern": {"^.*0.*": 2}},
    "trainable tokens": {"trainable_token_indices": [3, 1]},
    "added tokens": {"added": 4},
    "added and saved tokens": {"added": 4, "modules_to_save": TABLES[1:]},
    "added and trainable tokens": {"added": 4, "trainable_token_indices": [VOCABULARY + 1, 1]},
}


def trained(base, folder, added=0, seed=0, **settings):
    """Saves an adapter whose every trained value is random, and returns it as peft has it."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_pretrained(base)
    if added:
        model.resize_token_embeddings(model.config.vocab_size + added, mean_resizing=False)
    config = peft.LoraConfig(r=4, lora_alpha=8, **{"target_modules": ["q_proj"]} | settings)
    model = peft.get_peft_model(model, config).eval()
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=bool(added) or "auto")
    return model


def expected_of(model, ids):
    return model(torch.tensor([ids])).logits[0].detach().numpy()


def members_of(loaded, ids):
    rows = ForwardInput.chain(loaded.model.new_sequence(), ids, len(ids))
    return loaded.model.forward([rows])[0].members


@pytest.fixture(scope="module", params=[False, True], ids=["untied", "tied"])
def base(request, tmp_path_factory):
    settings = {"tie_word_embeddings": request.param, "attention_bias": True}
    return save_tiny(tmp_path_factory.mktemp("base"), **settings)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_logits_are_pefts(base, tmp_path, kind, backend):
    model, ids = trained(base, tmp_path, **KINDS[kind]), [1, 3, *random_ids(20)]
    own = [*ids, model.config.vocab_size - 3]
    found = logits_of(load_target(tmp_path, backend=backend).model, own)
    np.testing.assert_allclose(found, expected_of(model, own), atol=2e-4, rtol=0)

    members = members_of(load_target(base, backend=backend, jurors=[tmp_path]), ids)
    plain = expected_of(AutoModelForCausalLM.from_pretrained(base), ids)
    np.testing.assert_allclose(members[str(tmp_path)], expected_of(model, ids), atol=2e-4, rtol=0)
    np.testing.assert_allclose(members[str(base)], plain, atol=2e-4, rtol=0)
    assert np.abs(found[:-1, :VOCABULARY] - plain).max() > 0.05


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_adapter_runs_natively(base, tmp_path, kind):
    model, ids = trained(base, tmp_path, **KINDS[kind]), [1, 3, *random_ids(20)]
    found = logits_of(load_target(model, backend="native").model, ids)
    np.testing.assert_allclose(found, expected_of(model, ids), atol=2e-4, rtol=0)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_dora_on_matrices_that_are_stored_transposed(tmp_path, backend):
    base, ids = save_tiny(tmp_path / "base", "gpt2"), random_ids(20)
    modules = {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}
    model = trained(base, tmp_path / "adapter", use_dora=True, **modules)
    found = logits_of(load_target(tmp_path / "adapter", backend=backend).model, ids)
    np.testing.assert_allclose(found, expected_of(model, ids), atol=2e-4, rtol=0)
    trained(base, tmp_path / "positions", target_modules=["wpe"])
    with pytest.raises(forerun.ForerunError, match="wpe, which Forerun does not implement"):
        load_target(tmp_path / "positions", backend=backend)


def with_added_token(base, folder, token):
    trained(base, folder, added=1, modules_to_save=TABLES[1:])
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens([token])
    tokenizer.save_pretrained(folder)
    return folder


def test_added_tokens_are_read_and_written_and_a_jury_must_agree_on_them(tmp_path):
    base = with_tokenizer(tmp_path / "base")
    one, other = (with_added_token(base, tmp_path / name, f"<{name}>") for name in ("a", "b"))
    llm = forerun.load(one)
    added = llm.encode("<a>", raw=True)[-1]
    assert llm.generate("<a>", max_tokens=1, logit_bias={added: 100}).text == "<a>"
    with pytest.raises(forerun.ForerunError, match=f"different vocabularies, at the id {added}"):
        forerun.load(one, jurors=[other])


def test_a_member_that_wants_a_token_of_its_own_still_vetoes_the_others(base, tmp_path):
    model = trained(base, tmp_path, added=1, modules_to_save=TABLES[1:])
    state = model.base_model.model.model(torch.tensor([[1]])).last_hidden_state[0, 0]
    model.get_output_embeddings().weight.data[-1] = state.detach()
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    reply = eager(load_target(base, jurors=[tmp_path])).generate([1], max_tokens=1)
    assert reply.finish_reason == "abstain"


def test_a_pattern_cannot_hang_the_loading(base, tmp_path, monkeypatch):
    monkeypatch.setattr("forerun.common.patterns.MAX_SECONDS", 0.05)
    trained(base, tmp_path)
    path = tmp_path / "adapter_config.json"
    pattern = {"alpha_pattern": {r"(?:(.)|(.)|(.))*\3\4(?<=!)": 1}}
    path.write_text(json.dumps(json.loads(path.read_text()) | pattern))
    with pytest.raises(forerun.ForerunError, match="alpha_pattern needs more than"):
        forerun.load(tmp_path)
