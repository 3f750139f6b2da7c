"""The command line: parses arguments, calls the library and prints."""

import logging
import os
import sys
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from forerun.cli.batch import batch
from forerun.cli.bench import bench
from forerun.cli.chat import chat
from forerun.cli.estimate import estimate
from forerun.cli.generate import generate
from forerun.cli.models import models
from forerun.cli.pull import pull
from forerun.cli.reason import reason
from forerun.cli.serve import serve
from forerun.cli.terminal import Notices, note
from forerun.cli.train import train
from forerun.common.errors import ForerunError, log
from forerun.engine.tracebacks import UserCodeError, users_traceback


def _with_bare_flags(base: type[Any]) -> Any:
    """Returns a subclass whose help shows no <bool> beside a flag, as if it took a value."""

    def get_params(self: Any, ctx: Any) -> Any:
        for parameter in (parameters := base.get_params(self, ctx)):
            if isinstance(parameter, TyperOption) and parameter.is_flag:
                parameter.metavar = ""
        return parameters

    return type(base.__name__, (base,), {"get_params": get_params})


_Group, _Command = map(_with_bare_flags, (TyperGroup, TyperCommand))
app = typer.Typer(cls=_Group, add_completion=False, pretty_exceptions_enable=False)
for command in (chat, generate, batch, serve, models, pull, reason, bench, estimate, train):
    app.command(cls=_Command)(command)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Forerun makes a language model write the same text, sooner."""
    if show_version:
        print(version("forerun"))
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


def main(arguments: list[str] | None = None) -> int:
    log.addHandler(notices := Notices(logging.WARNING))
    try:
        status = app(arguments, prog_name="forerun", standalone_mode=False)
        sys.stdout.flush()
    except ForerunError as error:
        cause = error.__cause__ if isinstance(error, UserCodeError) else None
        if frames := cause and users_traceback(cause):
            note(frames, style="")
        return _fail(str(error))
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except SystemExit as ending:  # typer exits with 1 on a closed pipe, where shells expect 141
        return 141 if isinstance(ending.__context__, BrokenPipeError) else int(ending.code or 0)
    except typer.TyperException as error:
        return _fail(f"{error.format_message()} (see --help)")
    except OSError as error:
        if error.filename is None:  # standard output: Python would fail again to flush it at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return 141
        return _fail(f"cannot use {error.filename or 'the output'}: {error.strerror}")
    finally:
        log.removeHandler(notices)
    return status if isinstance(status, int) else 0


def _fail(message: str) -> int:
    note(f"error: {' '.join(message.splitlines())}", style="red")
    return 2
