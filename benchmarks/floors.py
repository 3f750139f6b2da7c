"""The figures that Forerun holds itself to, each beside its floor. Run it on a quiet machine.

Name some checks to run only those. The exit status is 1 if any falls short.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import tracemalloc
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import random_model
import workload
from workload import DRAFT, ROOT, TARGET

import forerun
from forerun.api.llm import service_of
from forerun.api.loading import load_target
from forerun.api.workload import BUILT_IN, Case
from forerun.bench.bench import DEFAULTS, PLAIN, run_cases, summarize
from forerun.bench.passes import time_passes
from forerun.formats.hub import locate

CHECKS = {}
missed = []
target = cache(load_target)


def check(function):
    CHECKS[function.__name__] = function
    return function


def show(what, value, at_least=None, at_most=None):
    limit = f"at least {at_least:g}" if at_least else f"at most {at_most:.3g}" if at_most else ""
    met = (at_least or -float("inf")) <= value <= (at_most or float("inf"))
    missed.extend([] if met else [what])
    print(f"| {what} | {value:.2f} | {limit}{'' if met else ' MISSED'} |", flush=True)


def compare(loaded, cases, draft="auto", **options):
    engines = {PLAIN: loaded.with_draft("none"), "drafted": loaded.with_draft(draft)}
    report = summarize(cases, run_cases(engines, cases, options))
    assert report.overall["drafted"].same_text
    return report


def never_slower(what, loaded, cases, draft="auto", **options):
    services = [service_of(loaded.with_draft(choice)) for choice in ("none", draft)]
    seconds = defaultdict(lambda: np.zeros(2))
    for case in cases:
        seconds[case.task] += workload.take_turns(services, [case.prompt], DEFAULTS | options)
    worst = min(plain / drafted for plain, drafted in seconds.values())
    show(f"{what}: the worst task's whole requests", worst, at_least=0.95)


def five_adapters():
    config = json.loads((locate(TARGET).folder / "config.json").read_text())
    return [
        random_model.write_adapter(ROOT / f"build/juror-{n}", TARGET, config, n) for n in range(5)
    ]


def run_command(*arguments):
    """Seconds to the first byte of output, and the peak of memory in bytes."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "forerun", "generate", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout.read(1)
        return time.perf_counter() - started, workload.peak_memory(process)


def useless_draft():
    return str(random_model.write(ROOT / "build/random-135m", random_model.SMOLLM2_135M))


@check
def start(cases):
    run_command("Hi", "--max-tokens=1")  # warms the disk cache
    options = "Why is the sky blue?", "--max-tokens=64", "--seed=0"
    first_s, peak = run_command(*options)
    models = target(TARGET).model, target(DRAFT, "int8").model
    needed = sum(model.weight_bytes + 128 * model.bytes_per_token for model in models)
    show("First token after starting the command, s", first_s, at_most=6)
    show("Peak memory beyond weights and cache, MB", (peak - needed) / 1e6, at_most=600)
    first, *others = five_adapters()
    jury = run_command(*options, f"--model={first}", *(f"--juror={other}" for other in others))[1]
    alone = run_command(*options, "--draft=none")[1]
    show("A jury of five and its draft: peak memory against one model", jury / alone, at_most=1.2)


@check
def kernels(cases):
    loaded = target(TARGET)
    times = time_passes(loaded.model, (1, 8, 16), context=256, repeats=15).by_rows
    show("A pass of 8 rows against one", times[8] / times[1], at_most=1.5)
    show("A pass of 16 rows against one", times[16] / times[1])
    share = workload.bandwidth_share(loaded, [case.prompt for case in cases if case.task == "chat"])
    show("Plain decoding's share of the bandwidth", share, at_least=0.85)


@check
def greedy(cases):
    loaded, (first, *others) = target(TARGET), five_adapters()
    engines = {
        PLAIN: loaded.with_draft("none"),
        "auto": loaded.with_draft("auto"),
        "no sibling": loaded.with_draft(["lookup", "recycle"]),
        "jury": load_target(first, jurors=others, jury_rule="veto").with_draft("auto"),
    }
    report = summarize(cases, run_cases(engines, cases, {}))
    _, auto, no_sibling, jury = report.overall.values()
    assert auto.same_text
    assert no_sibling.same_text
    show("Greedy, tokens per pass", auto.tokens_per_pass)
    show("Greedy, against plain", auto.speedup, at_least=1.8)
    show("Lookup and recycling alone, against plain", no_sibling.speedup, at_least=1.3)
    show("A speculating jury of five, against one plain model", jury.speedup, at_least=1)
    path = ROOT / "build/standard.jsonl"
    path.write_text("\n".join(json.dumps(vars(case)) for case in cases))
    expected = forerun.estimate(TARGET, prompts=path, prompt_tokens=300).speedup
    show("`estimate` on these prompts", expected)
    show("Its error", abs(expected / auto.speedup - 1), at_most=0.2)


@check
def sampled(cases):
    report = compare(target(TARGET), cases, temperature=0.7)
    show("Temperature 0.7, against plain", report.overall["drafted"].speedup, at_least=1.6)


@check
def quantised(cases):
    for weights in ("int8", "int4"):
        drafted = compare(load_target(TARGET, weights), cases).overall["drafted"]
        show(f"{weights} target, against plain", drafted.speedup, at_least=1.3)


@check
def useless(cases):
    never_slower("A useless draft model", target(TARGET), cases, useless_draft())


@check
def hot(cases):
    never_slower("Temperature 1.5", target(TARGET), cases, temperature=1.5)


