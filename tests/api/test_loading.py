"""Checkpoints that load, but could silently give another text."""

import pytest
import torch
from references import edit_config
from support import eager, random_ids, save_tiny, tiny_model
from tiny_families import FAMILIES

import forerun
from forerun.api.loading import load_target
from forerun.backends import choice, placement
from forerun.backends.torch import device, loading, slots
from forerun.drafters.function import FunctionDrafter

GREEDY = {"temperature": 0, "max_tokens": 20}


def rescaled(folder, up=None, down=None, power=0):
    """In bf16 a power of two loses nothing, so this is the same model."""
    model = tiny_model().bfloat16()
    for layer in model.model.layers if up else ():
        getattr(layer.self_attn, up).weight *= 2.0**power
        getattr(layer.self_attn, down).weight /= 2.0**power
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("up", "down"), [("v_proj", "o_proj"), ("k_proj", "q_proj")])
@pytest.mark.parametrize("power", [17, 30, -24])
def test_keys_and_values_outside_the_range_of_f16(tmp_path, up, down, power):
    usual, odd = rescaled(tmp_path / "usual"), rescaled(tmp_path / "odd", up, down, power)
    expected = forerun.load(usual).generate([1, 2, 3], **GREEDY).token_ids
    assert forerun.load(odd).generate([1, 2, 3], **GREEDY).token_ids == expected
    assert load_target(odd).model.bytes_per_token == 2 * load_target(usual).model.bytes_per_token


def test_an_overflow_that_the_probe_missed_fails_only_a_request_that_keeps_it(tmp_path):
    model = tiny_model().bfloat16()
    model.model.embed_tokens.weight[:, 0] = 0
    model.model.embed_tokens.weight[100, 0] = 5
    model.model.layers[0].self_attn.v_proj.weight[:, 0] = 1e6
    model.save_pretrained(tmp_path)
    target, options = load_target(tmp_path), GREEDY | {"logit_bias": {100: -99}}
    guessing = eager(target, FunctionDrafter(lambda tokens: [100], None, target.caller), chain=1)
    reply = guessing.generate([1], **options)
    assert (reply.token_ids, reply.stats.rejected) == (
        eager(target).generate([1], **options).token_ids,
        18,
    )
    for prompt in ([100], [100, *random_ids(300, below=99)]):
        with pytest.raises(forerun.ForerunError, match="too large for an f16 cache"):
            guessing.generate(prompt, **options)
    assert forerun.load(tmp_path, cache_type="f32").generate([100], **options).token_ids


def test_the_caches_type_does_not_depend_on_the_weights(tiny_folder, tiny):
    for weights, cache_type, share in (
        ("f32", "f16", 0.5),
        ("int4", "f32", 1),
        ("int4", "auto", 0.5),
    ):
        model = load_target(tiny_folder, weights, cache_type=cache_type).model
        assert model.bytes_per_token == share * tiny.model.bytes_per_token
    small = load_target(tiny_folder, cache_type="int8").model
    assert 0.25 < small.bytes_per_token / tiny.model.bytes_per_token < 0.32
    with pytest.raises(forerun.ForerunError, match="leave cache_type out"):
        forerun.load(tiny_folder, backend="torch", cache_type="f32")


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_unused_tensors_are_named(tmp_path, caplog, backend):
    forerun.load(save_tiny(tmp_path / "sound", "gpt2"), backend=backend)
    assert not caplog.text
    forerun.load(edit_config(save_tiny(tmp_path / "short"), num_hidden_layers=1), backend=backend)
    assert "model.layers.1." in caplog.text
    forerun.load(
        edit_config(save_tiny(tmp_path / "qwen", "qwen2"), model_type="llama"), backend=backend
    )
    assert "k_proj.bias" in caplog.text


def test_an_output_layer_that_differs_from_the_embedding_only_in_late_rows(tmp_path):
    model = tiny_model(vocab_size=400)
    model.lm_head.weight[:399] = model.model.embed_tokens.weight[:399]
    model.lm_head.weight[399] *= 50
    model.save_pretrained(tmp_path)
    expected = model.generate(torch.tensor([[1, 2]]), max_new_tokens=20)[0, 2:].tolist()
    llm = forerun.load(edit_config(tmp_path, tie_word_embeddings=True))
    assert llm.generate([1, 2], **GREEDY).token_ids == expected
    assert 399 in expected


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(("stated", "original"), [(32, 32), (32, None), (128, 32)])
def test_yarn_stretches_the_context(tmp_path, backend, stated, original):
    rope = {"type": "yarn", "factor": 4.0}
    rope |= {"original_max_position_embeddings": original} if original else {}
    folder = edit_config(save_tiny(tmp_path, max_position_embeddings=stated), rope_scaling=rope)
    llm, prompt = forerun.load(folder, backend=backend), random_ids(100)
    theirs = (
        type(tiny_model())
        .from_pretrained(folder)
        .generate(torch.tensor([prompt]), max_new_tokens=20)
    )
    assert llm.context_length == 128
    assert llm.generate(prompt, **GREEDY).token_ids == theirs[0, 100:].tolist()


