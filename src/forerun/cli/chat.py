"""`forerun chat` holds a conversation in the terminal, or from a pipe."""

import sys
from collections.abc import Iterator

from forerun.api.llm import service_of
from forerun.cli import options
from forerun.cli.arguments import ModelArgument, add_model
from forerun.cli.conversation import Conversation
from forerun.cli.replies import ReplyPrinter, explain_marks
from forerun.cli.terminal import note
from forerun.common.errors import ForerunError
from forerun.common.textfiles import stream_lines

_HELP = "Ctrl-C stops a reply, /clear starts afresh, and quit or Ctrl-D leaves."
_FAREWELLS = ("quit", "exit", "q", "/quit", "/exit")
_BASE_MODEL_TOKENS = 100  # a base model seldom stops by itself


@options.with_option_groups
def chat(
    loading: options.Loading,
    request: options.Request,
    name: ModelArgument = None,
    system: options.System = None,
    raw: options.Raw = False,
    show_drafts: options.ShowDrafts = False,
) -> int:
    """Hold a conversation."""
    add_model(loading, name)
    if raw and system is not None:
        raise ForerunError("--system needs a chat prompt, so not --raw")
    if "logprobs" in request:
        raise ForerunError("a chat cannot show --logprobs: use `forerun generate --json`")
    llm = options.load_and_announce(loading)
    if not llm.has_tokenizer:
        raise ForerunError("this model has no tokenizer: use `forerun generate --prompt-ids`")
    if (raw or not llm.has_chat_template) and not service_of(llm).generation_config.max_new_tokens:
        request.setdefault("max_tokens", _BASE_MODEL_TOKENS)
    if show_drafts:
        explain_marks()
    interactive = sys.stdin.isatty()
    conversation, status = Conversation(llm, system, request), 0
    for line in _typed_lines() if interactive else stream_lines(sys.stdin.buffer, "standard input"):
        command = line.strip().lower()
        if command in _FAREWELLS:
            break
        if command == "/clear":
            conversation.clear()
            note("the conversation is cleared")
        elif command == "/help":
            note(_HELP)
        elif command:
            printer = ReplyPrinter(show_drafts)
            try:
                prompt = line if raw else conversation.prompt_for(line)
                printer.generate(llm, prompt, raw, request | {"seed": conversation.next_seed()})
            except KeyboardInterrupt:
                if not interactive:
                    raise
                note("stopped")
            except ForerunError as error:
                note(f"error: {error}", style="red")
                status = 0 if interactive else 2
                continue
            conversation.add(line, printer.text)
    return status


def _typed_lines() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    session: PromptSession[str] = PromptSession(output=create_output(sys.stderr))
    note(_HELP)
    while True:
        try:
            yield session.prompt([("bold", "\n> ")])
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
