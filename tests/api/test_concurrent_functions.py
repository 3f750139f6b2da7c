"""Functions run at once for different requests, and a slow one holds up nothing else.

No test times anything. Calls meet at barriers, which only calls that overlap can pass.
"""

import asyncio
import gc
import subprocess
import sys
import threading
import time
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
from support import eager, engine_of, eventually

import forerun
from forerun.api.loading import load_target
from forerun.backends.callables import Caller
from forerun.drafters import function as function_drafter

pytestmark = pytest.mark.timeout(100)
both_forms = pytest.mark.parametrize("is_async", [False, True], ids=["plain", "async"])
GREEDY = {"temperature": 0, "max_tokens": 30}


class Overlap:
    """Counts the calls under way. The first `count` wait for each other."""

    def __init__(self, count):
        self.now = self.most = 0
        self.met, self._count, self._lock = threading.Event(), count, threading.Lock()

    @contextmanager
    def inside(self):
        with self._lock:
            self.now += 1
            self.most = max(self.most, self.now)
            if self.now == self._count:
                self.met.set()
        try:
            yield
        finally:
            with self._lock:
                self.now -= 1

    def around(self, function, is_async):
        def plain(tokens):
            with self.inside():
                assert self.met.wait(20)
                time.sleep(0.001)
                return function(tokens)

        async def awaiting(tokens):
            with self.inside():
                assert await asyncio.to_thread(self.met.wait, 20)
                return function(tokens)

        return awaiting if is_async else plain


def counting(tokens):
    """Returns logits under which each token is followed by the next."""
    return 9 * np.eye(50)[(np.array(tokens) + 1) % 50]


def next_four(tokens):
    return [(tokens[-1] + step) % 50 for step in range(1, 5)]


@both_forms
@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_targets_calls_overlap_up_to_the_concurrency(is_async, concurrency):
    overlap = Overlap(concurrency)
    llm = forerun.load(overlap.around(counting, is_async), draft="none")
    replies = llm.generate_many([[n] for n in range(9)], concurrency=concurrency, **GREEDY)
    assert [reply.token_ids for reply in replies] == [[*range(n, n + 30)] for n in range(1, 10)]
    assert overlap.most == concurrency


@both_forms
@pytest.mark.parametrize("chain", [None, 4])
@pytest.mark.parametrize("concurrency", [1, 4])
@pytest.mark.usefixtures("always_drafting")
def test_a_drafters_calls_overlap_up_to_the_concurrency(is_async, concurrency, chain):
    overlap = Overlap(concurrency)
    llm = forerun.load(counting, draft=overlap.around(next_four, is_async), draft_tokens=chain)
    replies = llm.generate_many([[n] for n in range(9)], concurrency=concurrency, **GREEDY)
    assert [reply.token_ids for reply in replies] == [[*range(n, n + 30)] for n in range(1, 10)]
    assert overlap.most == concurrency
    assert sum(reply.stats.accepted for reply in replies) > 30


def test_no_request_waits_for_anothers_call():
    go_on = threading.Event()

    def target(tokens):
        assert tokens.text != "slow" or go_on.wait(60)
        return "" if tokens.text.endswith(".") else " words."

    async def main():
        llm = forerun.load(target, "bytes")
        slow = asyncio.create_task(llm.agenerate("slow"))
        await asyncio.sleep(0)
        quick = [(await llm.agenerate(prompt)).text for prompt in "abc"]
        assert not slow.done()
        go_on.set()
        return [*quick, (await slow).text]

    assert asyncio.run(main()) == [" words."] * 4


def test_cancelling_stops_an_async_targets_call():
    async def main():
        began, stopped = asyncio.Event(), asyncio.Event()

        async def target(tokens):
            began.set()
            try:
                await asyncio.Event().wait()
            finally:
                stopped.set()

        task = asyncio.create_task((llm := forerun.load(target)).agenerate([1]))
        await began.wait()
        task.cancel()
        await stopped.wait()
        return llm

    assert not engine_of(asyncio.run(main())).requests


