"""What is particular to the Triton back end. With no GPU it runs in Triton's interpreter."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from devices import HAS_GPU, INTERPRETED, load_on, needs_a_gpu
from support import (
    ROOT,
    SMOL,
    Coverage,
    Oracle,
    eager,
    engine_of,
    held_pages,
    logits_of,
    random_ids,
    run_together,
    save_adapter,
    save_tiny,
    slow,
    tiny_model,
)

import forerun
from forerun.api.loading import load_target
from forerun.backends import choice
from forerun.backends.logits import Candidates, top_k
from forerun.backends.model import ATTENTION, FINAL, ForwardInput
from forerun.backends.torch import loading
from forerun.backends.torch.logits import TensorLogits
from forerun.backends.triton import emitter, layout, program, self_check, weights
from forerun.drafters.model import ModelDrafter
from forerun.drafters.recycle import RecycleDrafter

pytestmark = pytest.mark.gpu
GREEDY = {"temperature": 0, "max_tokens": 6}
LENGTH = 10 if INTERPRETED else 80


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("small"), num_hidden_layers=1, vocab_size=1300)


@pytest.fixture(scope="module")
def target(small):
    return load_on("triton", small, "bf16")


def last_alone(model, tokens):
    sequence = model.new_sequence()
    model.prefill(sequence, tokens[:-1])
    logits = model.forward([ForwardInput.chain(sequence, tokens[-1:], 1)])[0].logits[0]
    sequence.release()
    return logits


def test_paths_that_part_before_the_near_keys_keep_their_bits(target):
    """Two chains of 70 rows take turns, so none lies in place, and the pass takes two replays."""
    model, prompt, tokens = target.model, random_ids(50), random_ids(140, 1)
    model.prefill(sequence := model.new_sequence(), prompt)
    (output,) = model.forward([ForwardInput(sequence, tokens, [-1, *range(-1, 138)], 30)])
    for row in (-1, -30):
        own = prompt + tokens[row::-2][::-1]
        assert output.logits[30 + row].tobytes() == last_alone(model, own).tobytes()
    sequence.commit(list(range(1, 140, 2)))
    after = model.forward([ForwardInput.chain(sequence, [7], 1)])[0].logits[0]
    assert after.tobytes() == last_alone(model, [*prompt, *tokens[1::2], 7]).tobytes()
    sequence.release()


def test_a_full_table_cuts_a_pass(target, monkeypatch):
    def run():
        batch = [
            ForwardInput(target.model.new_sequence(), [n, 2, 3], [-1, 0, 0], 2) for n in (4, 5)
        ]
        outputs = target.model.forward(batch, (FINAL,))
        return [(np.asarray(o.logits).tobytes(), o.states[FINAL].tobytes()) for o in outputs]

    expected, replays, write = run(), [], layout.Layout.write
    monkeypatch.setattr(layout, "TABLE_SIZE", layout._HEAP + 2)
    monkeypatch.setattr(layout.Layout, "write", lambda *given: replays.append(1) or write(*given))
    assert (run(), len(replays) > 1) == (expected, True)


@pytest.mark.slow
def test_hidden_states_change_no_bit(target):
    ids = random_ids(40)
    rows = ForwardInput.chain(target.model.new_sequence(), ids, 3)
    (output,) = target.model.forward([rows], (ATTENTION, FINAL, 0))
    assert np.asarray(output.logits).tobytes() == logits_of(target.model, ids)[-3:].tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sums_in_parts_and_long_contexts(tmp_path, dtype):
    sizes = {"hidden_size": 1032, "intermediate_size": 2100, "head_dim": 128}
    reference = tiny_model(num_hidden_layers=1, max_position_embeddings=4096, **sizes)
    for weight in (each for each in reference.parameters() if each.ndim == 2):
        weight *= 0.2
    reference.to(dtype).save_pretrained(tmp_path)  # which also rounds its RoPE frequencies
    reference = type(reference).from_pretrained(tmp_path, dtype=torch.float32).requires_grad_(False)
    model, ids = load_on("triton", tmp_path).model, random_ids(20 if INTERPRETED else 2500)
    found, expected = (
        logits_of(model, ids),
        reference(torch.tensor([ids])).logits[0].numpy(),
    )
    assert (found - expected).std() < (0.02 if dtype == torch.bfloat16 else 0.003) * expected.std()
    for length in range(len(ids), 0, -97):
        assert last_alone(model, ids[:length]).tobytes() == found[length - 1].tobytes()


@pytest.mark.slow
def test_a_draft_token_that_gives_nan_spoils_only_its_own_path(tmp_path):
    reference = tiny_model(num_hidden_layers=1)
    reference.model.embed_tokens.weight[100] = float("inf")
    reference.save_pretrained(tmp_path)
    model, ids = load_on("triton", tmp_path).model, random_ids(25, below=100)
    found = logits_of(model, [*ids, 100, *ids])
    assert found[:25].tobytes() == logits_of(model, ids).tobytes()
    assert np.isnan(found[25:]).all()


@pytest.mark.parametrize("options", [{"temperature": 0}, slow({"temperature": 1, "seed": 4})])
def test_the_text_is_the_same_with_any_drafter_and_batch(small, options):
    target, prompts = load_on("triton", small, "bf16"), [random_ids(n, n) for n in (20, 3)]
    options = options | {"max_tokens": LENGTH, "logprobs": 2}
    plain = [eager(target).generate(prompt, **options) for prompt in prompts]
    replies = {tuple(p): [*reply.token_ids, 1] for p, reply in zip(prompts, plain, strict=True)}
    oracle = partial(Oracle, replies, width=3, below=1300)
    draft, seen = load_on("triton", small, "f32").model, Coverage()
    for drafters in ([oracle(right=0.8)], [ModelDrafter(draft), RecycleDrafter()]):
        llm = eager(target, *drafters, rows=24)
        for reply, expected in zip(run_together(llm, prompts, **options), plain, strict=True):
            assert (reply.token_ids, reply.logprobs) == (expected.token_ids, expected.logprobs)
            assert reply.stats.accepted
    seen.add(eager(target, oracle()).generate(prompts[0], trace=True, **options))
    seen.check()
    engine_of(llm).cache.clear()
    assert not held_pages(draft)


@pytest.mark.slow
def test_a_rule_that_needs_a_drafts_whole_row_gets_it(target):
    """The draft is the target, so with all of its row no draft token is ever rejected."""
    llm = eager(target, ModelDrafter(target.model), chain=2)
    reply = llm.generate([1, 2], accept="rejection", temperature=5, seed=0, top_k=0, max_tokens=10)
    assert (reply.stats.accepted, reply.stats.rejected) == (6, 0)


def test_candidates_hold_the_best_tokens_and_no_row_is_fetched_for_them(target, monkeypatch):
    sequence = target.model.new_sequence()
    (output,) = target.model.forward([ForwardInput.chain(sequence, [1, 2, 3], 2)])
    whole = np.asarray(output.logits)
    monkeypatch.setattr(TensorLogits, "_row", lambda *_: pytest.fail("a whole row was fetched"))
    for logits, columns in ((output.logits, slice(None)), (output.logits[:, 7:], slice(7, None))):
        for row, expected in enumerate(whole[:, columns]):
            assert isinstance(own := logits.candidates(row), Candidates)
            assert (expected[own.ids] == own.values).all()
            assert top_k(own, 1)[0] == expected.argmax()
            assert len(set(top_k(own, 8)[0]) & set(np.argsort(-expected)[:8])) >= 7


@pytest.mark.slow
def test_a_hydra_with_an_adapter_gives_the_bits_of_each_member_alone(tmp_path):
    base = save_tiny(tmp_path / "base", dtype="bfloat16")
    settings = {"layers_to_transform": [1], "use_dora": True}
    members, ids = [base, save_adapter(tmp_path / "adapter", base, **settings)], random_ids(30)
    jury = load_on("triton", base, jurors=members[1:])
    rows = ForwardInput.chain(jury.model.new_sequence(), ids, 30)
    found = jury.model.forward([rows])[0].members.values()
    for logits, folder in zip(found, members, strict=True):
        alone = logits_of(load_on("triton", folder).model, ids)
        assert np.asarray(logits).tobytes() == alone.tobytes()
        assert (alone - logits_of(load_on("native", folder).model, ids)).std() < 0.05 * alone.std()
    options = GREEDY | {"seed": 1, "trace": True}
    reply = jury.with_draft("juror", draft_tokens=2).generate(ids, **options)
    assert reply.token_ids == eager(jury).generate(ids, **options).token_ids
    assert reply.stats.drafted


@pytest.mark.slow
def test_a_juror_of_another_architecture_runs_in_torch(small, tmp_path):
    other = save_tiny(tmp_path, "gpt_neox", vocab_size=1300)
    llm = forerun.load(small, jurors=[other], backend="triton", draft="none")
    assert " and torch" in llm.description.partition("triton on")[2]
    assert len(llm.generate([1, 2], **GREEDY).token_ids) == 6


def test_a_token_outside_the_vocabulary_is_refused_before_a_kernel_reads_it(target):
    with pytest.raises(ValueError, match="out of range"):
        logits_of(target.model, [1, 1300])


def wrong_logits(monkeypatch):
    reference = self_check._reference
    monkeypatch.setattr(self_check, "_reference", lambda *given: reference(*given).flip(0))


def bits_that_depend_on_the_pass(monkeypatch):
    joined = program._joined

    def nudged(scored):
        for logits, *_ in scored:
            logits *= 1 + 1e-6 * len(logits)
        return joined(scored)

    monkeypatch.setattr(program, "_joined", nudged)


def no_compiler(monkeypatch):
    def fail(*arguments):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(emitter.Launch, "run", lambda *given, **keywords: fail())


@pytest.mark.self_check
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (wrong_logits, "are off by"),
        slow(bits_that_depend_on_the_pass, "other logits in a pass of 1 rows"),
        (no_compiler, "C compiler"),
    ],
)
def test_a_failure_at_load_says_so_and_falls_back(small, monkeypatch, caplog, fault, cause):
    fault(monkeypatch)
    before, left, load = set(weights._LOADED), [], loading.load_module

    def load_in_torch(*given):
        left.extend(set(weights._LOADED) - before)
        return load(*given)

    monkeypatch.setattr(loading, "load_module", load_in_torch)
    llm = forerun.load(small, backend="triton", draft="none")
    (notice,) = caplog.messages
    assert ("Triton one failed" in notice, cause in notice) == (True, True)
    assert ("back end: torch" in llm.description, left) == (True, [])
    expected = forerun.load(small, backend="native").generate([1, 2], **GREEDY)
    assert llm.generate([1, 2], **GREEDY).token_ids == expected.token_ids


@pytest.mark.self_check
@pytest.mark.parametrize(
    ("family", "kind", "settings"),
    [
        ("gpt2", "f32", {"max_position_embeddings": 20, "num_hidden_layers": 1}),
        slow("mistral", "bf16", {"sliding_window": 20}),
        slow("gemma3_text", "f32", {"head_dim": 16, "sliding_window": 9}),
    ],
)
def test_a_sound_model_passes_its_self_check(tmp_path, family, kind, settings):
    model = load_on("triton", save_tiny(tmp_path, family, **settings), kind).model
    assert not held_pages(model)
    assert 0 < model.check() < self_check._MOST_ERROR[kind] / 2


def test_a_head_that_does_not_compile_runs_in_torch(monkeypatch, caplog):
    stored = ROOT / "tests/stored/training-1"
    target = load_on("triton", stored / "target")
    target.model.prepare((FINAL,))
    with monkeypatch.context() as patch:
        patch.setattr(program, "Lowering", None)
        llm = target.with_draft(stored / "mlp-finished", draft_tokens=2)
    assert llm.generate([1, 2], **GREEDY).stats.drafted
    (notice,) = caplog.messages
    assert "Triton one failed" in notice


@pytest.mark.self_check
def test_hidden_states_that_change_the_logits_are_refused_at_load(target, monkeypatch):
    run, drafter = program.TritonProgram.run, RecycleDrafter()
    drafter.reads = (FINAL, 0)

    def nudged(own, batch):
        outputs = run(own, batch)
        outputs[0].logits[0][0] += len(outputs[0].states)
        return outputs

    monkeypatch.setattr(program.TritonProgram, "run", nudged)
    for _ in range(2):
        with pytest.raises(forerun.ForerunError, match="--backend torch"):
            target.with_draft(drafter)
    monkeypatch.undo()
    target.with_draft(drafter)


@pytest.mark.slow
@pytest.mark.self_check
def test_torchs_defaults_change_nothing(small, target):
    expected = logits_of(target.model, [1, 2])
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("cuda" if HAS_GPU else "cpu"), torch.inference_mode():
            model = load_on("triton", small, "bf16").model
            assert logits_of(model, [1, 2]).tobytes() == expected.tobytes()
    finally:
        torch.set_default_dtype(torch.float32)
    assert logits_of(model, [1, 2]).tobytes() == expected.tobytes()


def test_what_it_cannot_run_goes_to_the_back_end_that_can(small, tmp_path, caplog):
    sys.path.insert(0, str(ROOT))
    from benchmarks import random_gguf

    sizes = {"vocab_size": 320, "hidden_size": 256, "intermediate_size": 96}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    for folder, kind, expected in (
        (small, "int8", "native"),
        (random_gguf.write(tmp_path / "tiny.gguf", sizes), "stored", "native"),
        (save_tiny(tmp_path / "neox", "gpt_neox"), "stored", "torch"),
    ):
        caplog.clear()
        assert load_target(folder, kind, backend="triton").model.backend.startswith(expected)
        (notice,) = caplog.messages
        assert f"the {expected} back end" in notice


@pytest.mark.skipif(HAS_GPU, reason="it needs a machine with no GPU")
def test_with_no_gpu_or_no_triton_it_says_what_is_missing(small, refused, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    command = "generate", "--prompt-ids=1", "--backend=triton", "--model", small
    assert "needs an NVIDIA GPU" in refused(*command)
    monkeypatch.setattr("triton.__version__", "3.5.1")
    assert "forerun[gpu]" in refused(*command)


def test_a_loaded_model_is_copied_and_a_head_shares_the_targets_tables(small):
    loaded = load_on("triton", tiny_model(num_hidden_layers=1))
    assert len(loaded.with_draft("none").generate([1], temperature=0, max_tokens=2).token_ids) == 2
    graph = loaded.model.blueprint.graph(())
    (other,) = loaded.placement.open_graphs([graph], loaded.model.blueprint.tensors, "stored")
    for matrix in graph.matrices:
        assert other._weights.matrices[matrix] is loaded.model._weights.matrices[matrix]


@needs_a_gpu
def test_auto_takes_it_and_runs_a_pass_as_one_replay(small, monkeypatch):
    monkeypatch.setattr(choice, "_GPU_DRIVERS", ["/"])
    assert "triton on" in forerun.load(small, device="cuda").description
    model = load_target(small).model
    monkeypatch.setattr(emitter.Launch, "run", None)
    with torch.profiler.profile() as profile:
        logits_of(model, random_ids(100))
    calls = [event.name for event in profile.events()]
    assert calls.count("cudaGraphLaunch") == 1


@needs_a_gpu
def test_engines_on_several_threads_share_a_model(target):
    prompts = [random_ids(40, n) for n in range(4)]
    options = {"temperature": 0, "max_tokens": 100}
    expected = [eager(target).generate(prompt, **options).token_ids for prompt in prompts]
    with ThreadPoolExecutor(4) as threads:
        found = threads.map(lambda p: target.with_draft("auto").generate(p, **options), prompts)
        target.model.forward([ForwardInput.chain(target.model.new_sequence(), [1], 1)], (0,))
    assert [reply.token_ids for reply in found] == expected


@pytest.mark.slow
@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="it downloads a model")
def test_a_real_model_in_bf16(smol):
    ids = smol.tokenizer.encode("The capital of France is")
    found, expected = logits_of(load_on("triton", SMOL).model, ids), logits_of(smol.model, ids)
    assert (found - expected).std() < 0.05 * expected.std()
    assert found[-1].argmax() == expected[-1].argmax()


@pytest.mark.slow
def test_the_command_line(small):
    options = "--prompt-ids=1,2,3", "--max-tokens=3", "--backend=triton", "--json"
    command = sys.executable, "-m", "forerun", "generate", "--model", small, *options
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "back end: triton on" in done.stderr
    assert '"finish_reason": "length"' in done.stdout
