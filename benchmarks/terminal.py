"""How soon the commands answer, and what rendering costs a chat."""

import compileall
import os
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stdout
from functools import partial
from itertools import cycle, islice, product
from statistics import median
from unittest.mock import patch

import pexpect

from benchmarks.processes import interleave
from benchmarks.settings import ROOT, Settings
from benchmarks.table import Figure, Table
from forerun.api.llm import service_of
from forerun.cli.replies import MarkdownPrinter, ReplyPrinter
from forerun.engine.events import Event

_FORERUN = [sys.executable, "-m", "forerun"]
_READY = "\x1b[?2004h"  # the line editor switches bracketed paste on
_WINDOW = 64  # tokens


def commands(settings: Settings) -> Table:
    """Times `--help`, `models`, and `chat` until it takes keys, for the first of the --files."""
    file = settings.gguf_files()[0]
    # pip compiles what it installs. Under PYTHONDONTWRITEBYTECODE, a checkout would at each start.
    compileall.compile_dir(ROOT / "src", quiet=1)

    def finished(*arguments):
        started = time.perf_counter()
        subprocess.run([*_FORERUN, *arguments], capture_output=True, check=True)
        return time.perf_counter() - started

    def ready():
        started = time.perf_counter()
        with pexpect.spawn(_FORERUN[0], [*_FORERUN[1:], "chat", str(file)], timeout=120) as chat:
            chat.expect_exact(_READY)
            return time.perf_counter() - started

    timed = {
        "forerun --help, s": lambda _: finished("--help"),
        "forerun models, s": lambda _: finished("models"),
        "forerun chat, until it takes keys, s": lambda _: ready(),
    }
    runs = interleave(timed, range(1 + settings.scaled(9)))  # the first warms the disk's cache
    return Table({label: median(own[1:]) for label, own in runs.items()}, notes=[file.name])


def rendering(settings: Settings) -> Table:
    """Compares a chat's speed with and without Markdown, early and 4,000 tokens into a reply."""
    llm = settings._replace(model=str(settings.gguf_files()[0])).load().with_draft(settings.draft)
    # A small model's own long reply is a loop of prose. The docs have tables, lists and code too.
    pages = [(ROOT / "docs" / name).read_text("utf-8") for name in ("extending.md", "server.md")]
    ids = service_of(llm).tokenizer.encode("".join(pages))
    texts, rows = [llm.decode([token]) for token in ids], {}
    prompt = llm.encode("Write a long manual for a program, in Markdown.")
    request = {"max_tokens": settings.scaled(_WINDOW), "ignore_eos": True, "temperature": 0}

    def speed(make_printer, start, drafts, offset):
        """The model decodes after `start` tokens, and the printer gets the docs' text."""
        shown, began = islice(cycle(texts), offset, None), None

        def retold():
            nonlocal began
            yield from (Event(text, []) for text in islice(shown, start))
            for event in llm.stream(prompt + ids[:start], max_draft_tokens=drafts, **request):
                began = began or time.perf_counter()
                yield Event(next(shown), [], accepted=event.accepted, reply=event.reply)

        return (make_printer().print(retold()).stats.tokens - 1) / (time.perf_counter() - began)

    # The reply repeats, so drafts give the most tokens per pass, and no drafts the most drawing.
    for start, drafts in product((0, settings.scaled(4000)), (None, 0)):
        printers = {
            kind: partial(speed, kind, start, drafts) for kind in (ReplyPrinter, MarkdownPrinter)
        }
        offsets = range(0, _WINDOW * (2 + settings.scaled(20)), _WINDOW)
        with _terminal():  # the first rounds warm the prefix cache and the planner
            plain, rendered = (own[2:] for own in interleave(printers, offsets).values())
        rows[f"From token {start:,}, with {'no ' * (drafts == 0)}drafts"] = [
            Figure(median(plain)),
            Figure(median(rendered)),
            Figure(sum(1 / each for each in plain) / sum(1 / each for each in rendered), ".3f"),
        ]
    return Table(rows, ("Reply", "Unrendered, tokens/s", "Rendered, tokens/s", "Ratio"))


@contextmanager
def _terminal():
    """Sends standard output to a pseudo-terminal, which another process reads."""
    master, slave = os.openpty()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["cat"], stdin=master, **quiet), open(slave, "w") as file:
        os.close(master)
        with redirect_stdout(file), patch.dict(os.environ, TERM="xterm"):
            yield
