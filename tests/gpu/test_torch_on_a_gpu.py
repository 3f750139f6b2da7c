"""What the torch back end must do to be of use on a GPU. Most of it shows on a CPU too."""

import numpy as np
import pytest
import torch
from devices import DEVICES, HAS_GPU, load_on, needs_a_gpu
from support import ROOT, eager, logits_of, random_ids, save_tiny, tiny_model
from torch.nn import functional
from transformers import AutoModelForCausalLM

import forerun
from forerun.api.loading import load_target
from forerun.api.siblings import Siblings
from forerun.backends.model import ATTENTION, ForwardInput
from forerun.backends.placement import Placement
from forerun.backends.torch import device as devices
from forerun.backends.torch import evaluation, loading, packing
from forerun.backends.torch import model as torch_model
from forerun.backends.torch.logits import TensorLogits
from forerun.drafters.lookup import LookupDrafter

pytestmark = pytest.mark.gpu
GREEDY = {"temperature": 0, "max_tokens": 12}
WINDOW = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1, "head_dim": 16}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("windowed"), "qwen2", **WINDOW)


@pytest.mark.parametrize("device", DEVICES[:2])
@pytest.mark.parametrize("group", [100, 1000])
def test_sequences_with_one_prompt_attend_where_their_keys_lie(folder, device, group, monkeypatch):
    for name in ("_CPU", "_GPU"):
        monkeypatch.setattr(packing, name, packing._Limits(group, gap=16, copied=32))
    model, system = load_on(device, folder).model, random_ids(200)
    model.prefill(first := model.new_sequence(), system)
    sequences = [first.fork(200) for _ in range(6)]
    for _ in range(2):
        for n, sequence in enumerate(sequences):
            model.prefill(sequence, random_ids(30, n))
    masks, additive, select = [], packing._additive, packing.Group.select

    def viewed(own, held):
        assert len(own.runs) == 1, "the cache was copied"
        return select(own, held)

    monkeypatch.setattr(packing.Group, "select", viewed)
    monkeypatch.setattr(packing, "_additive", lambda s, *o: masks.append(s.size) or additive(s, *o))
    outputs = model.forward([ForwardInput(s, [1, 2, 3], [-1, 0, 0], 3) for s in sequences])
    reference = tiny_model("qwen2", **WINDOW)
    for sequence, output in zip(sequences, outputs, strict=True):
        expected = reference(torch.tensor([[*sequence.tokens, 1, 3]])).logits[0, -1]
        np.testing.assert_allclose(output.logits[2], expected, atol=1e-4)
    assert sum(masks) < 2 * 18 * max(group, 300)
    assert np.count_nonzero(model.slots.holders) < 200 + 6 * 160  # the prompt is held once


@pytest.mark.parametrize(
    ("family", "settings"),
    [("gemma2", {"head_dim": 16}), ("diffllama", {}), ("gpt_neox", {}), ("gpt2", {}), ("phi", {})],
)
def test_a_model_that_does_more_with_its_keys_still_gives_its_logits(family, settings):
    reference, ids = tiny_model(family, **settings), random_ids(20)
    model = load_target(reference).model
    model.prefill(sequence := model.new_sequence(), ids[:-1])
    found = model.forward([ForwardInput.chain(sequence, ids[-1:], 1)])[0].logits
    np.testing.assert_allclose(found, reference(torch.tensor([ids])).logits[0, -1:], atol=1e-4)
    is_eager = reference.config._attn_implementation == "eager"
    assert model.attends == (not is_eager and family != "diffllama")


def test_a_small_idle_sequence_does_not_pin_a_large_pool(folder):
    model = load_on("cpu", folder).model
    large = [model.new_sequence() for _ in range(8)]
    for sequence in large:
        model.prefill(sequence, random_ids(400))
    model.prefill(small := model.new_sequence(), [1, 2, 3])
    pages = small.pages()
    for sequence in large:
        sequence.release()
    logits_of(model, [4])
    assert (model.slots.layers[0][0].shape[2] < 400, small.pages()) == (True, pages)
    found = model.forward([ForwardInput.chain(small, [4], 1)])[0].logits
    np.testing.assert_allclose(found, logits_of(model, [1, 2, 3, 4])[-1:], atol=1e-4)


def test_autocast_or_another_attention_may_come_after_the_load():
    module, ids = tiny_model("qwen2", **WINDOW), random_ids(450)
    model, expected = load_target(module).model, module(torch.tensor([ids])).logits[0, -1].numpy()

    def error():
        pair = [model.new_sequence() for _ in range(2)]
        for piece in (ids[:300], ids[300:-1], ids[-1:]):
            outputs = model.forward([ForwardInput.chain(own, piece, 1) for own in pair])
        for sequence in pair:
            sequence.release()
        return (outputs[0].logits[0] - expected).std() / expected.std()

    with torch.autocast("cpu", torch.bfloat16):
        assert error() < 0.1
    module.set_attn_implementation("eager")
    assert error() < 1e-4