@both_forms
@pytest.mark.parametrize("chain", [None, 4])
def test_a_drafter_that_hangs_holds_up_no_reply(tiny, is_async, chain):
    calls, never = [], threading.Event()

    def hanging(tokens):
        calls.append(tokens)
        return asyncio.Event().wait() if is_async else never.wait()

    llm = tiny.with_draft(hanging, draft_tokens=chain)
    try:
        for n in range(3):
            assert (
                llm.generate([n], **GREEDY).token_ids
                == eager(tiny).generate([n], **GREEDY).token_ids
            )
        # An async call ends with its request. A plain one cannot, so no other is piled on it.
        assert 1 <= len(calls) <= (3 if is_async else 1)
    finally:
        never.set()


def test_a_generator_that_hangs_holds_up_no_reply_and_is_reported(tiny, monkeypatch, caplog):
    def hanging(tokens):
        never.wait(60)
        yield 1

    monkeypatch.setattr(function_drafter, "_LONGEST_WAIT_S", 0.01)
    never, llm = threading.Event(), tiny.with_draft(hanging, draft_tokens=2)
    for _ in range(3):
        assert llm.generate([1], **GREEDY).stats.drafted == 0
        time.sleep(0.02)
    never.set()
    assert ["that hangs" in message for message in caplog.messages] == [True]


def test_a_targets_results_do_not_wait_for_the_garbage_collector():
    results = []

    def target(tokens):
        results.append(weakref.ref(logits := counting(tokens)))
        return logits

    gc.disable()
    try:
        forerun.load(target, draft="none").generate([1], **GREEDY)
        assert sum(result() is not None for result in results) <= 2
    finally:
        gc.enable()


def test_a_call_stays_on_the_loop_that_it_began_with():
    async def main():
        async def awaited():
            return asyncio.get_running_loop()

        caller, given_up = Caller(), threading.Event()
        with caller.on_this_loop():
            call = caller.start(lambda tokens: given_up.wait(60) and awaited(), [])
        given_up.set()
        return await asyncio.wrap_future(call) is asyncio.get_running_loop()

    assert asyncio.run(main())


def test_showing_drafts_does_not_change_a_text_that_depends_on_them():
    def slow(tokens):
        time.sleep(0.05)
        return next_four(tokens)

    options = {"accept": "rejection", "seed": 1, "temperature": 2, "max_tokens": 12}
    *_, last = forerun.load(counting, draft=slow).stream([0], drafts=True, **options)
    expected = forerun.load(counting, draft=slow).generate([0], **options)
    assert last.reply.token_ids == expected.token_ids


def test_an_early_draft_stops_when_the_target_returns():
    class Endless(forerun.Drafter):
        calls = 0

        def propose(self, drafts):
            self.calls += 1
            go_on.set()
            eventually(engine.parking.has_finished)
            drafts[0].add(drafts[0].frontier[0], 1, 1.0)

    go_on, drafter = threading.Event(), Endless()
    engine = engine_of(llm := forerun.load(lambda _: go_on.wait() and "", "bytes", draft=drafter))
    events = list(llm.stream("a", drafts=True))
    assert (events[0].token_ids, drafter.calls) == ([1], 1)


