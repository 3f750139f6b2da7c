"""Training folders that the first release wrote for a tiny random model. Never write them anew."""

import json
import re
import shutil

import pytest
import safetensors.torch
import torch
from devices import on_triton
from support import ROOT, engine_of, simulated_speedup

import forerun
from forerun.api.loading import load_target

STORED = ROOT / "tests/stored/training-1"
TARGET = STORED / "target"
KINDS = ["mlp", "medusa", "eagle3"]


def restored(name, out, target=TARGET):
    """Copies a stored run, and changes only the path of the target that it records."""
    shutil.copytree(STORED / name, out)
    run = out / "training/run.json"
    run.write_text(run.read_text().replace("/models/tiny", str(target)))
    return out


def reply_with(head, **options):
    llm = forerun.load(TARGET, draft=head, draft_weights="f32", draft_tokens=3, **options)
    assert f"back end: {options.get('backend', 'native')}" in llm.description
    return llm.generate([1, 2, 3], temperature=0, trace=True)


@pytest.mark.parametrize(
    "backend", ["native", pytest.param("torch", marks=pytest.mark.gpu), on_triton("triton")]
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_finished_head_drafts_what_it_drafted_then(kind, backend):
    reply = reply_with(STORED / f"{kind}-finished", backend=backend)
    expected = json.loads((STORED / "drafts.json").read_text())[kind]
    assert [step.draft for step in reply.trace] == expected
    assert reply.stats.drafted


@pytest.mark.usefixtures("steady_clock")
@pytest.mark.parametrize("state", ["interrupted", "finished"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_trains_on(run, tmp_path, monkeypatch, kind, state):
    monkeypatch.setattr("forerun.training.run._MOST_EPOCHS", 25)  # an epoch is a few steps here
    out = restored(f"{kind}-{state}", tmp_path / "head")
    reached = torch.load(out / "training/checkpoint.pt", weights_only=True)["steps"]
    minutes = {"interrupted": 0.2, "finished": 0.3}[state]
    status, _, err = run("train", kind, "--model", TARGET, "--out", out, "--minutes", minutes)
    assert status == 0, err
    assert f"resuming at step {reached}\n" in err
    assert int(re.findall(r"training: step (\d+)", err)[-1]) > reached > 0
    assert ("writing replies" in err) == (state == "finished")  # only more minutes buy more
    assert reply_with(out).stats.drafted


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.glob("head*/**/*") if path.is_file()}


@pytest.mark.usefixtures("steady_clock")
@pytest.mark.parametrize("edited", [False, True])
def test_the_prompts_move_out_and_an_edited_card_is_kept(run, tmp_path, edited):
    target = shutil.copytree(TARGET, tmp_path / "tiny")  # the card has this name
    out = restored("mlp-finished", tmp_path / "head", target)
    card = (out / "README.md").read_text() + "\nMy own notes.\n" * edited
    (out / "README.md").write_text(card)
    replies = (out / "training/replies-00000.safetensors").read_bytes()
    for minutes in (0.3, 0.4):
        assert run("train", "mlp", "--model", target, "--out", out, "--minutes", minutes)[0] == 0
        assert ((out / "README.md").read_text() == card) == edited
        card = (out / "README.md").read_text()
    assert {path.name for path in out.iterdir()} == {
        "README.md",
        "config.json",
        "model.safetensors",
    }
    assert (tmp_path / "head.training/replies-00000.safetensors").read_bytes() == replies


@pytest.mark.usefixtures("steady_clock")
@pytest.mark.parametrize("stored_format", [1, 2])
@pytest.mark.parametrize("tensor", ["model.embed_tokens.weight", "lm_head.weight"])
def test_other_weights_under_the_same_name_are_refused(
    run, refused, tmp_path, stored_format, tensor
):
    target = shutil.copytree(TARGET, tmp_path / "target")
    out = restored("medusa-finished", tmp_path / "head", target)
    command = "train", "medusa", "--model", target, "--out", out
    if stored_format == 2:
        assert run(*command, "--minutes=0.2")[0] == 0
    weights = safetensors.torch.load_file(target / "model.safetensors")
    weights[tensor] = weights[tensor].roll(1, 0)
    safetensors.torch.save_file(weights, target / "new")
    (target / "new").replace(target / "model.safetensors")
    before = contents_of(tmp_path)
    assert "other weights" in refused(*command, "--minutes=0.4")
    assert contents_of(tmp_path) == before


@pytest.mark.usefixtures("steady_clock")
def test_format_2_trains_on(run, tmp_path):
    """It has format 1's replies and checkpoint, in a folder beside the head's."""
    work = shutil.copytree(STORED / "mlp-interrupted/training", tmp_path / "head.training")
    described = (ROOT / "tests/stored/training-2/run.json").read_text()
    (work / "run.json").write_text(described.replace("/models/tiny", str(TARGET)))
    command = "train", "mlp", "--model", TARGET, "--out", tmp_path / "head", "--minutes=0.2"
    status, _, err = run(*command)
    assert (status, "resuming at step 8" in err) == (0, True)


@pytest.mark.usefixtures("steady_clock")
def test_a_head_in_the_store_is_found_and_its_run_in_format_3_trains_on(run, tmp_path, monkeypatch):
    home = shutil.copytree(ROOT / "tests/stored/training-3", tmp_path / "home")
    monkeypatch.setenv("FORERUN_HOME", str(home))
    monkeypatch.setattr("forerun.training.run._MOST_EPOCHS", 25)
    reply = reply_with("auto")
    assert [step.draft for step in reply.trace] == json.loads((home / "drafts.json").read_text())

    described = home / "heads/tiny.training/run.json"
    described.write_text(described.read_text().replace("/models/tiny", str(TARGET)))
    status, _, err = run("train", "--model", TARGET, "--out", home / "heads/tiny", "--minutes=0.1")
    assert (status, "resuming at step" in err) == (0, True)


def test_a_batch_whose_text_depends_on_drafts_notices_a_new_head(run, tmp_path, monkeypatch):
    (file := tmp_path / "in.jsonl").write_text('{"prompt": [1]}')

    def stamps():
        command = "batch", file, "--model", TARGET, "--max-tokens=2", "--accept"
        return [json.loads(run(*command, rule)[1])["batch"] for rule in ("exact", "typical")]

    before = stamps()
    monkeypatch.setenv("FORERUN_HOME", str(ROOT / "tests/stored/training-3"))
    assert [old == new for old, new in zip(before, stamps(), strict=True)] == [True, False]


def test_the_planner_leaves_a_useless_head_alone():
    target = load_target(TARGET)
    llm = target.with_draft(ROOT / "tests/stored/training-3/heads/tiny")
    head, prompts = engine_of(llm).drafters.all[-1], [[n % 20, 2] for n in range(60)]
    costs = {head._encoder: 0.01, head.model: 0.2}
    assert simulated_speedup(target, head, costs, prompts, seed=0, temperature=0) > 0.95
