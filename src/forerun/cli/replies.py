"""Prints a reply to standard output as it arrives."""

import sys
from collections.abc import Iterable
from contextlib import closing

from rich.style import Style

from forerun.api.llm import LLM, service_of
from forerun.chat.inputs import thoughts_after
from forerun.chat.output_parser import OutputParser
from forerun.cli.options import Given
from forerun.cli.terminal import console, note, note_statistics, printable
from forerun.engine.events import Event, Reply
from forerun.sampling.options import prompt_options
from forerun.tokenizer.prompts import Prompt
from forerun.tokenizer.thoughts import Thoughts

# Each kind of text: its style on a terminal, and the marks around it elsewhere.
_LOOKS = {
    "plain": (Style(), "", ""),
    "accepted": (Style(color="green"), "{+", "+}"),
    "rejected": (Style(color="red", strike=True), "[-", "-]"),
}


class ReplyPrinter:
    def __init__(self, show_drafts: bool) -> None:
        self.text = ""
        self._show_drafts, self._coloured, self._kind = show_drafts, _coloured(), "plain"
        self._parser = OutputParser(Thoughts.POSSIBLE)

    def generate(self, llm: LLM, prompt: Prompt, raw: bool, request: Given) -> Reply | None:
        """Runs a request, and prints its reply."""
        ids = llm.encode(prompt, raw=raw, **prompt_options(request))
        tokenizer = service_of(llm).tokenizer
        self._parser = OutputParser(thoughts_after(tokenizer, ids, has_grammar=False), tokenizer)
        with closing(llm.stream(prompt, raw=raw, drafts=self._show_drafts, **request)) as events:
            return self.print(events)

    def print(self, events: Iterable[Event]) -> Reply | None:
        """Prints a reply and its statistics. If interrupted, `text` holds what was printed."""
        reply = None
        try:
            for event in events:
                if not event.draft:
                    self._print_token(event)
                reply = event.reply
        finally:
            self._write("" if self.text.endswith("\n") else "\n", "plain")
        if reply:
            if jury := reply.jury:
                self._write(f"\nDraft: {jury.draft_text}\n\nFinal: {jury.final_text}\n", "plain")
            note_statistics(reply)
        return reply

    def _print_token(self, event: Event) -> None:
        if event.rejected:
            self._write(event.rejected.replace("\n", "\\n"), "rejected")
        kind = "accepted" if event.accepted and self._show_drafts else "plain"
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


def explain_marks() -> None:
    accepted, rejected = ("green", "red") if _coloured() else ("{+this+}", "[-this-]")
    note(f"{accepted} is an accepted draft token; {rejected} was rejected for what follows it")


def _coloured() -> bool:
    output = console()
    return bool(output.color_system) and not output.no_color
