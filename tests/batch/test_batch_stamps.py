"""A batch answers the question in each line, and with one model."""

import json
import os
import shutil
from datetime import datetime

import pytest
from support import CHATML, ROOT, SMOL, save_adapter, with_tokenizer

import forerun
from forerun.api import fingerprints
from forerun.batch import task

STORED = ROOT / "tests/stored"


@pytest.fixture
def batch(run, tmp_path):
    def run_batch(records, *options):
        (tmp_path / "in").write_text("".join(f"{json.dumps(record)}\n" for record in records))
        model = "--model", tmp_path / "model", "--max-tokens=6"
        status, _, err = run("batch", tmp_path / "in", "-o", tmp_path / "out", *model, *options)
        return status, [*map(json.loads, (tmp_path / "out").read_text().splitlines())], err

    with_tokenizer(tmp_path / "model")
    return run_batch


def keep_lines(path, count):
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:count]))


CHANGES = {
    "weights": lambda at: with_tokenizer(at / "model", seed=1),
    "template": lambda at: (at / "model/chat_template.jinja").write_text("." + CHATML),
    "generation": lambda at: (at / "model/generation_config.json").write_text('{"top_k": 1}'),
    "tokenizer": lambda at: with_tokenizer(at / "model", eos_token="<|im_end|>"),
    "adapter": lambda at: save_adapter(at / "adapter", at / "model", 1, layers_to_transform=[1]),
    "juror": lambda at: with_tokenizer(at / "other", seed=2),
    "draft": lambda at: with_tokenizer(at / "other", seed=2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_under_the_same_name_is_refused(batch, tmp_path, change):
    save_adapter(tmp_path / "adapter", tmp_path / "model", layers_to_transform=[1])
    other = with_tokenizer(tmp_path / "other")
    options = {
        "adapter": ["--model", tmp_path / "adapter"],
        "juror": ["--juror", other],
        "draft": ["--draft", other, "--accept=rejection"],
    }.get(change, [])
    assert batch(["hello"] * 3, *options)[0] == 0
    with_tokenizer(tmp_path / "model")  # the same contents, in new files
    assert batch(["hello"] * 3, *options)[0] == 0
    CHANGES[change](tmp_path)
    whole = (tmp_path / "out").read_bytes()
    for content in (whole, whole[: whole.index(b"\n") + 1]):
        (tmp_path / "out").write_bytes(content)
        status, _, err = batch(["hello"] * 3, *options)
        assert (status, "another model" in err) == (2, True)
        assert (tmp_path / "out").read_bytes() == content


def test_a_file_is_read_again_only_when_it_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")
    monkeypatch.setattr(fingerprints.time, "time_ns", lambda: 2**62)
    (path := tmp_path / "weights").write_bytes(b"one")
    first, status = fingerprints.of_file(path), path.stat()
    with monkeypatch.context() as patch:
        patch.setattr(fingerprints, "_CHUNK", 0)  # reading would now give another digest
        assert fingerprints.of_file(path) == first
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.write_bytes(b"two")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert fingerprints.of_file(path) != first


def test_a_dated_template_keeps_the_first_runs_date(batch, tmp_path, monkeypatch):
    def on(day):
        return type("Clock", (datetime,), {"now": staticmethod(lambda: datetime(2020, 1, day))})

    (tmp_path / "model/chat_template.jinja").write_text(CHATML + "{{ strftime_now('%d') * 9 }}")
    monkeypatch.setattr(task, "datetime", on(1))
    expected = [result["token_ids"] for result in batch(["hello"] * 3)[1]]
    monkeypatch.setattr(task, "datetime", on(22))
    keep_lines(tmp_path / "out", 1)
    assert [result["token_ids"] for result in batch(["hello"] * 3)[1]] == expected
    keep_lines(tmp_path / "out", 0)
    assert [result["token_ids"] for result in batch(["hello"] * 3)[1]] != expected


def test_format_1_resumes_and_becomes_format_2(run, refused, tmp_path):
    """The files are what the first release read and wrote. Never write them anew."""
    lines = (STORED / "batch-1.in.jsonl").read_text()
    stored = (STORED / "batch-1.out.jsonl").read_text().splitlines(keepends=True)
    source, out = tmp_path / "in.jsonl", tmp_path / "out.csv"  # it took any name
    command = "batch", source, "--model", SMOL, "--max-tokens=4", "-o", out

    def resumed(text):
        source.write_text(text)
        run(*command)
        results = [*map(json.loads, out.read_text().splitlines())]
        assert {result.pop("batch")[:2] for result in results} == {"2-"}
        return results

    old = [{k: v for k, v in json.loads(line).items() if k != "batch"} for line in stored]
    out.write_text(stored[0] + stored[1][:20])
    first, second, third = resumed(lines)
    assert (first, second["token_ids"], third) == (old[0], old[1]["token_ids"], old[2])

    out.write_text("".join(stored))
    source.write_text(mended := lines.replace("{oops", '"Hi"'))
    assert "before it was changed" in refused(*command)
    source.write_text(lines)
    assert "other options" in refused(*command, "--seed=1")
    assert out.read_text() == "".join(stored)
    *kept, appended = resumed(lines + '"Name a river."')
    assert (kept, appended["line"]) == (old, 5)
    assert resumed(mended)[:2] == old[:2]


def test_what_format_1_answered_without_its_system_message_runs_again(run, tmp_path):
    lines = (STORED / "batch-1.in.jsonl").read_text().replace('"a",', '"a", "system": "Be brief.",')
    shutil.copy(STORED / "batch-1.out.jsonl", out := tmp_path / "out")
    err = run("batch", "-", "--model", SMOL, "--max-tokens=4", "-o", out, stdin=lines.encode())[2]
    assert ("has 2 of the 3" in err, "A fruit, in" in out.read_text()) == (True, False)
    assert "A fruit, in" in (tmp_path / "out.removed").read_text()


def test_format_2_resumes(run, tmp_path):
    """The files are what this format first read and wrote. Never write them anew."""
    shutil.copy(STORED / "batch-2.out.jsonl", out := tmp_path / "out")
    options = "--model", SMOL, "--max-tokens=4", "-o", out
    status, _, err = run("batch", STORED / "batch-2.in.jsonl", *options)
    assert (status, "has 2 of the 3 results" in err) == (0, True)
    assert out.read_bytes().startswith((STORED / "batch-2.out.jsonl").read_bytes())


def test_a_lines_keys_are_honoured_or_carried(batch, tmp_path):
    system = [{"role": "system", "content": "world"}, {"role": "user", "content": "hello"}]
    carried = {"label": [1], "text": "mine", "error": "mine too", "speed": 1, "predictions": "x"}
    records = [
        {"messages": system},
        {"prompt": "hello", "system": "world"},
        {"input": "hello", "instructions": "world"},
        {"messages": system[1:], "system": "world", "input": "", "tools": [], "n": 1},
        {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in system]},
        {"prompt": "hello", "max_new_tokens": 2},
        {"prompt": "hello", "max_completion_tokens": 3, **carried},
    ]
    status, results, _ = batch([record | {"seed": 1} for record in records])
    expected = forerun.load(tmp_path / "model").generate(system, seed=1, max_tokens=6).token_ids
    assert [result["token_ids"] for result in results[:5]] == [expected] * 5
    assert [len(result["token_ids"]) for result in results[5:]] == [2, 3]
    names = "label", "input_text", "input_error", "speed", "predictions"
    assert (status, [results[-1][name] for name in names]) == (0, [*carried.values()])


def test_a_line_that_would_get_another_questions_answer_fails(batch):
    extras = [
        {"input": "more"},
        {"tools": [{"type": "function"}]},
        {"n": 2},
        {"maxTokens": 2},
        {"System": "world"},
        {"max_tokens": 1, "max_new_tokens": 2},
        {"system": "world", "raw": True},
        {"prompt": None, "turns": ["hello", "world"]},
    ]
    status, results, _ = batch([{"prompt": "hello"} | extra for extra in extras])
    assert status == 1
    for extra, result in zip(extras, results, strict=True):
        assert any(key in result["error"] for key in extra), result


def test_json_that_is_cut_off_fails_its_line_and_cuts_are_counted(batch):
    words = {"prompt": "hello", "response_format": {"const": "hello world, hello"}}
    status, results, err = batch(
        [words, words | {"max_tokens": 40, "stop": ","}, words | {"max_tokens": 40}, "hello"]
    )
    assert ["error" in result for result in results] == [True, True, False, False]
    assert (status, results[1]["partial_text"]) == (1, '"hello world')
    assert "3 of the replies were cut off" in err
