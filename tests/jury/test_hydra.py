"""Hydras: members that share a trunk, as whole models, loaded adapters or one function."""

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
from support import (
    VOCABULARY,
    Coverage,
    Oracle,
    eager,
    logits_of,
    random_ids,
    save_adapter,
    tiny_model,
)
from transformers import AutoModelForCausalLM

import forerun
from forerun.api.loading import load_target
from forerun.backends.model import ForwardInput

IDS, LAYERS = random_ids(70), 6
OPTIONS = {"seed": 3, "max_tokens": 25, "temperature": 1, "logprobs": 2}
SOFT = {"jury_rule": "min", "abstain_below": 1e-6}


def member(folder, seed, own=("3.", "4.", "5."), dtype=torch.bfloat16, tied=False, **settings):
    """Saves the one model, with other values in the parameters whose names hold one of `own`."""
    model = tiny_model(num_hidden_layers=LAYERS, tie_word_embeddings=tied, **settings)
    torch.manual_seed(seed)
    if tied and "lm_head" in own:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), False)
        model.config.tie_word_embeddings = False
    for name, weight in model.named_parameters():
        if any(part in name for part in own):
            weight += 0.03 * torch.randn_like(weight)
    model.to(dtype).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def five(tmp_path_factory):
    return [member(tmp_path_factory.mktemp("member"), seed) for seed in range(5)]


def members_of(model, states=()):
    sequence = model.new_sequence()
    model.prefill(sequence, IDS[:60])
    return model.forward([ForwardInput.chain(sequence, IDS[60:], 10)], states)[0].members


def assert_the_bits_of_each_alone(loaded, folders, **options):
    for states in ((), (1, -1)):
        found = members_of(loaded.model, states)
        for logits, folder in zip(found.values(), folders, strict=True):
            alone = logits_of(load_target(folder, **options).model, IDS)[60:]
            assert logits.tobytes() == alone.tobytes()


@pytest.mark.parametrize("weights", ["stored", "int4"])
def test_five_share_their_trunk_and_give_the_bits_of_five_apart(five, weights):
    loaded = load_target(five[0], weights, jurors=five[1:])
    assert_the_bits_of_each_alone(loaded, five, weights=weights)
    one, (hydra,) = load_target(five[0], weights).model, loaded.model.parts
    assert hydra.bytes_per_token == one.bytes_per_token * (3 + 5 * 3) / LAYERS
    matrices = one._weights.matrices.items()
    head = 3 * sum(run.bytes for key, (run,) in matrices if ".5." in key.parts[0][0])
    assert hydra.weight_bytes == one.weight_bytes + 4 * head


@pytest.mark.parametrize(
    ("changes", "cached_layers"),
    [
        ([{"own": ["lm_head"]}], 6),
        ([{"own": ["lm_head"], "tied": True}], 6),
        ([{"own": ["model.norm"]}, {"own": []}], 6),
        ([{"own": ["5.self_attn.q_proj"]}, {"own": ["4.mlp"]}], 8),
        ([{"own": ["2.self"]}, {"own": ["2.self"]}], 14),
        ([{"own": [], "rope_theta": 50.0}], 12),
        ([{"own": ["embed"]}], 12),
    ],
)
def test_members_share_just_what_they_have_in_common(tmp_path, changes, cached_layers):
    tied = changes[0].get("tied", False)
    folders = [member(tmp_path / "first", 0, own=[], tied=tied)]
    folders += [member(tmp_path / str(n), n, **own) for n, own in enumerate(changes, 1)]
    loaded = load_target(folders[0], jurors=folders[1:])
    assert_the_bits_of_each_alone(loaded, folders)
    per_layer = load_target(folders[0]).model.bytes_per_token / LAYERS
    assert loaded.model.bytes_per_token == per_layer * cached_layers


