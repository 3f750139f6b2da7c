"""Each family keeps the same text with trees, batches, a warm cache, forks and preemption."""

import pytest
from gguf_files import save_gguf
from support import Coverage, Oracle, eager, engine_of, random_ids, run_together, save_tiny
from tiny_families import FAMILIES
from tiny_gguf_models import mix, wide_model

from forerun.api.loading import load_target
from forerun.engine.loop import Engine

OPTIONS = {"max_tokens": 40, "temperature": 1.0, "seed": 3, "logprobs": 2}
START = random_ids(70)
PROMPTS = [[5], START, START + random_ids(45, seed=1), START[:66] + random_ids(9, seed=2)]


def text_of(reply):
    return reply.token_ids, reply.logprobs


@pytest.mark.parametrize("stored", ["safetensors", "Q4_K_M"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_text_is_that_of_plain_decoding(family, stored, tmp_path, monkeypatch):
    if stored == "safetensors":
        path = save_tiny(tmp_path, FAMILIES[family][0], **FAMILIES[family][1])
    else:
        path = save_gguf(tmp_path / "m.gguf", wide_model(family), mix(stored))
    alone, target = (load_target(path, threads=threads) for threads in (1, 3))
    alone.model.prefill_rows = 1
    plain = [eager(alone).generate(prompt, **OPTIONS) for prompt in PROMPTS]
    oracle = Oracle({(*p,): r.token_ids for p, r in zip(PROMPTS, plain, strict=True)}, 0.75, 3)
    expected, seen = list(map(text_of, plain)), Coverage()

    for rows in (7, 50, 512):
        target.model.prefill_rows, llm, cached = rows, eager(target, oracle, rows=40), 0
        for prompt, text in zip(PROMPTS * 2, expected * 2, strict=True):
            reply = llm.generate(prompt, trace=True, **OPTIONS)
            assert text_of(reply) == text
            seen.add(reply)
            cached += reply.stats.cached_tokens
        assert cached > 2 * len(START)
    seen.check()

    preempted, preempt = [], Engine._preempt

    def record(engine, req):
        preempted.extend([req] if req in engine.requests and req.stats.tokens else [])
        preempt(engine, req)

    def squeeze(engine):
        engine.cache.budget = 1 if engine.requests and engine.requests[0].stats.passes == 3 else 1e9

    monkeypatch.setattr(Engine, "_preempt", record)
    together = run_together(llm := eager(target, oracle, rows=60), PROMPTS, squeeze, **OPTIONS)
    assert list(map(text_of, together)) == expected
    assert preempted
    assert not engine_of(llm).requests
