"""Juries of real models and adapters, on both back ends."""

import itertools
import json
import re
import shutil
from collections import Counter

import numpy as np
import peft
import pytest
import torch
from scipy.special import softmax
from scipy.stats import chisquare
from support import (
    GPT2,
    SMOL,
    Coverage,
    Oracle,
    eager,
    logits_of,
    random_ids,
    save_adapter,
    save_tiny,
    shared_data,
)
from transformers import AutoModelForCausalLM

import forerun
from forerun.api.loading import load_target
from forerun.backends.model import ForwardInput
from forerun.drafters.lookup import LookupDrafter

IDS = random_ids(70)
BACKENDS = ["native", "torch"]


def peft_logits(base, adapter, ids=IDS):
    model = AutoModelForCausalLM.from_pretrained(base)
    model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
    return model(torch.tensor([ids])).logits[0].detach().numpy()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"), num_hidden_layers=4)


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    return [save_adapter(tmp_path_factory.mktemp("lora"), base, seed) for seed in range(3)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (
            "llama",
            {"use_rslora": True, "rank_pattern": {"up_proj": 7}, "alpha_pattern": {"q_proj": 3}},
        ),
        ("olmo2", {"target_modules": "all-linear", "layers_to_transform": None}),
        ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
    ],
)
def test_an_adapters_logits_match_pefts(tmp_path, backend, family, settings):
    base = save_tiny(tmp_path / "base", family, num_hidden_layers=4)
    adapter = save_adapter(tmp_path / "adapter", base, **settings)
    expected = peft_logits(base, adapter)
    assert np.abs(expected - peft_logits(base, None)).max() > 0.1
    found = logits_of(load_target(adapter, backend=backend).model, IDS)
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_member_keeps_its_own_logits(base, adapters, tiny_folder, backend):
    jurors = [tiny_folder, adapters[1], base]
    loaded = load_target(adapters[0], backend=backend, jurors=jurors)
    sequence = loaded.model.new_sequence()
    loaded.model.prefill(sequence, IDS[:60])
    (output,) = loaded.model.forward([ForwardInput.chain(sequence, IDS[60:], 10)])
    found = output.members
    for member in (adapters[0], *jurors):
        expected = peft_logits(base, member) if member in adapters else peft_logits(member, None)
        np.testing.assert_allclose(found[str(member)], expected[60:], atol=1e-4, rtol=0)


def test_the_trunk_and_the_weights_are_held_once(base, adapters):
    one = load_target(base).model
    (jury,) = load_target(adapters[0], jurors=adapters[1:]).model.parts
    assert jury.bytes_per_token == one.bytes_per_token * (2 + 3 * 2) / 4
    assert (
        sum(m.bytes for key, (m,) in jury._weights.matrices.items() if not key.exact)
        == one.weight_bytes
    )


@pytest.mark.parametrize("rule", ["product", "min", "veto"])
def test_samples_fit_the_combined_distribution(tmp_path, rule):
    members = [save_tiny(tmp_path / str(seed), seed=seed, vocab_size=4) for seed in (3, 4)]
    settings = {"veto": {"veto_below": 0.08}, "min": {"abstain_below": 1e-6}}.get(rule, {})
    loaded = load_target(members[0], threads=1, jurors=members[1:], jury_rule=rule, **settings)
    prompt, llm = [0, 1, 2, 3, 0, 2], eager(loaded, LookupDrafter())
    options = {"max_tokens": 3, "temperature": 1, "top_p": 1}
    counts = Counter(tuple(llm.generate(prompt, seed=s, **options).token_ids) for s in range(2000))
    models, expected = [AutoModelForCausalLM.from_pretrained(m) for m in members], Counter()
    for text in itertools.product(range(4), repeat=3):
        ids = torch.tensor([prompt + list(text[:-1])])
        p = softmax([model(ids).logits[0, -3:].detach().double().numpy() for model in models], -1)
        weights = p.min(0) if rule == "min" else np.sqrt(p.prod(0))
        weights *= p.min(0) >= settings.get("veto_below", 0)
        chance = 1.0
        for length, (row, token) in enumerate(zip(weights, text, strict=True)):
            if not row.any():  # it abstains here
                expected[text[:length]] += chance / 4 ** (3 - length)
                break
            chance *= row[token] / row.sum()
        else:
            expected[text] += chance
    assert all(expected[text] > 0 for text in counts)
    common = [text for text in expected if expected[text] * 2000 >= 5]
    observed, shares = [counts[text] for text in common], np.array([expected[t] for t in common])
    assert len(common) > 3
    assert chisquare(observed, shares / shares.sum() * sum(observed)).pvalue > 1e-4


def test_a_jury_of_one_is_plain_decoding(tiny):
    jury = eager(load_target(tiny.name, jury_rule="product"))
    for seed in range(5):
        options = {"seed": seed, "max_tokens": 40, "repetition_penalty": 1.3, "logit_bias": {3: 2}}
        assert (
            jury.generate(IDS, **options).token_ids
            == eager(tiny).generate(IDS, **options).token_ids
        )


