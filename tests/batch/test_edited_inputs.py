"""After an edit only the new and changed lines run, and no kill loses a result."""

import csv
import json
import os
import random
import shutil
from collections import Counter
from functools import partial

import pytest
from support import with_tokenizer

from forerun.batch.jobs import PromptJob

WORDS = ["hello", "world", "hello world", "world hello", "hello hello"]
OUTPUTS = pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return with_tokenizer(tmp_path_factory.mktemp("model"))


@pytest.fixture
def batch(run, model, tmp_path, monkeypatch):
    """Returns the status, the prompts that ran, and the error output."""
    ran, work = [], PromptJob.work
    monkeypatch.setattr(PromptJob, "work", lambda job: ran.append(job.question.record) or work(job))

    def run_batch(records, out, *options):
        ran.clear()
        (tmp_path / "in").write_text("".join(f"{json.dumps(record)}\n" for record in records))
        shared = "--model", model, "--max-tokens=8", "--temperature=2", "--threads=1"
        status, _, err = run("batch", tmp_path / "in", "-o", out, *shared, *options)
        return status, [record.get("prompt") for record in ran], " ".join(err.split())

    (tmp_path / "work").mkdir()
    return run_batch


def results_in(path):
    if path.suffix != ".csv":
        return [json.loads(line) for line in path.read_text().splitlines()]
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [row | {"text": row["reply"]} for row in csv.DictReader(file)]


def texts_in(path):
    return {result["id"]: result["text"] for result in results_in(path)}


def lines(*prompts):
    return [{"id": f"r{number}", "prompt": prompt} for number, prompt in enumerate(prompts)]


@OUTPUTS
@pytest.mark.parametrize("seed", range(2))
def test_random_edits_run_only_what_is_new(batch, tmp_path, name, seed):
    chance, out, made, texts = random.Random(seed), tmp_path / "work" / name, Counter(), {}
    records = lines(*WORDS, *WORDS[:3])
    for step in range(7):
        status, ran, _ = batch(records, out)
        asked = Counter(record["prompt"] for record in records)
        assert (status, Counter(ran)) == (0, asked - made)
        made |= asked
        results = results_in(out)
        assert [result["id"] for result in results] == [record["id"] for record in records]
        if name != "out.csv":
            assert [result["line"] for result in results] == [*range(1, len(records) + 1)]
            assert len(
                {(r["seed"], p["prompt"]) for r, p in zip(results, records, strict=True)}
            ) == len(records)
        now = {(r["id"], p["prompt"]): r["text"] for r, p in zip(results, records, strict=True)}
        assert {key: now[key] for key in now.keys() & texts} == {
            key: texts[key] for key in now.keys() & texts
        }
        texts = now
        chance.shuffle(records) if step % 2 else records.pop(chance.randrange(len(records)))
        changed = chance.randrange(len(records))
        records[changed] = records[changed] | {"prompt": f"hello {step}"}
        new = {"id": f"new{step}", "prompt": chance.choice(WORDS)}
        records.insert(chance.randrange(len(records)), new)


@OUTPUTS
def test_a_kill_at_any_byte_changes_nothing(batch, tmp_path, name):
    out, records = tmp_path / "work" / name, lines(*WORDS, "", *WORDS)
    stored = out.with_name(f"{name}.forerun") if name == "out.csv" else out
    batch(records, out)
    whole, expected = stored.read_bytes(), [result.get("text") for result in results_in(out)]
    for size in [3, 12, len(whole) - 1, *random.Random(0).sample(range(len(whole)), 5)]:
        out.unlink()
        stored.write_bytes(whole[:size])
        done = sum(b'"line"' in line for line in whole[:size].split(b"\n")[:-1])
        status, ran, _ = batch(records, out)
        assert (status, ran) == (1, [record["prompt"] for record in records[done:]])
        assert [result.get("text") for result in results_in(out)] == expected


