"""Files in OpenAI's batch format give results in that format, as the server would."""

import json
import shutil

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from serving import said, serving
from support import ROOT, SMOL, with_tokenizer

import forerun

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


def line(body, url=CHAT, **changes):
    body = {"model": "gpt", "messages": said("hello"), **body} if url == CHAT else body
    return {"custom_id": "mine", "method": "POST", "url": url, "body": body} | changes


@pytest.fixture
def batch(run, tmp_path):
    def run_batch(lines, *options):
        text = (each if isinstance(each, str) else json.dumps(each) for each in lines)
        (tmp_path / "in.jsonl").write_text("\n".join(text))
        model = "--model", tmp_path / "model", "--max-tokens=6"
        status, _, err = run(
            "batch", tmp_path / "in.jsonl", "-o", tmp_path / "out", *model, *options
        )
        return status, [*map(json.loads, (tmp_path / "out").read_text().splitlines())], err

    with_tokenizer(tmp_path / "model")
    return run_batch


def texts(body):
    return [
        (c.get("text"), c.get("message", {}).get("content"), c["logprobs"], c["finish_reason"])
        for c in body["choices"]
    ]


def test_each_body_is_the_servers(batch, tmp_path):
    lines = [
        line({"n": 2, "seed": 1, "logprobs": True, "max_completion_tokens": 4}),
        line({"prompt": ["hello", "world"], "seed": 2, "max_tokens": 3, "echo": True}, TEXT),
        line({"tools": [TOOL], "tool_choice": "none", "seed": 1, "max_tokens": 5}),
        line({"branches": 2, "max_tokens": 5}),
    ]
    status, results, _ = batch(each | {"custom_id": f"r{n}"} for n, each in enumerate(lines))
    assert (status, [result["custom_id"] for result in results]) == (0, ["r0", "r1", "r2", "r3"])
    with serving(forerun.load(tmp_path / "model")) as served:
        for given, result in zip(lines, results, strict=True):
            response, expected = (
                result["response"],
                served.http.post(given["url"], json=given["body"]),
            )
            assert (result["error"], response["status_code"]) == (None, 200)
            (ChatCompletion if given["url"] == CHAT else Completion).model_validate(
                response["body"]
            )
            assert texts(response["body"]) == texts(expected.json())
            assert (
                response["body"]["usage"]["total_tokens"]
                == expected.json()["usage"]["total_tokens"]
            )


def test_a_bad_line_gets_an_error_in_the_format_and_the_rest_run(batch):
    mistakes = {
        "url must be": line({}, "/v1/embeddings"),
        "method": line({}, method="GET"),
        "custom_id": line({}, custom_id=None),
        "cannot stream": line({"stream": True}),
        "JSON object": line({}) | {"body": 1},
        "temperature": line({"temperature": 9}),
        "top_logprobs needs": line({"top_logprobs": 2}),
        "context": line({"messages": said("hello " * 600)}),
        "not valid JSON": '{"custom_id": ',
    }
    status, (*failed, last), err = batch([*mistakes.values(), line({})])
    assert (status, "1 of 10 lines answered: 6 tokens" in err, last["error"]) == (1, True, None)
    for cause, result in zip(mistakes, failed, strict=True):
        assert cause in result["error"]["message"]
        assert result["response"]["status_code"] == 400
        assert result["response"]["body"]["error"]["message"] == result["error"]["message"]


def test_the_commands_reasoning_applies_to_chats_alone(batch):
    _, (chat, text), _ = batch([line({}), line({"prompt": "hello"}, TEXT)], "--branches=2")
    assert len(chat["response"]["body"]["choices"][0]["forerun"]["branches"]) == 2
    assert "reasoning needs" in text["error"]["message"]


def test_it_resumes_with_the_same_texts(batch, tmp_path):
    lines = [line({}, custom_id=str(n)) for n in range(5)]
    whole = [texts(result["response"]["body"]) for result in batch(lines)[1]]
    (tmp_path / "out").write_text((tmp_path / "out").read_text()[:-1500])
    status, results, err = batch(lines, "--concurrency=1")
    assert (status, "results already" in err, "30 tokens in all" in err) == (0, True, True)
    assert [texts(result["response"]["body"]) for result in results] == whole
    assert len(set(map(str, whole))) > 1


def test_a_stored_output_resumes(run, tmp_path):
    """The files are what this format first read and wrote. Never write them anew."""
    stored = ROOT / "tests/stored"
    shutil.copy(stored / "batch-2-openai.out.jsonl", out := tmp_path / "out")
    status, _, err = run("batch", stored / "batch-2-openai.in.jsonl", "--model", SMOL, "-o", out)
    assert (status, "has 2 of the 3 results" in err, "2 of 3 lines" in err) == (1, True, True)
    assert out.read_bytes().startswith((stored / "batch-2-openai.out.jsonl").read_bytes())
