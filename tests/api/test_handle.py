"""The handle that `Service.submit` returns."""

import asyncio
import threading

import pytest
from support import eager, engine_of, eventually

import forerun
from forerun.api.llm import service_of

pytestmark = pytest.mark.timeout(60)
OPTIONS = {"seed": 1, "max_tokens": 12}


def submit(llm, prompts, options=OPTIONS, **settings):
    service = service_of(llm)
    return service.submit([service.request(prompt, options) for prompt in prompts], **settings)


def blocking(handle):
    return list(handle)


def awaiting(handle):
    async def read():
        return [entry async for entry in handle]

    return asyncio.run(read())


either_way = pytest.mark.parametrize("read", [blocking, awaiting])


@either_way
def test_each_event_comes_with_its_requests_index(tiny, read):
    llm, prompts = eager(tiny), [[1], [2, 3], [4]]
    events = read(submit(llm, prompts, concurrency=2))
    for index, prompt in enumerate(prompts):
        ids = [token for i, event in events if i == index for token in event.token_ids]
        assert ids == llm.generate(prompt, **OPTIONS).token_ids
    order = [index for index, _ in events]
    assert events[order.index(2) - 1][1].reply  # the third had to wait for a slot


@either_way
def test_without_streaming_only_replies_come(tiny, read):
    events = read(submit(eager(tiny), [[1], [2]], stream=False))
    assert [event.reply.stats.tokens for _, event in events] == [12, 12]


@either_way
def test_cancelling_wakes_the_reader_and_starts_no_waiting_request(read):
    seen, go_on = [], threading.Event()

    def model(tokens):
        seen.append(tokens[0])
        go_on.wait(30)
        return {7: 1.0}

    llm = forerun.load(model, "bytes", draft="none")
    handle = submit(llm, [[1], [2]], {"max_tokens": 1}, concurrency=1)
    threading.Thread(target=lambda: (eventually(lambda: seen), handle.cancel())).start()
    assert read(handle) == []
    go_on.set()
    assert (engine_of(llm).requests, seen) == ([], [1])


@either_way
def test_a_failure_is_raised_and_cancels_the_rest(read):
    seen = []

    def model(tokens):
        seen.append(tokens[0])
        return {7: 1.0} if tokens[0] == 2 else 1 / 0

    llm = forerun.load(model, "bytes", draft="none")
    with pytest.raises(ZeroDivisionError):
        read(submit(llm, [[1], [2], [3]], {"max_tokens": 10**4}, concurrency=1))
    assert not engine_of(llm).requests
    assert 3 not in seen


def test_an_option_that_only_streams_have_is_refused_by_name(tiny):
    llm = eager(tiny)
    with pytest.raises(forerun.ForerunError, match="there is no option 'drafts'"):
        asyncio.run(llm.agenerate([1], drafts=True, **OPTIONS))
    with pytest.raises(forerun.ForerunError, match="there is no option 'drafts'"):
        llm.generate([1], drafts=True, **OPTIONS)
