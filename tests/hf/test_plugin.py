"""`generate` with the plug-in gives what it gives without."""

import gc
import weakref

import pytest
import torch
import transformers
from support import DISTILGPT2, GPT2, ROOT, SMOL, random_ids, slow, tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import forerun

FOLDER = {"custom_generate": str(ROOT / "examples/hub_folder"), "trust_remote_code": True}
IDS = torch.tensor([random_ids(20)])
PADDED = {
    "input_ids": torch.tensor([[0, 0, 0, 5, 6, 7], [1, 2, 3, 4, 5, 6], [0, 9, 9, 9, 9, 9]]),
    "attention_mask": torch.tensor([[0, 0, 0, 1, 1, 1], [1] * 6, [0, 1, 1, 1, 1, 1]]),
    "pad_token_id": 0,
}
ARCHITECTURES = {
    "llama": ({}, True),
    "mistral": ({"sliding_window": 8}, True),
    "gemma2": ({"sliding_window": 8, "head_dim": 12}, True),
    "qwen3_moe": ({"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}, True),
    "gpt_neox": ({}, True),
    "phi3": ({}, True),
    "opt": ({"ffn_dim": 64, "word_embed_proj_dim": 72}, True),
    "bloom": ({}, False),
    "gpt_neo": ({"attention_types": [[["global", "local"], 1]], "window_size": 8}, False),
}


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture
def plugin(model):
    """Drafts with the target in int4, which is often right and often wrong."""
    return forerun.hf.assisted(model, draft_weights="int4", draft_tokens=3)


@pytest.fixture(scope="module")
def gpt2():
    return AutoModelForCausalLM.from_pretrained(GPT2), AutoTokenizer.from_pretrained(GPT2)


def both(model, plugin, **options):
    options = {
        "max_new_tokens": 30,
        **({} if "input_ids" in options else {"inputs": IDS}),
        **options,
    }
    plain, fast = model.generate(**options), model.generate(**options, custom_generate=plugin)
    assert sum(stats.accepted for stats in plugin.stats) > 0
    return plain, fast


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_greedy_output_on_many_architectures(family):
    settings, takes_trees = ARCHITECTURES[family]
    model, draft = tiny_model(family, **settings), tiny_model(family, **settings)
    for weight in draft.parameters():
        weight += 0.03 * torch.randn_like(weight)
    plugin = forerun.hf.assisted(draft, draft_weights="f32", draft_tokens=4)
    assert torch.equal(*both(model, plugin, max_new_tokens=40))
    assert plugin.stats[0].rejected > 0
    assert plugin._engine(model).target.model.takes_trees == takes_trees


@pytest.mark.parametrize(("name", "draft"), [(SMOL, "auto"), slow(GPT2, DISTILGPT2)])
@pytest.mark.usefixtures("always_drafting")
def test_greedy_output_on_real_models(name, draft):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    inputs = AutoTokenizer.from_pretrained(name)("One, two, three. One, two,", return_tensors="pt")
    assert torch.equal(*both(model, forerun.hf.assisted(draft), **inputs))


class OnlyEven(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores.masked_fill(
            torch.arange(scores.shape[1]) % (2 + input_ids.shape[1] % 5) == 1, -1e9
        )


class AfterTwoLarge(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return (input_ids[:, -2:] > 60).all(1)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "suppress_tokens": [3, 4]},
        {"eos_token_id": list(range(20)), "min_new_tokens": 12},
        {"max_new_tokens": None, "max_length": 33},
        {"logits_processor": [OnlyEven()]},
        {"stopping_criteria": [AfterTwoLarge()], **PADDED},
        {"stopping_criteria": [AfterTwoLarge()], "eos_token_id": 100, **PADDED},
        {"eos_token_id": list(range(10, 20)), "repetition_penalty": 1.3, **PADDED},
    ],
)
def test_options_are_honoured(model, plugin, options):
    assert torch.equal(*both(model, plugin, **options))


def test_the_whole_result_and_its_cache(model, plugin):
    outputs = {f"output_{name}": True for name in ("scores", "logits", "hidden_states")}
    options = {"return_dict_in_generate": True, "repetition_penalty": 1.3, **outputs, **PADDED}
    plain, fast = both(model, plugin, **options)
    assert torch.equal(plain.sequences, fast.sequences)
    for name in ("scores", "logits"):
        torch.testing.assert_close(fast[name], plain[name], atol=1e-4, rtol=0)
    torch.testing.assert_close(fast.hidden_states[1:], plain.hidden_states[1:], atol=1e-4, rtol=0)
    mask = torch.nn.functional.pad(PADDED["attention_mask"], (0, 30), value=1)
    further = {"input_ids": plain.sequences, "attention_mask": mask, "pad_token_id": 0}
    expected = model.generate(**further, cache=plain.cache, max_new_tokens=8)
    again = model.generate(**further, cache=fast.cache, max_new_tokens=4, custom_generate=plugin)
    further = {"input_ids": again, "attention_mask": torch.nn.functional.pad(mask, (0, 4), value=1)}
    assert torch.equal(model.generate(**further, cache=fast.cache, max_new_tokens=4), expected)


def test_sampling_draws_its_seed_from_torch(model, plugin):
    def sample(seed, method=plugin, **options):
        torch.manual_seed(seed)
        options = {"do_sample": True, "temperature": 0.8, "num_return_sequences": 2, **options}
        return model.generate(IDS, max_new_tokens=20, custom_generate=method, **options)

    first = sample(1)
    assert torch.equal(first, sample(1, forerun.hf.assisted("none")))
    assert not torch.equal(first, sample(2))
    assert not torch.equal(*first)
    assert torch.equal(sample(1, top_k=1)[:1], model.generate(IDS, max_new_tokens=20))


def test_the_temperature_is_applied_once(model):
    torch.manual_seed(0)
    options = {"do_sample": True, "temperature": 0.5, "top_k": 0, "num_return_sequences": 600}
    drawn = model.generate(
        IDS, max_new_tokens=1, custom_generate=forerun.hf.assisted("none"), **options
    )
    chance, best = (model(IDS).logits[0, -1] / 0.5).softmax(-1).max(-1)
    assert abs((drawn[:, -1] == best).float().mean() - chance) < 0.06


def test_changed_weights_are_noticed_and_the_model_can_be_freed():
    model, plugin = tiny_model(), forerun.hf.assisted("lookup")
    for seed in (1, 2):
        model.load_state_dict(tiny_model(seed=seed).state_dict())
        expected = model.generate(IDS, max_new_tokens=9)
        assert torch.equal(model.generate(IDS, max_new_tokens=9, custom_generate=plugin), expected)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_through_a_pipeline(gpt2):
    pipeline = transformers.pipeline("text-generation", gpt2[0], tokenizer=gpt2[1])
    plugin, options = (
        forerun.hf.assisted("lookup", draft_tokens=2),
        {"do_sample": False, "max_new_tokens": 12},
    )
    assert pipeline("a b c a b c a b", custom_generate=plugin, **options) == pipeline(
        "a b c a b c a b", **options
    )
    assert plugin.stats[0].accepted


def test_a_streamer_gets_the_reply_and_its_end(gpt2):
    model, tokenizer = gpt2
    streamer = transformers.TextIteratorStreamer(tokenizer, timeout=1)
    plugin = forerun.hf.assisted("lookup")
    found = model.generate(IDS, max_new_tokens=9, custom_generate=plugin, streamer=streamer)
    assert "".join(streamer) == tokenizer.decode(found[0])


@pytest.mark.usefixtures("always_drafting")
def test_the_folder_takes_an_assistant_a_streamer_and_stop_strings(gpt2):
    model, tokenizer = gpt2
    inputs = tokenizer("Monday, Tuesday, Wednesday,", return_tensors="pt")
    options = {**inputs, "max_new_tokens": 30, "stop_strings": ["unda"], "tokenizer": tokenizer}
    expected = model.generate(**options)
    assistant = AutoModelForCausalLM.from_pretrained(DISTILGPT2)
    streamer = transformers.TextIteratorStreamer(tokenizer, timeout=1)
    found = model.generate(**options, **FOLDER, assistant_model=assistant, streamer=streamer)
    assert torch.equal(found, expected)
    assert "".join(streamer) == tokenizer.decode(expected[0])
    assert tokenizer.decode(expected[0]).endswith("Sunday")
    assert forerun.hf.generation._last_used[model][1].stats[0].accepted


def test_the_hidden_states_of_a_model_whose_embedding_is_offloaded(tiny_folder, tmp_path):
    from transformers import AutoModelForCausalLM

    parts = "model.layers", "model.norm", "model.rotary_emb", "lm_head"
    places = dict.fromkeys(parts, "cpu") | {"model.embed_tokens": "disk"}
    model = AutoModelForCausalLM.from_pretrained(
        tiny_folder, device_map=places, offload_folder=tmp_path
    )
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_hidden_states": True}
    ids, plug_in = torch.tensor([[1, 2, 3]]), forerun.hf.assisted("lookup")
    found = model.generate(ids, custom_generate=plug_in, **options).hidden_states
    expected = model.generate(ids, **options).hidden_states
    torch.testing.assert_close(found[-1][-1], expected[-1][-1], atol=1e-4, rtol=0)
