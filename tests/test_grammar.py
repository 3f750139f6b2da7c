"""`response_format`: valid JSON, and the same text with any drafter."""

import json
import math

import jsonschema
import pytest
from support import SMOL, Coverage, eager

import forerun
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.model import ModelDrafter
from forerun.loading import load_target

SCHEMA = {
    "type": "object",
    "properties": {
        "animal": {"type": "string", "maxLength": 12},
        "legs": {"type": "integer", "minimum": 0, "maximum": 8},
    },
    "required": ["animal", "legs"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "animal", "schema": SCHEMA}}
PROMPT = (
    'Describe an animal, like {"animal": "cat", "legs": 4} or {"animal": "hen", "legs": 2}, ...'
)


def test_drafts_that_run_past_the_end_change_nothing(smol):
    options = {"response_format": FORMAT, "temperature": 1.2, "logprobs": 0}
    seeds = [{"prompt": PROMPT, "seed": seed} for seed in range(8)]
    expected, coverage = eager(smol).generate_many(seeds, **options), Coverage()
    drafted = eager(smol, LookupDrafter(), ModelDrafter(load_target(SMOL, "int4").model), rows=8)
    for plain in expected:
        reply = drafted.generate(PROMPT, seed=plain.seed, trace=True, **options)
        assert (reply.token_ids, reply.logprobs) == (plain.token_ids, plain.logprobs)
        assert reply.finish_reason == "stop"
        jsonschema.validate(json.loads(reply.text), SCHEMA)
        coverage.add(reply)
    assert min(coverage["accepted"], coverage["rejected"]) > 0


def test_a_drafter_guesses_within_the_grammar(smol):
    llm = eager(smol, ModelDrafter(smol.model), chain=8)
    reply = llm.generate("Hello!", response_format=FORMAT, temperature=0)
    assert reply.stats.rejected == 0
    assert reply.stats.passes == 1 + math.ceil((reply.stats.tokens - 1) / 9)


def test_a_jury_tests_what_it_shares_after_the_mask():
    jury = forerun.load(SMOL, jurors=[SMOL], jury_rule="min", draft="none")
    assert jury.generate("Hello!", max_tokens=3).finish_reason != "abstain"
    assert jury.generate("Hello!", response_format=FORMAT).finish_reason == "abstain"


@pytest.mark.parametrize("way", ["word", "json", "file"])
def test_the_command(run, tmp_path, way):
    (tmp_path / "schema").write_text(json.dumps(SCHEMA), "utf-16")
    given = {"word": "json_object", "json": json.dumps(FORMAT), "file": tmp_path / "schema"}[way]
    options = f"--model={SMOL}", "--temperature=0", "--response-format", given
    status, out, _ = run("generate", 'Repeat this: {"cat": "Tom"}', "--max-tokens=40", *options)
    assert status == 0
    jsonschema.validate(json.loads(out), {"type": "object"} if way == "word" else SCHEMA)


def test_mistakes(refused, tiny_folder):
    assert "json_schema" in refused("generate", "Hi", '--response-format={"type": "xml"}')
    options = "--prompt-ids=1", "--response-format=json_object"
    assert "no tokenizer" in refused("generate", "--model", tiny_folder, *options)
