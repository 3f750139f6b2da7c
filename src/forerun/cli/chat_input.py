"""Reads a chat's messages and commands, from the keyboard or from a pipe."""

import re
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from forerun.common.errors import ForerunError
from forerun.common.textfiles import MAX_BYTES, stream_lines

QUOTES = '"""'
_FAREWELLS = ("quit", "exit", "q", "/quit", "/exit")
# A path such as /etc/hosts, or a comment in code, is no command.
_COMMAND = re.compile(r"\s*(/(?:[^\W\d][^\s/]*|\??))(?:\s+(.*))?", re.DOTALL)
_QUOTED = re.compile(rf"\s*(?:/\w+\s+)?{QUOTES}(.*)", re.DOTALL)


class Entry(NamedTuple):
    command: str  # empty for a message
    text: str


def is_unfinished(text: str) -> bool:
    """Returns whether the text opens triple quotes and does not close them."""
    found = _QUOTED.fullmatch(text)
    return found is not None and QUOTES not in found[1]


def entry_of(text: str) -> Entry:
    if text.strip().lower() in _FAREWELLS:
        return Entry("/bye", "")
    command = ""
    if found := _COMMAND.fullmatch(text):
        command, text = found[1].lower(), (found[2] or "").strip()
    # Pasted code may start with a docstring, whose quotes belong to the message.
    opened, *inner = text.strip().split(QUOTES)
    if not opened and (len(inner) == 1 or inner[1:] == [""]):
        text = inner[0].strip("\n")
    return Entry(command, text)


def piped_entries() -> Iterator[str]:
    return _joined(stream_lines(sys.stdin.buffer, "standard input"))


def _joined(lines: Iterable[str]) -> Iterator[str]:
    held: list[str] = []
    size = 0
    for line in lines:
        held.append(line)
        if (size := size + len(line)) > MAX_BYTES:
            raise ForerunError(f"a message is above {MAX_BYTES >> 20} MiB: close its {QUOTES}")
        if QUOTES in line if held[1:] else not is_unfinished(line):
            yield "\n".join(held)
            held, size = [], 0
    if held:
        yield "\n".join(held)
