"""The common prefix of two lists of tokens, or of two texts."""

from typing import TypeVar

_Same = TypeVar("_Same", list[int], str)


def common_length(a: _Same, b: _Same) -> int:
    """Bisects on slices, which is far faster than a loop."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
