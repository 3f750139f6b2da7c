"""The chat's commands, through a pipe."""

import json
import shutil

import pytest
from scripted_chats import scripted_model
from support import ROOT

from forerun.cli import options

STORED = ROOT / "tests/stored/chat-1.json"


@pytest.fixture
def chat(run, monkeypatch, tmp_path):
    """Chats with a model that thinks and says yes. Returns the status, notes and requests."""
    llm, requests = scripted_model("<think>Hm.</think>Yes.", ["<think>", "</think>"]), []
    stream = llm.stream

    def noting(prompt, **given):
        requests.append(([message["content"] for message in prompt], given))
        return stream(prompt, **given)

    monkeypatch.setattr(llm, "stream", noting)
    monkeypatch.setattr(options, "load", lambda: llm)
    monkeypatch.chdir(tmp_path)

    def talk(*lines, flags=()):
        requests.clear()
        status, _, err = run("chat", *flags, stdin="\n".join(lines).encode())
        return status, err, list(requests)

    return talk


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("/hlep", "did you mean /help?"),
        (" /Unknown with words", "/unknown is no command"),
        ("/größe", "is no command"),
        ("/clear all", "takes nothing"),
        ("/retry", "nothing has been asked"),
        ("/save a.json", "nothing to save"),
        ("/load", "name a file"),
        ("/load missing.json", "cannot read missing.json"),
        ("/set temprature 1", "did you mean temperature?"),
        ("/set temperature hot", "takes a number"),
        ("/set temperature -1", "temperature must be"),
        ("/set nothink", "use /set think off"),
        ("/set context_length 9", "give --context-length"),
        ("/set think perhaps", "on or off"),
        ("/set logit_bias {", "not valid JSON"),
    ],
)
def test_a_mistaken_command_never_reaches_the_model(chat, line, error):
    status, err, requests = chat(line, "Hi")
    assert (status, [prompt for prompt, _ in requests]) == (2, [["Hi"]])
    assert error in err


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["/etc/hosts holds what?"], "/etc/hosts holds what?"),
        (["/* a comment */"], "/* a comment */"),
        (['"""/clear"""'], "/clear"),
        (['"""', "  one", "", "/bye", "q", '"""'], "  one\n\n/bye\nq"),
        (['"""never', "closed"], "never\nclosed"),
        (['"""A docstring.""" Explain it.'], '"""A docstring.""" Explain it.'),
    ],
)
def test_what_is_a_message(chat, lines, message):
    assert [prompt for prompt, _ in chat(*lines)[2]] == [[message]]


def test_a_message_that_never_ends_is_refused(chat, monkeypatch):
    monkeypatch.setattr("forerun.cli.chat_input.MAX_BYTES", 10)
    status, err, requests = chat("12345678", "12345678", '"""1234', "12345678")
    assert (status, len(requests)) == (2, 2)
    assert "close its" in err


def test_system_retry_clear_and_bye(chat):
    lines = "A", '/system """Be', 'brief."""', "B", "/retry", "/clear", "C", "/system none", "D"
    status, _, requests = chat(*lines, "/bye", "E", flags=["--seed=1"])
    second = ["Be\nbrief.", "A", "Yes.", "B"]
    expected = [["A"], second, second, ["Be\nbrief.", "C"], ["C", "Yes.", "D"]]
    assert (status, [prompt for prompt, _ in requests]) == (0, expected)
    assert requests[1][1]["seed"] != requests[2][1]["seed"]


def test_options_are_set_and_reset(chat):
    changes = "/set top-k 3", "/set parameter temperature 0.5", "/set stop=a b", "/set think"
    _, err, requests = chat(
        *changes, "A", "/set top_k default", "/set think off", '/set stop "\\n"', "B"
    )
    first, second = (given for _, given in requests)
    assert first.items() >= {"top_k": 3, "temperature": 0.5, "stop": "a b", "think": True}.items()
    assert (second.get("top_k"), second["think"], second["temperature"]) == (None, False, 0.5)
    assert second["stop"] == "\n"
    assert "set: top_k 3, temperature 0.5\n" in err


def test_a_failed_retry_keeps_the_answer(chat, tmp_path):
    status, _, _ = chat("A", '/set logit_bias {"99999": 1}', "/retry", "B", "/save a.json")
    saved = json.loads((tmp_path / "a.json").read_text())
    assert (status, [message["content"] for message in saved]) == (2, ["A", "Yes."])


def test_a_saved_conversation_goes_on_here_and_in_the_library(chat, tmp_path, smol):
    shutil.copy(STORED, tmp_path / "a b.json")
    status, _, requests = chat("/load 'a b.json'", "/save copy.json", "More", "/retry", "/save")
    before = ["Be brief.", "My name is Zoë.\nWhat is 2 + 2?", "It is **4**."]
    assert (status, requests[0][0]) == (0, [*before, "More"])
    saved = json.loads((tmp_path / "copy.json").read_text("utf-8"))
    answer = {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}
    more = [{"role": "user", "content": "More"}, answer]
    assert saved == [*json.loads(STORED.read_text("utf-8")), *more]
    llm = smol.with_draft("none")
    assert all(text in llm.decode(llm.encode(saved)) for text in before)


@pytest.mark.parametrize(
    "between",
    [[], ["/save a.json", "/clear", "B"], ["/save b.json", "/save c.json", "/save b.json"]],
)
def test_saving_destroys_no_other_file(chat, tmp_path, between):
    if "/save a.json" not in between:
        shutil.copy(STORED, tmp_path / "a.json")
    status, err, _ = chat("A", *between, "/save a.json", "/save no/folder.json")
    assert status == 2
    assert err.count(".json exists") == err.count("a.json exists") == 1
    assert "cannot write" in err
    assert '"B"' not in (tmp_path / "a.json").read_text("utf-8")


@pytest.mark.parametrize("text", ["[1]", "{}", '[{"role": "user"}]', "Hello", "[" * 100_000])
def test_a_bad_file_leaves_the_conversation_alone(chat, tmp_path, text):
    (tmp_path / "bad.json").write_text(text)
    status, err, requests = chat("A", "/load bad.json", "B")
    assert (status, requests[-1][0]) == (2, ["A", "Yes.", "B"])
    assert "bad.json" in err
