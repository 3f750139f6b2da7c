"""Prints a reply to standard output as it arrives."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from rich.style import Style

from forerun.api.llm import LLM
from forerun.cli.terminal import console, note, note_statistics, printable
from forerun.engine.events import Event, Reply
from forerun.tokenizer.prompts import Prompt
from forerun.tokenizer.thoughts import CLOSING, OPENING

# Each kind of text: its style on a terminal, and the marks around it elsewhere.
_LOOKS = {
    "own": (Style(), "", ""),
    "accepted": (Style(color="green"), "{+", "+}"),
    "rejected": (Style(color="red", strike=True), "[-", "-]"),
}


class ReplyPrinter:
    def __init__(self, show_drafts: bool, prompt_tail: str = "") -> None:
        """Some chat templates open the model's thoughts themselves, at the end of the prompt."""
        self.text = ""
        self._show_drafts = show_drafts
        self._opened_by_prompt = prompt_tail.rstrip().endswith(OPENING)
        self._coloured = _coloured()
        self._kind = "own"

    def print(self, events: Iterable[Event]) -> Reply | None:
        """Ends with the statistics. If it is interrupted, `text` holds what was printed."""
        reply = None
        try:
            for event in events:
                if not event.draft:
                    self._print_token(event)
                reply = event.reply
        finally:
            self._write("" if self.text.endswith("\n") else "\n", "own")
        if reply and reply.jury:
            for title, text in (("Draft", reply.jury.draft_text), ("Final", reply.jury.final_text)):
                self._write(f"\n{title}: {text}\n", "own")
        if reply:
            note_statistics(reply)
        return reply

    def _print_token(self, event: Event) -> None:
        if event.rejected:
            self._write(event.rejected.replace("\n", "\\n"), "rejected")
        kind = "accepted" if event.accepted and self._show_drafts else "own"
        start = len(self.text)
        self.text += event.text
        thought = max(0, self._thoughts_end() - start)
        for part, dim in ((event.text[:thought], True), (event.text[thought:], False)):
            if part:
                self._write(part, kind, dim)

    def _thoughts_end(self) -> int:
        if not (self._opened_by_prompt or OPENING.startswith(self.text.lstrip()[: len(OPENING)])):
            return 0
        closing = self.text.find(CLOSING)
        return len(self.text) if closing < 0 else closing + len(CLOSING)

    def _write(self, text: str, kind: str, dim: bool = False) -> None:
        if sys.stdout.isatty():
            text = printable(text.replace("\r", ""))
        style, opening, _ = _LOOKS[kind]
        if self._coloured:
            text = (style + Style(dim=dim or None)).render(text)
        elif kind != self._kind:
            text = _LOOKS[self._kind][2] + opening + text
        self._kind = kind
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


def printer_for(
    llm: LLM, prompt: Prompt, raw: bool, show_drafts: bool, request: Mapping[str, Any]
) -> ReplyPrinter:
    ids = llm.encode(prompt, raw=raw, chat_template_kwargs=request.get("chat_template_kwargs"))
    return ReplyPrinter(show_drafts, llm.decode(ids[-8:]))


def explain_marks() -> None:
    accepted, rejected = ("green", "red") if _coloured() else ("{+this+}", "[-this-]")
    note(f"{accepted} was guessed and kept; {rejected} was guessed, and replaced by what follows")


def _coloured() -> bool:
    output = console()
    return bool(output.color_system) and not output.no_color
