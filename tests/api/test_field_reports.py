"""Faults that users of other engines have met. Most come from handing a block of tokens to code
that was written for one."""

import pytest
from support import GPT2, Oracle, eager, random_ids, save_tiny

from forerun.api.loading import load_target
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.prediction import PredictionDrafter

CYCLE = " red green blue" * 6
RED, GREEN, BLUE = 2266, 4077, 4171


@pytest.fixture
def cycle(gpt2):
    """Runs the request with lookup, checks it against plain, and returns its events."""

    def stream(**options):
        options = {"temperature": 0, "max_tokens": 24, "logprobs": 1} | options
        events = list(eager(gpt2, LookupDrafter()).stream(CYCLE, trace=True, **options))
        reply, plain = events[-1].reply, eager(gpt2).generate(CYCLE, **options)
        for part in ("text", "token_ids", "finish_reason", "logprobs"):
            assert getattr(reply, part) == getattr(plain, part)
        assert "".join(event.text for event in events) == reply.text
        assert [token for event in events for token in event.token_ids] == reply.token_ids
        assert reply.stats.tokens == len(reply.token_ids) == len(reply.logprobs)
        return events

    return stream


@pytest.mark.parametrize(("end", "ids"), [(GREEN, [RED, GREEN]), (BLUE, [RED, GREEN, BLUE])])
def test_nothing_follows_an_end_token(cycle, end, ids):
    reply = cycle(stop_token_ids=[end])[-1].reply
    assert (reply.token_ids, reply.finish_reason, reply.stats.passes) == (ids, "stop", 2)


@pytest.mark.parametrize(("stop", "text"), [("een bl", " red gr"), (" blue", " red green")])
def test_a_stop_string_inside_a_block(cycle, stop, text):
    reply = cycle(stop=stop)[-1].reply
    assert (reply.text, reply.token_ids) == (text, [RED, GREEN, BLUE])
    assert len(reply.trace[-1].draft) > 3


def test_text_that_only_began_like_a_stop_is_not_lost(cycle):
    assert cycle(stop="blue sky", max_tokens=6)[-1].reply.text == " red green blue" * 2


@pytest.mark.parametrize("limit", range(1, 10))
def test_the_token_limit_is_exact(cycle, limit):
    reply = cycle(max_tokens=limit)[-1].reply
    assert (len(reply.token_ids), reply.finish_reason) == (limit, "length")
    assert reply.stats.passes == min(limit, 2)


def test_penalties_count_every_token_of_a_block(cycle):
    replies = [cycle(frequency_penalty=p, max_tokens=60)[-1].reply for p in (2, 0.5, -2)]
    assert len({reply.text for reply in replies}) == 3
    assert all(reply.stats.accepted for reply in replies)


@pytest.mark.parametrize("weights", ["f32", "bf16", "int8", "int4"])
def test_repetitive_text_does_not_shift(weights):
    target, options = (
        load_target(GPT2, weights),
        {"temperature": 0, "max_tokens": 20, "logprobs": 0},
    )
    plain = eager(target).generate(" word" * 48, **options)
    for length in range(1, 9):
        reply = eager(target, LookupDrafter(), chain=length).generate(" word" * 48, **options)
        assert reply.logprobs == plain.logprobs
        assert reply.stats.accepted


def test_a_full_sliding_window_rolls_back(tmp_path):
    target = load_target(save_tiny(tmp_path, "mistral", sliding_window=16))
    prompt, options = random_ids(20), {"max_tokens": 64, "seed": 1, "logprobs": 0}
    plain = eager(target).generate(prompt, **options)
    wrong = Oracle({tuple(prompt): plain.token_ids}, right=0)
    reply = eager(target, wrong, chain=4).generate(prompt, **options)
    assert reply.logprobs == plain.logprobs
    assert reply.stats.rejected > 200


def test_no_piece_holds_half_a_character(gpt2):
    text = "🦊日本語のテキスト🎉"
    ids = gpt2.tokenizer.encode(text)
    events = list(
        eager(gpt2, LookupDrafter()).stream(text * 5, temperature=0, max_tokens=2 * len(ids))
    )
    assert "".join(event.text for event in events) == events[-1].reply.text == text * 2
    assert any(event.accepted and not event.text for event in events)


def test_tokens_past_the_end_do_not_stay_in_the_cache(smol):
    first = [{"role": "user", "content": "Say hello."}]
    options = {"temperature": 0, "max_tokens": 40, "logprobs": 0}
    plain = eager(smol).generate(first, **options)
    assert plain.finish_reason == "stop"
    second = [
        *first,
        {"role": "assistant", "content": plain.text},
        {"role": "user", "content": "Why?"},
    ]
    prompts = [tuple(eager(smol).encode(messages)) for messages in (first, second)]
    llm = eager(
        smol,
        Oracle({prompts[0]: [*plain.token_ids, 5, 6, 7], prompts[1]: []}, depth=30, below=49152),
    )
    assert llm.generate(first, **options).stats.accepted > 2
    warm = llm.generate(second, **options)
    assert warm.stats.cached_tokens == len(prompts[0]) + len(plain.token_ids) - 1
    assert warm.logprobs == eager(smol).generate(second, **options).logprobs


@pytest.mark.parametrize("right", [0, 1])
def test_the_acceptance_rate_counts_only_what_was_checked(tiny, right):
    options = {"max_tokens": 23, "seed": 1}
    future = eager(tiny).generate([1], **options | {"max_tokens": 40}).token_ids
    stats = eager(tiny, Oracle({(1,): future}, right), chain=4).generate([1], **options).stats
    assert stats.accepted / stats.drafted == right
    assert stats.passes + stats.accepted == stats.tokens == 23


def test_one_request_does_not_ruin_the_next(gpt2):
    def passes(llm):
        return llm.generate(CYCLE, temperature=0, max_tokens=100).stats.passes

    used = eager(gpt2, LookupDrafter(), rows=16)
    used.generate("The history of the world", temperature=1.2, seed=3, max_tokens=250)
    assert passes(used) <= passes(eager(gpt2, LookupDrafter(), rows=16)) + 2 <= 12


@pytest.mark.slow
def test_a_prediction_saves_passes_and_changes_nothing(gpt2):
    options = {"max_tokens": 120, "seed": 4, "temperature": 1.0}
    plain = eager(gpt2).generate("Once", **options)
    words = plain.text.split(" ")
    edited = " ".join(
        [*words[:20], "inserted words", *words[20:45], *words[52:70], "x", *words[71:]]
    )
    passes = []
    for prediction in (edited, "Something else altogether.", ""):
        llm = eager(gpt2, PredictionDrafter(), rows=17)
        reply = llm.generate("Once", prediction=prediction, **options)
        assert reply.token_ids == plain.token_ids
        passes.append(reply.stats.passes)
    assert passes[0] < 24
    assert passes[2] == plain.stats.tokens == 120


def test_a_request_can_switch_drafting_off(cycle):
    assert cycle(max_draft_tokens=0)[-1].reply.stats.drafted == 0
