"""How problems reach the user: one exception type, and notices that stop nothing."""

import logging

log = logging.getLogger("forerun")


class ForerunError(Exception):
    """A problem that the user can remedy. The message is one line that says how."""


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to fit inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def missing_extra(purpose: str, extra: str) -> ForerunError:
    return ForerunError(f'{purpose} needs an extra: in a checkout, run pip install ".[{extra}]"')
