"""Writes notices and progress to standard error, with control characters escaped."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # rich is imported on use, since a short command may not need it
    from rich.console import Console

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def note(text: str, style: str = "dim") -> None:
    console(stderr=True).print(printable(text), style=style, soft_wrap=True)


class Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"notice: {record.getMessage()}", style="yellow")


@contextmanager
def live_lines() -> Iterator[Callable[[list[str]], None]]:
    """Yields a function that redraws some temporary lines, on a terminal only."""
    from rich.live import Live
    from rich.text import Text

    output = console(stderr=True)
    if not output.is_terminal:
        yield lambda lines: None
        return
    with Live(console=output, transient=True, redirect_stdout=False) as live:
        yield lambda lines: live.update(Text(printable("\n".join(lines)), "dim", no_wrap=True))


@contextmanager
def progress(
    title: str, start: int = 0, total: int | None = None
) -> Iterator[Callable[[int, int], None]]:
    """Yields `report(done, total)`, which draws a bar, or logs a line per tenth or per minute."""
    from rich.progress import MofNCompleteColumn, Progress

    output = console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    # No thread redraws the bar, since it would disturb what is being timed.
    bar = Progress(
        *columns,
        console=output,
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        speed_estimate_period=3600,
        disable=not output.is_terminal,
    )
    task, began = bar.add_task(title, total=total, completed=start), time.monotonic()
    logged, logged_at = start, began

    def report(done: int, total: int) -> None:
        nonlocal logged, logged_at
        bar.update(task, completed=done, total=total, refresh=True)
        now = time.monotonic()
        if bar.disable and (10 * done // total > 10 * logged // total or now - logged_at > 60):
            logged, logged_at = done, now
            left = timedelta(seconds=round((now - began) * (total - done) / max(done - start, 1)))
            note(f"{title}: {done} of {total}" + (f", about {left} left" if done < total else ""))

    with bar:
        yield report
