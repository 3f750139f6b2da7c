"""Layers with a sliding window free the pages behind it, and prefixes are reused all the same."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import GEMMA, eager, engine_of, held_pages, random_ids, run_together, save_tiny

from forerun.api.loading import load_target
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.model import ModelDrafter

SYSTEM = random_ids(300)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("gemma"), "gemma3_text", **GEMMA)


@pytest.fixture
def gemma(folder):
    return load_target(folder, threads=1)


def pages_by_window(model):
    return {pool.window: len(pool.holders) for pool in model.pools}


def pages_at_the_end(gemma, prompt, length, idle_bytes):
    engine_of(llm := eager(gemma, LookupDrafter(), rows=8)).cache.target.idle_bytes = idle_bytes
    llm.generate(random_ids(prompt), seed=1, max_tokens=length - prompt)
    pages = pages_by_window(gemma.model)
    engine_of(llm).cache.clear()
    return pages


def test_a_window_holds_no_more_pages_after_1000_tokens_than_after_100(gemma):
    sequence = gemma.model.new_sequence()
    gemma.model.prefill(sequence, random_ids(100))
    assert pages_by_window(gemma.model) == {16: 2, 0: 2}
    gemma.model.prefill(sequence, random_ids(900))
    assert pages_by_window(gemma.model) == {16: 2, 0: 16}
    with pytest.raises(ValueError, match="cannot go back"):
        sequence.fork(500)


def test_a_long_reply_adds_no_pages_to_a_window(gemma):
    """The prompt's end stays forkable, which is one page more."""
    held = [pages_at_the_end(gemma, 10, length, 1 << 28) for length in (230, 1000)]
    assert held == [{16: 3, 0: 4}, {16: 3, 0: 16}]


def test_a_long_prompts_pages_behind_the_window_stay_within_the_idle_limit(gemma):
    limits = [tokens * gemma.model.bytes_per_token for tokens in (0, 190, 900, 1000)]
    assert [pages_at_the_end(gemma, 999, 1000, limit)[16] for limit in limits] == [2, 4, 5, 16]


@pytest.mark.parametrize("jury", [False, True])
def test_a_second_request_reuses_a_system_prompt_longer_than_the_window(folder, tmp_path, jury):
    other = save_tiny(tmp_path, "mistral", sliding_window=70, max_position_embeddings=2048)
    loaded = load_target(folder, **({"jurors": [other], "jury_rule": "product"} if jury else {}))
    llm, options = eager(loaded), {"seed": 1, "logprobs": 0}
    llm.generate([*SYSTEM, 1, *random_ids(200, 1)], max_tokens=500, **options)
    second = [*SYSTEM, 2, *random_ids(50, 2)]
    warm, cold = (each.generate(second, max_tokens=40, **options) for each in (llm, eager(loaded)))
    assert (warm.stats.cached_tokens, cold.stats.cached_tokens) == (len(SYSTEM), 0)
    assert warm.logprobs == cold.logprobs


def test_64_conversations_hit_in_the_room_that_their_windows_need(gemma):
    """That is under half of what their prompts would take without windows."""
    llm, texts = eager(gemma), [[*SYSTEM, n, *random_ids(600, n)] for n in range(64)]
    room = 64 * 450 * gemma.model.bytes_per_token
    engine_of(llm).cache.target.idle_bytes = room
    for turn in range(3):
        for n, text in enumerate(texts):
            reply = llm.generate(text, seed=n, max_tokens=3)
            assert reply.stats.cached_tokens == (len(text) - 11 if turn else len(SYSTEM) * (n > 0))
            text += reply.token_ids + random_ids(10, n)
    assert engine_of(llm).cache.size() <= room
    assert llm.generate([*SYSTEM, 99], max_tokens=1).stats.cached_tokens == len(SYSTEM)


def test_no_history_of_forks_preemptions_and_evictions_changes_a_text(gemma):
    seen, per_token = Counter(), gemma.model.bytes_per_token
    prompts = st.tuples(
        st.sampled_from([1, 64, 79, 130, 300]), st.sampled_from([0, 5, 150]), st.integers(0, 1)
    )

    @settings(max_examples=25)
    @given(
        st.lists(st.lists(prompts, min_size=1, max_size=3), min_size=2, max_size=3),
        st.sampled_from([0, 200, 10_000]),
        st.sampled_from([700, 1500, 100_000]),
    )
    def check(rounds, idle, budget):
        drafters = ModelDrafter(gemma.model), LookupDrafter()
        llm = eager(gemma, *drafters, rows=9, cache_bytes=budget * per_token)
        engine_of(llm).cache.target.idle_bytes = idle * per_token
        for sent in rounds:
            texts = [SYSTEM[:shared] + random_ids(own, seed + 1) for shared, own, seed in sent]
            options = {"seed": 3, "max_tokens": 70, "logprobs": 0}
            for text, reply in zip(texts, run_together(llm, texts, **options), strict=True):
                cold = eager(gemma)
                assert reply.logprobs == cold.generate(text, **options).logprobs
                engine_of(cold).cache.clear()
                seen.update(reused=reply.stats.cached_tokens > 64, rejected=reply.stats.rejected)
        engine_of(llm).cache.clear()
        assert engine_of(llm).cache.size() == held_pages(gemma.model) == 0

    check()
    assert min(seen["reused"], seen["rejected"]) > 5


def test_a_system_prompt_stays_forkable_once_two_texts_have_branched_from_it(gemma):
    """With no room for prompts' ends, the second request must compute it again, but not the
    third."""
    engine_of(llm := eager(gemma)).cache.target.idle_bytes = 600 * gemma.model.bytes_per_token
    texts = [[*SYSTEM, n, *random_ids(900, n)] for n in range(4)]
    cached = [llm.generate(text, max_tokens=1).stats.cached_tokens for text in texts]
    assert cached == [0, 0, len(SYSTEM), len(SYSTEM)]


def test_a_lone_requests_pages_behind_the_window_give_way_to_the_budget(gemma):
    budget, sizes = 800 * gemma.model.bytes_per_token, []
    llm = eager(gemma, cache_bytes=budget)
    run_together(llm, [random_ids(1900)], lambda e: sizes.append(e.cache.size()), max_tokens=9)
    assert max(sizes) <= budget


def test_a_prefix_that_was_sent_alone_outlives_the_text_that_went_on_from_it(gemma):
    engine_of(llm := eager(gemma)).cache.target.idle_bytes = 700 * gemma.model.bytes_per_token
    texts = SYSTEM, [*SYSTEM, 1, *random_ids(900)], random_ids(200, 5), [*SYSTEM, 2, 3]
    cached = [llm.generate(text, max_tokens=1).stats.cached_tokens for text in texts]
    assert cached == [0, len(SYSTEM), 0, len(SYSTEM)]


def test_conversations_that_cannot_be_shortened_meet_no_cliff(tmp_path):
    settings = {"sliding_window": 256, "max_position_embeddings": 1024}
    loaded = load_target(save_tiny(tmp_path, "mistral", **settings))
    llm, texts = eager(loaded), [[n, *random_ids(639, n)] for n in range(16)]
    each = 320 * loaded.model.bytes_per_token + 640 * 43  # a window's pages, and Python's share
    engine_of(llm).cache.target.idle_bytes = 15 * each
    turns = [[llm.generate(t, max_tokens=1).stats.cached_tokens for t in texts] for _ in range(6)]
    assert sum(map(bool, turns[4] + turns[5])) >= 16
