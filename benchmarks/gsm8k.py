"""Accuracy on GSM8K (Cobbe et al., 2021) for each way of choosing an answer.

Results are appended to a file in the work folder as they come, and the same command resumes there.
"""

import json
import sys
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.settings import Settings, defaults
from benchmarks.table import Figure, Table
from forerun.reasoning.answers import Finder, normalised
from forerun.reasoning.scoring import most_confident


@defaults(weights="int8", draft="lookup", max_tokens=256)
def gsm8k(settings: Settings) -> Table:
    """Scores each way of choosing an answer on 100 math problems, and resumes if interrupted."""
    lines = settings.data_file("gsm8k.jsonl").read_text().splitlines()
    problems = list(map(json.loads, lines[: settings.scaled(100)]))
    llm = settings.load().with_draft(settings.draft)
    key = zlib.crc32(f"{settings.model} {settings.weights} {settings.max_tokens}".encode())
    path = settings.work_file(f"gsm8k-{key:08x}.jsonl")  # other settings give other answers
    with path.open("a+") as file, ThreadPoolExecutor(2) as threads:  # two keep the passes full
        file.seek(0)
        whole = file.read().rpartition("\n")[0]  # a kill may have cut the last line short
        file.truncate(len(whole) + bool(whole))
        records = list(map(json.loads, whole.splitlines()))
        left = problems[len(records) :]
        for record in threads.map(lambda problem: _solve(llm, problem, settings.max_tokens), left):
            records.append(record)
            print(json.dumps(record), file=file, flush=True)
            print(f"{len(records)} of {len(problems)} in {path}", file=sys.stderr)
    return _table(records[: len(problems)])


def _solve(llm, problem: dict, max_tokens: int) -> dict:
    """Returns the true answer, and each method's answer and decoded tokens. Greedy decoding and the
    entropy rule each follow one of the eight branches, so they are read from those."""
    question = problem["question"]
    pooled = llm.reason(question, max_tokens=max_tokens, answer="number")
    branches = pooled.branches
    chosen = llm.reason(question, select="entropy", max_tokens=1).winner
    seeded = [{"prompt": question, "seed": seed} for seed in range(8)]
    samples = llm.generate_many(seeded, concurrency=8, max_tokens=max_tokens, temperature=0.7)
    cut = [reply.finish_reason == "length" for reply in samples]
    found = Finder("number", None, "").find_all([reply.text for reply in samples], cut)
    votes = Counter(answer.value for answer in found if answer)
    unpooled = branches[most_confident(branches, pool=False)[0]]
    methods = {
        "Greedy": (branches[0].answer, branches[:1]),
        "Confidence, `--no-pool`": (unpooled.answer, branches),
        "Confidence, pooled": (pooled.answer, branches),
        "Entropy": (branches[chosen].answer, [branches[chosen]]),
        "The majority of 8 samples": (max(votes, key=votes.get, default=None), samples),
    }
    methods = {
        m: (answer, sum(len(r.token_ids) for r in of)) for m, (answer, of) in methods.items()
    }
    return {"truth": normalised(problem["answer"].rpartition("####")[2]), "methods": methods}


def _table(records: list[dict]) -> Table:
    def correct(method):
        return np.array([r["methods"][method][0] == r["truth"] for r in records], float)

    rows, draws = {}, np.random.default_rng(0).integers(0, len(records), (10_000, len(records)))
    for method in records[0]["methods"]:
        gains = 100 * (correct(method) - correct("Greedy"))
        low, high = np.percentile(gains[draws].mean(axis=1), [2.5, 97.5])  # a paired bootstrap
        gain = "" if method == "Greedy" else f"{gains.mean():+.0f} ({low:+.0f} to {high:+.0f})"
        tokens = np.mean([record["methods"][method][1] for record in records])
        rows[method] = [Figure(correct(method).mean(), ".0%"), gain, Figure(tokens, ",.0f")]
    columns = (
        "Method",
        "Correct",
        "Points above greedy (95% interval)",
        "Decoded tokens per problem",
    )
    return Table(rows, columns)
