"""The standard workload: the first prompts of each of Spec-Bench's six tasks (Xia et al., 2024)."""

import argparse
import statistics
import subprocess
import time
from collections import Counter
from pathlib import Path

from forerun import _native
from forerun.api.loading import Loaded
from forerun.api.workload import Case, read_cases

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).resolve().parents[1]
TOKENS = 96

_TASKS = ("translation", "summarization", "qa", "math_reasoning", "rag")  # the rest is chat


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = ROOT.parent / "shared/data/spec_bench.jsonl"
    parser.add_argument("--data", type=Path, default=default, help="Spec-Bench's questions")
    parser.add_argument("--per-task", type=int, default=2, help="the standard workload has 5")


def run_part(description: str, *parts) -> None:
    """Calls the function that the command line names."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("part", choices=by_name)
    add_arguments(parser)
    arguments = parser.parse_args()
    by_name[arguments.part](arguments)


def standard_cases(arguments: argparse.Namespace) -> list[Case]:
    seen: Counter[str] = Counter()
    cases = []
    for case in read_cases(arguments.data):
        task = case.task if case.task in _TASKS else "chat"
        seen[task] += 1
        if seen[task] <= arguments.per_task:
            cases.append(Case(task, case.prompt))
    return cases


def eights(arguments: argparse.Namespace) -> list[list]:
    """`--per-task` groups of four chat and four math prompts. Their replies are long, so all eight
    stay in the batch."""
    cases = standard_cases(argparse.Namespace(data=arguments.data, per_task=4 * arguments.per_task))
    chat, math = ([c.prompt for c in cases if c.task == t] for t in ("chat", "math_reasoning"))
    return [chat[at : at + 4] + math[at : at + 4] for at in range(0, len(chat), 4)]


def take_turns(services, prompts, options) -> list[float]:
    """Each service's seconds for these prompts at once. A few per cent drown in the machine's
    drift, so the engines take turns pass by pass."""
    seconds, reqs = [0.0] * len(services), []
    for service in services:
        requests = [service.request(prompt, options) for prompt in prompts]
        reqs.append([service.request_state(request, lambda event: None) for request in requests])
        for req in reqs[-1]:
            service.engine.submit(req)
    while running := [index for index, service in enumerate(services) if service.engine.requests]:
        behind = min(running, key=lambda index: _progress(reqs[index]))
        started = time.perf_counter()
        services[behind].engine.step()
        seconds[behind] += time.perf_counter() - started
    texts = [[req.context.tokens for req in own] for own in reqs]
    assert all(text == texts[0] for text in texts)
    return seconds


def _progress(reqs) -> tuple[int, int]:
    return sum(req.stats.tokens for req in reqs), -sum(req.unread for req in reqs)


def peak_memory(process: subprocess.Popen) -> int:
    """Watches it to its end. Not getrusage: a child's peak starts from its parent's."""
    peak = 0
    while "VmHWM" in (status := Path(f"/proc/{process.pid}/status").read_text()):
        peak = int(status.split("VmHWM:")[1].split()[0]) << 10
        time.sleep(0.005)
    return peak


def bandwidth_share(loaded: Loaded, prompts: list, unread_bytes: float = 0) -> float:
    """A shared machine's bandwidth drifts by half, so each reply is set against a reading taken
    right after it."""
    llm, shares = loaded.with_draft("none"), []
    for prompt in prompts * 3:
        stats = llm.generate(prompt, temperature=0, max_tokens=16).stats
        read = (loaded.model.weight_bytes - unread_bytes) * (stats.tokens - 1)
        bandwidth = _native.read_bandwidth(loaded.placement.machine.pool)
        shares += [read / stats.decode_s / bandwidth] if read else []
    return statistics.median(shares)
