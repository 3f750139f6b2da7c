"""Measurements in other processes: a `forerun` command, or an engine in worker.py."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile as Temporary
from typing import NamedTuple

from forerun import ForerunError


class Run(NamedTuple):
    first_output_s: float  # from the start of the process
    work_s: float  # from when the model is loaded to the end
    peak_bytes: int
    loaded_s: float  # from the start of the process


def run_forerun(*arguments, stdin: str = "") -> Run:
    """Polls /proc for the peak memory, since getrusage starts a child's peak from its parent's."""
    command, peak, written_at = [sys.executable, "-m", "forerun", *map(str, arguments)], 0, {}
    with Temporary("w+") as given, Temporary() as out, Temporary("w+") as err:
        given.write(stdin)
        given.seek(0)
        started = time.perf_counter()
        with subprocess.Popen(command, stdin=given, stdout=out, stderr=err) as process:
            while "VmHWM" in (status := Path(f"/proc/{process.pid}/status").read_text()):
                peak = int(status.split("VmHWM:")[1].split()[0]) << 10
                time.sleep(0.005)
                for file in (out, err):  # the first line on stderr says that the model is loaded
                    if os.fstat(file.fileno()).st_size:
                        written_at.setdefault(file, time.perf_counter())
        ended = time.perf_counter()
        if process.returncode:
            err.seek(0)
            raise ForerunError(f"forerun {arguments[0]} failed: {err.read().strip()}")
    first_output, loaded = (written_at.get(file, ended) for file in (out, err))
    return Run(first_output - started, ended - loaded, peak, loaded - started)


@contextmanager
def worker(engine: str, python: str = sys.executable, env: dict | None = None, **loading):
    """Loads an engine in worker.py, and yields a function that runs one request on it."""
    command = [python, Path(__file__).with_name("worker.py"), engine]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | (env or {}), bufsize=0, **pipes) as process:

        def ask(*arguments, **options) -> dict:
            with suppress(BrokenPipeError):
                process.stdin.write(json.dumps([arguments, options]).encode() + b"\n")
            if not (line := process.stdout.readline()):
                raise ForerunError(f"the worker for {engine} failed: its error is above")
            return json.loads(line)

        try:
            ask(**loading)
            yield ask
        finally:
            process.kill()


def progress(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)


def interleave(engines: dict, prompts: list) -> dict[str, list]:
    """Returns each engine's runs. They take turns prompt by prompt, and the first place rotates."""
    names, runs = list(engines), {name: [] for name in engines}
    for number, prompt in enumerate(prompts):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            runs[name].append(engines[name](prompt))
    return runs


def decoding_speed(runs: list[dict]) -> float:
    return sum(run["tokens"] - 1 for run in runs) / sum(run["decode_s"] for run in runs)


def prefill_speed(runs: list[dict]) -> float:
    assert not any(run.get("cached_tokens") for run in runs)
    return sum(run["prompt_tokens"] for run in runs) / sum(run["first_token_s"] for run in runs)


def total_seconds(runs: list[dict]) -> float:
    return sum(run["first_token_s"] + run["decode_s"] for run in runs)
