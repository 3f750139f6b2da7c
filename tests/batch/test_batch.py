"""Batches: the same answers however they are run, and nothing lost."""

import json
import random
import re
import resource
import subprocess
import sys
import time
from collections import Counter

import pytest
from gguf_tokenizers import chat_gguf
from support import ROOT, SMOL, eager, engine_of, eventually, random_ids

import forerun
from forerun.api.handle import Handle
from forerun.batch.result_files import locked
from forerun.batch.task import Task

RECORDS = [
    {"id": f"p{i}", "prompt": random_ids(1 + i % 9, i), "max_tokens": 1 + i * 7 % 40}
    for i in range(120)
]


def write(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def results_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def ids_in(path):
    return [(r["line"], r["id"], r["token_ids"]) for r in results_in(path)]


@pytest.fixture
def command(tiny_folder, tmp_path):
    return "batch", write(tmp_path / "in.jsonl", RECORDS), "--model", tiny_folder, "-o"


@pytest.fixture
def expected(run, command, tmp_path):
    status, _, err = run(*command, tmp_path / "whole", "--concurrency=1", "--draft=none")
    assert (status, "120 of 120 lines answered" in err, "left" in err) == (0, True, True)
    return ids_in(tmp_path / "whole")


def as_process(*arguments, **options):
    command = [sys.executable, "-m", "forerun", *map(str, arguments)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)


def test_any_concurrency_gives_the_librarys_tokens(run, command, expected, tiny, tmp_path):
    assert [entry[:2] for entry in expected] == [(i + 1, f"p{i}") for i in range(120)]
    for concurrency in (3, 100):
        run(*command, tmp_path / str(concurrency), f"--concurrency={concurrency}")
        assert ids_in(tmp_path / str(concurrency)) == expected
    replies = eager(tiny).generate_many(RECORDS, seed=0)
    assert [reply.token_ids for reply in replies] == [ids for *_, ids in expected]
    assert len({reply.seed for reply in replies}) == 120
    alone = eager(tiny).generate(RECORDS[5]["prompt"], seed=replies[5].seed, max_tokens=36)
    assert alone.token_ids == replies[5].token_ids


def test_a_finished_prompt_is_replaced_in_the_next_pass(tiny, monkeypatch):
    llm, running, seen = eager(tiny), [], Counter()
    engine = engine_of(llm)
    step, add, listen = engine.step, Handle.add, Handle._listen

    def counted_add(handle, index, request):
        add(handle, index, request)
        seen["made"] += 1

    def counted_listen(handle, index, event):
        listen(handle, index, event)
        seen["ended"] += event.reply is not None

    def slow_step():
        """Outlasts the making of requests, as a real model's does."""
        running.append(len(engine.requests))
        eventually(lambda: seen["made"] == min(24, seen["ended"] + 8))
        step()

    monkeypatch.setattr(Handle, "add", counted_add)
    monkeypatch.setattr(Handle, "_listen", counted_listen)
    monkeypatch.setattr(engine, "step", slow_step)
    llm.generate_many([{"prompt": [i], "max_tokens": 2 + i % 3} for i in range(24)], concurrency=4)
    assert set(running[2:-4]) == {4}


def test_generate_many_names_the_bad_prompt(tiny):
    with pytest.raises(forerun.ForerunError, match="prompt 2: each token id"):
        eager(tiny).generate_many([[1], [9999]])
    with pytest.raises(forerun.ForerunError, match="a list of prompts"):
        eager(tiny).generate_many("Hi")


def test_kills_at_random_moments_lose_and_repeat_nothing(run, command, expected, tmp_path):
    out, chance, reached = tmp_path / "out", random.Random(0), []
    for _ in range(3):
        size = (out.stat().st_size if out.exists() else 0) + chance.randrange(500, 6000)
        with as_process(*command, out, "--concurrency=2") as process:
            while process.poll() is None and not (out.exists() and out.stat().st_size > size):
                time.sleep(0.001)
            process.kill()
        reached.append(out.read_bytes().count(b"\n"))
    assert 0 < reached[0] < 120
    assert run(*command, out)[0] == 0
    assert ids_in(out) == expected


@pytest.mark.parametrize(("length", "tail"), [(0, b""), (5, b""), (60, b""), (9000, b"\0" * 99)])
def test_a_line_that_was_cut_short_is_written_again(run, command, expected, tmp_path, length, tail):
    (tmp_path / "out").write_bytes((tmp_path / "whole").read_bytes()[:length] + tail)
    assert run(*command, tmp_path / "out")[0] == 0
    assert ids_in(tmp_path / "out") == expected


def test_a_full_disk(run, command, expected, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    with as_process(*command, tmp_path / "out", preexec_fn=limit) as process:
        assert "the same command will go on" in process.stderr.read()
    assert process.returncode == 2
    assert "results already" in run(*command, tmp_path / "out")[2]
    assert ids_in(tmp_path / "out") == expected


def test_what_it_refuses_to_resume_stays_as_it_is(refused, command, expected, tmp_path):
    out, lines = tmp_path / "whole", (tmp_path / "whole").read_bytes().splitlines(keepends=True)
    for content, extra, words in [
        (lines[:3], ["--seed=1"], "other options"),
        (lines[:3], ["--weights=int8"], "other options"),
        ([b"My notes"], [], "not the output of a batch"),
        ([b"\0\0\0"], [], "not the output of a batch"),
        ([b"12"], [], "not the output of a batch"),
        ([lines[0], lines[1].replace(b'"line"', b'"row"')], [], "changed at its line 2"),
        ([lines[0], b"My notes"], [], "changed at its line 2"),
        ([lines[0].replace(b'"2-', b'"3-')], [], "newer"),
    ]:
        out.write_bytes(b"".join(content))
        assert words in refused(*command, out, *extra)
        assert out.read_bytes() == b"".join(content)
    assert "are one file" in refused(*command, command[1])
    out.write_bytes(lines[0])
    with locked(out):
        assert "another batch" in refused(*command, out)
    write(command[1], RECORDS[1:])
    assert "another input" in refused(*command, out)
    assert out.read_bytes() == lines[0]
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "whole", "stdin"}


def test_bad_lines_get_errors_and_the_rest_go_on(run, tiny_folder):
    lines = [
        '{"prompt": [1], "temprature": 1}',
        "",
        "{oops",
        '{"id": 7, "prompt": [1], "top_p": 9}',
    ]
    lines += ["3", '{"prompt": [1], "id": ' + "[" * 200 + "]" * 200 + "}", '{"prompt": [2]}']
    options = "--model", tiny_folder, "--max-tokens=2"
    status, out, err = run("batch", "-", *options, stdin="\n".join(lines).encode())
    results = [json.loads(line) for line in out.splitlines()]
    assert [(r["line"], "error" in r) for r in results] == [(n, n != 7) for n in (1, 3, 4, 5, 6, 7)]
    assert (results[2]["id"], "top_p" in results[2]["error"]) == (7, True)
    assert "did you mean temperature" in results[0]["error"]
    assert (status, "5 failed" in err) == (1, True)


def test_a_mistake_in_the_shared_options_spoils_no_line(refused, command, tmp_path):
    assert "stop_token_ids" in refused(*command, tmp_path / "out", "--stop-token-ids=999")
    assert not (tmp_path / "out").exists()


def test_the_digest_has_what_changes_a_text():
    def digest(exact=True, schema=None, **loading):
        return Task(loading, {"response_format": schema}, False, None).digest(exact)

    assert digest() == digest(draft=["none"], threads=1, backend="auto")
    assert digest(exact=False) != digest(exact=False, draft=["none"])
    assert digest(schema={"a": 1, "b": 1}) != digest(schema={"b": 1, "a": 1})


def test_files_as_people_save_them(run, tmp_path):
    prompts = ["Café ☕?", "Two\u2028lines", "[1] A footnote"]
    lines = [json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in prompts]
    files = [
        "\n".join(lines).encode(),
        ("\r\n\r\n".join(lines) + "\r\n\r\n").encode("utf-8-sig"),
        "\r\n".join(prompts).encode("utf-16"),
        json.dumps([{"turns": [prompt]} for prompt in prompts], indent=1).encode("utf-16-be"),
    ]
    seen = set()
    for content in files:
        (tmp_path / "in").write_bytes(content)
        options = f"--model={SMOL}", "--temperature=0", "--max-tokens=2", "--logprobs=0"
        status, out, _ = run("batch", tmp_path / "in", *options)
        seen.add((status, *(str(json.loads(line)["logprobs"]) for line in out.splitlines())))
    assert [(each[0], len(each)) for each in seen] == [(0, 4)]


def test_seeds_derive_as_in_the_first_release(tiny):
    (reply,) = eager(tiny).generate_many([[1]], seed=0, max_tokens=1)
    assert reply.seed == results_in(ROOT / "tests/stored/batch-1.out.jsonl")[0]["seed"]


_ON_RAY = """
import os, signal, subprocess, sys, time, psutil
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
out, *arguments = sys.argv[1:]
traced = ["strace", "-f", "--seccomp-bpf", "-o", out + ".calls", "-e", "trace=connect,sendto"]
driver = psutil.Popen([*traced, sys.executable, "-m", "forerun", *arguments, out])
while driver.poll() is None and not (os.path.exists(out) and os.path.getsize(out)):
    time.sleep(0.01)
if driver.poll() is None:
    worker = next(p for p in driver.children(recursive=True) if "_Worker" in str(p.cmdline()[:1]))
    worker.send_signal(signal.SIGKILL)
    print("killed at", open(out).read().count("\\n"))
sys.exit(driver.wait())
"""


def on_ray(out, *arguments):
    """In a network namespace with no route out, in case Ray tries to reach anything."""
    isolated = ["unshare", "--net", "--map-root-user", sys.executable, "-c", _ON_RAY]
    return subprocess.run(
        [*isolated, out, *arguments, "--ray=local", "-o"], capture_output=True, text=True
    )


@pytest.mark.slow
def test_ray_with_a_worker_killed_midway(run, tiny_folder, tmp_path):
    records = [record | {"max_tokens": 120} for record in RECORDS * 3]
    command = "batch", write(tmp_path / "in", records), "--model", tiny_folder
    run(*command, "-o", tmp_path / "here")
    done = on_ray(tmp_path / "there", *command, "--threads=1")
    assert done.returncode == 0, done.stderr
    assert 0 < int(done.stdout.split("killed at")[1].split()[0]) < 200
    assert ids_in(tmp_path / "there") == ids_in(tmp_path / "here")
    calls = (tmp_path / "there.calls").read_text()
    reached = {*re.findall(r'(?:inet_addr\(|AF_INET6, )"(?:::ffff:)?([^"]+)"', calls)}
    assert "127.0.0.1" in reached
    assert reached <= {"127.0.0.1", "::1"}
    assert "htons(53)" not in calls


@pytest.mark.slow
def test_a_workers_mistake_reaches_the_user(tmp_path):
    done = on_ray(tmp_path / "out", "batch", write(tmp_path / "in", RECORDS), "--model=/nowhere")
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert done.stderr.endswith("error: on a worker: there is no folder /nowhere\n")


@pytest.mark.slow
def test_ray_runs_a_split_gguf_file_with_a_template(run, tmp_path, monkeypatch):
    chat_gguf(tmp_path / "m.gguf", split_max_tensors=12)
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}!")
    monkeypatch.chdir(tmp_path)
    records = [{"id": number, "prompt": "hello"} for number in range(300)]
    command = "batch", write(tmp_path / "in", records), "--max-tokens=60"
    command += "--model=m-00001-of-00002.gguf", "--chat-template=t.jinja", "--threads=1"
    run(*command, "-o", tmp_path / "here")
    done = on_ray(tmp_path / "there", *command)
    assert done.returncode == 0, done.stderr
    assert ids_in(tmp_path / "there") == ids_in(tmp_path / "here")
    assert run(*command, "-o", tmp_path / "there")[0] == 0  # the stamps agree
