"""DFlash gives transformers' logits, and leaves the text as it is."""

import numpy as np
import pytest
import torch
from dflash_drafters import DFlash
from gguf_files import gguf_contents, write_gguf
from own_drafters import check, loaded, record_draft_logits, sharpened
from support import (
    Oracle,
    eager,
    engine_of,
    held_pages,
    random_ids,
    run_together,
    simulated_speedup,
    tiny_model,
)
from tiny_families import FAMILIES, FULL, SLIDING

import forerun

OPTIONS = {"temperature": 1.0, "seed": 5}
MIXED = (SLIDING, FULL, SLIDING)
SCALED = {"input_embedding_scale": 3.0, "output_multiplier": 0.5, "final_logit_softcapping": 2.0}


def tiny(family="qwen3", **settings):
    kind, own = FAMILIES.get(family, (family, {"num_hidden_layers": 4, "head_dim": 16}))
    return tiny_model(kind, **own | settings)


def saved(folder, dflash, form="safetensors"):
    if form == "gguf":
        own = write_gguf(folder / "d.gguf", *dflash.gguf_contents())
        return write_gguf(folder / "m.gguf", *gguf_contents(dflash.target)), own
    dflash.target.save_pretrained(folder / "target")
    return folder / "target", dflash.save(folder / "dflash")


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"block_size": 16}),
        ("qwen3", {"causal": True}),
        ("qwen3.5", {"kinds": MIXED}),
        ("llama", {"kinds": MIXED, "causal": False, "block_size": 8, **SCALED}),
        ("gemma 4 small", {}),
    ],
)
def test_each_row_of_a_block_matches_transformers(family, settings, form, tmp_path, monkeypatch):
    dflash = DFlash.of(tiny(family), **settings)
    (target, drafter), rows = (
        loaded(*saved(tmp_path, dflash, form)),
        record_draft_logits(monkeypatch),
    )
    sharpened(monkeypatch)
    eager(target, drafter, chain=20).generate(random_ids(60), max_tokens=14, **OPTIONS)
    depths = {len(path) for _, path in rows}
    assert depths == {*range(min(settings.get("block_size", 6), 8) - 1)}
    check(rows, dflash.logits, count=4)


@pytest.mark.parametrize("kinds", [(FULL, FULL), MIXED])
def test_logits_match_after_rejections_a_pause_and_a_cached_prefix(kinds, tmp_path, monkeypatch):
    dflash = DFlash.of(tiny(), kinds)
    (target, drafter), rows = loaded(*saved(tmp_path, dflash)), record_draft_logits(monkeypatch)
    sharpened(monkeypatch)
    target.model.prefill_rows, prompt = 32, random_ids(70)
    plain = eager(target).generate(prompt, max_tokens=70, **OPTIONS).token_ids
    llm = eager(target, drafter, Oracle({(*prompt,): plain}, right=0.7, depth=3), rows=12)
    most_unread = []

    def pause(engine):
        done = engine.requests[0].stats.tokens if engine.requests else 0
        drafter.max_depth = 0 if 15 <= done < 60 else 3
        most_unread.extend(len(state.unread) for state in drafter._states.values())

    (reply,) = run_together(llm, [prompt], pause, max_tokens=70, **OPTIONS)
    assert reply.token_ids == plain
    assert min(reply.stats.accepted, reply.stats.rejected) > 10
    assert max(len(context) for context, _ in rows) >= len(prompt) + 60
    assert 20 < max(most_unread) <= 32
    check(rows, dflash.logits)

    llm = eager(
        target, drafter, rows=12
    )  # the drafter now holds more of the prompt than the target
    longer = prompt + plain[:8] + random_ids(9, seed=1)
    for again, cached in ((prompt, 0), (prompt, 69), (longer, 77)):
        assert llm.generate(again, max_tokens=8, **OPTIONS).stats.cached_tokens == cached
        check(rows, dflash.logits, count=4)
    drafter.cache.clear()  # and now less
    assert llm.generate(prompt, max_tokens=8, **OPTIONS).stats.cached_tokens == 0
    check(rows, dflash.logits, count=4)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_batch_has_the_plain_text_and_its_own_drafts_through_preemption(
    temperature, tmp_path, monkeypatch
):
    dflash = DFlash.of(tiny(), MIXED)
    (target, drafter), rows = loaded(*saved(tmp_path, dflash)), record_draft_logits(monkeypatch)
    sharpened(monkeypatch)
    prompts = [random_ids(length, seed=length) for length in (1, 23, 60)]
    options = {"max_tokens": 14, "temperature": temperature, "seed": 5}
    plain = [eager(target).generate(prompt, **options).token_ids for prompt in prompts]
    engine, preempted = engine_of(llm := eager(target, drafter)), []

    def preempt(engine):
        if len(engine.requests) == 3 and engine.requests[2].stats.passes in {3, 6} - {*preempted}:
            preempted.append(engine.requests[2].stats.passes)
            engine._preempt(engine.requests[2], reusable=len(preempted) == 1)
            if preempted[1:]:
                drafter.cache.clear()

    assert [r.token_ids for r in run_together(llm, prompts, preempt, **options)] == plain
    assert preempted == [3, 6]
    assert max(len(context) for context, _ in rows) > 60 + 8
    check(rows, dflash.logits, count=20)
    engine.cache.clear()
    assert (held_pages(drafter.model), drafter._states, drafter._vocabulary._choices) == (0, {}, {})


