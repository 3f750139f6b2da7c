"""Runs regular expressions that come from a client or a checkpoint, within stated limits.

Python's own `re` cannot be interrupted, and a short pattern can keep it busy for years.
"""

import math
import time

import regex

from forerun.common.errors import ForerunError

MAX_LENGTH = 1000
MAX_SECONDS = 2
MAX_REPEATS = 100_000  # compiling unrolls `{n}`, and has no timeout
_LEAST_COUNT = regex.compile(r"\{((?:[\d\s]|#.*\n)*)")  # a verbose pattern may hide comments there


class Pattern:
    """A pattern whose searches have `MAX_SECONDS` between them."""

    def __init__(self, option: str, source: object) -> None:
        self._option, self._seconds = option, float(MAX_SECONDS)
        if not isinstance(source, str):
            raise self._error("must be a string")
        if len(source) > MAX_LENGTH:
            raise self._error(f"is longer than {MAX_LENGTH} characters")
        counts = _LEAST_COUNT.findall(source, overlapped=True)
        digits = (regex.sub(r"#.*|\s", "", count) for count in counts)
        if math.prod(int(count or 1) or 1 for count in digits) > MAX_REPEATS:
            raise self._error(f"has counts in braces whose product is above {MAX_REPEATS:,}")
        try:
            self._compiled = regex.compile(source, cache_pattern=False)
        except (regex.error, ValueError, KeyError, RecursionError, OverflowError) as error:
            raise self._error(f"is not a regular expression: {error}") from None

    def matches(self, text: str) -> "list[regex.Match[str]]":
        started = time.monotonic()
        try:
            left = max(self._seconds, 1e-6)
            return list(self._compiled.finditer(text, concurrent=True, timeout=left))
        except (TimeoutError, MemoryError):
            raise self._error(f"needs more than {MAX_SECONDS} seconds: simplify it") from None
        finally:
            self._seconds -= time.monotonic() - started

    def _error(self, problem: str) -> ForerunError:
        return ForerunError(f"{self._option} {problem}", self._option)
