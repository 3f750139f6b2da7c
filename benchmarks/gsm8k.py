"""Accuracy on GSM8K (Cobbe et al., 2021) for each way of choosing an answer.

Results are appended to a file as they come, and the same command goes on from there.
"""

import argparse
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from workload import ROOT, TARGET

import forerun
from forerun.reasoning.answers import Finder, normalised
from forerun.reasoning.scoring import most_confident

TOKENS = 256
SAMPLES = 8


def answers_to(llm, question):
    """Each method's answer, and the tokens that it decodes. A branch is the same whoever asks for
    it, so greedy decoding and the entropy rule's path are read from the eight."""
    pooled = llm.reason(question, max_tokens=TOKENS, answer="number")
    branches = pooled.branches
    chosen = llm.reason(question, select="entropy", max_tokens=1).winner
    with ThreadPoolExecutor(SAMPLES) as threads:
        sample = partial(llm.generate, question, max_tokens=TOKENS, temperature=0.7)
        samples = list(threads.map(lambda seed: sample(seed=seed), range(SAMPLES)))
    cut = [reply.finish_reason == "length" for reply in samples]
    found = Finder("number", None, "").find_all([reply.text for reply in samples], cut)
    votes = Counter(answer.value for answer in found if answer)
    methods = {
        "greedy": (branches[0].answer, branches[:1]),
        "confidence": (branches[most_confident(branches, pool=False)[0]].answer, branches),
        "confidence, pooled": (pooled.answer, branches),
        "entropy": (branches[chosen].answer, [branches[chosen]]),
        f"majority of {SAMPLES} samples": (max(votes, key=votes.get, default=None), samples),
    }
    return {m: (answer, sum(len(r.token_ids) for r in of)) for m, (answer, of) in methods.items()}


def report(records):
    print(f"| Method, on {len(records)} problems | Right | Gain, 95% interval | Tokens each |")
    print("|---|--:|--:|--:|")
    right = {
        m: np.array([r["methods"][m][0] == r["truth"] for r in records]) * 100.0
        for m in records[0]["methods"]
    }
    draws = np.random.default_rng(0).integers(0, len(records), (10_000, len(records)))
    for method, own in right.items():
        gains = own - right["greedy"]
        low, high = np.percentile(gains[draws].mean(axis=1), [2.5, 97.5])  # a paired bootstrap
        tokens = np.mean([record["methods"][method][1] for record in records])
        against = f"{gains.mean():+.0f} ({low:+.0f} to {high:+.0f})"
        print(f"| {method} | {own.mean():.0f}% | {against} | {tokens:.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared/data/gsm8k.jsonl")
    parser.add_argument("--problems", type=int, default=100)
    parser.add_argument("--out", type=Path, default=ROOT / "build/gsm8k.jsonl")
    arguments = parser.parse_args()
    problems = list(map(json.loads, arguments.data.read_text().splitlines()))[: arguments.problems]
    arguments.out.parent.mkdir(exist_ok=True)
    llm = forerun.load(TARGET, weights="int8", draft="lookup")
    with arguments.out.open("a+") as file, ThreadPoolExecutor(2) as threads:  # keeps passes full
        file.seek(0)
        whole = file.read().rpartition("\n")[0]  # a kill may have cut the last line short
        file.truncate(len(whole) + bool(whole))
        records = list(map(json.loads, whole.splitlines()))
        left = problems[len(records) :]
        results = threads.map(lambda problem: answers_to(llm, problem["question"]), left)
        for problem, methods in zip(left, results, strict=True):
            truth = normalised(problem["answer"].rpartition("####")[2])
            records.append({"truth": truth, "methods": methods})
            print(json.dumps(records[-1]), file=file, flush=True)
            print(f"{len(records)} of {len(problems)}", flush=True)
    report(records[: len(problems)])


if __name__ == "__main__":
    main()
