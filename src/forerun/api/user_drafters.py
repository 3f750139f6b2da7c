"""Loads a drafter that the user wrote, from `file.py:Name` or from its class."""

import os
import runpy
from pathlib import Path
from typing import Any

from forerun.common.errors import ForerunError, first_line
from forerun.engine.drafter import Drafter


def users_drafter(choice: Any) -> Any:
    """Returns the drafter or function that `choice` names, and any other choice as it is."""
    if isinstance(choice, str) and choice.rpartition(":")[0].endswith(".py"):
        choice = _from_file(*choice.rsplit(":", 1))
    return _instance(choice) if isinstance(choice, type) else choice


def _from_file(file: str, name: str) -> Any:
    """Runs the user's own file and returns a name from it. No checkpoint can lead here."""
    if not Path(file).expanduser().is_file():
        raise ForerunError(f"there is no file {file}")
    try:
        names = runpy.run_path(os.path.expanduser(file), run_name=Path(file).stem)
    except Exception as error:
        raise ForerunError(f"{file} failed: {type(error).__name__}: {first_line(error)}") from error
    if not (callable(names.get(name)) or isinstance(names.get(name), Drafter)):
        raise ForerunError(f"{file} has no Drafter or function named {name!r}")
    return names[name]


def _instance(kind: type) -> Any:
    try:
        return kind()
    except Exception as error:
        raise ForerunError(f"cannot make a {kind.__name__}: {first_line(error)}") from error