@pytest.mark.parametrize(
    "rule",
    [
        {"jury_rule": "product"},
        {"jury_rule": "min", "abstain_below": 0.72},
        {"jury_rule": "veto", "veto_below": 0.04},
    ],
)
def test_the_reply_is_bit_identical_with_any_drafter(base, adapters, rule):
    jury, seen, ends = load_target(adapters[0], jurors=adapters[1:], **rule), Coverage(), set()
    drafts = [base, "juror", f"juror:{adapters[2]}", ["lookup", "recycle"]]
    engines = [jury.with_draft(draft, draft_tokens=3) for draft in drafts]
    engines.append(eager(jury, Oracle(replies := {}, right=0.8, width=3), rows=20))
    for seed in range(8):
        prompt = random_ids(5, seed)
        options = {
            "seed": seed,
            "max_tokens": 40,
            "logprobs": 3,
            "temperature": seed % 2,
            "trace": True,
        }
        plain = eager(jury).generate(prompt, **options)
        replies[tuple(prompt)] = [*plain.token_ids, 1, 2]
        for llm in engines:
            reply = llm.generate(prompt, **options)
            for part in ("token_ids", "logprobs", "finish_reason", "abstention"):
                assert getattr(reply, part) == getattr(plain, part)
            assert reply.stats.tokens == reply.stats.passes + reply.stats.accepted
            seen.add(reply)
            seen[id(llm)] += reply.stats.drafted
        ends.add((plain.finish_reason, plain.stats.tokens > 1))
    seen.check()
    assert all(seen[id(llm)] for llm in engines)
    assert ("length" if rule["jury_rule"] == "product" else "abstain", True) in ends


def test_a_head_drafts_for_a_jury(tmp_path):
    heads = shared_data("heads")
    jury = load_target(heads / "target", jurors=[save_adapter(tmp_path, heads / "target")])
    reply = jury.with_draft(heads / "eagle3", draft_tokens=2).generate(IDS, seed=1, max_tokens=20)
    assert reply.token_ids == eager(jury).generate(IDS, seed=1, max_tokens=20).token_ids
    assert reply.stats.drafted > 20


def test_the_two_views_and_the_votes(run, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", SMOL, size=0.3, layers_to_transform=[28, 29])
    jury = "--model", SMOL, "--juror", adapter, "--draft", f"juror:{SMOL}", "--draft-tokens=4"
    options = "generate", "Name a fruit.", *jury, "--temperature=0", "--max-tokens=24"
    reply = json.loads(run(*options, "--trace")[1])
    draft, final, votes = reply["jury"].values()
    assert f"-]({adapter})" in draft  # the drafting member never objects to its own tokens
    assert draft.count("[-") == final.count("{+") > 0
    assert re.sub(r"\{\+|\+\}\([^)]*\)", "", final) == reply["text"]
    assert [list(vote) for vote in votes] == [[SMOL, str(adapter)]] * len(reply["token_ids"])
    alone = forerun.load(SMOL)
    first = softmax(logits_of(load_target(SMOL).model, alone.encode("Name a fruit."))[-1])
    assert votes[0][SMOL] == pytest.approx(first[reply["token_ids"][0]], rel=1e-4)
    assert f"Draft: {draft}\n\nFinal: {final}\n" in run(*options, "--show-drafts")[1]

    strict = "--jury-rule=min", "--abstain-below=1"
    status, out, err = run("chat", *jury, *strict, stdin=b"Hi\nHi")
    assert (status, out, err.count("the jury abstained: the members have")) == (0, "\n\n", 2)


def test_refusals(refused, base, adapters, tiny_folder, tmp_path):
    def refusal(*options, model=base):
        return refused("generate", "--prompt-ids=1", "--model", model, *options)

    assert "different vocabularies" in refusal("--juror", GPT2, model=SMOL)
    assert "different vocabularies" in refusal("--juror", save_tiny(tmp_path / "v", vocab_size=9))
    assert f"was made for {base}" in refusal("--juror", adapters[0], model=tiny_folder)
    assert "lossy" in refusal("--juror", adapters[0], "--accept=typical")
    assert "does not apply" in refusal("--juror", adapters[0], "--abstain-below=0.1")
    assert "beta must" in refusal("--juror", adapters[0], "--beta=0")
    assert "member of the jury" in refusal("--juror", adapters[0], "--draft=juror:other")
    pissa = save_adapter(tmp_path / "pissa", base, init_lora_weights="pissa")
    assert "init_lora_weights" in refusal("--juror", pissa)
    namesake = shutil.copytree(tiny_folder, tmp_path / base.name)
    for backend in BACKENDS:
        assert "another base" in refusal(
            "--juror", adapters[0], f"--backend={backend}", model=namesake
        )
