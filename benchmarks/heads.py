"""Trained heads beside the draft model and lookup, for SmolLM2-360M-Instruct."""

import argparse
from pathlib import Path

import workload

from forerun.api.loading import load_target
from forerun.bench.bench import PLAIN, run_cases, summarize


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("heads", nargs="+", type=Path, help="folders from `forerun train`")
    workload.add_arguments(parser)
    arguments = parser.parse_args()
    drafts = {PLAIN: "none", "draft model": workload.DRAFT, "lookup": "lookup", "auto": "auto"}
    for head in arguments.heads:
        drafts |= {head.name: head, f"{head.name} + lookup": [head, "lookup"]}
    target, cases = (
        load_target("HuggingFaceTB/SmolLM2-360M-Instruct"),
        workload.standard_cases(arguments),
    )
    engines = {name: target.with_draft(draft) for name, draft in drafts.items()}
    print("| Draft | Tokens per pass | Tokens/s | Against plain |\n|---|--:|--:|--:|")
    for name, result in summarize(cases, run_cases(engines, cases, {})).overall.items():
        assert result.same_text
        figures = f"{result.tokens_per_pass:.2f} | {result.tokens_per_s:.1f} | {result.speedup:.2f}"
        print(f"| {name} | {figures} |")


if __name__ == "__main__":
    main()
