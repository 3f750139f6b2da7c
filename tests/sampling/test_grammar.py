"""`response_format`: valid JSON, and the same text with any drafter."""

import json
import math

import jsonschema
import pytest
from support import SMOL, Coverage, eager

import forerun
from forerun.api.loading import load_target
from forerun.cli.options import REQUEST
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.model import ModelDrafter
from forerun.sampling.response_format import format_of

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


def test_a_drafter_drafts_within_the_grammar(smol):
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


@pytest.mark.parametrize(
    "wrapped",
    [
        SCHEMA,
        {"name": "animal", "schema": SCHEMA},
        {"response_format": FORMAT},
        {"type": "function", "function": {"name": "animal", "parameters": SCHEMA}},
        {"type": "function", "name": "animal", "parameters": SCHEMA},
        {"name": "animal", "input_schema": SCHEMA},
        {"type": "json_object", "schema": SCHEMA},
        {"type": "json_schema", "schema": SCHEMA},
    ],
    ids=range(8),
)
def test_a_schema_is_found_in_its_wrapper(tmp_path, wrapped):
    (tmp_path / "s.json").write_text(json.dumps(wrapped))
    for given in (str(tmp_path / "s.json"), json.dumps(wrapped)):
        assert format_of(REQUEST["response_format"].parse(given)).schema == SCHEMA


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"animal": "cat"},
        {"title": "A"},
        {"name": "a", "schema": {"b": 1}},
        {"type": "text", "schema": SCHEMA},
    ],
)
def test_an_object_with_no_schema_is_refused(refused, tmp_path, given):
    (tmp_path / "s.json").write_text(json.dumps(given))
    assert "no JSON schema" in refused("generate", "Hi", "--response-format", tmp_path / "s.json")


def test_a_chat_is_shown_its_schema_and_raw_text_is_not(smol):
    llm, options = eager(smol), {"response_format": FORMAT}
    shown = llm.encode("Hi", **options)
    assert json.dumps(SCHEMA) in llm.decode(shown)
    assert llm.generate("Hi", max_tokens=1, **options).stats.prompt_tokens == len(shown)
    assert llm.encode("Hi", raw=True, **options) == llm.encode("Hi", raw=True)


def test_json_that_is_cut_off_fails_the_command(run):
    options = f"--model={SMOL}", "--max-tokens=3", "--response-format", json.dumps(SCHEMA)
    status, out, err = run("generate", "Hi", *options)
    assert (status, out[0], "JSON was cut off" in err) == (1, "{", True)
