"""Ten times the usual size: how time and peak memory grow, each in a process of its own."""

import json
import subprocess
import sys
import tempfile
import time

import workload
from workload import DRAFT

ENDLESS = '--logit-bias={"2": -100}'
TEXT = "The harbour closed after the river silted up, and for years the warehouses stood empty. "

# Each gives a command and its standard input, for a factor of 1 or 10.
JOBS = {
    "A prompt of 500 tokens": lambda n: (["generate", "-", "--max-tokens=1"], TEXT * 28 * n),
    "A reply of 200 tokens": lambda n: (
        ["generate", "Tell a story.", ENDLESS, "--temperature=1", f"--max-tokens={200 * n}"],
        "",
    ),
    "A batch of 16 at once": lambda n: (
        ["batch", "-", ENDLESS, "--max-tokens=12", f"--concurrency={16 * n}"],
        "\n".join(json.dumps(f"What is {i} squared?") for i in range(16 * n)),
    ),
    "A chat of 8 turns": lambda n: (
        ["chat", "--max-tokens=12"],
        "\n".join(f"What is {i} squared?" for i in range(8 * n)),
    ),
}


def measure(arguments, text):
    with tempfile.TemporaryFile("w+") as given:
        given.write(text)
        given.seek(0)
        command = sys.executable, "-m", "forerun", *arguments, f"--model={DRAFT}", "--seed=0"
        pipes = {"stdin": given, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, **pipes) as process:
            process.stderr.readline()  # the model is loaded
            started, peak = time.perf_counter(), workload.peak_memory(process)
            seconds = time.perf_counter() - started
        assert process.returncode == 0
    return f"{seconds:.1f} s, {peak / 1e6:.0f} MB"


for name, req in JOBS.items():
    print(f"| {name} | {measure(*req(1))} | {measure(*req(10))} |", flush=True)