def test_attention_weights_are_freed_layer_by_layer(tiny_folder):
    model, kept = load_on("cpu", tiny_folder).model, []
    model.module.register_forward_hook(lambda _, __, result: kept.extend(result.attentions))
    model.forward([ForwardInput.chain(model.new_sequence(), random_ids(50), 1)], (ATTENTION,))
    assert [each.shape for each in kept] == [(1, 6, 50)] * 2


def test_a_piece_of_prefill_waits_for_its_device(tiny_folder, monkeypatch):
    model, waits = load_on("cpu", tiny_folder).model, []
    monkeypatch.setattr(torch_model, "wait_for", waits.append)
    model.prefill(model.new_sequence(), [1, 2, 3])
    assert waits == [model.device]


def test_heads_and_their_training_do_without_cudnns_attention(monkeypatch):
    seen = []
    enabled = torch.backends.cuda.cudnn_sdp_enabled
    monkeypatch.setattr(functional, "scaled_dot_product_attention", lambda *a, **k: enabled())
    seen.append(evaluation.masked_attention(None, None, None, None, 1.0))
    assert (seen, enabled()) == ([False], True)
    monkeypatch.undo()
    attend, stored = packing.PackedPass.attend, ROOT / "tests/stored/training-1"
    target = load_on("cpu", stored / "target")
    llm = target.with_draft(stored / "eagle3-finished", "f32", 1)

    def spy(packed, *given):
        seen.extend([enabled()] * (packed._pool is not target.model.slots))
        return attend(packed, *given)

    monkeypatch.setattr(packing.PackedPass, "attend", spy)
    llm.generate([1, 2], **GREEDY)
    assert (len(seen) > 1, any(seen)) == (True, False)


@needs_a_gpu
def test_a_pass_on_a_gpu_does_without_cudnn_and_leaves_its_logits_there(tiny_folder):
    model, seen = load_on("cuda", tiny_folder).model, []
    model.module.register_forward_hook(
        lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled())
    )
    (output,) = model.forward([ForwardInput.chain(model.new_sequence(), [1, 2], 2)])
    assert (seen, type(output.logits)) == ([False], TensorLogits)


def test_auto_drafts_with_no_model_where_launches_are_the_limit(tiny_folder, monkeypatch):
    monkeypatch.setattr(Siblings, "drafts", lambda *arguments: iter([str(tiny_folder)]))
    target = load_on("cpu", tiny_folder)
    assert "recycle" not in target.with_draft("auto").description
    monkeypatch.setattr(Placement, "is_launch_bound", True)
    assert "draft: lookup + recycle," in target.with_draft("auto").description
    monkeypatch.undo()
    cases = [("cuda", False), ("mps", False), ("cuda", True), ("cpu", False), (None, False)]
    bound = [Placement(None, device, triton=triton).is_launch_bound for device, triton in cases]
    assert bound == [True, True, False, False, False]


@pytest.mark.parametrize("offloaded", ["model.layers.1", "model.embed_tokens", "lm_head"])
def test_a_model_with_offloaded_layers(tiny_folder, tmp_path, offloaded):
    parts = "embed_tokens", "layers.0", "layers.1", "norm", "rotary_emb"
    places = dict.fromkeys([*(f"model.{p}" for p in parts), "lm_head"], 0 if HAS_GPU else "cpu")
    module = AutoModelForCausalLM.from_pretrained(
        tiny_folder, device_map=places | {offloaded: "disk"}, offload_folder=tmp_path
    )
    target, prompt = load_target(module), [5, 6, 7] * 5
    assert target.model.takes_trees
    llm = eager(target, LookupDrafter())
    expected = forerun.load(tiny_folder, backend="native").generate(prompt, **GREEDY)
    for _ in range(2):
        assert (reply := llm.generate(prompt, **GREEDY)).token_ids == expected.token_ids
    assert reply.stats.cached_tokens
    assert np.array_equal(target.model.tables()[1].floats(), tiny_model().lm_head.weight)


def test_memory_that_torch_keeps_for_reuse_counts_as_free(monkeypatch):
    for name, answer in (("mem_get_info", (100, 900)), ("memory_reserved", 70)):
        monkeypatch.setattr(torch.cuda, name, lambda device, answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 20)
    assert devices.free_memory("cuda") == 150


@pytest.mark.parametrize(("scale", "expected"), [(1, "f16"), (1e5, "bf16")])
def test_a_gpu_without_bf16_gets_f16_unless_that_overflows(tmp_path, monkeypatch, scale, expected):
    reference = tiny_model().bfloat16()
    reference.model.layers[0].mlp.down_proj.weight *= scale
    reference.save_pretrained(tmp_path)
    monkeypatch.setattr(loading, "lacks_bf16", lambda device: True)
    model = load_on("cpu", tmp_path).model
    assert model.weights == expected
    assert np.isfinite(logits_of(model, [1, 2, 3])).all()
    assert load_on("cpu", tmp_path, "bf16").model.weights == "bf16"
