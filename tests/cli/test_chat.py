import json
import os
import re
import shutil
import sys

import pytest
from support import DISTILGPT2, GPT2, SMOL, eager, save_tiny

import forerun
from forerun.cli.conversation import Conversation
from forerun.cli.replies import ReplyPrinter
from forerun.engine.events import Event

GREEDY = "--model", SMOL, "--temperature=0", "--max-tokens=30"


def test_a_conversation_is_remembered_until_it_is_cleared(run):
    question = "What is my name?\r\n"
    lines = f"My name is Zebulon.\r\n\r\n{question}/clear\r\n/help\r\n{question}q\r\nHi"
    status, out, err = run("chat", *GREEDY, stdin=lines.encode("utf-16"))
    _, fresh, _ = run("generate", "What is my name?", *GREEDY)
    assert status == 0
    assert out.endswith(fresh)
    assert "Zebulon" not in fresh
    assert "Zebulon" in out.removesuffix(fresh).splitlines()[-1]
    assert err.count(", seed ") == 3


def test_system_and_raw_equal_single_replies(run):
    for option in ("--system=Answer in French.", "--raw"):
        _, once, _ = run("generate", "The sky is", *GREEDY, option)
        _, out, _ = run("chat", *GREEDY, option, stdin=b"The sky is\n/clear\nThe sky is")
        assert out == once * 2 != run("generate", "The sky is", *GREEDY)[1] * 2


def test_a_base_model_stops_at_the_next_speaker_or_after_100_tokens(run):
    model = "--model", GPT2, "--draft", DISTILGPT2, "--temperature=0"
    _, out, err = run("chat", *model, stdin=b"Hello\nHow are you?\nTell me more\n")
    assert "user:" not in out
    assert min(map(int, re.findall(r"^(\d+) tokens", err, re.MULTILINE))) < 100
    assert "\n100 tokens" in run("chat", *model, "--raw", stdin=b"one two one two one")[2]


def test_old_turns_give_way_and_a_long_line_costs_nothing(run, gpt2, tmp_path):
    folder = save_tiny(tmp_path / "short", vocab_size=50257, max_position_embeddings=64)
    shutil.copy(gpt2.source.checkpoint.folder / "tokenizer.json", folder)
    lines = b"hello\n" * 3 + b"word " * 80 + b"\nhello\n" * 3 + b"/save %b/chat.json" % tmp_path
    status, _, err = run("chat", "--model", folder, "--max-tokens=8", "--seed=0", stdin=lines)
    assert status == 2
    assert err.count("\n8 tokens") == 6
    assert err.count("error: the prompt has") == 1
    assert "notice: the context is full" in err
    assert len(json.loads((tmp_path / "chat.json").read_text())) == 12


def test_a_turn_reuses_the_cache_of_the_one_before(smol):
    llm = eager(smol)
    conversation = Conversation("Be brief.")
    conversation.ask("Name a fruit.")
    first = llm.generate(conversation.prompt(llm, {}), temperature=0, max_tokens=40)
    conversation.answer(first.text)
    conversation.ask("Another?")
    second = llm.generate(conversation.prompt(llm, {}), max_tokens=1)
    assert second.stats.cached_tokens >= first.stats.prompt_tokens + first.stats.tokens - 1


def test_the_template_gets_its_variables(run, smol, tmp_path):
    folder = shutil.copytree(
        smol.source.checkpoint.folder, tmp_path / "model", copy_function=os.symlink
    )
    (folder / "chat_template.jinja").write_text("{{ word * 8 }}")
    options = "--chat-template-kwargs", json.dumps({"word": " cat dog"}), "--max-tokens=2"
    _, out, _ = run("chat", "--model", folder, "--temperature=0", *options, stdin=b"Hi")
    assert out == run("generate", " cat dog" * 8, "--raw", *GREEDY, "--max-tokens=2")[1] != "\n"


@pytest.mark.parametrize(
    ("prompt", "pieces", "dim"),
    [
        ("", ["<", "think>", "Hm.</", "think>Yes", "."], "<think>Hm.</think>"),
        ("<think>\n", ["Hm.", "</think>", "Yes."], "Hm.</think>"),
        ("", ["Use ", "<think>", "\x1b[2J"], ""),
    ],
)
def test_thoughts_are_dim_and_text_is_only_text(prompt, pieces, dim, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    llm = forerun.load(lambda tokens: {0: 1.0}, "bytes", draft="none")
    events = [Event(piece, [0]) for piece in pieces]
    events.append(Event("", [], reply=llm.generate([1], max_tokens=1)))
    monkeypatch.setattr(llm, "stream", lambda *_, **__: (event for event in events))
    ReplyPrinter(False).generate(llm, f"Hi{prompt}", True, {})
    out = capsys.readouterr().out
    assert "".join(re.findall("\x1b\\[2m(.*?)\x1b\\[0m", out)) == dim
    assert re.sub("\x1b\\[[02]m", "", out) == "".join(pieces).replace("\x1b", "\\x1b") + "\n"


def test_each_turn_has_a_seed_of_its_own(run):
    lines = b"Why?\nWho?\nWhere?\n/clear\nWhy?\n"
    _, _, err = run("chat", "--model", GPT2, "--seed=1", "--max-tokens=2", stdin=lines)
    seeds = re.findall(r"seed (\d+)", err)
    assert (seeds[0], len({*seeds[:3]}), seeds[3]) == ("1", 3, "1")
