"""When the cache is full, requests wait or are computed again, and their texts stay the same."""

import pytest
from serving import serving
from support import (
    eager,
    engine_of,
    held_pages,
    random_ids,
    run_together,
    save_tiny,
    shared_data,
    state_of,
)

import forerun
from forerun.api.llm import service_of
from forerun.api.loading import load_target
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.model import ModelDrafter
from forerun.drafters.recycle import RecycleDrafter
from forerun.engine.loop import Engine

RECORDS = [{"prompt": random_ids(20 + 9 * i, seed=i), "seed": i} for i in range(6)]


@pytest.fixture
def preemptions(monkeypatch):
    seen, preempt = [], Engine._preempt

    def record(engine, req):
        seen.extend([req] if req in engine.requests else [])
        preempt(engine, req)

    monkeypatch.setattr(Engine, "_preempt", record)
    return seen


@pytest.mark.parametrize("accept", ["exact", "typical"])
def test_preempted_requests_go_on_as_they_would_have(tiny, preemptions, accept):
    def replies(**budget):
        llm = eager(
            tiny, RecycleDrafter(), LookupDrafter(), ModelDrafter(tiny.model), rows=24, **budget
        )
        replies = llm.generate_many(RECORDS, max_tokens=300, logprobs=0, accept=accept)
        return [(reply.token_ids, reply.logprobs) for reply in replies]

    expected = replies()
    assert not preemptions
    assert replies(cache_bytes=1400 * tiny.model.bytes_per_token) == expected
    assert preemptions


@pytest.mark.parametrize("head", ["mlp-untied", "eagle3"])
def test_heads_read_a_preempted_request_again(preemptions, head):
    target = load_target(shared_data("heads") / "target")
    llm = target.with_draft(shared_data("heads") / head, draft_tokens=2)
    engine = engine_of(llm)
    records = [{"prompt": [i + 1, 2, 3], "seed": i, "max_tokens": 40} for i in range(3)]
    reqs = [state_of(llm, service_of(llm).request(r.pop("prompt"), r)) for r in records]
    for req in reqs:
        engine.submit(req)
    for step in range(1000):
        engine.cache.budget = 1 if step % 7 == 6 else 1e9
        engine.step() if engine.requests else None
    assert preemptions
    for req in reqs:
        alone = eager(target).generate(req.request.prompt, seed=req.context.seed, max_tokens=40)
        assert req.reply(engine.target).token_ids == alone.token_ids


@pytest.mark.parametrize("drafts", [False, True])
def test_the_pages_of_the_target_and_its_draft_stay_within_the_budget(tiny_folder, drafts):
    target, draft, held = load_target(tiny_folder), load_target(tiny_folder).model, []
    drafters = [ModelDrafter(draft)] * drafts
    llm = eager(target, *drafters, chain=3, cache_bytes=1500 * draft.bytes_per_token)

    def count(engine):
        held.append(64 * (held_pages(target.model) + held_pages(draft)))

    replies = run_together(llm, [random_ids(200, n) for n in range(16)], count, max_tokens=150)
    assert 1000 < max(held) <= 1500
    assert all(bool(reply.stats.accepted) == drafts for reply in replies)


@pytest.mark.parametrize("budget", [700, 1000, 1250, 1500])
@pytest.mark.parametrize("window", [None, 200])
def test_a_request_is_not_started_only_to_be_preempted(tmp_path, preemptions, window, budget):
    folder = save_tiny(tmp_path, "mistral", sliding_window=window, max_position_embeddings=1024)
    loaded = load_target(folder, threads=1)
    llm = eager(loaded, cache_bytes=budget * loaded.model.bytes_per_token)
    run_together(llm, [random_ids(420, n) for n in range(4)], max_tokens=20)
    assert not preemptions


def test_a_preempted_request_waits_for_another_to_end(tiny, preemptions):
    """These seem to share their prompt, but the drafter needs each to compute it."""
    reader = LookupDrafter()
    reader.reads, reader.reusable = (-1,), lambda context: 0
    llm = eager(tiny, reader, chain=0, cache_bytes=900 * tiny.model.bytes_per_token)
    run_together(llm, [random_ids(400)] * 3, max_tokens=60)
    assert 0 < len(preemptions) <= 3


def test_eight_requests_that_share_a_prompt_are_charged_for_it_once(tmp_path):
    loaded, seen = load_target(save_tiny(tmp_path, max_position_embeddings=2048)), []
    llm = eager(loaded, cache_bytes=2000 * loaded.model.bytes_per_token)

    def count(engine):
        slots = engine.cache.size() // loaded.model.bytes_per_token
        seen.append((sum(req.decoding for req in engine.requests), slots))

    run_together(llm, [random_ids(1000)] * 8, count, max_tokens=20)
    assert max(seen) == (8, 1472)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_64_conversations_that_take_turns_all_hit_when_their_bytes_fit(tiny_folder, backend):
    """They fit only if their system prompt counts once."""
    loaded, system = load_target(tiny_folder, backend=backend), random_ids(256)
    llm = eager(loaded, cache_bytes=(256 + 64 * 64 + 1100) * 2 * loaded.model.bytes_per_token)
    texts = [[*system, n, *random_ids(20, n)] for n in range(64)]
    for turn in range(3):
        for n, text in enumerate(texts):
            reply = llm.generate(text, max_tokens=3)
            assert reply.stats.cached_tokens == (len(text) - 6 if turn else 256 * (n > 0))
            text += reply.token_ids + random_ids(5, n)


def test_a_request_larger_than_the_budget_runs_alone(tiny_folder):
    llm = forerun.load(tiny_folder, cache_mb=1e-6)
    assert [reply.stats.tokens for reply in llm.generate_many(RECORDS, max_tokens=9)] == [9] * 6


def test_freed_pages_count_in_the_budget(tiny_folder):
    engine = engine_of(llm := forerun.load(tiny_folder, draft="none"))
    (pool,) = engine.target.model.pools
    engine.cache.budget = 3 * pool.page_bytes
    llm.generate(random_ids(500), max_tokens=1)
    llm.generate([1], max_tokens=2)
    assert len(pool.holders) + len(pool._spare) <= 3


@pytest.mark.parametrize(("cache_mb", "kept"), [(None, 32), (1000, 60)])
def test_a_server_fills_only_a_budget_that_was_chosen(tiny_folder, monkeypatch, cache_mb, kept):
    # A tiny model would never reach that limit.
    monkeypatch.setattr("forerun.engine.cache_manager._SERVER_IDLE_BYTES", 0)
    with serving(forerun.load(tiny_folder, draft="none", cache_mb=cache_mb)) as served:
        sizes = []
        for n in range(60):
            served.complete([n + 1, *random_ids(500, n)], max_tokens=1)
            service_of(served.llm).worker.wait()
            sizes.append(served.metrics()["forerun_cache_bytes"])
    assert sizes[-1] / sizes[0] == pytest.approx(kept, abs=0.5)
