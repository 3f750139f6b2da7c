"""A generation_config.json gives transformers' text, or is refused by name."""

import json

import pytest
import torch
from support import tiny_model, with_tokenizer
from transformers import GenerationConfig

import forerun

PROMPT = [1, 2, 3]


@pytest.fixture
def load(tiny_folder, tmp_path):
    (tmp_path / "model.safetensors").symlink_to(tiny_folder / "model.safetensors")

    def load_with(values, name="generation_config.json"):
        config = json.loads((tiny_folder / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / name).write_text(json.dumps(values | (config if name == "config.json" else {})))
        return forerun.load(tmp_path, draft=tiny_folder, draft_tokens=3)

    return load_with


def theirs(values, prompt=PROMPT):
    output = tiny_model().generate(torch.tensor([prompt]), GenerationConfig(**values))
    return output[0, len(prompt) :].tolist()


@pytest.mark.parametrize("name", ["generation_config.json", "config.json"])
def test_each_key_gives_transformers_text(load, name):
    common = {"do_sample": False, "max_new_tokens": 60}
    g = theirs(common)
    for values in [
        {"max_new_tokens": 3},
        {"max_new_tokens": None, "max_length": 9},
        {"suppress_tokens": [g[1], g[4]]},
        {"begin_suppress_tokens": [g[0]]},
        {"bad_words_ids": [[g[7]], g[1:3], [3, g[0], 99]]},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2},
        {"forced_eos_token_id": 7},
        {"repetition_penalty": 1.5},
        *(
            [{"eos_token_id": g[2], "min_new_tokens": 3}, {"eos_token_id": g[2], "min_length": 6}]
            * (name[0] == "g")
        ),
    ]:
        expected = theirs(common | values)
        assert load(common | values, name).generate(PROMPT).token_ids == expected != g, values
    forced = common | {"forced_bos_token_id": 9}
    assert load(forced, name).generate([1]).token_ids == theirs(forced, [1])


def test_a_request_comes_before_the_file(load):
    assert load({"max_new_tokens": 3}).generate(PROMPT, max_tokens=5).stats.tokens == 5
    with pytest.raises(
        forerun.ForerunError, match=r"max_length in the model's generation_config\.json"
    ):
        load({"max_length": 3}).generate(PROMPT)


@pytest.mark.parametrize(
    ("values", "options"),
    [
        ({}, {"temperature": 0.7, "top_k": 50, "top_p": 0.9}),
        ({"do_sample": True}, {"temperature": 1, "top_k": 50, "top_p": 1}),
        ({"do_sample": True, "temperature": 1.5}, {"temperature": 1.5, "top_k": 50, "top_p": 1}),
        ({"do_sample": True, "top_k": -1}, {"temperature": 1, "top_k": 0, "top_p": 1}),
        ({"temperature": 1.5}, {"temperature": 0}),
    ],
)
def test_sampling_is_ours_only_if_the_file_says_nothing_of_it(load, values, options):
    llm, common = load(values), {"seed": 1, "max_tokens": 100}
    assert (
        llm.generate(PROMPT, **common).token_ids
        == llm.generate(PROMPT, **common, **options).token_ids
    )


@pytest.mark.parametrize(
    "values",
    [
        {"num_beams": 4},
        {"typical_p": 0.5, "do_sample": True},
        {"sequence_bias": [[[1], -2.0]]},
        {"penalty_alpha": 0.6, "top_k": 4},
        {"temperature": -1},
        {"top_p": "high"},
        {"bad_words_ids": [1]},
        {"max_new_tokens": 0},
    ],
)
def test_a_refusal_names_the_file_and_the_key(load, values):
    with pytest.raises(
        forerun.ForerunError, match=rf"generation_config\.json, {next(iter(values))} "
    ):
        load(values)


def test_keys_that_do_nothing_are_no_fault(load):
    defaults = GenerationConfig._get_default_generation_params()
    assert load(defaults).generate(PROMPT).token_ids == theirs({"max_length": 20})


def test_reasoning_starts_no_branch_with_a_forbidden_token(tmp_path):
    first = forerun.load(with_tokenizer(tmp_path)).reason("hello", max_tokens=2).branches[0]
    llm = forerun.load(
        with_tokenizer(tmp_path, generation={"suppress_tokens": first.token_ids[:1]})
    )
    assert all(
        first.token_ids[0] not in b.token_ids for b in llm.reason("hello", max_tokens=2).branches
    )