def test_one_value_is_enough_to_tell_members_apart(tmp_path, monkeypatch):
    monkeypatch.setattr("forerun.formats.tensors._RUN_VALUES", 100)
    model = AutoModelForCausalLM.from_pretrained(first := member(tmp_path / "first", 0))
    model.model.layers[0].mlp.down_proj.weight.data[-1, -1] += 1
    model.save_pretrained(other := tmp_path / "other")
    assert_the_bits_of_each_alone(load_target(first, jurors=[other]), [first, other])


def test_a_hydras_text_is_the_same_with_any_drafter(five, tmp_path):
    adapter = save_adapter(tmp_path, five[1])
    jury, seen = load_target(five[0], jurors=[*five[1:], adapter], **SOFT), Coverage()
    plain = eager(jury).generate(IDS, **OPTIONS)
    oracle = Oracle({tuple(IDS): [*plain.token_ids, 1]}, right=0.8, width=3)
    drafts = (jury.with_draft(draft, draft_tokens=3) for draft in ("juror", f"juror:{adapter}"))
    for llm in (eager(jury, oracle, rows=20), *drafts):
        seen.add(reply := llm.generate(IDS, trace=True, **OPTIONS))
        assert (reply.token_ids, reply.logprobs) == (plain.token_ids, plain.logprobs)
        assert reply.stats.accepted
    seen.check()


def test_on_torch_the_trunk_is_held_once_and_runs_once(tmp_path):
    folders = [member(tmp_path / str(seed), seed, dtype=torch.float32) for seed in range(3)]
    loaded = load_target(folders[0], jurors=folders[1:], backend="torch", **SOFT)
    modules, runs = [member.alone().module for member in loaded.jury.members], []
    for layer, copies in ((2, 1), (3, 3)):
        mlps = [module.model.layers[layer].mlp for module in modules]
        assert len({mlp.up_proj.weight.data_ptr() for mlp in mlps}) == copies
        for mlp in mlps:
            mlp.register_forward_hook(lambda *_, layer=layer: runs.append(layer))
    found = members_of(loaded.model)
    assert (runs.count(2), runs.count(3)) == (2, 6)
    for logits, folder in zip(found.values(), folders, strict=True):
        alone = logits_of(load_target(folder).model, IDS)[60:]
        np.testing.assert_allclose(logits, alone, atol=1e-4, rtol=0)
    reply = loaded.with_draft(f"juror:{folders[2]}", draft_tokens=3).generate(IDS, **OPTIONS)
    native = load_target(folders[0], jurors=folders[1:], **SOFT)
    assert reply.token_ids == eager(native).generate(IDS, **OPTIONS).token_ids
    assert reply.stats.accepted


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
@pytest.mark.parametrize("backend", ["auto", "native"])
def test_a_loaded_peft_models_adapters_as_members(tmp_path, backend):
    base = member(tmp_path / "base", 0, dtype=torch.float32)
    folders = {name: save_adapter(tmp_path / name, base, ord(name)) for name in "ab"}
    folders["c"] = save_adapter(tmp_path / "c", base, modules_to_save=["lm_head"])
    weights = safetensors.torch.load_file(path := folders["c"] / "adapter_model.safetensors")
    safetensors.torch.save_file({name: 0.9 * each for name, each in weights.items()}, path)
    model = peft.PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(base), folders["a"], "a"
    )
    for name in "bc":
        model.load_adapter(folders[name], name)
    before = [weight.requires_grad for weight in model.parameters()]
    llm = forerun.load(
        model, jurors=model.peft_config.keys(), backend=backend, draft="juror:b", **SOFT
    )
    reply = llm.generate(IDS, trace=True, **OPTIONS)
    saved = forerun.load(folders["a"], jurors=[folders["b"], folders["c"]], **SOFT)
    expected = saved.generate(IDS, trace=True, **OPTIONS)
    assert reply.token_ids == expected.token_ids
    assert list(reply.jury.votes[0]) == ["a", "b", "c"]
    for found, votes in zip(reply.jury.votes, expected.jury.votes, strict=True):
        assert list(found.values()) == pytest.approx(list(votes.values()), rel=1e-3)
    assert model.active_adapter == "a"
    assert [weight.requires_grad for weight in model.parameters()] == before
    with pytest.raises(forerun.ForerunError, match="adapters are a, b, c"):
        forerun.load(model, jurors=[tmp_path / "d"])
    with model.disable_adapter(), pytest.raises(forerun.ForerunError, match="disabled"):
        forerun.load(model, jurors=["b"], backend=backend)
    model.merge_adapter()
    with pytest.raises(forerun.ForerunError, match="none merged"):
        forerun.load(model, jurors=["b"], backend=backend)


