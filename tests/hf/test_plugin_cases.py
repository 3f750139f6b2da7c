"""Whatever a call holds, the plug-in gives plain `generate`'s result, and speculates where it
can."""

import functools

import peft
import pytest
import torch
import transformers
from support import random_ids, tiny_model
from transformers import DynamicCache
from transformers.models.llama import modeling_llama

import forerun

IDS = torch.tensor([random_ids(20)])
ROWS = torch.tensor([random_ids(12, seed) for seed in range(3)])
MASK = torch.tensor([[0] * 4 + [1] * 8, [1] * 12, [0] + [1] * 11])
BATCH = {"inputs": ROWS, "attention_mask": MASK, "pad_token_id": 0}
WHOLE = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
LINEAR = {"target_modules": ["q_proj", "up_proj"]}
SOFT = {"num_virtual_tokens": 4}


def adapted(kind, **settings):
    model = peft.get_peft_model(tiny_model(), kind(task_type="CAUSAL_LM", **settings)).eval()
    return shaken(model)


def shaken(model):
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    return model


def two_adapters():
    model = adapted(peft.LoraConfig, **LINEAR)
    model.add_adapter("other", peft.LoraConfig(init_lora_weights=False, **LINEAR))
    return model.eval()


def steer(module, inputs, output):
    output = output.clone()
    output[:, -1] += 0.5
    return output


def changed(change, **settings):
    change(model := tiny_model(**settings))
    return model


def hooked():
    return changed(lambda model: model.model.layers[0].register_forward_hook(steer))


def patched(model):
    forward = (mlp := model.model.layers[0].mlp).forward
    mlp.forward = functools.wraps(forward)(lambda x: steer(None, None, forward(x)))


def with_rope(kind, **settings):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0, **settings}
    return tiny_model(max_position_embeddings=24 if kind == "dynamic" else 96, rope_parameters=rope)


def cache_of(model, **inputs):
    cache = DynamicCache(config=model.config)
    model(**inputs, cache=cache)
    return cache


def from_ids(model):
    return {"cache": cache_of(model, input_ids=IDS[:, :15])}


def from_embeddings(model):
    return {"cache": cache_of(model, inputs_embeds=torch.ones(1, 15, 72).cumsum(2).cumsum(1).sin())}


def from_a_batch(model):
    positions = (MASK.cumsum(1) - 1).clamp(min=0)
    inputs = {"input_ids": ROWS, "attention_mask": MASK, "position_ids": positions}
    return {**BATCH, "cache": cache_of(model, **{k: v[:, :8] for k, v in inputs.items()})}


