"""What clients and editors send beyond OpenAI's own fields."""

import json
import time

import pytest
from scripted_chats import HI, scripted_model
from serving import serving
from support import eager

import forerun
from forerun.api.llm import service_of
from forerun.server import handler
from forerun.tokenizer.infill import Infill

FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


@pytest.fixture(scope="module")
def served(smol):
    with serving(eager(smol)) as running:
        yield running


def test_other_engines_fields_have_their_meaning(served):
    def ids(**extra):
        body = {"max_tokens": 12, "seed": 1, "temperature": 1.5} | extra
        return served.chat("Say hi.", extra_body=body).choices[0].forerun["token_ids"]

    assert ids(top_k=-1, keep_alive="5m") == ids(top_k=0) != ids(top_k=1)
    assert ids(repeat_penalty=9) == ids(repetition_penalty=9) != ids()
    eager_to_end = {"logit_bias": {"2": 100}}
    assert [len(ids(**eager_to_end, **own)) for own in ({}, {"min_tokens": 5})] == [1, 6]
    assert (len(ids(**eager_to_end, ignore_eos=True)), ids(**eager_to_end, max_tokens=-1)) == (
        12,
        [2],
    )
    for caches in (True, False):
        usage = served.chat("Say hi.", max_tokens=1, extra_body={"cache_prompt": caches}).usage
        assert (usage.prompt_tokens_details.cached_tokens > 0) == caches
    assert served.http.get("/v1/models").json()["data"][0]["max_model_len"] == 8192


def test_an_unfinished_message_of_the_assistants_is_continued(served):
    chat = [*HI, {"role": "assistant", "content": "One, two, "}]
    llm, fields = served.llm, {"max_tokens": 4, "temperature": 0}
    assert llm.decode(llm.encode(chat)) == llm.decode(llm.encode(HI)) + "One, two, "
    expected = llm.generate(llm.encode(chat), **fields).text
    for extra in ({}, {"continue_final_message": True, "add_generation_prompt": False}):
        assert served.chat(chat, extra_body=extra, **fields).choices[0].message.content == expected
    anew = served.chat(chat, extra_body={"continue_final_message": False}, **fields)
    assert anew.usage.prompt_tokens > len(llm.encode(chat)) + 3


def test_a_prediction_that_is_the_reply_has_no_rejected_token(served):
    fields = {"max_tokens": 48, "temperature": 0}
    reply = served.chat("Tell a story.", **fields).choices[0].message.content
    for text, counts in ((reply, (48, 0)), (reply + " Zebras graze", (48, 3))):
        usage = served.chat(
            "Tell a story.", prediction={"type": "content", "content": text}, **fields
        ).usage
        details = usage.completion_tokens_details
        assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == counts


def test_tokenize_and_detokenize(served):
    def post(path, **body):
        return served.http.post(path, json=body).json()

    text = "<|im_start|>é猫"
    ids = served.llm.encode(text, raw=True)
    assert (
        post("/tokenize", content=text)["tokens"] == post("/tokenize", prompt=text)["tokens"] == ids
    )
    assert 1 not in post("/tokenize", content=text, parse_special=False)["tokens"]
    assert post("/tokenize", messages=HI)["tokens"] == served.llm.encode(HI)
    pieces = [
        token["piece"] for token in post("/tokenize", content=text, with_pieces=True)["tokens"]
    ]
    assert b"".join(p.encode() if isinstance(p, str) else bytes(p) for p in pieces).decode() == text
    assert post("/detokenize", tokens=ids) == {"content": text, "prompt": text}
    assert post("/tokenize", content="word " * 9000)["count"] > 8192
    for path, body in (("/tokenize", {}), ("/detokenize", {"tokens": [10**6]})):
        assert served.http.post(path, json=body).status_code == 400


def test_a_model_without_infill_tokens_says_so(served):
    for path, body in (("/infill", {}), ("/v1/completions", {"prompt": "a", "suffix": "b"})):
        assert "no tokens for fill-in-the-middle" in served.http.post(path, json=body).text
    with pytest.raises(forerun.ForerunError, match="needs a prompt that is text"):
        served.llm.generate(HI, suffix="b")


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        (FIM, "x.py\nX\n<|fim_prefix|>P<|fim_suffix|>S<|fim_middle|>M"),
        (
            [*FIM, "<|repo_name|>", "<|file_sep|>"],
            "<|repo_name|>project\n<|file_sep|>x.py\nX\n<|file_sep|>file\n"
            "<|fim_prefix|>P<|fim_suffix|>S<|fim_middle|>M",
        ),
        (["[PREFIX]", "[SUFFIX]"], "x.py\nX\n[SUFFIX]S[PREFIX]PM"),
    ],
)
def test_infill_has_the_models_own_tokens_and_order(markers, expected):
    llm = scripted_model("", markers, special=False)
    ids = service_of(llm).request(Infill("P", "S", [("x.py", "X")], "M"), {}).prompt
    assert llm.decode(ids) == expected
    (marker,) = llm.encode(markers[0], raw=True)
    assert llm.encode(markers[0], suffix=markers[0]).count(marker) == 1  # code may spell one


@pytest.mark.parametrize(
    ("fields", "content", "stop_type"),
    [
        ({}, "a\n    b\n\n  c\nd", "eos"),
        ({"n_indent": 4}, "a\n    b\n", "limit"),
        ({"stop": ["b\n"]}, "a\n    ", "word"),
        ({"t_max_predict_ms": 1e-6}, "a\n", "eos"),
        ({"n_predict": 3}, "a\n ", "limit"),
        ({"n_predict": 0}, "", "limit"),
    ],
)
def test_an_editor_can_end_the_middle(fields, content, stop_type):
    llm = scripted_model("a\n    b\n\n  c\nd<|fim_prefix|>e", FIM, special=False, after=FIM[2])
    with serving(llm) as served:
        answer = served.http.post("/infill", json={"input_prefix": "x"} | fields).json()
    assert (answer["content"], answer["stop_type"]) == (content, stop_type)


@pytest.mark.parametrize(
    ("path", "body", "sign"),
    [
        ("/v1/chat/completions", {"messages": HI}, ": keep-alive"),
        ("/v1/responses", {"input": "Hi"}, ": keep-alive"),
        ("/v1/messages", {"messages": HI}, "event: ping"),
    ],
)
def test_a_stream_is_kept_alive_until_its_first_token(path, body, sign, monkeypatch):
    monkeypatch.setattr(handler, "KEEP_ALIVE_S", 0.01)
    lines = []

    def slow(tokens):
        deadline = time.monotonic() + 20
        while lines.count(sign) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        return {256: 1.0}

    with (
        serving(forerun.load(slow, "bytes", draft="none")) as served,
        served.http.stream("POST", path, content=json.dumps(body | {"stream": True})) as stream,
    ):
        for line in stream.iter_lines():
            lines.append(line)
    assert lines.count(sign) >= 2
