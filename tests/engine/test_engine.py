"""Requests in the loop: forks, cancelling, cache, and processes."""

import gc
import os
import weakref

import pytest
from support import eager, engine_of, held_pages, random_ids, state_of

import forerun
from forerun.api.llm import service_of
from forerun.api.loading import load_target
from forerun.backends import prefix_cache as prefixes
from forerun.drafters import lookup
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.recycle import RecycleDrafter


def submit(llm, prompt, **options):
    req = state_of(llm, service_of(llm).request(prompt, options))
    engine_of(llm).submit(req)
    return req


def test_requests_with_one_prompt_fork_its_prefill(tiny):
    llm, prompt = eager(tiny), random_ids(300)
    reqs = [submit(llm, prompt, seed=seed, max_tokens=9) for seed in range(3)]
    while engine_of(llm).requests:
        engine_of(llm).step()
    assert [req.stats.cached_tokens for req in reqs] == [0, 299, 299]
    for seed, req in enumerate(reqs):
        assert (
            req.reply(tiny.target).token_ids
            == eager(tiny).generate(prompt, seed=seed, max_tokens=9).token_ids
        )


def test_a_long_prompt_is_read_in_chunks_beside_a_reply(tiny):
    llm = eager(tiny)
    short = submit(llm, [1])
    engine_of(llm).step()
    long = submit(llm, random_ids(400))
    while not long.stats.tokens:
        engine_of(llm).step()
    assert short.stats.tokens > 5


def test_a_reply_ends_where_the_context_does(tiny):
    reply = eager(tiny, LookupDrafter()).generate([1, 2] * 250)
    assert (reply.stats.tokens, reply.finish_reason) == (12, "length")


def test_closing_a_stream_stops_the_work(gpt2):
    llm = eager(gpt2)
    stream = llm.stream("Once", temperature=0)
    next(stream)
    (req,) = service_of(llm).engine.requests
    stream.close()
    assert not engine_of(llm).requests
    assert req.finish_reason is None


def test_drafts_are_streamed_before_what_was_kept(tiny_folder):
    llm = forerun.load(tiny_folder, draft=tiny_folder, draft_weights="f32", draft_tokens=3)
    events = list(llm.stream([1], drafts=True, temperature=0, max_tokens=5))
    assert [(e.draft, e.accepted) for e in events] == [(0, 0), (1, 0), *[(0, 1)] * 3, (0, 0)]
    assert events[1].token_ids == events[-1].reply.token_ids[1:4]


def test_old_requests_leave_a_bounded_cache(tiny_folder, monkeypatch):
    monkeypatch.setattr(prefixes, "IDLE_BYTES", 1 << 20)
    target = load_target(tiny_folder)
    llm = target.with_draft([tiny_folder, "lookup", "recycle"])
    for seed in range(60):
        llm.generate(random_ids(70, seed), max_tokens=8)
    held = held_pages(target.model) * target.model.pools[0].page_bytes
    assert 0.8 * prefixes.IDLE_BYTES < held <= prefixes.IDLE_BYTES
    engine_of(llm).cache.clear()
    assert not held_pages(target.model)


@pytest.mark.parametrize("kind", [LookupDrafter, RecycleDrafter])
def test_earlier_replies_help_later_ones(tiny, kind):
    llm = eager(tiny, kind(), rows=16)
    first, second = (llm.generate([1], temperature=0, max_tokens=60).stats for _ in range(2))
    assert second.passes < 0.7 * first.passes


def test_lookups_history_is_bounded(tiny, monkeypatch):
    monkeypatch.setattr(lookup, "HISTORY_TOKENS", 100)
    llm = eager(tiny, drafter := LookupDrafter())
    for seed in range(20):
        llm.generate([1], seed=seed, max_tokens=30)
    assert 100 < sum(len(index.text) for index in drafter._histories[""]) <= 200


def test_a_model_is_freed_with_its_last_reference(tiny_folder):
    llm = forerun.load(tiny_folder, draft=tiny_folder)
    llm.generate([1], max_tokens=5)
    model = weakref.ref(engine_of(llm).target.model)
    del llm
    gc.collect()
    assert model() is None


def test_a_forked_process_can_go_on(tiny_folder):
    llm = forerun.load(tiny_folder, threads=3)
    expected = llm.generate([1], seed=1, max_tokens=9).token_ids
    if (child := os.fork()) == 0:
        os._exit(llm.generate([1], seed=1, max_tokens=9).token_ids != expected)
    assert os.waitpid(child, 0)[1] == 0


def test_a_misspelt_option_is_not_dropped(tiny):
    with pytest.raises(forerun.ForerunError, match="did you mean max_tokens"):
        eager(tiny).generate([1], max_new_tokens=5)


def test_defaults_come_from_the_model(tiny_folder, tmp_path):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(tiny_folder / name)
    greedy = forerun.load(tiny_folder).generate([1], temperature=0, max_tokens=20).token_ids
    (tmp_path / "generation_config.json").write_text(
        f'{{"top_k": 1, "eos_token_id": [{greedy[9]}]}}'
    )
    assert forerun.load(tmp_path).generate([1]).token_ids == greedy[: greedy.index(greedy[9]) + 1]


def test_a_short_prompt_does_not_wait_for_all_of_a_long_one(tiny):
    llm = eager(tiny)
    long, short = submit(llm, random_ids(500)), submit(llm, [1, 2, 3])
    while not short.stats.tokens:
        engine_of(llm).step()
    assert not long.stats.tokens
