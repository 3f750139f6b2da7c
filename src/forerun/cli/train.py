"""`forerun train` trains a drafting head for a model."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from forerun.api.loading import DEFAULT_MODEL
from forerun.backends.placement import has_torch_extra
from forerun.cli import options
from forerun.cli.options import option
from forerun.cli.terminal import note, printable
from forerun.common.errors import missing_extra
from forerun.common.shell import command_line
from forerun.common.validation import real_number, whole_number


@options.with_option_groups
def train(
    target: options.Target,
    kind: Annotated[
        Literal["eagle3", "mlp", "medusa"], typer.Argument(help="The kind of head.")
    ] = "eagle3",
    out: Annotated[
        Path | None, option("The head's folder. Default: where --draft auto finds it.", "DIR")
    ] = None,
    minutes: Annotated[float, option("The time to spend, resumed runs included.", "N")] = 30,
    data: Annotated[Path | None, option("Training prompts. Default: generated.", "FILE")] = None,
    seed: Annotated[int, option("The seed of the prompts and the initial weights.", "N")] = 0,
) -> None:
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
    speeds, folder = result.speeds, str(result.out)
    print(
        f"{speeds.tokens_per_pass:.2f} tokens per pass on held-out prompts, and with lookup "
        f"{speeds.speedup:.2f} times as fast as plain decoding."
    )
    if not speeds.is_fastest:
        print(
            f"--draft auto keeps its earlier draft, which gives {speeds.rival_speedup:.2f}. "
            "A larger --minutes trains the head further."
        )
    model += f"@{target['revision']}" if "revision" in target and "@" not in model else ""
    command = ["forerun", "chat", "--model", model]
    command += ["--chat-template", target["chat_template"]] if "chat_template" in target else []
    if not result.is_automatic:
        folder = f"./{folder}" if len(result.out.parts) == 1 else folder
        command += ["--draft", folder, "--draft", "lookup"]
    if out is None:
        print(f"The head is in {printable(str(result.out))}.")
        print("The .training folder beside it is large, and needed only to train further.")
    print(f"To use the head:\n{command_line(*command)}")
