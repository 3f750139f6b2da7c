"""Lets a command take its model as an argument, as well as by --model."""

from typing import Annotated

import typer

from forerun.cli.options import Given
from forerun.common.errors import ForerunError

ModelArgument = Annotated[
    str | None, typer.Argument(metavar="MODEL", help="The same as --model.", show_default=False)
]


def add_model(loading: Given, model: str | None) -> None:
    if model is not None and loading.setdefault("model", model) != model:
        raise ForerunError(
            f"give one model, not both {model!r:.100} and --model {loading['model']!r:.100}"
        )
