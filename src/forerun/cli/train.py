"""`forerun train` trains a drafting head for a model."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from forerun.api.loading import DEFAULT_MODEL
from forerun.backends.placement import has_torch_extra
from forerun.cli import options
from forerun.cli.options import option
from forerun.cli.terminal import note
from forerun.common.errors import missing_extra
from forerun.common.validation import real_number, whole_number


@options.with_option_groups
def train(
    target: options.Target,
    kind: Annotated[Literal["mlp", "medusa", "eagle3"], typer.Argument(help="The kind of head.")],
    out: Annotated[Path, option("The head's folder: a new one, or one to resume.", "DIR")],
    minutes: Annotated[float, option("The time to spend, resumed runs included.", "N")] = 30,
    data: Annotated[Path | None, option("Training prompts. Default: generated.", "FILE")] = None,
    seed: Annotated[int, option("The seed of the prompts and the initial weights.", "N")] = 0,
) -> None:
    """Train a drafting head on the model's own replies."""
    real_number("minutes", minutes, 0, 100_000, with_low=False)
    whole_number("seed", seed, 0, 2**31 - 1)
    if not has_torch_extra():
        raise missing_extra("training", "torch")
    from forerun.training import run

    model = target.setdefault("model", DEFAULT_MODEL)
    try:
        result = run.train(kind, out, minutes, target, data, seed, note)
    except KeyboardInterrupt:
        note("stopped: the same command goes on from the last checkpoint")
        raise
    print(f"{result.tokens_per_pass:.2f} tokens per pass on held-out prompts. To use the head:")
    folder = f"./{out}" if len(out.parts) == 1 else str(out)
    model += f"@{target['revision']}" if "revision" in target and "@" not in model else ""
    own = ["--chat-template", target["chat_template"]] if "chat_template" in target else []
    print(
        shlex.join(
            ["forerun", "chat", "--model", model, *own, "--draft", folder, "--draft", "lookup"]
        )
    )