@OUTPUTS
def test_a_kill_at_any_step_of_a_rewrite_loses_nothing(batch, tmp_path, name, monkeypatch):
    folder, moments, before = tmp_path / "work", [], lines(*WORDS)
    after = [before[3], {"id": "new", "prompt": "world world"}, before[0], before[2]]
    batch(before, folder / name)
    old = texts_in(folder / name)

    def between_copies(step, *arguments):
        for is_done in (False, True):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            is_done or step(*arguments)

    with monkeypatch.context() as patch:
        for step in ("fsync", "replace"):
            patch.setattr(os, step, partial(between_copies, getattr(os, step)))
        batch(after, folder / name)
    new = texts_in(folder / name)
    states = {str(sorted((p.name, p.read_bytes()) for p in m.iterdir())): m for m in moments}
    assert len(states) > 1
    for moment in states.values():
        assert (batch(after, moment / name)[:2], texts_in(moment / name)) == ((0, []), new)
        assert (batch(before, moment / name)[:2], texts_in(moment / name)) == ((0, []), old)
        assert len([*moment.iterdir()]) == 2


@OUTPUTS
def test_a_mended_line_runs_and_changed_data_is_only_copied(batch, tmp_path, name):
    out, records = tmp_path / "work" / name, lines("hello", "world", "hello world")
    records[0]["label"], records[1]["context"] = "a", "only data"
    assert batch(records, out)[0] == 1
    first = results_in(out)[0]["text"]
    records[0] = {"id": "renamed", "prompt": "hello", "label": "b"}
    records[1]["topic"] = records[1].pop("context")
    status, ran, err = batch(records, out)
    assert (status, ran, "removed" in err) == (0, ["world"], False)
    assert [results_in(out)[0][key] for key in ("id", "label", "text")] == ["renamed", "b", first]


@OUTPUTS
def test_another_input_or_other_options_change_no_file(batch, tmp_path, name):
    out = tmp_path / "work" / name
    batch(lines("hello", "world", ""), out)
    files = {path: path.read_bytes() for path in out.parent.iterdir()}
    for records, options, words in [
        (lines("hello world", ""), [], "another input"),
        (lines("hello", "world"), ["--seed=1"], "other options"),
        (lines("hello", "world"), ["--system=world"], "other options"),
        (lines("hello", "world"), ["--template={prompt}"], "other options"),
    ]:
        status, _, err = batch(records, out, *options)
        assert (status, words in err, "back end" in err) == (2, True, False)
        assert {path: path.read_bytes() for path in out.parent.iterdir()} == files


def test_removed_results_are_kept_and_each_comes_back_once(batch, tmp_path):
    out, records = tmp_path / "work/out", lines("hello", "world")
    batch(records, out)
    world = out.read_text().splitlines(keepends=True)[1]
    for _ in range(2):
        assert "out.removed" in batch(records[:1], out)[2]
        assert (tmp_path / "work/out.removed").read_text() == world
        assert batch(records, out)[1] == []
    assert batch([*records, records[1]], out)[1] == ["world"]
    out.unlink()
    assert batch(records, out)[1] == ["hello", "world"]


def test_a_new_line_does_not_repeat_the_sample_of_an_equal_one_that_moved(batch, tmp_path):
    out = tmp_path / "work/out"
    batch(["world", "hello"], out)
    batch(["hello", "hello"], out)
    assert len({result["seed"] for result in results_in(out)}) == 2


def test_a_rewrite_keeps_links_permissions_and_the_users_notes(batch, tmp_path):
    real, link, records = tmp_path / "work/real", tmp_path / "link", lines("hello", "world")
    batch(records, real)
    real.write_text(real.read_text().replace('"line"', '"checked": true, "line"', 1))
    real.chmod(0o600)
    link.symlink_to(real)
    batch(records[::-1], link)
    assert (link.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o600)
    assert [(r["id"], "checked" in r) for r in results_in(real)] == [("r1", False), ("r0", True)]


def test_a_line_with_a_lossy_rule_can_be_appended_and_then_pins_the_drafter(batch, tmp_path):
    out, records = tmp_path / "work/out", lines("hello", "world")
    records[1]["accept"] = "typical"
    batch(records[:1], out, "--draft=none")
    assert batch(records, out, "--draft=lookup")[:2] == (0, ["world"])
    assert "another drafter" in batch(records, out, "--draft=none")[2]