@check
def small(cases):
    never_slower("The 135M model as the target", target(DRAFT), cases)


@check
def crowded(cases):
    """Sixteen replies per task, each with a seed of its own and no prefix to share."""
    engines = [target(TARGET).with_draft(draft) for draft in ("none", "auto")]
    ratios = []
    for case in {case.task: case for case in cases}.values():
        seconds = []
        for llm in engines:
            prompts = [f"{seed}. {case.prompt[-300:]}" for seed in range(16)]
            options = [
                DEFAULTS | {"temperature": 0.7, "seed": seed, "max_tokens": 48}
                for seed in range(16)
            ]
            started = time.perf_counter()
            with ThreadPoolExecutor(16) as threads:
                pairs = zip(prompts, options, strict=True)
                tasks = [threads.submit(llm.generate, prompt, **given) for prompt, given in pairs]
            assert all(task.result().token_ids for task in tasks)
            seconds.append(time.perf_counter() - started)
        ratios.append(seconds[0] / seconds[1])
    show("16 sequences at once: the worst task", min(ratios), at_least=0.95)
    show("16 sequences at once: the best task", max(ratios))


@check
def busy_core(cases):
    def speed():
        replies = run_cases({PLAIN: target(TARGET).with_draft("auto")}, cases[::3], {})
        return 1 / summarize(cases[::3], replies).overall[PLAIN].request_s

    free = speed()
    rival = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        os.sched_setaffinity(rival.pid, {max(os.sched_getaffinity(0))})
        show("Slowdown with one core taken", free / speed(), at_most=2.5)
    finally:
        rival.kill()


@check
def prediction(cases):
    lines = (ROOT / "src/forerun/backends/prefixes.py").read_text().splitlines(keepends=True)
    source = "".join(lines[:60])
    request = "Rename IDLE_SEQUENCES to MAX_IDLE in this file. Reply with the whole file."
    case = Case("edit", f"{request}\n\n```python\n{source}```")
    drafted = compare(target(TARGET), [case], prediction=source, max_tokens=600).overall["drafted"]
    show(f"Editing a file ({drafted.tokens} tokens), against plain", drafted.speedup, at_least=4)


@check
def long_context(cases):
    loaded = target(TARGET)
    model, llm = loaded.model, loaded.with_draft("none")
    articles = "\n\n".join(case.prompt for case in cases if case.task in ("summarization", "rag"))
    text = llm.decode(llm.encode((articles * 4)[:24_000], raw=True)[:3950])
    questions = ("What are these texts about?", "Write a short story inspired by the first text.")
    report = compare(loaded, [Case("long", f"{text}\n\n{question}") for question in questions])
    show("At 4,000 tokens, against plain", report.overall["drafted"].speedup, at_least=1.5)
    times = time_passes(model, (1,), context=64, repeats=30).by_rows
    growth = 1 / report.overall[PLAIN].tokens_per_s / times[1]
    read = [model.weight_bytes + tokens * model.bytes_per_token for tokens in (64, 4050)]
    show("At 4,000 tokens, growth of the time per token", growth, at_most=read[1] / read[0])


@check
def laptop(cases):
    folder = random_model.write(ROOT / "build/random-8b", random_model.LLAMA_3_8B)
    options = f"--model={folder}", "--weights=int4", "--draft=none", "--max-tokens=1"
    first_s, peak = run_command("--prompt-ids=1,2,3,4,5,6,7,8", *options)
    show("8B as int4: first token, s", first_s, at_most=45)
    show("8B as int4: peak memory, GB", peak / 1e9, at_most=7)
    loaded = load_target(folder, "int4")
    config = random_model.LLAMA_3_8B
    embedding = config["vocab_size"] * config["hidden_size"] * 8.5 / 8  # looked up, not read
    share = workload.bandwidth_share(loaded, [[1, 2, 3]] * 3, unread_bytes=embedding)
    show("8B as int4: share of the bandwidth", share, at_least=0.7)


@check
def field_reports(cases):
    story = compare(target(TARGET), BUILT_IN[5::6], temperature=1.0, max_tokens=128)
    show("Stories at temperature 1", story.overall["drafted"].request_speedup, at_least=1)
    gpt2, cycle = target("openai-community/gpt2"), Case("cycle", " red green blue" * 6)
    show("gpt2 on a cycle", compare(gpt2, [cycle], max_tokens=200).overall["drafted"].speedup, 2)
    prose = compare(gpt2, BUILT_IN, "distilbert/distilgpt2", temperature=0.7)
    show("gpt2 drafted by distilgpt2", prose.overall["drafted"].request_speedup, at_least=0.95)

    llm = target(DRAFT, "int8").with_draft(useless_draft())
    tracemalloc.start()
    held = []
    for request in range(1000):
        llm.generate([request + 9, 5, 6, 7], max_tokens=4)
        if request in (199, 999):
            resident = int(Path("/proc/self/statm").read_text().split()[1]) * 4096
            held.append((tracemalloc.get_traced_memory()[0], resident))
    tracemalloc.stop()
    show("Python's growth over 800 requests, MB", (held[1][0] - held[0][0]) / 1e6, at_most=1)
    show("The process's growth over them, MB", (held[1][1] - held[0][1]) / 1e6, at_most=20)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=", ".join(CHECKS))
    workload.add_arguments(parser)
    arguments = parser.parse_args()
    cases = workload.standard_cases(arguments)
    print("| Figure | Measured | Floor |\n|---|--:|---|")
    for function in [CHECKS[name] for name in arguments.checks or CHECKS]:
        function(cases)
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
