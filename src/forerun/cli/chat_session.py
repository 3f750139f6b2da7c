"""Answers a chat's messages, and carries out its commands."""

import difflib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from forerun.api.llm import LLM, service_of
from forerun.cli import chat_settings
from forerun.cli.chat_input import QUOTES, Entry
from forerun.cli.conversation import Conversation
from forerun.cli.options import Given
from forerun.cli.replies import MarkdownPrinter, ReplyPrinter, can_style, note_statistics
from forerun.cli.terminal import note
from forerun.common.errors import ForerunError
from forerun.sampling.response_format import format_of

# Each command's argument and help. Its method has its name.
COMMANDS = {
    "/system": ("TEXT", "Set the system message, or remove it with `none`."),
    "/set": ("OPTION VALUE", "Set an option, such as `temperature 0.2` or `seed default`."),
    "/retry": ("", "Answer the last question again."),
    "/save": ("FILE", "Save the conversation as JSON messages."),
    "/load": ("FILE", "Go on with a saved conversation."),
    "/clear": ("", "Start a new conversation."),
    "/help": ("", "Show this list."),
    "/bye": ("", "Leave, as Ctrl-D does."),
}
_KEYS = (
    f"Alt-Enter starts a new line, and so does Enter between {QUOTES} and {QUOTES}.\n"
    "Up and Ctrl-R recall earlier messages. Ctrl-C stops a reply."
)
_BASE_MODEL_TOKENS = 100  # a base model seldom stops by itself


@dataclass
class ChatSession:
    llm: LLM
    request: Given
    conversation: Conversation
    raw: bool
    show_drafts: bool
    markdown: bool
    is_over: bool = False

    def take(self, entry: Entry) -> None:
        command, text = entry
        if not command:
            if text.strip():
                self.conversation.ask(text)
                self._reply()
            return
        command, text = ("/help", "") if command in ("/", "/?") else (command, text)
        if command not in COMMANDS:
            close = difflib.get_close_matches(command, COMMANDS, n=1)
            hint = f"did you mean {close[0]}?" if close else "see /help."
            raise ForerunError(
                f"{command:.40} is no command: {hint} To send such text, put it between {QUOTES}."
            )
        run: Callable[..., None] = getattr(self, f"_{command[1:]}")
        if COMMANDS[command][0]:
            run(text)
        elif text:
            raise ForerunError(f"{command} takes nothing after it")
        else:
            run()

    def _reply(self) -> None:
        llm, conversation, request = self.llm, self.conversation, dict(self.request)
        prompt = (
            conversation.asked[-1]["content"] if self.raw else conversation.prompt(llm, request)
        )
        request["seed"] = conversation.next_seed(request.get("seed"))
        is_chat = llm.has_chat_template and not self.raw
        if not (is_chat or service_of(llm).generation_config.max_new_tokens):
            request.setdefault("max_tokens", _BASE_MODEL_TOKENS)
        is_prose = is_chat and format_of(request.get("response_format")) is None
        renders = self.markdown and is_prose and not self.show_drafts and can_style()
        printer = MarkdownPrinter() if renders else ReplyPrinter(self.show_drafts)
        reply = None
        try:
            reply = printer.generate(llm, prompt, self.raw, request)
        finally:
            if reply or printer.content.strip():  # what was stopped is a part of the chat too
                conversation.answer(printer.content, printer.thoughts)
        note_statistics(reply, brief=not self.show_drafts)

    def _retry(self) -> None:
        if not self.conversation.asked:
            raise ForerunError("nothing has been asked yet")
        self._reply()

    def _system(self, text: str) -> None:
        if self.raw:
            raise ForerunError("/system needs a chat prompt, so not --raw")
        if text:
            self.conversation.system = None if text == "none" else text
        system = self.conversation.system
        note(f"the system message is: {system}" if system else "there is no system message")

    def _set(self, text: str) -> None:
        if text:
            self.request = chat_settings.changed(self.request, text)
        note(chat_settings.described(self.request))

    def _save(self, text: str) -> None:
        if not self.conversation.messages:
            raise ForerunError("there is nothing to save yet")
        path = _path(text, "/save", *self.conversation.files[-1:])
        self.conversation.save(path)
        note(f"saved the conversation in {path}")

    def _load(self, text: str) -> None:
        if self.raw:
            raise ForerunError("/load needs a chat prompt, so not --raw")
        self.conversation = Conversation.load(_path(text, "/load"))
        messages = self.conversation.messages
        note(f"loaded {len(messages)} messages")
        for message in messages[-2:]:
            said = " ".join(message["content"].split())
            note(f"{message['role']}: {said:.300}" + "..." * (len(said) > 300))

    def _clear(self) -> None:
        self.conversation = Conversation(self.conversation.system)
        note("the conversation is cleared")

    def _help(self) -> None:
        lines = (f"{f'{name} {own}':18} {text}" for name, (own, text) in COMMANDS.items())
        note("\n".join([*lines, "", _KEYS]), style="")

    def _bye(self) -> None:
        self.is_over = True


def _path(text: str, command: str, default: Path | None = None) -> Path:
    """Takes a name as it is typed, or in the quotes that a terminal gives a dragged file."""
    name = text[1:-1] if text[1:] and text[0] == text[-1] in "'\"" else text
    if not name and default:
        return default
    if not name or not name.isprintable():
        raise ForerunError(f"name a file, as in {command} chat.json")
    return Path(os.path.expanduser(name))