def test_a_drafter_that_hangs_does_not_keep_python_from_ending():
    script = """import threading, numpy, forerun
target = lambda tokens: numpy.zeros((len(tokens), 5))
llm = forerun.load(target, draft=lambda tokens: threading.Event().wait(), draft_tokens=2)
print(llm.generate([1], max_tokens=9).stats.tokens)"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60) == "9\n"


def test_what_is_left_of_a_late_draft_is_used():
    asked, three_later = [], threading.Event()

    def late(tokens):
        asked.append(len(tokens))
        assert three_later.wait(60)
        return range(tokens[-1] + 1, tokens[-1] + 21) if len(asked) == 1 else None

    def target(tokens):
        if asked and len(tokens) == asked[0] + 3:
            three_later.set()
            eventually(lambda: not engine.drafters.all[-1]._running[0].has_thread)
            time.sleep(0.05)
        return counting(tokens)

    engine = engine_of(llm := forerun.load(target, draft=late, draft_tokens=20))
    reply = llm.generate([0], **GREEDY)
    assert (reply.token_ids, reply.stats.accepted) == ([*range(1, 31)], 16)


def test_a_late_drafter_that_computes_is_paused(tiny):
    calls = []

    def spinning(tokens):
        calls.append(started := time.thread_time())
        while time.thread_time() < started + 0.4:
            pass

    llm = tiny.with_draft(spinning, draft_tokens=2)
    llm.generate([1], **GREEDY)
    (call,) = engine_of(llm).drafters.all[-1]._running
    eventually(lambda: call.ended_at)
    call.started_at = call.ended_at - call.cpu_s  # whatever else the machine was doing
    llm.generate([2], **GREEDY)
    assert len(calls) == 1


@pytest.mark.drafter_fallback
def test_a_draft_that_decides_the_text_is_waited_for_but_not_for_ever(monkeypatch, caplog):
    def slow(tokens):
        time.sleep(0.3)
        return next_four(tokens)

    options = {"accept": "rejection", "temperature": 0, "max_tokens": 11}
    llm = forerun.load(counting, draft=slow)
    assert llm.generate([0], **options).stats.accepted == 8
    monkeypatch.setattr(function_drafter, "_LONGEST_WAIT_S", 0.01)
    assert llm.generate([0], **options).stats.accepted == 0
    assert "gave no draft within" in caplog.text


@both_forms
def test_drafts_are_shown_before_a_text_target_returns_and_then_judged(is_async):
    shown = threading.Event()

    def target(tokens):
        assert shown.wait(60)
        return {"Say": " one two"}.get(tokens.text, "")

    def draft(tokens):
        text = {"Say": " one ten!"}.get(tokens.text)
        return asyncio.sleep(0.05, text) if is_async else text

    events = []
    for event in forerun.load(target, "bytes", draft=draft).stream("Say", drafts=True):
        events.append(event)
        shown.set()
    first, *tokens = events
    assert (first.draft, first.text) == (True, " one ten!")
    assert "".join(event.text for event in tokens if event.accepted) == " one t"
    assert [(event.text, event.rejected) for event in tokens if event.rejected] == [("w", "e")]
    stats = tokens[-1].reply.stats
    assert (tokens[-1].reply.text, stats.drafted, stats.accepted, stats.rejected) == (
        " one two",
        9,
        6,
        3,
    )
    assert (stats.passes, stats.estimated_speedup) == (stats.tokens, 1)


def test_a_text_target_asks_for_no_draft_that_nobody_sees():
    calls = []
    llm = forerun.load(lambda tokens: time.sleep(0.03) or "a", "bytes", draft=calls.append)
    assert (llm.generate("x", max_tokens=4).text, calls) == ("aaaa", [])


def test_a_model_drafts_early_for_a_text_target(smol):
    plain, shown = eager(smol), threading.Semaphore(0)
    prompt, options = "Once upon a time", {"temperature": 0, "max_tokens": 12}
    expected = plain.generate(prompt, raw=True, **options).text

    def target(tokens):
        shown.acquire(timeout=1)
        return plain.generate(list(tokens), temperature=0, max_tokens=1).text

    llm = load_target(target, tokenizer=smol.name).with_draft(smol.name, "stored")
    for event in llm.stream(prompt, raw=True, drafts=True, **options):
        shown.release(20 * event.draft or 1)
    assert (event.reply.text, event.reply.stats.rejected) == (expected, 0)
    assert event.reply.stats.accepted >= 3