class Heads(torch.nn.Module):
    """Returns [members, batch, positions, vocabulary], and has a config as such modules do."""

    config = None

    def __init__(self, models):
        super().__init__()
        self.scale, self._models = torch.nn.Parameter(torch.ones(())), models

    def forward(self, ids):
        assert not torch.is_grad_enabled()
        each = [logits_of(model, ids[0].tolist()) for model in self._models]
        return self.scale * torch.from_numpy(np.stack(each))[:, None]


@pytest.mark.parametrize("form", ["stacked", "module", "functions", "beside a model", "both"])
def test_functions_as_members_give_the_text_of_the_models(five, form):
    models = [load_target(folder).model for folder in five[:3]]
    each = [lambda tokens, model=model: logits_of(model, list(tokens)) for model in models]
    first, *jurors = {
        "stacked": [lambda tokens: np.stack([function(tokens) for function in each])],
        "module": [Heads(models)],
        "functions": each,
        "beside a model": [five[0], each[1], lambda tokens: logits_of(models[2], list(tokens))],
        "both": [five[0], Heads(models[1:])],
    }[form]
    expected = forerun.load(five[0], jurors=five[1:3]).generate(IDS, **OPTIONS)
    llm = forerun.load(first, jurors=jurors, draft=five[0], draft_tokens=3)
    for reply in llm.generate_many([{"prompt": IDS, **OPTIONS}] * 2):
        assert (reply.token_ids, reply.logprobs) == (expected.token_ids, expected.logprobs)
        assert reply.stats.accepted
    assert len(llm.generate(IDS, trace=True, max_tokens=1).jury.votes[0]) == 3


def test_a_function_that_turns_out_to_be_a_jury_refuses_a_lossy_rule():
    llm = forerun.load(lambda tokens: np.zeros((2, len(tokens), 5)))
    with pytest.raises(forerun.ForerunError, match="lossy"):
        llm.generate([1], accept="typical", max_tokens=5)


def test_a_juror_that_gives_only_probabilities_vetoes_the_rest(tiny_folder):
    llm = forerun.load(tiny_folder, jurors=[lambda tokens: {7: 0.5, 9: 0.5}], veto_below=1e-12)
    reply = llm.generate([1], repetition_penalty=1.1, **OPTIONS)
    assert (set(reply.token_ids), reply.stats.drafted) == ({7, 9}, 0)


def test_no_member_loses_its_vote_to_another_of_its_name():
    def named(name, members=1):
        def function(tokens):
            return np.zeros((members, len(tokens), 5))

        function.__name__ = name
        return function

    llm = forerun.load(named("f"), jurors=[named("f (3)"), named("f")])
    assert len(llm.generate([1], max_tokens=1, trace=True).jury.votes[0]) == 3
    with pytest.raises(forerun.ForerunError, match="two members"):
        forerun.load(named("f", 2), jurors=[named("f[0]")]).generate([1], max_tokens=1)


def test_mistakes_with_functions(tiny_folder):
    narrow = forerun.load(tiny_folder, jurors=[lambda tokens: np.zeros((len(tokens), 9))])
    with pytest.raises(forerun.ForerunError, match=f"9 tokens, of a vocabulary of {VOCABULARY}"):
        narrow.generate([1])
    with pytest.raises(ZeroDivisionError):
        forerun.load(tiny_folder, jurors=[lambda tokens: 1 / 0]).generate([1])
    with pytest.raises(forerun.ForerunError, match="give the function as a juror"):
        forerun.load(print, jurors=[tiny_folder])
