import json
import re
import shutil
import signal
import subprocess
import sys
from itertools import cycle, islice
from unittest.mock import ANY

import numpy as np
import pytest
import safetensors.torch
import torch
from support import SMOL, engine_of, slow, tiny_model

import forerun
from forerun.api import fingerprints
from forerun.api.loading import load_target
from forerun.backends.logits import whole_row
from forerun.backends.model import ForwardInput
from forerun.backends.source import Source
from forerun.common.storage import write_whole
from forerun.engine.draft import Draft
from forerun.models.head_graphs import TargetShape
from forerun.training import run as training
from forerun.training.corpus import Corpus, collate, write_shard
from forerun.training.data_generation import Example, Replies
from forerun.training.export import write_head
from forerun.training.folder import Folder
from forerun.training.muon import Muon
from forerun.training.trainer import Trainer

SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 6, "vocab_size": 40}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = tiny_model(max_position_embeddings=40, **SIZES)
    # Like a real model it is sure of itself and seldom repeats a token, so there is much to learn.
    model.lm_head.weight *= 8
    model.model.embed_tokens.weight *= 20
    folder = tmp_path_factory.mktemp("target")
    model.save_pretrained(folder)
    return folder


def first_depth(lines):
    return [int(share) for share in re.findall(r"held-out acceptance (\d+)%", lines)]


@pytest.mark.usefixtures("steady_clock")
@pytest.mark.parametrize("kind", ["mlp", "medusa", "eagle3"])
def test_training_raises_acceptance_and_the_head_drafts(run, target, tmp_path, kind):
    out = tmp_path / "head"
    status, printed, err = run("train", kind, "--model", target, "--out", out, "--minutes=0.25")
    shares = first_depth(err)
    assert status == 0
    assert max(shares) > shares[0] + 20, err
    assert f"--model {target} --draft {out}" in printed
    assert f"{float(printed.split()[0]):.2f}" in (out / "README.md").read_text()
    assert {path.suffix for path in out.iterdir()} == {".json", ".md", ".safetensors"}
    assert len([*out.iterdir()]) == 3  # and so none of the prompts
    shutil.rmtree(tmp_path / "head.training")
    for backend in ("native", "torch"):
        llm = forerun.load(target, draft=out, draft_weights="f32", draft_tokens=3, backend=backend)
        reply = llm.generate([1, 2, 3], temperature=0)
        assert (
            reply.token_ids == llm.generate([1, 2, 3], temperature=0, max_draft_tokens=0).token_ids
        )
        assert reply.stats.accepted


@pytest.mark.parametrize("kind", ["mlp", "medusa", "eagle3"])
def test_training_unrolls_a_head_as_decoding_does(target, tmp_path, kind, monkeypatch):
    """What training scores at each depth is what the exported head drafts there."""
    loaded = load_target(target)
    stream = Replies(loaded, (0, 3) if kind == "eagle3" else (-1,), 0).write(None)
    write_shard(tmp_path / "shard", list(islice(filter(None, stream), 9)), 0)
    stream.close()
    corpus = Corpus([tmp_path / "shard"])
    trainer = Trainer(kind, training.HEADS[kind], loaded.model, corpus, "cpu", 0)
    write_head(tmp_path, trainer.head, TargetShape(40, 32, 6), "target")
    text = corpus.training[-1]
    with torch.no_grad():
        batch, roots = collate([text], "cpu"), torch.tensor([1, 4, 0]) + text.prompt_length
        whole, part = ([*trainer.unroll(batch, deeper)] for deeper in (None, roots))
        scored = [trainer.head.output @ states[5] for states, _ in whole]
    for (states, rows), (some, their_rows) in zip(whole[1:], part[1:], strict=True):
        torch.testing.assert_close(some, states[[2, 5, 1]], atol=1e-4, rtol=1e-4)
        assert their_rows.tolist() == rows[[2, 5, 1]].tolist()

    tokens, root, drafted = text.tokens.tolist(), text.prompt_length + 5, []

    def follow_the_text(draft, node, logits):
        drafted.append(whole_row(logits))
        draft.add(node, tokens[root + 1 + draft.depth(node)])

    monkeypatch.setattr(Draft, "add_logits", follow_the_text)
    llm = loaded.with_draft(tmp_path, "f32", 3)
    llm.generate(tokens[:root], max_tokens=5, logit_bias={tokens[root]: 50})
    np.testing.assert_allclose(drafted[:3], scored, atol=0.1 * float(scored[0].std()))