class Scaled(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores - scores.mean(0)


LONG = {"original_max_position_embeddings": 24, "short_factor": [1.0] * 6, "long_factor": [4.0] * 6}
LLAMA3 = {"original_max_position_embeddings": 24, "low_freq_factor": 1, "high_freq_factor": 4}
EARLY = {**BATCH, "eos_token_id": list(range(10, 20))}

# Each has the model, the call's arguments, and whether it must take fewer passes.
CASES = {
    "LoRA": (lambda: adapted(peft.LoraConfig, **LINEAR), {}, True),
    "DoRA": (lambda: adapted(peft.LoraConfig, use_dora=True, **LINEAR), {}, True),
    "saved modules": (
        lambda: adapted(peft.LoraConfig, modules_to_save=["lm_head"], **LINEAR),
        {},
        True,
    ),
    "AdaLoRA": (lambda: adapted(peft.AdaLoraConfig, total_step=9, **LINEAR), {}, True),
    "IA3": (lambda: adapted(peft.IA3Config), {}, True),
    "LoHa": (lambda: adapted(peft.LoHaConfig, **LINEAR), {}, True),
    "LoKr": (lambda: adapted(peft.LoKrConfig, **LINEAR), {}, True),
    "OFT": (lambda: adapted(peft.OFTConfig, oft_block_size=4, **LINEAR), {}, True),
    "VeRA": (lambda: adapted(peft.VeraConfig, r=4, **LINEAR), {}, True),
    "FourierFT": (lambda: adapted(peft.FourierFTConfig, n_frequency=9, **LINEAR), {}, True),
    "HRA": (lambda: adapted(peft.HRAConfig, **LINEAR), {}, True),
    "norm tuning": (lambda: adapted(peft.LNTuningConfig), {}, True),
    "trainable tokens": (
        lambda: adapted(peft.TrainableTokensConfig, token_indices=[1, 2]),
        {},
        True,
    ),
    "aLoRA": (
        lambda: adapted(peft.LoraConfig, alora_invocation_tokens=IDS[0, 9:11].tolist(), **LINEAR),
        {},
        False,
    ),
    "prompt tuning": (lambda: adapted(peft.PromptTuningConfig, **SOFT), {}, False),
    "prefix tuning": (lambda: adapted(peft.PrefixTuningConfig, **SOFT), {}, False),
    "P-tuning": (
        lambda: adapted(peft.PromptEncoderConfig, encoder_hidden_size=8, **SOFT),
        {},
        False,
    ),
    "adapter_names": (
        two_adapters,
        {**BATCH, "adapter_names": ["default", "other", "__base__"]},
        False,
    ),
    "a hook": (hooked, {}, False),
    "a pre-hook": (
        lambda: changed(
            lambda m: m.model.norm.register_forward_pre_hook(lambda _, x: steer(0, 0, x[0]))
        ),
        {},
        False,
    ),
    "a patched forward": (lambda: changed(patched), {}, False),
    "transformers' own hook": (lambda: changed(lambda m: m.enable_input_require_grads()), {}, True),
    "training, without dropout": (lambda: tiny_model().train(), {}, True),
    "dropout": (lambda: tiny_model(attention_dropout=0.5).train(), {}, False),
    "an empty cache": (tiny_model, lambda model: {"cache": DynamicCache()}, True),
    "a cache of ids": (tiny_model, from_ids, True),
    "a cache of embeddings": (tiny_model, from_embeddings, True),
    "a sliding cache": (lambda: tiny_model("mistral", sliding_window=8), from_embeddings, True),
    "a cache for chains": (lambda: tiny_model("bloom"), from_embeddings, True),
    "a batch's cache": (tiny_model, from_a_batch, True),
    "a cache alone": (
        tiny_model,
        lambda m: {**from_ids(m), "inputs": IDS[:, 15:], "attention_mask": torch.ones_like(IDS)},
        False,
    ),
    "a static cache": (tiny_model, {"cache_implementation": "static"}, True),
    "no cache": (tiny_model, {"use_cache": False}, True),
    "linear RoPE": (lambda: with_rope("linear"), {}, True),
    "YaRN": (lambda: with_rope("yarn", original_max_position_embeddings=24), {}, True),
    "Llama 3's RoPE": (lambda: with_rope("llama3", **LLAMA3), {}, True),
    "dynamic RoPE": (lambda: with_rope("dynamic"), {}, False),
    "dynamic RoPE, short": (
        lambda: with_rope("dynamic"),
        {"inputs": IDS[:, :2], "max_new_tokens": 22},
        True,
    ),
    "LongRoPE": (lambda: with_rope("longrope", **LONG), {}, False),
    "LongRoPE, short": (
        lambda: with_rope("longrope", **LONG),
        {"inputs": IDS[:, :2], "max_new_tokens": 22},
        True,
    ),
    "a row that ends early": (tiny_model, EARLY, True),
    "the same with a penalty": (tiny_model, {**EARLY, "repetition_penalty": 1.3}, True),
    "beams": (tiny_model, {"num_beams": 2}, False),
    "a processor across rows": (tiny_model, {**BATCH, "logits_processor": [Scaled()]}, False),
    "embeddings": (tiny_model, {"inputs": None, "inputs_embeds": torch.ones(1, 3, 72)}, False),
    "positions": (tiny_model, {"position_ids": 2 * torch.arange(20)[None]}, False),
    "padding on the right": (tiny_model, {**BATCH, "attention_mask": MASK.flip(1)}, False),
    "a gap in a window": (
        lambda: tiny_model("mistral", sliding_window=8),
        {**BATCH, "attention_mask": MASK.roll(5, 1)},
        False,
    ),
    "a recurrent state": (lambda: tiny_model("mamba"), {}, False),
    "RoBERTa's positions": (
        lambda: tiny_model("roberta", is_decoder=True, pad_token_id=1),
        {"attention_mask": torch.ones_like(IDS)},
        True,
    ),
    "a window in the cache alone": (
        lambda: tiny_model("moshi", sliding_window=8, ffn_dim=64),
        {},
        False,
    ),
    "attention both ways": (lambda: tiny_model(is_causal=False), {}, False),
}


def held_by(cache, mask):
    """Returns the last keys, without those of the padding."""
    keys = cache.layers[-1].keys
    present = torch.nn.functional.pad(mask, (0, keys.shape[2] - mask.shape[1]), value=1).bool()
    return keys.transpose(1, 2)[present]


@pytest.mark.parametrize("case", CASES)
def test_the_result_is_plain_generates(case, caplog):
    make, arguments, speculates = CASES[case]
    model = make()

    def generate(**more):
        own = arguments(model) if callable(arguments) else arguments
        own = {"inputs": IDS, "max_new_tokens": 30, **WHOLE, **own, **more}
        own |= {"input_ids": own.pop("inputs")} if own["inputs"] is not None else {}
        torch.manual_seed(0)
        return model.generate(**own)

    plain = generate()
    texts = [
        row[keep.bool()].tolist()
        for row, keep in zip(plain.sequences, mask_for(plain), strict=True)
    ]

    def draft_token(tokens):
        """Drafts two right tokens, and then a wrong one."""
        text = next((text for text in texts if text[: len(tokens)] == tokens), [])
        return [*text[len(tokens) :][:2], 0]

    plugin, before = forerun.hf.assisted(draft_token, draft_tokens=3), hooks_in(model)
    for fast in (generate(custom_generate=plugin), generate(custom_generate=plugin)):
        assert torch.equal(fast.sequences, plain.sequences)
        for name in ("scores", "logits"):
            torch.testing.assert_close(fast[name], plain[name], atol=2e-4, rtol=0)
        if speculates and plain.cache is not None:
            mask = MASK if len(plain.sequences) > 1 else torch.ones(1, 1)
            ours, theirs = (held_by(result.cache, mask) for result in (fast, plain))
            torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)
    assert hooks_in(model) == before
    tokens, passes = (
        sum(getattr(row, name) for row in plugin.stats) for name in ("tokens", "passes")
    )
    assert (passes < tokens / 2) if speculates else (passes == tokens)
    assert caplog.text.count("generating without speculation") == (not speculates)