def test_it_scores_a_trimmed_vocabulary_with_the_targets_own_head(tmp_path, monkeypatch):
    monkeypatch.setattr("forerun.drafters.trimming.FREQUENT_TOKENS", 256)
    monkeypatch.setattr("forerun.drafters.trimming.SPECIAL_TOKENS", 60)
    dflash = DFlash.of(tiny(vocab_size=1090))
    (target, drafter), rows = loaded(*saved(tmp_path, dflash)), record_draft_logits(monkeypatch)
    theirs, own = target.model._weights.matrices, drafter.model._weights.matrices
    assert [own[matrix] is theirs[matrix] for matrix in own if matrix.sensitive] == [True, True]
    prompts = [[400, 3, 900], [3, 4, 600]]
    run_together(eager(target, drafter, chain=1), prompts, max_tokens=3, logit_bias={7: 100})
    for prompt, clusters in zip(prompts, ({0, 1, 3, 7, 8}, {0, 1, 4, 8}), strict=True):
        scored, whole = (
            np.isin(np.arange(1090) // 128, [*clusters]),
            dflash.logits([*prompt, 7], []),
        )
        expected = np.where(scored, whole, -np.inf)
        np.testing.assert_allclose(rows[(*prompt, 7), ()], expected, atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """In this language each token follows from the two before it, so only a drafter that uses the
    target's states gets it right."""
    dflash = DFlash.of(target := tiny(num_hidden_layers=3), block_size=4)
    weights = [*target.requires_grad_(True).parameters()]
    weights += dflash.model.requires_grad_(True).parameters()
    optimizer = torch.optim.Adam(weights, 4e-3)
    texts = torch.cartesian_prod(torch.arange(7), torch.arange(7))
    while texts.shape[1] < 24:
        texts = torch.cat([texts, (texts[:, -1:] + 4 * texts[:, -2:-1]) % 7], 1)
    torch.manual_seed(0)
    for step in range(120):
        batch, end = texts[torch.randint(len(texts), [16])], 3 + step % 14
        loss = torch.nn.functional.cross_entropy(
            target(batch[:, :17], use_cache=False).logits[:, 1:].mT, batch[:, 2:18]
        )
        logits = dflash.block_logits(batch[:, :end], 4)
        loss += torch.nn.functional.cross_entropy(logits.mT, batch[:, end : end + 3])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
    return saved(tmp_path_factory.mktemp("trained"), dflash)


@pytest.mark.parametrize("options", [{"temperature": 0}, OPTIONS])
def test_a_trained_drafter_gives_the_plain_text_in_half_the_passes(
    trained, options, always_drafting
):
    prompts, llm = [[n, 5] for n in range(6)], forerun.load(trained[0], draft=trained[1])
    assert f"draft: {trained[1]} (DFlash, int8)" in llm.description
    plain = run_together(forerun.load(trained[0], draft="none"), prompts, max_tokens=16, **options)
    alone = [llm.generate(prompt, max_tokens=16, **options) for prompt in prompts]
    together = run_together(eager(*loaded(*trained)), prompts, max_tokens=16, **options)
    for replies in (alone, together):
        assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in plain]
        assert sum(r.stats.tokens for r in replies) > 2 * sum(r.stats.passes for r in replies)


def test_it_serves_a_rule_that_draws_its_tokens(trained):
    reply = eager(*loaded(*trained)).generate([1, 5], max_tokens=16, accept="rejection", **OPTIONS)
    assert reply.stats.accepted > 6


def speedup(paths, block_cost, prompts, **options):
    target, drafter = loaded(*paths)
    costs = {drafter.model: block_cost, drafter._encoder: 0.02}
    return simulated_speedup(target, drafter, costs, prompts, **options)


def test_the_planner_calls_it_only_where_it_pays(trained, tmp_path):
    useless = saved(tmp_path, DFlash.of(tiny(vocab_size=2000)))
    assert speedup(useless, 0.3, [[1], [2]], max_tokens=300, temperature=2.0, seed=1) > 0.96
    prompts = [[n % 7, 5] for n in range(20)]
    assert speedup(trained, 0.3, prompts, max_tokens=16, temperature=0) > 1.7
    assert speedup(trained, 5, prompts * 3, max_tokens=16, temperature=0) > 0.93
