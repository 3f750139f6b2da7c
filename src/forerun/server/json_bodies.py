"""Parses a request's JSON within limits, and lets other threads run meanwhile."""

import json
import json.scanner
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

from forerun.protocols.errors import ApiError

MAX_VALUES = 1 << 19
MAX_CONTAINERS = 1 << 15  # each becomes over a kilobyte of Python objects
_FEW_VALUES = 1 << 14


def parsed_json(data: bytes) -> Any:
    values = sum(map(data.count, b"[{,:"))  # or fewer, since strings may have these too
    if values > MAX_VALUES:
        raise ApiError(
            400, f"the body has over {MAX_VALUES:,} brackets, commas and colons, the limit"
        )
    try:
        return json.loads(data, cls=_Yielding if values > _FEW_VALUES else None)
    except (ValueError, RecursionError):
        raise ApiError(400, "the body must be a JSON object") from None


class _Yielding(json.JSONDecoder):
    """The decoder that is written in Python. The one in C keeps the GIL until it is done."""

    def __init__(self) -> None:
        # Unlike a call of `dict`, a comprehension lets other threads run.
        super().__init__(object_pairs_hook=lambda pairs: {key: value for key, value in pairs})  # noqa: C416
        counter = count(1)

        def counted(parse: Callable[..., Any], *arguments: Any) -> Any:
            if next(counter) > MAX_CONTAINERS:
                raise ApiError(
                    400, f"the body has over {MAX_CONTAINERS:,} objects and arrays, the limit"
                )
            return parse(*arguments)

        own = vars(self)
        own |= {name: partial(counted, own[name]) for name in ("parse_object", "parse_array")}
        own["scan_once"] = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]
