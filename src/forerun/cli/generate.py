"""`forerun generate` writes one reply."""

import json
import os
import select
import stat
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from forerun.api.records import unfinished_json
from forerun.cli import options
from forerun.cli.options import option
from forerun.cli.replies import ReplyPrinter, explain_marks, note_statistics
from forerun.cli.terminal import live_lines, note
from forerun.common.errors import ForerunError
from forerun.common.textfiles import read_stream
from forerun.tokenizer.prompts import Prompt

_PATIENCE_S = 2


@options.with_option_groups
def generate(
    loading: options.Loading,
    request: options.Request,
    prompt: Annotated[str | None, typer.Argument(help="The prompt; - is standard input.")] = None,
    prompt_ids: Annotated[str | None, option("The prompt as token ids, as 1,2,3.", "IDS")] = None,
    system: options.System = None,
    raw: options.Raw = False,
    show_drafts: options.ShowDrafts = False,
    as_json: options.AsJson = False,
    trace: Annotated[bool, typer.Option("--trace", help="Print JSON with every draft.")] = False,
) -> int:
    if prompt and names_a_file(prompt):
        raise ForerunError(
            f"{prompt} is a file: give its text as `forerun generate - < {prompt}`, or its prompts "
            "to `forerun batch`"
        )
    given = read_prompt(prompt, prompt_ids, system, raw)
    if show_drafts and (as_json or trace):
        raise ForerunError("--show-drafts marks text: for draft tokens as JSON, give --trace alone")
    if request.keys() & {"logprobs", "prompt_logprobs"} and not (as_json or trace):
        raise ForerunError("log-probabilities are printed as JSON: add --json")
    llm = options.load_and_announce(loading)
    if as_json or trace:
        events = llm.stream(given, raw=raw, trace=trace, **request)
        with closing(events), live_lines() as show:
            for count, event in enumerate(events, 1):
                show([f"{count} tokens"])
                reply = event.reply
        print(json.dumps(reply and reply.to_dict()))
    elif not llm.has_tokenizer:
        reply = llm.generate(given, raw=raw, **request)
        print(",".join(map(str, reply.token_ids)))
        note_statistics(reply)
    else:
        if show_drafts:
            explain_marks()
        reply = ReplyPrinter(show_drafts).generate(llm, given, raw, request)
        note_statistics(reply)
    if problem := reply and unfinished_json(reply, request.get("response_format")):
        note(f"error: {problem}", style="red")
    return 1 if problem else 0


def names_a_file(prompt: str) -> bool:
    return bool(Path(prompt).suffix) and os.path.isfile(prompt)


def read_prompt(text: str | None, ids: str | None, system: str | None, raw: bool) -> Prompt:
    if (text is None) == (ids is None):
        raise ForerunError("give one prompt: text, - for standard input, or --prompt-ids")
    if system is not None and (raw or ids is not None):
        raise ForerunError("--system needs a chat prompt, so not --raw or --prompt-ids")
    if text is None:
        return options.parse_ids(ids or "")
    piped = read_stream(sys.stdin.buffer, "standard input") if text == "-" or _is_piped() else ""
    piped = piped if raw else piped.rstrip("\n")
    if text == "-":
        text = piped
    elif piped.strip():
        text = piped + text if raw else f"{piped}\n\n{text}"
    if not (text if raw else text.strip()):
        raise ForerunError("the prompt is empty: give some text")
    if system is None:
        return text
    return [{"role": "system", "content": system}, {"role": "user", "content": text}]


def _is_piped() -> bool:
    """Returns whether standard input is a pipe or a file, as opposed to a terminal or nothing."""
    try:
        mode = os.fstat(sys.stdin.fileno()).st_mode
    except (AttributeError, OSError, ValueError):  # it is closed, or no real file
        return False
    if stat.S_ISSOCK(mode):  # some programs pipe through one, and leave it open if they do not
        return bool(select.select([sys.stdin], [], [], 0.2)[0])
    can_poll = sys.platform != "win32"  # where `select` takes only sockets
    if can_poll and stat.S_ISFIFO(mode) and not select.select([sys.stdin], [], [], _PATIENCE_S)[0]:
        note("waiting for the piped text: if there is none, add < /dev/null")
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)
