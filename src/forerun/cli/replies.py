"""Prints a reply to standard output as it arrives."""

import sys
from collections.abc import Iterable
from contextlib import closing

from rich.style import Style

from forerun.api.llm import LLM, service_of
from forerun.chat.call_reader import Piece
from forerun.chat.inputs import thoughts_after
from forerun.chat.output_parser import OutputParser
from forerun.cli.markdown import MarkdownStream
from forerun.cli.options import Given
from forerun.cli.terminal import console, note, printable
from forerun.cli.wrapping import WrappedText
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
    """Prints the text as the model wrote it."""

    def __init__(self, show_drafts: bool = False) -> None:
        self.content = self.thoughts = ""  # so far, which matters if the reply is interrupted
        self._show_drafts, self._coloured, self._kind = show_drafts, _coloured(), "plain"
        self._parser, self._ends_line = OutputParser(Thoughts.POSSIBLE), False

    def generate(self, llm: LLM, prompt: Prompt, raw: bool, request: Given) -> Reply:
        """Runs a request, and prints its reply."""
        ids = llm.encode(prompt, raw=raw, **prompt_options(request))
        tokenizer = service_of(llm).tokenizer
        self._parser = OutputParser(thoughts_after(tokenizer, ids, has_grammar=False), tokenizer)
        with closing(llm.stream(prompt, raw=raw, drafts=self._show_drafts, **request)) as events:
            return self.print(events)

    def print(self, events: Iterable[Event]) -> Reply:
        reply = None
        try:
            for event in (each for each in events if not each.draft):
                pieces = self._parser.take(event)
                self.content += "".join(p.text for p in pieces if p.kind == "content")
                self.thoughts += "".join(p.text for p in pieces if p.kind == "thought")
                self._print_token(event, pieces)
                reply = event.reply
        finally:
            self._finish()
        assert reply
        if jury := reply.jury:
            self._write(f"\nDraft: {jury.draft_text}\n\nFinal: {jury.final_text}\n", "plain")
        return reply

    def _print_token(self, event: Event, pieces: list[Piece]) -> None:
        if event.rejected:
            self._write(event.rejected.replace("\n", "\\n"), "rejected")
        kind = "accepted" if event.accepted and self._show_drafts else "plain"
        # All that is not content is dim: thoughts, their markers, and what may become a marker.
        thought = max(0, len(event.text) - sum(len(p.text) for p in pieces if p.kind == "content"))
        for part, dim in ((event.text[:thought], True), (event.text[thought:], False)):
            if part:
                self._write(part, kind, dim)
                self._ends_line = part.endswith("\n")

    def _finish(self) -> None:
        self._write("" if self._ends_line else "\n", "plain")

    def _write(self, text: str, kind: str, dim: bool = False) -> None:
        if sys.stdout.isatty():
            text = printable(text.replace("\r", ""))
        style, opening, _ = _LOOKS[kind]
        if self._coloured:
            text = (style + Style(dim=dim or None)).render(text)
        elif kind != self._kind:
            text = _LOOKS[self._kind][2] + opening + text
        self._kind = kind
        _send(text)


class MarkdownPrinter(ReplyPrinter):
    """Renders the text as Markdown, with the thoughts dim and apart from the answer."""

    def __init__(self) -> None:
        super().__init__()
        self._out = WrappedText(console(), _send)
        self._stream, self._part = MarkdownStream(self._out), ""
        self._unshown = ""

    def _print_token(self, event: Event, pieces: list[Piece]) -> None:
        for piece in pieces:
            if piece.kind != self._part:
                self._finish()
                if self._part:
                    self._out.end_line()
                style = Style(dim=True) if piece.kind == "thought" else None
                self._stream, self._part = MarkdownStream(self._out, style), piece.kind
            self._unshown += piece.text
        if not event.accepted:  # a pass's tokens come at once, so draw after the last of them
            self._show()

    def _show(self) -> None:
        text, self._unshown = self._unshown, ""
        self._stream.push(text)

    def _finish(self) -> None:
        self._show()
        self._stream.close()


def can_style() -> bool:
    """Returns whether standard output is a terminal that takes escape codes."""
    output = console()
    return bool(output.color_system) and not output.legacy_windows


def _coloured() -> bool:
    return can_style() and not console().no_color


def _send(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


def note_statistics(reply: Reply, brief: bool = False) -> None:
    stats = reply.stats
    parts = [f"{stats.tokens} token{'s' * (stats.tokens != 1)}"]
    if not brief:
        parts[0] += f" in {stats.first_token_s + stats.decode_s:.1f} s"
    if stats.decode_s:
        parts.append(f"{(stats.tokens - 1) / stats.decode_s:.1f} tokens/s")
    if not brief:
        parts.append(f"{stats.tokens / max(stats.passes, 1):.2f} per pass")
    if stats.drafted and not brief:
        parts.append(f"{stats.accepted / stats.drafted:.0%} of draft tokens accepted")
    if stats.drafted:
        parts.append(f"{'~' if brief else 'about '}{stats.estimated_speedup:.1f}x plain")
    parts.append(f"seed {reply.seed}")
    if reply.finish_reason == "length":
        parts.append("cut at the token limit")
    note(", ".join(parts))
    if reply.abstention:
        note(f"the jury abstained: {reply.abstention}", style="yellow")


def explain_marks() -> None:
    accepted, rejected = ("green", "red") if _coloured() else ("{+this+}", "[-this-]")
    note(f"{accepted} is an accepted draft token; {rejected} was rejected for what follows it")
