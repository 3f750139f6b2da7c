"""`forerun pull` fetches or updates a model and its drafter."""

from typing import Annotated

import typer

from forerun.api import pulling
from forerun.cli import options
from forerun.cli.terminal import note

_OPTIONS = {name: options.MODEL[name] for name in ("revision", "draft", "weights")}


@options.with_option_groups
def pull(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="The model, named as for --model.")],
    given: Annotated[options.Given, {"Model": _OPTIONS}],
) -> None:
    drafts = pulling.pull(model, **given)
    note(
        f"{model} is ready to run offline, with {' + '.join(drafts) or 'no draft model'}", style=""
    )