def mask_for(result):
    mask = MASK if len(result.sequences) > 1 else torch.ones(1, 1)
    return torch.nn.functional.pad(mask, (0, result.sequences.shape[1] - mask.shape[1]), value=1)


def hooks_in(model):
    return sum(len(module._forward_pre_hooks) for module in model.modules())


def plainly(model, ids=IDS):
    return model.generate(input_ids=ids, max_new_tokens=20)[0, ids.shape[1] :].tolist()


def loaded(llm, ids=IDS):
    return llm.generate(ids[0].tolist(), temperature=0, max_tokens=20)


def scale(model):
    model.base_model.model.model.layers[0].self_attn.q_proj.set_scale("default", 9)


def rewrite(model):
    model.base_model.model.model.layers[0].self_attn.k_proj.weight.data *= -1


def edit_one_token(model):
    model.get_input_embeddings().weight.data[IDS[0, 17]] *= -1


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.set_adapter("other"),
        lambda m: m.base_model.disable_adapter_layers(),
        scale,
        rewrite,
        edit_one_token,
    ],
)
def test_a_loaded_model_that_is_changed_between_requests(change):
    model = two_adapters()
    llm = forerun.load(model, draft="lookup")
    before = loaded(llm).token_ids
    assert loaded(llm).stats.cached_tokens == 19
    change(model)
    assert loaded(llm).token_ids == plainly(model) != before


