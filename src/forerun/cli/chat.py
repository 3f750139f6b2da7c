"""`forerun chat` holds a conversation in the terminal, or from a pipe."""

import sys
from typing import Annotated

import typer

from forerun.cli import options
from forerun.cli.arguments import ModelArgument, add_model
from forerun.cli.chat_input import entry_of, piped_entries
from forerun.cli.chat_session import COMMANDS, ChatSession
from forerun.cli.chat_settings import NEEDS_JSON
from forerun.cli.conversation import Conversation
from forerun.cli.replies import explain_marks
from forerun.cli.terminal import note
from forerun.common.errors import ForerunError


@options.with_option_groups
def chat(
    loading: options.Loading,
    request: options.Request,
    name: ModelArgument = None,
    system: options.System = None,
    raw: options.Raw = False,
    show_drafts: options.ShowDrafts = False,
    no_markdown: Annotated[
        bool, typer.Option("--no-markdown", help="Show replies as the model wrote them.")
    ] = False,
    no_history: Annotated[
        bool, typer.Option("--no-history", help="Do not keep what is typed for later runs.")
    ] = False,
) -> int:
    add_model(loading, name)
    if raw and system is not None:
        raise ForerunError("--system needs a chat prompt, so not --raw")
    if request.keys() & NEEDS_JSON:
        raise ForerunError("a chat cannot show --logprobs: use `forerun generate --json`")
    llm = options.load_and_announce(loading)
    if not llm.has_tokenizer:
        raise ForerunError("this model has no tokenizer: use `forerun generate --prompt-ids`")
    if show_drafts:
        explain_marks()
    if interactive := sys.stdin.isatty():
        from forerun.cli.line_editor import typed_entries

        note("Type a message, or /help. Ctrl-C stops a reply, and Ctrl-D leaves.")
    session = ChatSession(llm, request, Conversation(system), raw, show_drafts, not no_markdown)
    status = 0
    for text in typed_entries(COMMANDS, not no_history) if interactive else piped_entries():
        try:
            session.take(entry_of(text))
        except KeyboardInterrupt:
            if not interactive:
                raise
            note("stopped")
        except ForerunError as error:
            note(f"error: {error}", style="red")
            status = 0 if interactive else 2
        if session.is_over:
            break
    return status
