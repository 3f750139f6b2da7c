"""`forerun estimate` predicts the speed-up and the best draft size."""

import json
from dataclasses import asdict
from typing import Annotated

from forerun.bench import estimates
from forerun.cli import options
from forerun.cli.options import Option, option
from forerun.cli.terminal import progress

_INPUTS = {
    "acceptance": Option(float, "The probability that a draft token is accepted."),
    "draft_cost": Option(float, "The time to draft a token, in plain decoding steps."),
    "row_cost": Option(
        float, "The time to verify one more draft token, as a fraction of one plain decoding step."
    ),
    "temperature": Option(float, "The sampling temperature of the short run. Default: 0."),
}


@options.with_option_groups
def estimate(
    loading: options.Loading,
    inputs: Annotated[options.Given, {"Inputs": _INPUTS}],
    prompt_tokens: Annotated[int, option("The prompt length to estimate for.", "N")] = 128,
    reply_tokens: Annotated[int, option("The reply length to estimate for.", "N")] = 96,
    prompts: options.PromptsFile = None,
    as_json: options.AsJson = False,
) -> None:
    inputs |= {"prompt_tokens": prompt_tokens, "reply_tokens": reply_tokens, "prompts": prompts}
    with progress("measuring") as report_progress:
        result = estimates.estimate(progress=report_progress, **inputs, **loading)
    if as_json:
        print(json.dumps(asdict(result)))
        return
    print(f"Acceptance {result.acceptance:.2f}, at {result.draft_cost:.3f} passes per draft token.")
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
