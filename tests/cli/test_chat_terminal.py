"""The chat at a terminal: keys, pasting, the history, and what is shown."""

import json
import os
import re
import shutil
import sys
from contextlib import contextmanager

import pexpect
import pytest
from scripted_chats import HI, scripted_model
from support import ROOT, SMOL

from forerun.cli.line_editor import HISTORY_ENTRIES, StoredHistory
from forerun.cli.replies import MarkdownPrinter

UP, PASTE = "\x1b[A", "\x1b[200~{}\x1b[201~".format
READY = "\x1b[?2004h"  # the editor switches bracketed paste on


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("PROMPT_TOOLKIT_NO_CPR", "1")
    monkeypatch.delenv("NO_COLOR", raising=False)
    return tmp_path / "home"


@contextmanager
def terminal(*flags):
    arguments = ["-m", "forerun", "chat", "-m", SMOL, "--temperature=0", *flags]
    chat = pexpect.spawn(sys.executable, arguments, encoding="utf-8", timeout=60)

    def enter(keys):
        chat.expect_exact(READY)
        chat.send(keys)

    yield chat, enter
    enter("\x04")
    chat.expect(pexpect.EOF)
    chat.close()
    assert chat.exitstatus == 0


def questions(path):
    return [each["content"] for each in json.loads(path.read_text()) if each["role"] == "user"]


def test_several_lines_pasting_and_the_history_of_an_earlier_run(home, tmp_path):
    with terminal("--max-tokens=2") as (_, enter):
        for keys in ("one\x1b\rtwo\r", '"""a\r\rb"""\r', PASTE("x\r/bye\rq") + "\r"):
            enter(keys)
        enter(f"/save {tmp_path}/first.json\r")
    assert questions(tmp_path / "first.json") == ["one\ntwo", "a\n\nb", "x\n/bye\nq"]
    with terminal("--max-tokens=2") as (chat, enter):
        chat.expect_exact(READY)
        chat.expect(">")
        chat.send(f"{UP}{UP}\r")
        enter(f"/save {tmp_path}/second.json\r")
    assert questions(tmp_path / "second.json") == ["x\n/bye\nq"]


def test_ctrl_c_stops_a_reply_which_stays_in_the_conversation(home, tmp_path):
    home.mkdir()
    shutil.copy(ROOT / "tests/stored/chat-history-1.jsonl", home)
    before = (home / "chat-history-1.jsonl").read_bytes()
    with terminal("--ignore-eos", "--no-history") as (chat, enter):
        enter("Who is Zebulon?\r")
        chat.expect("Zebulon(\x1b7)? is")  # the second word may come as a preview
        chat.sendintr()
        chat.expect("stopped")
        enter(f"/save {tmp_path}/chat.json\r")
    assert json.loads((tmp_path / "chat.json").read_text())[1]["content"].startswith("Zebulon is")
    assert (home / "chat-history-1.jsonl").read_bytes() == before


def test_the_history_is_private_and_limited(home):
    StoredHistory().store_string("first")
    path = home / "chat-history-1.jsonl"
    assert os.stat(path).st_mode & 0o077 == 0
    stored = (ROOT / "tests/stored/chat-history-1.jsonl").read_bytes()
    path.write_bytes(b'"old"\n' * 2 * HISTORY_ENTRIES + b'"cut\n' + stored)
    assert list(StoredHistory().load_history_strings())[:3] == ["two\nlines", "Who is Zoë?", "old"]
    assert len(path.read_bytes().splitlines()) == HISTORY_ENTRIES
    assert os.stat(path).st_mode & 0o077 == 0


def test_a_history_that_cannot_be_kept_gets_one_notice(home, caplog):
    home.write_text("a file")
    history = StoredHistory()
    for text in ("a", "b"):
        history.store_string(text)
    assert caplog.text.count("cannot keep the history") == 1
    assert not list(history.load_history_strings())


def test_thoughts_are_dim_and_apart_from_the_rendered_answer(home, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    llm = scripted_model("<think>Let me see.</think>A **big** yes.", ["<think>", "</think>"])
    MarkdownPrinter().generate(llm, HI, False, {})
    out = re.sub("\x1b7.*?\x1b8\x1b\\[K", "", capsys.readouterr().out)
    assert re.findall("\x1b\\[2m(.*?)\x1b\\[0m", out) == ["Let", "me", "see."]
    assert re.sub("\x1b\\[[02]m", "", out) == "Let me see.\n\nA \x1b[1mbig yes.\n"
