"""`forerun generate`: one reply."""

import json
import sys
from contextlib import closing
from typing import Annotated

import typer

from forerun.cli import options
from forerun.cli.replies import explain_marks, printer_for
from forerun.cli.terminal import counted, note_statistics
from forerun.errors import ForerunError
from forerun.prompts import Prompt
from forerun.textfiles import read_stream


@options.with_shared_options
def generate(
    loading: options.Given,
    request: options.Given,
    prompt: Annotated[str | None, typer.Argument(help="Text, or - for standard input.")] = None,
    prompt_ids: Annotated[
        str | None, typer.Option(help="Token ids in place of text, as 1,2,3.", metavar="IDS")
    ] = None,
    system: options.System = None,
    raw: options.Raw = False,
    show_drafts: options.ShowDrafts = False,
    as_json: options.AsJson = False,
    trace: Annotated[
        bool, typer.Option("--trace", help="JSON, with each pass's guesses and kept tokens.")
    ] = False,
) -> None:
    """Write one reply."""
    given = read_prompt(prompt, prompt_ids, system, raw)
    if show_drafts and (as_json or trace):
        raise ForerunError("--show-drafts marks text: for the guesses as JSON, give --trace alone")
    if "logprobs" in request and not (as_json or trace):
        raise ForerunError("--logprobs are printed as JSON: add --json")
    llm = options.load_and_announce(loading)
    if as_json or trace:
        with closing(llm.stream(given, raw=raw, trace=trace, **request)) as events:
            print(json.dumps(counted(events).to_dict()))
        return
    if not llm.has_tokenizer:
        reply = llm.generate(given, raw=raw, **request)
        print(",".join(map(str, reply.token_ids)))
        note_statistics(reply)
        return
    printer = printer_for(llm, given, raw, show_drafts, request)
    if show_drafts:
        explain_marks()
    with closing(llm.stream(given, raw=raw, drafts=show_drafts, **request)) as events:
        printer.print(events)


def read_prompt(text: str | None, ids: str | None, system: str | None, raw: bool) -> Prompt:
    if (text is None) == (ids is None):
        raise ForerunError("give one prompt: text, - for standard input, or --prompt-ids")
    if system is not None and (raw or ids is not None):
        raise ForerunError("--system needs a chat prompt, so not --raw or --prompt-ids")
    if text is None:
        return options.parse_ids(ids or "")
    if text == "-":
        text = read_stream(sys.stdin.buffer, "standard input")
        text = text if raw else text.rstrip("\n")
    if not (text if raw else text.strip()):
        raise ForerunError("the prompt is empty: give some text")
    if system is None:
        return text
    return [{"role": "system", "content": system}, {"role": "user", "content": text}]
