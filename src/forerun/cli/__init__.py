"""The command line: parses arguments, calls the library and prints."""

import logging
import os
import sys

import typer

from forerun.cli.commands import app_for
from forerun.cli.terminal import Notices, note
from forerun.common.errors import ForerunError, log
from forerun.common.tracebacks import UserCodeError, users_traceback


def main(arguments: list[str] | None = None) -> int:
    log.addHandler(notices := Notices(logging.WARNING))
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        status = app_for(arguments)(arguments, prog_name="forerun", standalone_mode=False)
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
