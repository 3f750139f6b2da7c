"""`forerun estimate`: the expected speed-up, and the best draft size."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from forerun.bench import estimates
from forerun.cli import options
from forerun.cli.terminal import progress


def _number(text: str) -> typer.models.OptionInfo:
    return typer.Option(help=text, metavar="X")  # type: ignore[no-any-return]


@options.with_shared_options
def estimate(
    loading: options.Given,
    acceptance: Annotated[float | None, _number("The chance that a guess is right.")] = None,
    draft_cost: Annotated[float | None, _number("A guess's cost, in plain passes.")] = None,
    row_cost: Annotated[float | None, _number("What a guess adds to a pass, likewise.")] = None,
    prompt_tokens: Annotated[int, typer.Option(help="A prompt's length.", metavar="N")] = 128,
    reply_tokens: Annotated[int, typer.Option(help="A reply's length.", metavar="N")] = 96,
    prompts: options.PromptsFile = None,
    temperature: Annotated[float, _number("For the short run.")] = 0.0,
    as_json: options.AsJson = False,
) -> None:
    """Predict the speed-up, from numbers that you give or from a short run."""
    with progress("measuring") as report_progress:
        result = estimates.estimate(
            progress=report_progress,
            acceptance=acceptance,
            draft_cost=draft_cost,
            row_cost=row_cost,
            prompt_tokens=prompt_tokens,
            reply_tokens=reply_tokens,
            prompts=prompts,
            temperature=temperature,
            **loading,
        )
    if as_json:
        print(json.dumps(asdict(result)))
        return
    print(f"Acceptance {result.acceptance:.2f}, at {result.draft_cost:.3f} plain passes per guess.")
    if not result.draft_tokens:
        print("Drafting does not pay here: expect the speed of plain decoding.")
        return
    print(f"Best draft size: {result.draft_tokens} ({result.tokens_per_pass:.2f} tokens per pass).")
    print(f"Decoding: {result.speedup:.2f} times plain.")
    print(
        f"A whole request of {prompt_tokens} prompt and {reply_tokens} reply tokens: "
        f"{result.request_speedup:.2f} times plain."
    )
    sizes = sorted({1, 2, 4, 8, estimates.MAX_CHAIN, result.draft_tokens})
    print("By draft size:", ", ".join(f"{n}: {result.speedups[n]:.2f}" for n in sizes))
