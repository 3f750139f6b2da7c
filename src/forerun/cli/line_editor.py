"""Lets the user type a chat's messages, with several lines and a history that is kept."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import has_focus
from prompt_toolkit.history import History
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from forerun.cli.chat_input import is_unfinished
from forerun.common.errors import ForerunError, log
from forerun.common.storage import home, write_whole

HISTORY_ENTRIES = 1000
_LONGEST_ENTRY = 20_000  # characters; a pasted document would slow every later start


class StoredHistory(History):
    """Keeps a JSON string per line. prompt_toolkit's own file has no limit, and is not private."""

    def __init__(self) -> None:
        super().__init__()
        self._path, self._works = home() / "chat-history-1.jsonl", True

    def load_history_strings(self) -> Iterable[str]:
        lines = []
        with suppress(OSError, ForerunError):
            lines = self._path.read_bytes().splitlines(keepends=True)
            if len(lines) > 2 * HISTORY_ENTRIES:
                write_whole(self._path, lambda to: _append(to, b"".join(lines[-HISTORY_ENTRIES:])))
        for line in reversed(lines[-HISTORY_ENTRIES:]):
            with suppress(ValueError):  # a full disk may have cut it
                yield str(json.loads(line))

    def store_string(self, string: str) -> None:
        try:
            if self._works and len(string) <= _LONGEST_ENTRY:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                _append(self._path, json.dumps(string).encode() + b"\n")
        except OSError as error:
            self._works = False
            log.warning(f"cannot keep the history in {self._path}: {error.strerror}")


def _append(path: Path, data: bytes) -> None:
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)


class _Commands(Completer):
    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(names)

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        name, space, rest = document.text_before_cursor.partition(" ")
        if space and name in ("/load", "/save"):
            yield from PathCompleter(expanduser=True).get_completions(Document(rest), event)
        elif name and not space:
            yield from (Completion(n, -len(name)) for n in self._names if n.startswith(name))


def typed_entries(commands: Iterable[str], keeps_history: bool) -> Iterator[str]:
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("enter", filter=has_focus(DEFAULT_BUFFER))  # not that of a search
    def send(event: KeyPressEvent) -> None:
        if is_unfinished(event.current_buffer.text):
            new_line(event)
        else:
            event.current_buffer.validate_and_handle()

    session: PromptSession[str] = PromptSession(
        [("bold", "\n> ")],
        multiline=True,
        prompt_continuation="  ",
        key_bindings=keys,
        history=StoredHistory() if keeps_history else None,
        completer=_Commands(commands),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        output=create_output(sys.stderr),
    )
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
