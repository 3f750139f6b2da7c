"""Forerun beside OpenVINO GenAI and transformers, in one run, prompt by prompt.

Each peer gets an environment under build/peers, and its best setting from a trial on other prompts.
The table goes into docs/performance.md, and the plot beside it.
"""

import argparse
import json
import re
import subprocess
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import workload
from workload import DRAFT, ROOT, TARGET, TOKENS

from forerun.api.loading import load_target
from forerun.api.workload import BUILT_IN
from forerun.bench.plot import plot_speeds

HOME = ROOT / "build/peers"
PACKAGES = {
    "openvino": ["openvino-genai", "optimum-intel", "nncf"],
    "transformers": ["transformers"],
}
SETTINGS = {"openvino": ["plain", 2, 3, 4, 5, 7], "transformers": ["plain", "adaptive", 4]}
NAMES = {"openvino": "OpenVINO GenAI", "transformers": "transformers"}


def environment(kind):
    folder = HOME / f"{kind}-env"
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for packages in (["torch==2.13.0"], PACKAGES[kind]):
            subprocess.run([folder / "bin/pip", "install", "-q", *packages], check=True)
        if kind == "openvino":
            subprocess.run([folder / "bin/opt_in_out", "--opt_out"], check=True)
        (folder / "ready").touch()
    return folder / "bin"


def exported(tools, model, weights):
    folder = HOME / f"{model.split('/')[1]}-{weights}"
    if not (folder / "openvino_tokenizer.xml").exists():
        export = ["export", "openvino", "-m", model, "--weight-format", weights, folder]
        subprocess.run([tools / "optimum-cli", *export], check=True)
    return folder


def start(kind):
    tools, models = environment(kind), [TARGET, DRAFT]
    if kind == "openvino":
        models = [exported(tools, TARGET, "fp16"), exported(tools, DRAFT, "int8")]
    command = [tools / "python", Path(__file__).with_name("peer.py"), kind, *models]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def ask(peer, setting, ids, max_tokens=TOKENS):
    request = {"ids": ids, "max_tokens": max_tokens, "setting": setting}
    print(json.dumps(request), file=peer.stdin, flush=True)
    return json.loads(peer.stdout.readline())


def ours(llm, ids):
    return vars(llm.generate(ids, max_tokens=TOKENS, temperature=0).stats)


def speed(runs):
    return sum(run["tokens"] - 1 for run in runs) / sum(run["decode_s"] for run in runs)


def best_setting(kind, peer, prompts):
    runs = defaultdict(list)
    for setting in SETTINGS[kind][:2]:  # the first calls compile
        ask(peer, setting, prompts[0], 6)
    for ids in prompts:
        for setting in SETTINGS[kind]:
            runs[setting].append(ask(peer, setting, ids, 40))
    print(kind, {setting: round(speed(of), 1) for setting, of in runs.items()}, flush=True)
    return max(runs, key=lambda setting: speed(runs[setting]))


def table(runs, prefills, prompt_tokens):
    fastest_peer = max(speed(of) for name, of in runs.items() if not name.startswith("Forerun"))
    lines = [
        "| Engine | Decoding, tokens/s | Against the fastest peer | All requests, s "
        "| Prefill, tokens/s |",
        "|---|--:|--:|--:|--:|",
    ]
    for name, of in runs.items():
        total = sum(run["first_token_s"] + run["decode_s"] for run in of)
        prefill = prompt_tokens / sum(run["first_token_s"] for run in prefills.get(name, of))
        ratio = speed(of) / fastest_peer
        lines.append(f"| {name} | {speed(of):.1f} | {ratio:.2f} | {total:.0f} | {prefill:.0f} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    workload.add_arguments(parser)
    parser.add_argument("--docs", type=Path, default=ROOT / "docs")
    arguments = parser.parse_args()
    cases = workload.standard_cases(arguments)
    peers = {kind: start(kind) for kind in PACKAGES}
    target = load_target(TARGET)
    llm, plain = target.with_draft("auto"), target.with_draft("none")
    for peer in peers.values():  # all must have loaded before any is timed
        ask(peer, "plain", [1, 2, 3], 1)
    engines = {"Forerun": partial(ours, llm), "Forerun, plain": partial(ours, plain)}
    prefillers = {}
    for kind, peer in peers.items():
        setting = best_setting(kind, peer, [llm.encode(case.prompt) for case in BUILT_IN[:4]])
        label = f"{setting} draft tokens" if isinstance(setting, int) else setting
        engines[name := f"{NAMES[kind]}, {label}"] = partial(ask, peer, setting)
        prefillers[name] = partial(ask, peer, "plain", max_tokens=1)  # at its best, with no draft

    runs, prefills = defaultdict(list), defaultdict(list)
    prompts = [llm.encode(case.prompt) for case in cases]
    for number, ids in enumerate(prompts, 1):
        for name, engine in engines.items():
            runs[name].append(engine(ids))
            if name in prefillers:
                prefills[name].append(prefillers[name](ids))
        print(f"{number}/{len(cases)}", *(f"{speed(r):.1f}" for r in runs.values()), flush=True)
    for peer in peers.values():
        peer.communicate()

    text = table(runs, prefills, sum(map(len, prompts)))
    print(text)
    speeds = {
        task: {
            name: speed([r for r, c in zip(of, cases, strict=True) if task in (c.task, "overall")])
            for name, of in runs.items()
        }
        for task in [*dict.fromkeys(case.task for case in cases), "overall"]
    }
    plot_speeds(arguments.docs / "peers.png", f"{TARGET}, 16-bit weights, greedy", speeds)
    page = arguments.docs / "performance.md"
    marked = re.compile(r"(?<=<!-- peers -->\n).*(?=<!-- /peers -->)", re.DOTALL)
    page.write_text(marked.sub(lambda _: text + "\n", page.read_text()))


if __name__ == "__main__":
    main()
