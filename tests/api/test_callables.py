"""Functions as drafters and targets, drafters from files, and asyncio."""

import asyncio
import json

import numpy as np
import pytest
from support import ROOT, eager, engine_of, logits_of

import forerun

OPTIONS = {"max_tokens": 30, "seed": 2}
CYCLE = " red green blue" * 6


@pytest.mark.parametrize(
    "function",
    [
        lambda tokens: tokens[-3:],
        lambda tokens: np.array(tokens[-3:]),
        lambda tokens: "".join(" " + word for word in tokens.text.split()[-3:]),
        lambda tokens: asyncio.sleep(0, tokens[-3:]),
    ],
    ids=["ids", "array", "text", "async"],
)
def test_a_function_drafts(gpt2, function):
    reply = gpt2.with_draft(function, draft_tokens=3).generate(CYCLE, temperature=0, max_tokens=9)
    assert (reply.text, reply.stats.passes) == (" red green blue" * 3, 3)


@pytest.mark.parametrize(
    "result", [[-1], [1.5], 7, "text", [[1]], {"a": 1}, object(), ZeroDivisionError]
)
@pytest.mark.usefixtures("always_drafting")
@pytest.mark.drafter_fallback
def test_nonsense_from_a_drafter_costs_a_warning(tiny, result, caplog):
    def wayward(tokens):
        tokens.clear()
        return 1 / 0 if result is ZeroDivisionError else result

    reply = tiny.with_draft(wayward).generate([1, 2], **OPTIONS)
    assert reply.token_ids == eager(tiny).generate([1, 2], **OPTIONS).token_ids
    assert ["wayward" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_function_with_logits_for_each_position_gains_passes(tiny, tiny_folder, is_async):
    calls = []

    def target(tokens):
        calls.append(len(tokens))
        logits = logits_of(tiny.model, list(tokens))
        return asyncio.sleep(0, logits) if is_async else logits

    reply = forerun.load(target, draft=tiny_folder, draft_tokens=3).generate([1, 2], **OPTIONS)
    assert reply.token_ids == eager(tiny).generate([1, 2], **OPTIONS).token_ids
    assert len(calls) == reply.stats.passes < 15


@pytest.mark.parametrize("form", [lambda p: p, lambda p: dict(enumerate(p.tolist()))])
def test_a_function_with_only_the_next_probabilities_gains_nothing(tiny, form, caplog):
    def target(tokens):
        weights = np.exp(logits_of(tiny.model, list(tokens))[-1])
        return form(weights / weights.sum())

    reply = forerun.load(target, draft="lookup", draft_tokens=3).generate([1, 2, 1], **OPTIONS)
    assert reply.token_ids == eager(tiny).generate([1, 2, 1], **OPTIONS).token_ids
    assert (reply.stats.passes, reply.stats.drafted) == (30, 0)
    assert ["no speed" in message for message in caplog.messages] == [True]


def test_a_function_with_only_text():
    following = {"Hi": " 日本", "Hi 日本": " 🦊!"}
    llm = forerun.load(lambda tokens: following.get(tokens.text, ""), "bytes")
    events = list(llm.stream("Hi"))
    assert "".join(event.text for event in events) == " 日本 🦊!"
    assert events[-1].reply.finish_reason == "stop"


@pytest.mark.parametrize(
    "result", [None, [], [[0.5]], [-1.0, 2.0], "text", {"a": 1}, [["a"], ["b"]]]
)
def test_nonsense_from_a_target_is_a_clear_error(result):
    with pytest.raises(forerun.ForerunError, match=r"target function returned|token id"):
        forerun.load(lambda tokens: result).generate([1, 2])


def test_a_targets_failure_ends_only_its_own_request():
    async def main():
        llm = forerun.load(lambda tokens: np.ones((len(tokens), 5)) * (1 / tokens[0]))
        requests = (llm.agenerate([first], max_tokens=40) for first in (1, 0, 2))
        return await asyncio.gather(*requests, return_exceptions=True)

    kinds = [type(result) for result in asyncio.run(main())]
    assert kinds == [forerun.Reply, ZeroDivisionError, forerun.Reply]


def test_an_async_function_runs_on_its_callers_loop():
    async def main():
        async def target(tokens):
            return {int(asyncio.get_running_loop() is loop): 1.0}

        loop = asyncio.get_running_loop()
        return await forerun.load(target).agenerate([0], max_tokens=2)

    assert asyncio.run(main()).token_ids == [1, 1]


def test_tasks_share_passes_and_can_be_cancelled(tiny):
    llm, sizes = eager(tiny), []
    engine_of(llm).planner.costs.record = lambda rows, seconds, prefill: sizes.append(rows)

    async def main():
        doomed = asyncio.create_task(llm.agenerate([1]))
        await asyncio.sleep(0)
        doomed.cancel()
        stream = llm.astream([1], **OPTIONS)
        others = [llm.agenerate([n], **OPTIONS) for n in range(2, 8)]
        return await asyncio.gather(*others), [event async for event in stream]

    replies, events = asyncio.run(main())
    for n, reply in enumerate([events[-1].reply, *replies], 1):
        assert reply.token_ids == eager(tiny).generate([n], **OPTIONS).token_ids
    assert max(sizes) >= 4
    assert len(sizes) < 400


def test_a_drafter_reads_hidden_states(tiny):
    class Reader(forerun.Drafter):
        reads = (1, -1)

        def __init__(self):
            self.finals = []

        def reusable(self, context):
            return 0

        def read(self, context, start, states):
            self.finals[start:] = states[-1]

        def propose(self, drafts):
            drafts[0].add(0, 5)

    llm = eager(tiny, reader := Reader())
    for _ in range(2):
        reply = llm.generate([1, 2, 3], temperature=0, max_tokens=9)
    choices = (np.array(reader.finals[2:]) @ tiny.model.tables()[1].floats().T).argmax(1)
    assert choices.tolist() == reply.token_ids
    assert reply.stats.cached_tokens == 0


def test_a_drafter_from_a_file_works_in_bench(run, refused, tiny_folder, tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": [1]}\n{"prompt": [1]}')
    draft = f"{ROOT}/examples/bigram_drafter.py"
    options = "bench", "--model", tiny_folder, "--prompts", tmp_path / "p.jsonl", "--draft-tokens=3"
    result = json.loads(run(*options, "--draft", f"{draft}:Bigrams", "--json")[1])["overall"]
    assert result[f"{draft}:Bigrams"]["same_text"]
    assert result[f"{draft}:Bigrams"]["tokens_per_pass"] > 1.1
    assert "named 'Trigrams'" in refused(*options, "--draft", f"{draft}:Trigrams")
    assert "no file" in refused(*options, "--draft", "absent.py:Name")
    (tmp_path / "bad.py").write_text("1 +")
    assert "SyntaxError" in refused(*options, "--draft", f"{tmp_path}/bad.py:Name")
