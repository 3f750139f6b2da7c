"""The errors that users see, and the logger for warnings."""

import logging
import sys
from importlib.util import find_spec

from forerun.common.shell import command_line

log = logging.getLogger("forerun")


class ForerunError(Exception):
    """A problem that the user can remedy. The message is one line that says how."""

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self._option = option  # the option at fault, which the server names in its error


class MachineError(ForerunError):
    """An error that is the machine's fault, not the request's: it lacks memory or a package."""


class BackendError(MachineError):
    """A back end does not work on this machine, though another may."""


class DrafterError(ForerunError):
    """A drafter raised while drafts are strict. Other requests may still succeed."""


def first_line(error: BaseException) -> str:
    """Returns the first line of another library's error, short enough to quote in ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether memory ran out. The class and words of torch's error vary by device."""
    words = ("out of memory", "can't allocate memory")
    in_torch = isinstance(error, RuntimeError) and any(each in str(error) for each in words)
    return isinstance(error, MemoryError) or in_torch or type(error).__name__ == "OutOfMemoryError"


def install_command(*packages: str) -> str:
    """Either installer keeps the installed Forerun, wherever it came from, and adds the rest."""
    if find_spec("pip"):
        return command_line(sys.executable, "-m", "pip", "install", *packages)
    # uv leaves pip out of its environments.
    return command_line("uv", "pip", "install", "--python", sys.executable, *packages)


def missing_extra(purpose: str, extra: str) -> ForerunError:
    return MachineError(f"{purpose} needs an extra: run {install_command(f'forerun[{extra}]')}")


def require_extra(purpose: str, extra: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise missing_extra(purpose, extra)
