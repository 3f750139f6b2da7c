"""Describes an exception from the user's code, as text that is safe to print in a terminal."""

from traceback import StackSummary, TracebackException, walk_tb

from forerun.common.errors import ForerunError, first_line

_CALLERS = ("forerun", "importlib", "concurrent", "asyncio")  # their frames lead to the user's


class UserCodeError(ForerunError):
    """The user's code raised while it was loading. Its exception is the `__cause__`."""


def summary(error: BaseException) -> str:
    kind, line = type(error).__name__, first_line(error)
    return _escaped(kind if line == kind else f"{kind}: {line}")


def users_traceback(error: BaseException) -> str:
    """Returns the traceback from the user's first frame on, or nothing if there is none."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in walk_tb(error.__traceback__))
    own = [i for i, module in enumerate(modules) if module.partition(".")[0] not in _CALLERS]
    return traceback_of(error, own[0]) if own else ""


def traceback_of(error: BaseException, first_frame: int = 0) -> str:
    described = TracebackException.from_exception(error)
    frames = described.stack[first_frame:]
    described.stack = StackSummary.from_list(
        [frame for frame in frames if not frame.filename.startswith("<frozen importlib")]
    )
    return _escaped("".join(described.format()).rstrip())


def _escaped(text: str) -> str:
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
