"""Tests and times both GPU back ends, with no network, and writes a report for a bug report.

It ends within eight minutes. With no GPU it runs in Triton's interpreter, at tiny sizes.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
_TESTS = (
    "tests/gpu/test_triton_backend.py",
    "tests/gpu/test_torch_on_a_gpu.py",
    "tests/backends/test_same_logits.py",
    "tests/backends/test_model_interface.py",
    "tests/models/test_families.py",
    "tests/drafters/test_heads.py",
    "tests/training/test_stored_training.py",
)
LIMITS_S = {"tests": 200, "small": 120, "large": 140}
_LEAST_GB = {"small": 10, "large": 42}  # the race holds Forerun's copy and transformers'
_PACKAGES = "forerun", "torch", "triton", "transformers", "numpy"
_DRIVER = Path("/dev/nvidiactl")
_MOST_LINES = 80  # of a part's output
_DESCRIBE_GPU = """
import torch
if torch.cuda.is_available():
    own = torch.cuda.get_device_properties(0)
    print(f"{torch.cuda.mem_get_info()[0] / 1e9:.0f} GB free on {own.name}, compute capability",
          f"{own.major}.{own.minor}, CUDA {torch.version.cuda}")
elif torch.version.cuda:
    torch.cuda.init()  # raises, and says why
else:
    raise SystemExit("this torch is not built for CUDA")
"""


def command_for(part: str, has_gpu: bool) -> list[str]:
    if part != "tests":
        return [sys.executable, "-m", "benchmarks", f"gpu-{part}"]
    marks, workers = "gpu" if has_gpu else "gpu and not slow", min(psutil.cpu_count(False) or 1, 12)
    options = (
        "-q",
        "--tb=short",
        "--disable-warnings",
        "-p",
        "no:benchmark",
        "-m",
        marks,
        "-n",
        str(workers),
    )
    return [sys.executable, "-m", "pytest", *options, *_TESTS]


def run(command: list[str], limit_s: float, environment: dict) -> tuple[int | None, str]:
    """Returns the exit status, or None if the time ran out, and the output so far."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = psutil.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output)
        try:
            status = process.wait(limit_s)
        except psutil.TimeoutExpired:
            status = None
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
        output.seek(0)
        return status, output.read()


def check(part: str, gpu: str, environment: dict) -> tuple[bool, str]:
    """Returns whether a part is sound, and its section of the report."""
    if gpu and int(gpu.split()[0]) < _LEAST_GB.get(part, 0):
        return True, f"## {part}: skipped, since it needs {_LEAST_GB[part]} GB\n"
    started = time.monotonic()
    status, output = run(command_for(part, bool(gpu)), LIMITS_S[part], environment)
    # Speeds mean nothing in the interpreter, but a different text does.
    missed = [line for line in output.splitlines() if "missed its floor" in line]
    excused = not gpu and status == 1 and missed and not any("differ" in line for line in missed)
    sound = bool(status == 0 or excused)
    verdict = "passed" if sound else "RAN OUT OF TIME" if status is None else "FAILED"
    lines = output.replace(str(ROOT), ".").replace(str(Path.home()), "~").strip().splitlines()
    body = "\n".join(lines[-_MOST_LINES:]).replace("```", "'''")
    seconds = time.monotonic() - started
    return sound, f"## {part}: {verdict} in {seconds:.0f} s\n\n```\n{body}\n```\n"


def _version(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"no {package}"


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("make gpu-check ARGS=", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Any of {', '.join(LIMITS_S)}. Default: all.")
    parser.add_argument("--report", type=Path, default=ROOT / "build/gpu-report.md")
    given = parser.parse_args(arguments)
    if unknown := set(given.parts) - set(LIMITS_S):
        parser.error(f"there is no part {min(unknown)}: choose from {', '.join(LIMITS_S)}")
    described = subprocess.run(
        [sys.executable, "-c", _DESCRIBE_GPU], capture_output=True, text=True
    )
    gpu, why = described.stdout.strip(), described.stderr.strip().rpartition("\n")[2]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    environment |= {"TRITON_INTERPRET": "0" if gpu else "1", "OMP_NUM_THREADS": "1"}
    report = (
        "# Forerun's GPU check\n\n"
        f"- {gpu or f'NO GPU, so the sizes are tiny and the speeds mean nothing: {why}'}\n"
        f"- {platform.system()} on {platform.machine()}, {psutil.cpu_count(False)} cores\n"
        f"- Python {platform.python_version()}, {', '.join(map(_version, _PACKAGES))}\n"
    )
    print(report, flush=True)
    given.report.parent.mkdir(parents=True, exist_ok=True)
    failed = not gpu and _DRIVER.exists()  # a GPU that torch cannot use
    for part in dict.fromkeys(given.parts or LIMITS_S):
        sound, section = check(part, gpu, environment)
        failed, report = failed or not sound, f"{report}\n{section}"
        given.report.write_text(report)
        print(section, flush=True)
    print(f"The report is in {given.report}.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