@pytest.mark.parametrize("how", [slow(signal.SIGINT), signal.SIGKILL])
def test_a_run_resumes(run, target, tmp_path, how):
    arguments = ["train", "mlp", "--model", target, "--out", tmp_path / "head", "--minutes=0.2"]
    command = [sys.executable, "-m", "forerun", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        steps = (re.match(r"training: step ([1-9]\d*)", line) for line in process.stderr)
        reached = int(next(filter(None, steps))[1])
        process.send_signal(how)
        assert "Traceback" not in process.stderr.read()
    status, _, err = run(*arguments)
    assert status == 0
    assert "writing replies" not in err
    assert int(re.search(r"resuming at step (\d+)", err)[1]) >= reached
    assert (tmp_path / "head/config.json").exists()


@pytest.mark.usefixtures("steady_clock")
def test_prompts_from_a_file_are_split_for_holding_out(target, tmp_path, caplog):
    prompts = [[n, n] for n in range(20)] + [[1] * 600]
    (tmp_path / "p.jsonl").write_text(
        "\r\n".join(json.dumps({"prompt": p}) for p in prompts), "utf-16"
    )
    training.train("medusa", tmp_path / "head", 0.05, {"model": target}, tmp_path / "p.jsonl")
    corpus = Corpus(Folder(tmp_path / "head").shards())
    held, used = ({int(t.tokens[0]) for t in part} for part in (corpus.held_out, corpus.training))
    assert held
    assert not held & used
    assert all(text.tokens[0] == text.tokens[1] for text in corpus.training)
    assert "left out 1 prompts" in caplog.text

    # Format 3, which users have on disk: a change needs a new number and a migration.
    work = tmp_path / "head.training"
    described = {"format": 3, "kind": "medusa", "model": str(target), "data": ANY, "weights": ANY}
    assert json.loads((work / "run.json").read_text()) == described
    shard = safetensors.torch.load_file(work / "replies-00000.safetensors")
    assert set(shard) == {"tokens", "lengths", "states", "seconds"}
    saved = torch.load(work / "checkpoint.pt", weights_only=True)
    assert set(saved) == {"student", "optimizers", "steps", "seconds", "best", "best_score"}
    assert [set(optimizer["state"][0]) for optimizer in saved["optimizers"]] == [
        {"step", "exp_avg", "exp_avg_sq"},
        {"average"},
    ]


@pytest.mark.slow
def test_a_chat_model_writes_its_own_prompts():
    loaded = load_target(SMOL, "int8")
    stream = Replies(loaded, (-1,), 0).write(None)
    example = next(filter(None, stream))
    stream.close()
    prompt = loaded.tokenizer.decode(example.tokens[: example.prompt_length], False)
    assert re.search(
        r"<\|im_start\|>user\n[^<]{10,}<\|im_end\|>\n<\|im_start\|>assistant\n$", prompt
    )
    assert example.states.shape == (len(example.tokens) - 1, 576)


def test_replies_that_are_cut_short_are_kept_with_their_states():
    loaded = load_target(SMOL, "int8")
    replies = Replies(loaded, (-1,), 0)
    encode = loaded.with_draft("none").encode
    stream = replies.write(cycle([encode("Write a long story."), encode("Say yes.")]))
    next(filter(None, stream))
    examples = replies.cut_short()
    stream.close()
    assert len(examples) >= 3
    for example in examples:
        rows = ForwardInput.chain(loaded.model.new_sequence(), example.tokens[:-1], 0)
        assert np.array_equal(example.states, loaded.model.forward([rows], (-1,))[0].states[-1])


def test_states_are_whole_after_prefix_reuse_and_preemption(tiny, monkeypatch):
    replies, preempted = Replies(tiny, (1,), 0), []
    engine = engine_of(replies._llm)
    step = engine.step

    def preempting_step():
        step()
        for req in engine.requests:
            if req.stats.tokens == 20 and req not in preempted:
                preempted.append(req)
                engine._preempt(req)

    monkeypatch.setattr(engine, "step", preempting_step)
    stream = replies.write([*range(30), token] for token in cycle(range(5)))
    examples = list(islice(filter(None, stream), 12))
    stream.close()
    assert any(req.stats.cached_tokens >= 30 for req in preempted)
    for example in examples:
        rows = ForwardInput.chain(tiny.model.new_sequence(), example.tokens[:-1], 0)
        states = tiny.model.forward([rows], (-1, 1))[0].states
        assert np.array_equal(example.states, np.hstack([states[1], states[-1]]))


@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_muon_in_f32_steps_as_torchs_does_in_bf16(shape):
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.zeros(shape)) for _ in range(2))
    options = {"momentum": 0.9, "ns_steps": 4, "adjust_lr_fn": "match_rms_adamw"}
    optimizers = Muon([ours], torch.float32), torch.optim.Muon([theirs], **options)
    for _ in range(5):
        ours.grad = theirs.grad = torch.randn(shape)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.5
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


def test_a_new_head_copies_before_any_training(smol, tmp_path):
    """Random words can be told only from their first time in the text."""
    words = np.random.default_rng(0).integers(1000, 9000, (12, 30)).tolist()
    head, examples = training.HEADS["eagle3"], []
    for tokens in (own * 2 for own in words):
        rows = ForwardInput.chain(smol.model.new_sequence(), tokens[:-1], 0)
        states = smol.model.forward([rows], (-1, 0, 27))[0].states
        examples.append(Example(tokens, 35, np.hstack([states[n] for n in (0, 27, -1)])))
    write_shard(tmp_path / "shard", examples, 0)
    trainer = Trainer("eagle3", head, smol.model, Corpus([tmp_path / "shard"]), "cpu", 0)
    assert trainer.held_out_acceptance()[0] > 0.3


