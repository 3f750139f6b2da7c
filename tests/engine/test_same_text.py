"""Token ids and log-probabilities are those of plain decoding, whatever drafts."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from gguf_files import save_gguf
from hypothesis import given, settings
from hypothesis import strategies as st
from support import VOCABULARY, Coverage, Oracle, eager, engine_of, random_ids, save_tiny
from tiny_gguf_models import mix, wide_model

from forerun.api.loading import load_target
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.model import ModelDrafter
from forerun.drafters.recycle import RecycleDrafter
from forerun.engine.drafter import Drafter

token = st.integers(0, VOCABULARY - 1)
requests = st.fixed_dictionaries(
    {
        "temperature": st.sampled_from([0, 0.3, 0.7, 1.5]),
        "seed": st.integers(0, 2**31),
        "max_tokens": st.integers(1, 50),
        "logprobs": st.just(2),
    },
    optional={
        "top_k": st.sampled_from([0, 1, 5]),
        "top_p": st.sampled_from([0.5, 1.0]),
        "min_p": st.just(0.1),
        "repetition_penalty": st.just(1.3),
        "presence_penalty": st.just(0.7),
        "frequency_penalty": st.sampled_from([-0.5, 1.0]),
        "logit_bias": st.dictionaries(token, st.sampled_from([-5, 2]), max_size=4),
        "stop_token_ids": st.lists(token, max_size=2),
        "max_draft_tokens": st.sampled_from([64, 3]),
    },
)
prompts = st.builds(random_ids, st.sampled_from([1, 5, 60, 130]), st.integers(0, 3))


def same(a, b):
    return (a.token_ids, a.logprobs, a.finish_reason) == (b.token_ids, b.logprobs, b.finish_reason)


@pytest.mark.parametrize("kind", ["oracle", "model", "lookup", "recycle", "all", "all on Q4_K_M"])
def test_any_drafter_gives_the_plain_reply(tiny, tiny_folder, tmp_path, kind):
    plain_target = tiny
    if "Q4_K_M" in kind:
        tiny_folder = save_gguf(tmp_path / "m.gguf", wide_model("llama"), mix("Q4_K_M"))
        plain_target, tiny = (load_target(tiny_folder, threads=threads) for threads in (1, 3))
    replies, seen = {}, Coverage()
    drafters = {
        "oracle": Oracle(replies, right=0.75, width=3),
        "model": ModelDrafter(load_target(tiny_folder, "f32" if "Q4" in kind else "int4").model),
        "lookup": LookupDrafter(),
        "recycle": RecycleDrafter(),
    }
    llm = eager(tiny, *(drafters.values() if "all" in kind else [drafters[kind]]), rows=24)

    @settings(max_examples=80)
    @given(prompts, requests)
    def check(prompt, options):
        plain = eager(plain_target).generate(prompt, **options)  # with a cold cache
        replies[tuple(prompt)] = plain.token_ids
        reply = llm.generate(prompt, trace=True, **options)
        assert same(reply, plain)
        stats = reply.stats
        assert stats.tokens == stats.passes + stats.accepted == len(reply.token_ids)
        assert stats.drafted == stats.accepted + stats.rejected
        assert max(len(step.draft) for step in reply.trace) <= options.get("max_draft_tokens", 64)
        seen.add(reply)

    check()
    seen.check()


def test_requests_that_share_passes_equal_their_runs_alone(tiny, tiny_folder):
    draft = ModelDrafter(load_target(tiny_folder, "int4").model)
    llm, seen = eager(tiny, draft, LookupDrafter(), rows=60), Coverage()
    engine, crowds = engine_of(llm), []
    plan = engine.planner.plan
    engine.planner.plan = lambda reqs, rows: crowds.append(len(reqs)) or plan(reqs, rows)

    @settings(max_examples=15)
    @given(st.lists(st.tuples(prompts, requests), min_size=2, max_size=8))
    def check(batch):
        with ThreadPoolExecutor(len(batch)) as threads:
            tasks = [threads.submit(llm.generate, p, trace=True, **options) for p, options in batch]
        for (prompt, options), task in zip(batch, tasks, strict=True):
            assert same(task.result(), eager(tiny).generate(prompt, **options))
            seen.add(task.result())

    check()
    seen.check()
    assert max(crowds) >= 3


@pytest.mark.parametrize("vocabulary", [VOCABULARY - 20, VOCABULARY + 27])
@pytest.mark.parametrize("length", [60, 100])
def test_a_draft_with_another_padding_and_a_short_context(
    tiny, tmp_path, vocabulary, length, caplog
):
    folder = save_tiny(tmp_path, "gpt2", vocab_size=vocabulary, max_position_embeddings=64)
    llm = eager(tiny, ModelDrafter(load_target(folder).model), chain=6)
    options = {"max_tokens": 120, "seed": 1, "trace": True}
    reply = llm.generate(random_ids(length), **options)
    assert same(reply, eager(tiny).generate(random_ids(length), **options))
    assert all(step.draft for step in reply.trace[1:-1])
    assert not caplog.records


@pytest.mark.parametrize(
    "misdeed",
    [
        lambda draft: 1 / 0,
        lambda draft: draft.add(0, VOCABULARY),
        lambda draft: draft.add(5, 1),
        lambda draft: draft.add(0, 1, float("nan")),
        lambda draft: draft.add(0, "one"),
        lambda draft: [draft.add(node, 1) for node in range(10**9)],
    ],
)
@pytest.mark.drafter_fallback
def test_a_failing_drafter_costs_only_a_warning(tiny, misdeed, caplog):
    class Faulty(Drafter):
        def propose(self, drafts):
            misdeed(drafts[0])

    options = {"max_tokens": 20, "seed": 1}
    reply = eager(tiny, Faulty()).generate([1, 2], **options)
    assert same(reply, eager(tiny).generate([1, 2], **options))
    assert ["Faulty" in message for message in caplog.messages] == [True]
