"""An MTP layer and an assistant give transformers' logits. The text would be right without that."""

from functools import partial

import numpy as np
import pytest
import torch
from gguf_files import gguf_contents, write_gguf
from own_drafters import (
    assistant_for,
    assistant_gguf_contents,
    assistant_logits,
    check,
    loaded,
    mtp_alone,
    mtp_for,
    mtp_gguf_contents,
    mtp_logits,
    published_mtp,
    record_draft_logits,
    save_with_mtp,
    sharpened,
)
from support import Oracle, eager, engine_of, held_pages, random_ids, run_together, tiny_model
from tiny_families import FAMILIES, GEMMA_4_LARGE

import forerun

OPTIONS = {"temperature": 1.0, "seed": 5}


def tiny(family, **settings):
    return tiny_model(FAMILIES[family][0], **FAMILIES[family][1] | settings)


def as_ollamas_older_file(keys, tensors, mtp):
    """There the MTP layer has the published names outside its block, and norms without the 1."""
    for name in [name for name in tensors if name.startswith("blk.4.")]:
        weight = tensors.pop(name)
        if "nextn" not in name:
            tensors[name.replace("blk.4.", "mtp.layers.0.")] = weight[0] - ("norm" in name)
    tensors |= {n: x.numpy() for n, x in published_mtp(mtp).items() if "layers" not in n}
    return keys | {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": None}, tensors


def with_mtp(folder, family, form, **settings):
    """Returns the target's path, the drafter's, and what gives the drafter's logits."""
    mtp = mtp_for(target := tiny(family, **settings))
    expected = partial(mtp_logits, target, mtp)
    if form == "safetensors":
        return save_with_mtp(folder, target, mtp), folder, expected
    keys, tensors = mtp_gguf_contents(target, mtp)
    if form == "apart":
        own = write_gguf(folder / "mtp-m.gguf", keys, mtp_alone(tensors, 4))
        return write_gguf(folder / "m.gguf", *gguf_contents(target)), own, expected
    keys, tensors = (
        as_ollamas_older_file(keys, tensors, mtp) if form == "ollama" else (keys, tensors)
    )
    return (path := write_gguf(folder / "m.gguf", keys, tensors)), path, expected


def with_assistant(folder, family, form, **settings):
    target = tiny(family, vocab_size=120, vocab_size_per_layer_input=120, **settings)
    own = GEMMA_4_LARGE if target.config.attention_k_eq_v else {}
    assistant = assistant_for(target, clusters=10 * (form == "clusters"), **own)
    expected = partial(assistant_logits, target, assistant)
    if form == "gguf":
        own = write_gguf(folder / "mtp-m.gguf", *assistant_gguf_contents(assistant))
        return write_gguf(folder / "m.gguf", *gguf_contents(target)), own, expected
    target.save_pretrained(folder / "target")
    assistant.save_pretrained(folder / "assistant")
    return folder / "target", folder / "assistant", expected


@pytest.mark.parametrize(
    ("make", "family", "form"),
    [
        *((with_mtp, "qwen3.5", form) for form in ("safetensors", "gguf", "apart", "ollama")),
        *((with_mtp, "qwen3.5 moe", form) for form in ("safetensors", "gguf")),
        *((with_assistant, "gemma 4 small", form) for form in ("safetensors", "clusters", "gguf")),
        (with_assistant, "gemma 4 moe", "safetensors"),
    ],
)
def test_logits_match_transformers(make, family, form, tmp_path, monkeypatch):
    *paths, expected = make(tmp_path, family, form)
    (target, drafter), rows = loaded(*paths), record_draft_logits(monkeypatch)
    sharpened(monkeypatch)
    target.model.prefill_rows, prompt = 32, random_ids(70)
    plain = eager(target).generate(prompt, max_tokens=70, **OPTIONS).token_ids
    llm = eager(target, drafter, Oracle({(*prompt,): plain}, right=0.7, depth=3), rows=12)

    def pause(engine):
        """Has the drafter sit out more tokens than it holds unread."""
        done = engine.requests[0].stats.tokens if engine.requests else 0
        drafter.max_depth = 0 if 15 <= done < 55 else 3

    (reply,) = run_together(llm, [prompt], pause, max_tokens=70, **OPTIONS)
    assert reply.token_ids == plain
    assert min(reply.stats.accepted, reply.stats.rejected) > 10
    drafted_at = {len(context) - len(prompt) for context, _ in rows}
    assert min(drafted_at) < 15 < 55 <= max(drafted_at)
    assert drafted_at.isdisjoint(range(15, 55))
    check(rows, expected)

    engine_of(llm).cache.clear()
    llm = eager(target, drafter, rows=12)
    llm.generate(prompt, max_tokens=8, **OPTIONS)
    for again, cached in ((prompt, 69), (prompt + plain[:8] + random_ids(9, seed=1), 77)):
        rows.clear()
        assert llm.generate(again, max_tokens=6, **OPTIONS).stats.cached_tokens >= cached
        check(rows, expected, count=4)


@pytest.mark.parametrize("make", [with_mtp, with_assistant])
def test_a_request_has_the_drafts_that_it_has_alone_in_a_batch_and_after_preemption(
    make, tmp_path, monkeypatch
):
    family, window = (
        ("qwen3.5", {}) if make is with_mtp else ("gemma 4 small", {"sliding_window": 24})
    )
    *paths, expected = make(tmp_path, family, "safetensors", **window)
    (target, drafter), rows = loaded(*paths), record_draft_logits(monkeypatch)
    sharpened(monkeypatch)
    drafter.max_depth, prompts = 3, [random_ids(length, seed=length) for length in (5, 23, 60)]
    llm = eager(target, drafter)
    alone = [llm.generate(prompt, max_tokens=10, **OPTIONS).token_ids for prompt in prompts]
    engine, each = engine_of(llm), dict(rows)
    engine.cache.clear()
    rows.clear()

    def preempt(engine):
        if len(engine.requests) == 3 and engine.requests[2].stats.passes == 3:
            engine._preempt(engine.requests[2])

    together = run_together(llm, prompts, preempt, max_tokens=10, **OPTIONS)
    assert [reply.token_ids for reply in together] == alone
    common = rows.keys() & each.keys()
    assert len(common) > 0.6 * len(each)
    assert all(rows[key].tobytes() == each[key].tobytes() for key in common)
    check(rows, expected)
    engine.cache.clear()
    assert held_pages(target.model) == 0


def test_an_mtp_layer_scores_frequent_special_and_recent_tokens(tmp_path, monkeypatch):
    for name, value in {
        "FREQUENT_TOKENS": 256,
        "SPECIAL_TOKENS": 60,
        "MOST_RARE_CLUSTERS": 2,
    }.items():
        monkeypatch.setattr(f"forerun.drafters.trimming.{name}", value)
    *paths, expected = with_mtp(tmp_path, "qwen3.5", "safetensors", vocab_size=1090)
    (target, drafter), rows = loaded(*paths), record_draft_logits(monkeypatch)
    prompts = [[300, 400, 3, 700, 900, 410], [3, 4, 600]]
    run_together(eager(target, drafter, chain=1), prompts, max_tokens=3, logit_bias={7: 100})
    for prompt, clusters in zip(prompts, ({0, 1, 3, 7, 8}, {0, 1, 4, 8}), strict=True):
        found, scored = rows[(*prompt, 7), ()], np.isin(np.arange(1090) // 128, [*clusters])
        whole = expected([*prompt, 7], [])
        np.testing.assert_allclose(found, np.where(scored, whole, -np.inf), atol=2e-4, rtol=0)


def test_drafters_borrow_the_targets_embedding_and_head(tmp_path):
    target, drafter = loaded(*with_mtp(tmp_path, "qwen3.5", "safetensors")[:2])
    theirs, own = target.model._weights.matrices, drafter.model._weights.matrices
    assert [own[matrix] is theirs[matrix] for matrix in own if matrix.sensitive] == [True, True]


def test_a_prompt_skips_gemmas_shared_layers_beside_an_assistant(tmp_path):
    target, drafter = loaded(*with_assistant(tmp_path, "gemma 4 small", "safetensors")[:2])
    steps = target.model.blueprint.graph(drafter.reads).steps
    for_all_rows = [step.operation for step in steps if not step.result.logit_rows_only]
    names = " ".join(name for op in for_all_rows for m in op.matrices() for name, _ in m.parts)
    assert ["layers.2.self_attn.k" in names, "layers.2.mlp" in names, "layers.3" in names] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("form", ["clusters", "safetensors"])
def test_an_assistant_serves_a_rule_that_draws_its_tokens(form, tmp_path):
    llm = eager(*loaded(*with_assistant(tmp_path, "gemma 4 small", form)[:2]))
    reply = llm.generate(random_ids(9), max_tokens=40, accept="rejection", **OPTIONS)
    assert min(reply.stats.accepted, reply.stats.rejected) > 0


def trained_on_a_language():
    """In this language each token follows from the two before it, so only a drafter that uses the
    target's state gets it right. No text repeats a pair, so lookup is of no help."""
    target = tiny("qwen3.5", vocab_size=13, tie_word_embeddings=True)
    mtp = mtp_for(target).requires_grad_(True)
    weights = [*{*target.requires_grad_(True).parameters()} | {*mtp.parameters()}]
    optimizer = torch.optim.Adam(weights, 4e-3)
    texts = torch.cartesian_prod(torch.arange(13), torch.arange(13))
    while texts.shape[1] < 28:
        texts = torch.cat([texts, (texts[:, -1:] + 11 * texts[:, -2:-1]) % 13], 1)
    torch.manual_seed(0)
    for _ in range(150):
        batch = texts[torch.randint(len(texts), [24]), :20]
        states, loss = target.model(batch[:, :-1], use_cache=False).last_hidden_state, 0
        for depth in (1, 2, 3):
            logits = target.lm_head(states[:, 1:]).flatten(0, 1)
            loss += torch.nn.functional.cross_entropy(logits, batch[:, depth + 1 :].flatten())
            tokens = batch[:, depth:-1]
            positions = torch.arange(tokens.shape[1]).expand_as(tokens)
            states = mtp.forward_layer(0, states[:, :-1], positions, None, input_ids=tokens)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
    return target.requires_grad_(False), mtp.requires_grad_(False)


def test_a_trained_mtp_layer_gives_over_two_tokens_a_pass_through_auto(tmp_path, always_drafting):
    target, mtp = trained_on_a_language()
    folder = save_with_mtp(tmp_path / "m", target, mtp)
    for path in (folder, write_gguf(tmp_path / "m.gguf", *mtp_gguf_contents(target, mtp))):
        llm = forerun.load(path)
        assert "draft: its own (MTP layer, int8) + lookup" in llm.description
        replies = [
            llm.generate([n, 5], max_tokens=18, temperature=0, cache_salt=str(n)) for n in range(6)
        ]
        assert sum(r.stats.tokens for r in replies) > 2 * sum(r.stats.passes for r in replies)
        lookup = forerun.load(path, draft="lookup").generate([0, 5], max_tokens=18, temperature=0)
        assert lookup.stats.tokens < 1.3 * lookup.stats.passes