def draft_of(target):
    return forerun.load(target).description.split("draft: ")[1].split(", back end")[0]


@pytest.mark.usefixtures("steady_clock")
def test_without_options_auto_finds_the_head_for_exactly_those_weights(
    run, target, tmp_path, monkeypatch
):
    monkeypatch.setenv("FORERUN_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("forerun.training.measuring._NOISE", 1)  # every head is fast enough
    status, printed, _ = run("train", "--model", target, "--minutes=0.1")
    assert (status, printed.splitlines()[-1]) == (0, f"forerun chat --model {target}")
    assert re.search(r"[\d.]+ times as fast as plain", printed)
    (record,) = (tmp_path / "home/heads").glob("*/forerun.json")
    found = f"{record.parent} (eagle3, int4) + lookup"
    copy = shutil.copytree(target, tmp_path / "copy")
    assert draft_of(target) == draft_of(copy) == found
    assert "resuming" in run("train", "--model", target, "--minutes=0.12")[2]

    tiny_model(seed=1, max_position_embeddings=40, **SIZES).save_pretrained(copy)
    with monkeypatch.context() as patched:
        patched.delattr(fingerprints, "of_weights")  # a model of the same size is not hashed whole
        assert draft_of(copy) == "lookup + recycle"
    (record.parent / "model.safetensors").write_text("damaged")
    assert draft_of(target) == "lookup + recycle"


@pytest.mark.usefixtures("steady_clock")
def test_auto_keeps_a_draft_that_is_faster_than_the_new_head(run, target, tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("forerun.training.measuring._NOISE", 1)  # every head is fast enough
    assert run("train", "mlp", "--model", target, "--minutes=0.05")[0] == 0
    first = draft_of(target)
    monkeypatch.setattr("forerun.training.measuring._NOISE", -1000)  # no head can win by so much
    printed = run("train", "medusa", "--model", target, "--minutes=0.05")[1]
    assert "--draft auto keeps its earlier draft" in printed
    assert "--draft lookup" in printed
    assert "(mlp," in first
    assert draft_of(target) == first
    # With no other head, the rival is `lookup` with `recycle`, and not the head's earlier self.
    assert "auto keeps" in run("train", "mlp", "--model", target, "--minutes=0.06")[1]
    assert draft_of(target) == "lookup + recycle"


def test_a_store_that_cannot_be_entered_stops_no_load(target, monkeypatch):
    monkeypatch.setenv("FORERUN_HOME", "/" + "x" * 300)  # root may enter any real folder
    assert draft_of(target) == "lookup + recycle"


def test_a_folder_that_is_not_this_runs_is_left_alone(refused, target, tmp_path):
    options = "--model", target, "--out", tmp_path / "out", "--minutes=0.01"
    weights = fingerprints.of_weights(Source.of(target, "model"))
    described = {"kind": "mlp", "model": str(target), "data": "self-written", "weights": weights}
    with Folder(tmp_path / "out").claimed(described, {}, None):
        assert "another process" in refused("train", "mlp", *options)
    assert "another kind" in refused("train", "medusa", *options)
    (tmp_path / "out/config.json").write_text('{"model_type": "mine"}')
    assert "another model than this run's head" in refused("train", "mlp", *options)
    shutil.rmtree(tmp_path / "out.training")
    (tmp_path / "out/config.json").write_text("mine")
    assert "not empty" in refused("train", "mlp", *options)
    assert (tmp_path / "out/config.json").read_text() == "mine"
    assert "minutes must" in refused("train", "mlp", *options, "--minutes=0")


def test_a_failed_write_keeps_the_old_file(tmp_path):
    def fill_the_disk(path):
        path.write_text("half")
        with open("/dev/full", "w") as full:
            full.write("more")

    (tmp_path / "file").write_text("old")
    with pytest.raises(forerun.ForerunError, match="No space"):
        write_whole(tmp_path / "file", fill_the_disk)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_head_learns_from_the_logits_that_the_target_has_scaled(tmp_path, backend):
    reference = tiny_model("granite", max_position_embeddings=40, logits_scaling=6.0, **SIZES)
    reference.save_pretrained(tmp_path)
    loaded = load_target(tmp_path, backend=backend)
    stream = Replies(loaded, (-1,), 0).write(None)
    write_shard(tmp_path / "shard", list(islice(filter(None, stream), 9)), 0)
    stream.close()
    corpus = Corpus([tmp_path / "shard"])
    batch = collate(corpus.training[:1], "cpu")
    trainer = Trainer("medusa", training.HEADS["medusa"], loaded.model, corpus, "cpu", 0)
    taught = trainer.logits(batch.states[batch.scored].float(), trainer.head.output)
    expected = reference(batch.tokens[:, :-1]).logits[batch.scored].detach()
    np.testing.assert_allclose(taught, expected, atol=0.1 * float(expected.std()))