@pytest.fixture
def gpu(monkeypatch):
    """torch's answers on a machine with a GPU, as far as a CPU build can give them."""
    monkeypatch.setattr(choice, "_GPU_DRIVERS", ["/"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)


def too_small(monkeypatch):
    monkeypatch.setattr(device, "usable_device", lambda name: name)
    monkeypatch.setattr(loading, "lacks_bf16", lambda name: False)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1000, 1000))


def full_at_the_last_moment(monkeypatch):
    def to(module, *arguments):
        raise torch.OutOfMemoryError("CUDA out of memory")

    too_small(monkeypatch)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (10**10, 10**10))
    monkeypatch.setattr(torch.nn.Module, "to", to)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs the GPU to fail")
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda patch: None, "cannot use the device"),
        (too_small, "GB"),
        (full_at_the_last_moment, "out of memory"),
    ],
)
def test_auto_falls_back_from_a_gpu_that_fails(
    run, refused, tiny_folder, monkeypatch, fault, cause
):
    fault(monkeypatch)
    command = "generate", "--prompt-ids=1", "--max-tokens=2", "--model", tiny_folder
    status, _, err = run(*command)
    notice, start, _ = err.splitlines()
    assert (status, "on the CPU" in notice, cause in notice, "native" in start) == (
        0,
        True,
        True,
        True,
    )
    assert cause in refused(*command, "--device=cuda")


@pytest.mark.usefixtures("gpu")
def test_an_old_transformers_says_why_the_gpu_is_idle(tiny_folder, monkeypatch, caplog):
    for module in (choice, placement):
        monkeypatch.setattr(module, "version", lambda name: "5.3.0")
    assert "native" in forerun.load(tiny_folder).description
    assert "transformers 5.3.0" in caplog.text


@pytest.mark.usefixtures("gpu")
def test_auto_says_in_one_line_what_keeps_a_model_off_the_gpu(tiny_folder, monkeypatch, caplog):
    monkeypatch.setattr(choice, "obstacle_on", lambda device: None)
    for options, cause in (
        ({"weights": "int8"}, "int8 weights"),
        ({"cache_type": "int8"}, "cache"),
    ):
        caplog.clear()
        assert "native" in forerun.load(tiny_folder, **options).description
        (notice,) = caplog.messages
        assert (cause in notice, "failed" in notice) == (True, False)
        forerun.load(tiny_folder, backend="native", **options)
        assert len(caplog.messages) == 1


def test_a_request_that_runs_torch_out_of_memory_fails_alone(tiny_folder, monkeypatch):
    pad = torch.nn.functional.pad

    def limited_pad(tensor, amounts):
        if tensor.shape[2] + amounts[3] > 300:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return pad(tensor, amounts)

    llm = forerun.load(tiny_folder, backend="torch", draft="none")
    expected = llm.generate([1, 2, 3], **GREEDY).token_ids
    monkeypatch.setattr(slots.torch.nn.functional, "pad", limited_pad)
    beside = llm.stream([1, 2, 3], **GREEDY | {"max_tokens": 200})
    next(beside)
    with pytest.raises(forerun.ForerunError, match="out of memory"):
        llm.generate(random_ids(490), **GREEDY)
    assert [*beside][-1].reply.token_ids[:20] == expected
    assert llm.generate([1, 2, 3], **GREEDY).token_ids == expected


@pytest.mark.parametrize(("power", "cache_type"), [(0, "f16"), (-26, "f32"), (17, "f32")])
def test_gemma_4s_cache_goes_by_the_size_of_its_keys_however_sharp_its_attention(
    tmp_path, power, cache_type
):
    model = tiny_model(FAMILIES["gemma 4"][0], **FAMILIES["gemma 4"][1]).bfloat16()
    for layer in model.model.layers:
        layer.self_attn.k_norm.weight *= 2.0**power
        layer.self_attn.q_norm.weight *= 2.0 ** (12 - power)
    model.save_pretrained(tmp_path)
    assert load_target(tmp_path).model._cache_type == cache_type
