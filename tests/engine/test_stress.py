"""Interruptions, full disks, closed pipes, odd machines, and input that is far too large."""

import gc
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import time
import weakref

import psutil
import pytest
from support import SMOL

import forerun
from forerun.api.llm import service_of

ENDLESS = f"--model={SMOL}", '--logit-bias={"2": -100}', "--max-tokens=5000"
LONG_PROMPT = "word " * 3000


def started(*arguments, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-m", "forerun", *map(str, arguments)]
    return subprocess.Popen(command, text=True, **pipes | options)


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["importing", "loading", "running"])
@pytest.mark.parametrize(
    "command",
    [
        ("generate", LONG_PROMPT, *ENDLESS),
        ("generate", "Hi", *ENDLESS),
        ("chat", *ENDLESS),
        ("batch", "-", *ENDLESS),
        ("serve", "--port=0", f"--model={SMOL}"),
        ("reason", LONG_PROMPT, f"--model={SMOL}"),
        ("bench", *ENDLESS),
    ],
    ids=lambda command: command[0],
)
def test_ctrl_c(command, stage):
    with started(*command) as process:
        process.stdin.write("Hi\n")
        process.stdin.close()
        resident = psutil.Process(process.pid).memory_info
        while resident().rss < (25e6 if stage == "importing" else 200e6):
            assert process.poll() is None
        if stage == "running":
            process.stderr.readline()
            time.sleep(0.7)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) in (130, -signal.SIGINT)
        assert "Traceback" not in process.stderr.read()


@pytest.mark.parametrize("command", [("generate", "--prompt-ids=1"), ("batch", "-")])
def test_a_full_disk_and_a_closed_pipe(tiny_folder, command):
    arguments, line = (*command, "--model", tiny_folder, "--max-tokens=3"), '{"prompt": [1]}'
    with open("/dev/full", "w") as full, started(*arguments, stdout=full) as process:
        assert process.communicate(line)[1].endswith("No space left on device\n")
    assert process.returncode == 2
    reading, writing = os.pipe()
    os.close(reading)
    with started(*arguments, stdout=writing) as process:
        os.close(writing)
        assert "rror" not in process.communicate(line)[1]
    assert process.returncode == 141


def test_fifty_loads_leave_nothing_behind(tiny_folder):
    def once():
        llm = forerun.load(tiny_folder, draft=[tiny_folder, "lookup"], draft_tokens=2)
        llm.generate_many([[1], [2]], max_tokens=3)
        service_of(llm).worker.wait()
        return weakref.ref(service_of(llm).engine.target.model)

    def held():
        gc.collect()
        return psutil.Process().num_fds(), psutil.Process().num_threads(), threading.active_count()

    once()
    before = held()
    assert not any(model() for model in [once() for _ in range(50)])
    assert all(now <= then for now, then in zip(held(), before, strict=True))


def test_one_cpu_with_many_threads(tiny_folder, tiny):
    def one_cpu():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    expected = tiny.with_draft("none").generate([1, 2], max_tokens=50, seed=0).token_ids
    command = "generate", "--model", tiny_folder, "--prompt-ids=1,2", "--max-tokens=50", "--seed=0"
    for flags, threads in (((), "1 thread\n"), (("--threads=64",), "64 threads\n")):
        with started(*command, "--json", *flags, preexec_fn=one_cpu) as process:
            out, err = process.communicate()
        assert (json.loads(out)["token_ids"], threads in err) == (expected, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("generate", "-"), "64 MiB"),
        (("chat",), "64 MiB"),
        (("batch", "-"), "64 MiB"),
        (("batch", "/dev/zero"), "64 MiB"),
        (("bench", "--prompts=/dev/zero"), "64 MiB"),
        (("generate", "Hi", "--prediction-file=/dev/zero"), "64 MiB"),
        (("generate", "Hi", "--response-format=/dev/zero"), "64 MiB"),
        (("generate", "Hi", "--logit-bias", "[" * 100_000), "not valid JSON"),
        (("generate", "Hi", *["--stop=x"] * 65), "limit is 64"),
        (("generate", "Hi", *["--juror=x"] * 64), "at most 64"),
        (("generate", "Hi", "--threads=1000000000"), "threads must be"),
        (("reason", "Hi", "--branches=1000000000"), "branches must be"),
    ],
)
def test_endless_input_is_refused_within_a_gigabyte(arguments, words):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))

    with (
        open("/dev/zero") as zeros,
        started(*arguments, f"--model={SMOL}", stdin=zeros, preexec_fn=cap) as process,
    ):
        assert words in process.communicate(timeout=60)[1]
    assert process.returncode == 2