@pytest.mark.parametrize(
    "case", ["a hook", "a patched forward", "attention both ways", "a window in the cache alone"]
)
def test_a_loaded_model_that_cannot_take_drafts_runs_as_generate_would(case, caplog):
    model, ids = CASES[case][0](), torch.tensor([random_ids(30)])
    llm = forerun.load(model, draft=lambda tokens: [1, 2], draft_tokens=2)
    for prompt in (ids[:, :25], ids, ids):
        assert loaded(llm, prompt).token_ids == plainly(model, prompt)
    assert "without drafts" in caplog.text


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("prompt tuning", {}),
        ("prefix tuning", {}),
        ("aLoRA", {}),
        ("a hook", {"backend": "native"}),
    ],
)
def test_a_loaded_model_that_would_give_another_text_is_refused(case, options):
    with pytest.raises(forerun.ForerunError, match=r"peft adapter|forward hook"):
        forerun.load(CASES[case][0](), **options)


def test_an_adapter_that_changes_only_a_few_tokens():
    tokens = {"token_indices": IDS[0, 15:18].tolist(), "init_weights": False}
    model = adapted(peft.TrainableTokensConfig, **tokens)
    model.add_adapter("other", peft.TrainableTokensConfig(**tokens))
    llm = forerun.load(model.eval(), draft="none")
    before = loaded(llm).token_ids
    model.set_adapter("other")
    assert loaded(llm).token_ids == plainly(model) != before


def test_a_hooked_models_reply_survives_preemption():
    model, prompts = hooked(), [random_ids(60, seed) for seed in range(3)]
    replies = forerun.load(model, cache_mb=0.2).generate_many(
        prompts, temperature=0, max_tokens=200
    )
    for prompt, reply in zip(prompts, replies, strict=True):
        assert (
            reply.token_ids
            == model.generate(torch.tensor([prompt]), max_new_tokens=200)[0, 60:].tolist()
        )


def test_a_processor_that_shares_state_with_a_criterion():
    def generate(**more):
        calls = []
        processor, criterion = (
            lambda ids, scores: calls.append(1) or scores,
            lambda *_: torch.tensor([len(calls) > 9]),
        )
        return model.generate(
            IDS,
            max_new_tokens=30,
            logits_processor=[processor],
            stopping_criteria=[criterion],
            **more,
        )

    model = tiny_model()
    plugin = forerun.hf.assisted(model, draft_weights="f32", draft_tokens=5)
    assert torch.equal(generate(custom_generate=plugin), generate())
    assert plugin.stats[0].accepted


def test_steering_that_is_no_hook(monkeypatch):
    def rotated(query, *rest):
        return usual(steer(0, 0, query.transpose(1, 2)).transpose(1, 2), *rest)

    model, usual = tiny_model(), modeling_llama.apply_rotary_pos_emb
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", rotated)
    plugin = forerun.hf.assisted(model, draft_tokens=3)
    assert model.generate(IDS, max_new_tokens=20, custom_generate=plugin)[
        0, 20:
    ].tolist() == plainly(model)


def test_a_hook_that_comes_after_loading_is_refused():
    llm = forerun.load(model := tiny_model())
    handle = model.model.layers[0].register_forward_hook(steer)
    with pytest.raises(forerun.ForerunError, match="forward hook"):
        loaded(llm)
    handle.remove()
    assert loaded(llm).token_ids == plainly(model)
