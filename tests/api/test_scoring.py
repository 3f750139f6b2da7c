"""A prompt's log-probabilities, in the library and over HTTP."""

import json
import math
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from serving import serving
from support import GPT2, ROOT, eager, random_ids, save_tiny, tiny_model
from tiny_families import HYBRIDS

import forerun
from forerun.api.loading import load_target
from forerun.drafters.lookup import LookupDrafter

PROMPT = random_ids(150)


def values(logprobs):
    return [own.logprob for own in logprobs]


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_they_are_transformers_own(tmp_path, backend):
    with torch.no_grad():
        rows = tiny_model()(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1)
    llm = forerun.load(save_tiny(tmp_path), draft="lookup", backend=backend)
    for _ in range(2):  # the second time, the prefix cache has the prompt
        reply = llm.generate(PROMPT, prompt_logprobs=2, max_tokens=0)
        assert (reply.token_ids, reply.finish_reason) == ([], "length")
        assert [own.token_id for own in reply.prompt_logprobs] == PROMPT[1:]
        assert np.allclose(values(reply.prompt_logprobs), rows[range(149), PROMPT[1:]], atol=1e-3)
        assert [own.top[0][0] for own in reply.prompt_logprobs] == rows.argmax(-1).tolist()


@pytest.mark.parametrize("family", ["llama", *HYBRIDS])
def test_they_are_the_bits_of_decoding_and_change_no_text(tmp_path, family):
    kind, settings = HYBRIDS.get(family, (family, {}))
    folder = save_tiny(tmp_path, kind, **settings)
    llm = eager(load_target(folder), LookupDrafter(), rows=8, cache_bytes=1)
    options = {"max_tokens": 80, "seed": 1, "temperature": 1, "ignore_eos": True, "logprobs": 0}
    written = llm.generate(PROMPT[:20], **options)
    scoring = {
        "prompt": PROMPT[:20] + written.token_ids[:70],
        "prompt_logprobs": 0,
        "max_tokens": 0,
    }
    scored, both = llm.generate_many(
        [scoring, {"prompt": PROMPT[:20], "prompt_logprobs": 0, "seed": 1}], **options
    )
    assert values(scored.prompt_logprobs) == values(both.prompt_logprobs + written.logprobs[:70])
    assert both.token_ids == written.token_ids


def test_one_token_a_jury_and_a_function(tiny_folder, tmp_path):
    jury = {"jurors": [save_tiny(tmp_path, seed=1)], "jury_rule": "min", "abstain_below": 1}
    llm, options = forerun.load(tiny_folder, **jury), {"prompt_logprobs": 0, "max_tokens": 0}
    assert llm.generate([5], **options).prompt_logprobs == []
    assert all(
        -50 < value < 0 for value in values(llm.generate(PROMPT[:5], **options).prompt_logprobs)
    )
    llm = forerun.load(lambda tokens: {97: 0.25, 98: 0.75}, "bytes", draft="none")
    scores = values(llm.generate("aabc", **options).prompt_logprobs)
    assert scores == pytest.approx([math.log(0.25), math.log(0.75), -math.inf])
    with pytest.raises(forerun.ForerunError, match="max_tokens must be"):
        llm.generate("a", max_tokens=0)


def test_memory_does_not_grow_with_prompt_times_vocabulary(gpt2, monkeypatch):
    llm, rows, forward = gpt2.with_draft("none"), [], gpt2.model.forward

    def counting(batch, layers):
        rows.append(sum(entry.num_logits for entry in batch))
        return forward(batch, layers)

    monkeypatch.setattr(gpt2.model, "forward", counting)
    tracemalloc.start()
    reply = llm.generate(random_ids(400), prompt_logprobs=1, max_tokens=0)
    held = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(reply.prompt_logprobs), max(rows)) == (399, 64)
    assert held < 400 * gpt2.model.vocab_size * 4 / 2


def test_echo_gives_them_over_http(gpt2):
    text, llm = "One, two, three", gpt2.with_draft("none")
    expected = llm.generate(text, prompt_logprobs=0, logprobs=0, max_tokens=2, temperature=0)
    fields = {"echo": True, "logprobs": 1, "temperature": 0}
    with serving(llm) as served:
        only = served.complete(text, max_tokens=0, **fields).choices[0]
        more = served.complete(text, max_tokens=2, **fields).choices[0]
        chunks = [c.choices[0] for c in served.complete(text, max_tokens=2, stream=True, **fields)]
        assert served.complete(text, max_tokens=0, echo=True).choices[0].text == text
        ending = served.complete(text, max_tokens=1, logit_bias={"50256": 100}, **fields)
    assert (only.text, "".join(only.logprobs.tokens)) == (text, text)
    assert only.logprobs.token_logprobs == [None, *values(expected.prompt_logprobs)]
    assert more.logprobs.token_logprobs == only.logprobs.token_logprobs + values(expected.logprobs)
    assert all(map(more.text.startswith, more.logprobs.tokens, more.logprobs.text_offset))
    assert more.logprobs.top_logprobs[0] is None
    assert [
        v for c in chunks if c.logprobs for v in c.logprobs.token_logprobs
    ] == more.logprobs.token_logprobs
    assert "".join(chunk.text for chunk in chunks) == more.text
    assert len(ending.choices[0].logprobs.tokens) == len(only.logprobs.tokens) + 1


QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "a large dog", "blue"], "right": 0},
    {"text": "One, two, three,", "choices": ["seven cats", "four", "é 猫"], "right": 1},
    {"text": "Water freezes and becomes", "choices": ["fire", "very loud", "ice"], "right": 2},
]


@pytest.mark.slow
def test_lm_eval_gives_the_scores_of_its_transformers_back_end(gpt2, tmp_path):
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = {
        "task": "ours",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "data.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "right",
    }
    (tmp_path / "ours.yaml").write_text(json.dumps(task))

    def scores(backend, arguments):
        command = [sys.executable, "-m", "lm_eval", "--model", backend, "--model_args", arguments]
        command += ["--tasks", "ours", "--include_path", tmp_path, "--device", "cpu"]
        command += ["--log_samples", "--output_path", tmp_path / backend]
        environment = os.environ | {"HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path)}
        subprocess.run(command, check=True, cwd=ROOT, env=environment)
        (samples,) = (tmp_path / backend).rglob("samples_*.jsonl")
        rows = list(map(json.loads, samples.read_text().splitlines()))
        pairs = [pair for row in rows for pair in row["filtered_resps"]]
        return [float(p[0]) for p in pairs], [p[1] for p in pairs], [row["acc"] for row in rows]

    with serving(gpt2.with_draft("none")) as served:
        ours = scores("local-completions", f"model={GPT2},base_url={served.url}/v1/completions")
    theirs = scores("hf", f"pretrained={GPT2},dtype=float32")
    assert (len(ours[0]), ours[1:]) == (9, theirs[1:])
    assert ours[0] == pytest.approx(theirs[0], abs=2e-3)
