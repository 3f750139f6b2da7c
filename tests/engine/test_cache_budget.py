"""When the cache is full, requests wait or are computed again, and their texts stay the same."""

import pytest
from serving import serving
from support import eager, engine_of, random_ids, shared_data

import forerun
from forerun.api.llm import service_of
from forerun.api.loading import load_target
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.model import ModelDrafter
from forerun.drafters.recycle import RecycleDrafter
from forerun.engine.loop import Engine

RECORDS = [{"prompt": random_ids(20 + 9 * i, seed=i), "seed": i} for i in range(6)]


@pytest.fixture
def evictions(monkeypatch):
    seen, evict = [], Engine._preempt

    def record(engine, req):
        seen.extend([req] if req in engine.requests and req.stats.tokens else [])
        evict(engine, req)

    monkeypatch.setattr(Engine, "_preempt", record)
    return seen


@pytest.mark.parametrize("accept", ["exact", "typical"])
def test_preempted_requests_go_on_as_they_would_have(tiny, evictions, caplog, accept):
    def replies(**budget):
        llm = eager(
            tiny, RecycleDrafter(), LookupDrafter(), ModelDrafter(tiny.model), rows=24, **budget
        )
        replies = llm.generate_many(RECORDS, max_tokens=300, logprobs=0, accept=accept)
        return [(reply.token_ids, reply.logprobs) for reply in replies]

    expected = replies()
    assert not evictions
    assert replies(cache_bytes=700 * tiny.model.bytes_per_token) == expected
    assert evictions
    assert "failed" not in caplog.text


@pytest.mark.parametrize("head", ["mlp-untied", "eagle3"])
def test_heads_read_a_preempted_request_again(evictions, caplog, head):
    target = load_target(shared_data("heads") / "target")
    llm = target.with_draft(shared_data("heads") / head, draft_tokens=2)
    engine = engine_of(llm)
    records = [{"prompt": [i + 1, 2, 3], "seed": i, "max_tokens": 40} for i in range(3)]
    reqs = [
        service_of(llm).request_state(service_of(llm).request(r.pop("prompt"), r), lambda e: None)
        for r in records
    ]
    for req in reqs:
        engine.submit(req)
    for step in range(1000):
        engine.cache_bytes = 1 if step % 7 == 6 else 1e9
        engine.step() if engine.requests else None
    assert evictions
    assert "failed" not in caplog.text
    for req in reqs:
        alone = eager(target).generate(req.request.prompt, seed=req.context.seed, max_tokens=40)
        assert req.reply().token_ids == alone.token_ids


def test_pages_stay_within_the_budget(tiny_folder):
    loaded = load_target(tiny_folder)
    service = service_of(eager(loaded, cache_bytes=900 * loaded.model.bytes_per_token))
    for seed in range(12):
        request = service.request(random_ids(100, seed), {"max_tokens": 250})
        service.engine.submit(service.request_state(request, lambda event: None))
    most = 0
    while service.engine.requests:
        service.engine.step()
        most = max(most, len(loaded.model.pages.holders) * 64)
    assert 600 < most <= 900


def test_a_request_larger_than_the_budget_runs_alone(tiny_folder):
    llm = forerun.load(tiny_folder, cache_mb=1e-6)
    assert [reply.stats.tokens for reply in llm.generate_many(RECORDS, max_tokens=9)] == [9] * 6


@pytest.mark.parametrize(("fill_cache", "kept"), [(False, 32), (True, 60)])
def test_a_server_fills_only_a_budget_that_was_chosen(tiny, monkeypatch, fill_cache, kept):
    monkeypatch.setattr("forerun.server.app._IDLE_BYTES", 0)  # a tiny model would never reach it
    with serving(eager(tiny), fill_cache=fill_cache) as served:
        sizes = []
        for n in range(60):
            served.complete([n + 1, *random_ids(500, n)], max_tokens=1)
            service_of(served.llm).worker.wait()
            sizes.append(served.metrics()["forerun_cache_bytes"])
    assert sizes[-1] / sizes[0] == pytest.approx(kept, abs=0.5)
