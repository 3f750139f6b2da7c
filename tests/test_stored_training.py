"""Training folders that the first release wrote for a tiny random model. Never write them anew."""

import json
import re
import shutil

import pytest
import torch
from support import ROOT

import forerun

STORED = ROOT / "tests/stored/training-1"
TARGET = STORED / "target"
KINDS = ["mlp", "medusa", "eagle3"]


def restored(name, out, target=TARGET):
    """A run records where its target was, so that is all that changes in the copy."""
    shutil.copytree(STORED / name, out)
    run = out / "training/run.json"
    run.write_text(run.read_text().replace("/models/tiny", str(target)))
    return out


def reply_with(head, **options):
    llm = forerun.load(TARGET, draft=head, draft_weights="f32", draft_tokens=3, **options)
    return llm.generate([1, 2, 3], temperature=0, trace=True)


@pytest.mark.parametrize("backend", ["native", "torch"])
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
