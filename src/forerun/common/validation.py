"""Checks the numbers and choices that users give, and says what was expected."""

import math
import reprlib
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from forerun.common.errors import ForerunError

MAX_VOCABULARY = 1 << 24


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise invalid(name, f"a whole number from {low} to {high}", value)
    return int(value)


def real_number(name: str, value: Any, low: float, high: float, with_low: bool = True) -> float:
    number: Any = value if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (low <= number <= high and (with_low or number > low)):
        limits = f"from {low:g} to {high:g}" if with_low else f"above {low:g} and at most {high:g}"
        raise invalid(name, f"a number {limits}", value)
    return float(number)


def invalid(name: str, expected: str, value: Any) -> ForerunError:
    huge = isinstance(value, int) and value.bit_length() > 200  # Python refuses to print those
    shown = "that" if huge else reprlib.repr(value)[:60]
    return ForerunError(f"{name} must be {expected}, not {shown}", option=name.split()[-1])


def check_choice(option: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ForerunError(f"{option} must be one of {', '.join(choices)}, not {value!r:.60}")
