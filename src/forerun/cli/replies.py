"""Prints a reply to standard output as it arrives."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from rich.style import Style

from forerun.api.llm import LLM, service_of
from forerun.chat.output_parser import OutputParser
from forerun.cli.terminal import console, note, note_statistics, printable
from forerun.engine.events import Event, Reply
from forerun.tokenizer.prompts import Prompt
from forerun.tokenizer.thoughts import Thoughts
from forerun.tokenizer.tokenizer import Tokenizer

# Each kind of text: its style on a terminal, and the marks around it elsewhere.
_LOOKS = {
    "own": (Style(), "", ""),
    "accepted": (Style(color="green"), "{+", "+}"),
    "rejected": (Style(color="red", strike=True), "[-", "-]"),
}


class ReplyPrinter:
    def __init__(
        self, show_drafts: bool, prompt_tail: str = "", tokenizer: Tokenizer | None = None
    ) -> None:
        """Some chat templates open the model's thoughts themselves, at the end of the prompt."""
        self.text = ""
        self._show_drafts = show_drafts
        self._parser = OutputParser(Thoughts.after(prompt_tail, has_markers=True), tokenizer)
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
        self.text += event.text
        pieces = self._parser.push(event.token_ids, event.text)
        # All that is not content is dim: thoughts, their markers, and what may become a marker.
        thought = max(0, len(event.text) - sum(len(p.text) for p in pieces if p.kind == "content"))
        for part, dim in ((event.text[:thought], True), (event.text[thought:], False)):
            if part:
                self._write(part, kind, dim)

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
    return ReplyPrinter(show_drafts, llm.decode(ids[-8:]), service_of(llm).tokenizer)


def explain_marks() -> None:
    accepted, rejected = ("green", "red") if _coloured() else ("{+this+}", "[-this-]")
    note(f"{accepted} was guessed and kept; {rejected} was guessed, and replaced by what follows")


def _coloured() -> bool:
    output = console()
    return bool(output.color_system) and not output.no_color
