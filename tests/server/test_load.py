"""The server under load, with clients that misbehave, and as it starts and stops."""

import asyncio
import json
import os
import pkgutil
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest
from serving import said, serving, serving_command
from support import SMOL, eager, engine_of, eventually

from forerun.api.llm import service_of
from forerun.protocols.openai_bodies import ChatBody
from forerun.server import heap, lanes, listening


def post_on(connection, served, body):
    connection.connect(("127.0.0.1", served.http.base_url.port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall((head + body).encode())


@pytest.mark.parametrize("stream", [True, False])
def test_work_stops_when_the_client_leaves(served, plain, stream):
    key = "forerun_replies_total cancelled"
    before = served.metrics().get(key, 0)
    body = json.dumps(
        {"prompt": "Once", "max_tokens": 8000, "logit_bias": {"2": -100}, "stream": stream}
    )
    with socket.socket() as connection:
        post_on(connection, served, body)
        eventually(lambda: served.metrics()["forerun_running"] == 1)
    eventually(lambda: served.metrics().get(key, 0) == before + 1)
    assert not engine_of(served.llm).requests
    options = {"temperature": 0, "max_tokens": 4}
    assert (
        served.complete("Once", **options).choices[0].text
        == plain.generate("Once", raw=True, **options).text
    )


def test_a_full_queue_says_when_to_come_back(smol):
    endless = {"max_tokens": 8000, "logit_bias": {"2": -100}, "stream": True}
    with serving(eager(smol), max_queue=2) as served:
        with served.complete("Once", n=2, **endless), pytest.raises(openai.RateLimitError) as full:
            served.complete("Twice")
        assert int(full.value.response.headers["retry-after"]) > 0
        eventually(lambda: served.metrics().get("forerun_replies_total cancelled") == 2)
        assert served.complete("Twice", max_tokens=1).choices


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="Linux only")
def test_a_client_that_stops_reading_loses_its_place(tiny, monkeypatch):
    monkeypatch.setattr(listening, "STALL_MS", 300)
    body = json.dumps(
        {"prompt": [1], "n": 64, "max_tokens": 500, "stream": True, "show_drafts": True}
    )
    with serving(eager(tiny)) as served, socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        post_on(connection, served, body)
        eventually(lambda: "forerun_replies_total cancelled" in served.metrics())


def test_sigterm_finishes_what_is_running_and_logs_no_prompt():
    environment = os.environ | {"FORERUN_API_KEY": "sesame"}
    with serving_command("--model", SMOL, env=environment) as (process, served):
        assert served.http.get("/metrics").status_code == 401
        chunks = served.complete("Walrus", max_tokens=60, logit_bias={"2": -100}, stream=True)
        next(chunks)
        process.send_signal(signal.SIGTERM)
        assert [*chunks][-1].choices[0].forerun["stats"]["tokens"] == 60
        assert (process.wait(60), process.stderr.read()) == (0, "")


@pytest.mark.parametrize("signals", [1, 2])
def test_a_second_signal_or_the_deadline_ends_a_server_that_is_held_up(tiny_folder, signals):
    patient = "import forerun.server.listening as l; l.SHUTDOWN_S = " + ("0.5", "500")[signals - 1]
    with (
        serving_command("--model", tiny_folder, "--max-tokens=3", before=patient) as (
            process,
            served,
        ),
        socket.create_connection(("127.0.0.1", served.http.base_url.port)) as connection,
    ):
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n")
        assert served.complete([1]).usage.completion_tokens == 3
        process.send_signal(signal.SIGTERM)
        if signals == 2:
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(1)
            process.send_signal(signal.SIGTERM)
        assert process.wait(15) == (0, 143)[signals - 1]


def test_a_long_prompt_is_refused_after_a_contexts_worth(served, monkeypatch):
    tokenizer, read = service_of(served.llm).tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, *a, **k: read.append(len(text)) or encode(text, *a, **k)
    )
    for ask in (served.chat, served.complete):
        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            ask("a b " * 200_000)
    assert sum(read) < 100_000
    assert len(served.llm.encode((" " * 64 + "a") * 1000, raw=True)) < 8192


def test_a_body_of_too_many_values_is_refused_unparsed(served):
    body = {"messages": said("Hi"), "max_tokens": 1, "metadata": {"a": [[], "é", 1.5] * 9000}}
    assert served.http.post("/v1/chat/completions", json=body).status_code == 200
    assert "524,288" in served.http.post("/v1/completions", json={"stop": [1] * 10**6}).text
    assert "32,768" in served.http.post("/v1/completions", json={"stop": [[]] * 70_000}).text


def test_a_taken_port_is_refused_before_any_loading(served, refused):
    assert "--port" in refused("serve", "--model=/nowhere", "--port", served.http.base_url.port)


MANY = 300_000


@pytest.mark.parametrize(
    "fields",
    [
        {"stop": [1] * MANY},
        {"stop_token_ids": [""] * MANY},
        {"messages": [{"role": "user", "content": [1] * MANY}]},
        {"messages": [{"role": "assistant", "tool_calls": [1] * MANY}]},
        {"messages": [1] * MANY},
        {"tools": [1] * MANY},
        {"modalities": [1] * MANY},
        {"logit_bias": dict.fromkeys(range(MANY), "")},
    ],
    ids=range(8),
)
def test_a_body_of_many_faults_is_checked_up_to_its_first(served, fields):
    body = json.dumps({"messages": said("Hi")} | fields)
    with pytest.raises(pydantic.ValidationError) as found:
        ChatBody.model_validate(json.loads(body))
    assert found.value.error_count() <= 2  # one for each form of `stop`
    assert served.http.post("/v1/chat/completions", content=body).status_code == 400


@pytest.mark.parametrize(
    "step",
    [
        "protocols.openai_calls.OpenAiCall.__init__",
        "chat.inputs.encode",
        "protocols.openai_choices._name",
    ],
)
def test_one_requests_parsing_template_or_answer_holds_up_no_other(served, monkeypatch, step):
    begun, go_on = threading.Event(), threading.Event()
    usual = pkgutil.resolve_name(f"forerun.{step}")

    def held(*arguments):
        if not begun.is_set():
            begun.set()
            go_on.wait(30)
        return usual(*arguments)

    monkeypatch.setattr(f"forerun.{step}", held)
    with ThreadPoolExecutor(1) as threads:
        slow = threads.submit(served.chat, "Hi", max_tokens=1, logprobs=True)
        assert begun.wait(30)
        assert [*served.complete("Hi", max_tokens=2, stream=True)]
        assert not slow.done()
        go_on.set()


def test_memory_goes_back_after_a_large_call_many_small_ones_and_the_last(monkeypatch):
    async def tidyings(sizes):
        done, own = [], lanes.Lanes()
        monkeypatch.setattr(heap, "give_memory_back", lambda: done.append(threading.get_ident()))
        for size in sizes:
            own.tidy_after(size)
        await asyncio.sleep(0.3)
        # In the same lane, so after them. This module's server may tidy meanwhile, in its own.
        return await own.prepare(10**6, lambda: done.count(threading.get_ident()))

    assert asyncio.run(tidyings([9] * 100)) == 1
    assert asyncio.run(tidyings([10**6, 9, 10**6, 9])) == 3
    assert asyncio.run(tidyings([9] * 600)) == 3
