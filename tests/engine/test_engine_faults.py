"""One failure, interruption or fork must not take the engine's other work with it."""

import contextlib
import os
import signal
import threading
from dataclasses import replace

import pytest
from support import Oracle, eager, engine_of, eventually, held_pages, random_ids, state_of

import forerun
from forerun.api.llm import service_of
from forerun.api.loading import load_target
from forerun.drafters.function import FunctionDrafter
from forerun.drafters.prediction import PredictionDrafter

pytestmark = pytest.mark.timeout(60)
OPTIONS = {"seed": 1, "max_tokens": 12}


def results_of(llm, prompts, **options):
    """Each prompt's token ids or error, when all arrive at once."""
    service, ended = service_of(llm), {}

    def request_state(index, prompt):
        def listen(event):
            if isinstance(event, Exception) or event.reply:
                ended[index] = event if isinstance(event, Exception) else event.reply

        return state_of(llm, service.request(prompt, OPTIONS | options), listen)

    service.worker.submit(*(request_state(*entry) for entry in enumerate(prompts)))
    eventually(lambda: len(ended) == len(prompts))
    return [ended[index] for index in range(len(prompts))]


def test_ctrl_c_while_the_thread_starts_leaves_one_thread(tiny, monkeypatch):
    llm, start, threads = eager(tiny), threading.Thread.start, set()
    step, go_on = engine_of(llm).step, threading.Event()

    def held_step():
        threads.add(threading.current_thread())
        go_on.wait()
        step()

    def interrupted(thread):
        start(thread)
        raise KeyboardInterrupt

    engine_of(llm).step = held_step
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(threading.Thread, "start", interrupted)
        llm.generate([1])
    threading.Timer(0.3, go_on.set).start()
    assert llm.generate([2], **OPTIONS).token_ids == eager(tiny).generate([2], **OPTIONS).token_ids
    assert len(threads) == 1
    assert not engine_of(llm).requests


@pytest.mark.parametrize("method", ["release", "propose", "observe", "applies_to"])
@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt])
@pytest.mark.drafter_fallback
def test_no_error_of_a_drafters_hangs_a_caller(tiny, method, kind):
    def fail(*arguments):
        raise kind

    drafter = Oracle({(1,): [], (2,): []})
    llm = eager(tiny, drafter)
    setattr(drafter, method, fail)
    with contextlib.suppress(RuntimeError), contextlib.closing(llm.stream([1])) as stream:
        next(stream)
    results_of(llm, [[1], [2]])
    delattr(drafter, method)
    assert llm.generate([2], **OPTIONS).stats.tokens == 12


def failing(target, monkeypatch, error, when):
    forward = target.model.forward

    def faulty(batch, hidden_state_layers):
        if when(batch):
            raise error
        return forward(batch, hidden_state_layers)

    monkeypatch.setattr(target.model, "forward", faulty)


@pytest.mark.parametrize("error", [MemoryError(), ValueError("broken")])
def test_a_failed_pass_fails_only_its_own_requests(tiny, monkeypatch, error):
    expected = [reply.token_ids for reply in results_of(eager(tiny), [[2], [3]])]
    failing(tiny, monkeypatch, error, lambda batch: batch[0].tokens == [1, 1])
    first, *others = results_of(eager(tiny, cache_bytes=1), [[1, 1], [2], [3]])
    assert isinstance(first, forerun.ForerunError if isinstance(error, MemoryError) else ValueError)
    assert [reply.token_ids for reply in others] == expected


def test_when_memory_is_short_fewer_run_and_none_fails(tiny_folder, monkeypatch):
    target, prompts = load_target(tiny_folder), [random_ids(9, seed) for seed in range(8)]
    llm = eager(target)
    expected = [reply.token_ids for reply in results_of(llm, prompts)]
    engine_of(llm).cache.clear()
    failing(
        target,
        monkeypatch,
        MemoryError(),
        lambda batch: len(batch) > 2 and len(batch[0].sequence.tokens) > 12,
    )
    assert [reply.token_ids for reply in results_of(llm, prompts)] == expected
    engine_of(llm).cache.clear()
    assert not held_pages(target.model)


def test_a_fork_during_a_pass(gpt2):
    llm = eager(gpt2)
    expected = llm.generate([1], **OPTIONS).token_ids
    reading = threading.Thread(target=lambda: llm.generate(random_ids(500), max_tokens=1))
    reading.start()
    eventually(lambda: any(req.prefill_passes > 1 for req in service_of(llm).engine.requests))
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        os._exit(llm.generate([1], **OPTIONS).token_ids != expected)
    reading.join()
    assert os.waitpid(child, 0)[1] == 0


def test_the_users_code_may_wait_for_another_threads_fork(tiny):
    def fork():
        os._exit(0) if (child := os.fork()) == 0 else os.waitpid(child, 0)

    def model(tokens):
        forking = threading.Thread(target=fork)
        forking.start()
        forking.join()
        return {65: 1.0}

    assert forerun.load(model, "bytes").generate("a", max_tokens=2).text == "AA"
    drafter = Oracle({})
    drafter.propose = model
    assert eager(tiny, drafter, chain=1).generate([1], max_tokens=3).stats.tokens == 3


@pytest.mark.drafter_fallback
def test_one_requests_drafter_error_leaves_the_others_their_drafts(tiny):
    future = eager(tiny).generate([2], **OPTIONS).token_ids

    def draft_token(tokens):
        assert tokens[0] == 2
        return future[len(tokens) - 1 :]

    llm = eager(tiny, FunctionDrafter(draft_token, None, tiny.caller))
    bad, good = results_of(llm, [[1], [2]])
    assert (bad.stats.drafted, good.stats.accepted > 5) == (0, True)


@pytest.mark.parametrize(("budget", "least"), [(40, 1), (16, 0.75), (12, 0.4)])
def test_conversations_that_take_turns_meet_no_cliff(tiny, budget, least):
    """The budget is in conversations, of which there are 17."""
    llm, prompts = eager(tiny), [[n, *random_ids(447, n)] for n in range(17)]
    engine_of(llm).cache.target.idle_bytes = budget * 448 * (tiny.model.bytes_per_token + 43)
    rounds = [
        [llm.generate(p, max_tokens=1).stats.cached_tokens for p in prompts] for _ in range(3)
    ]
    assert sum(rounds[2]) >= least * 17 * 447


def test_a_predictions_place_survives_preemption(tiny):
    line = random_ids(90)  # longer than a match can be, so only the place tells the copies apart
    prediction = [*line, 1, 1, 1, *line, 2, 2, 2, *line, 3, 3, 3]

    def counts(preempting):
        service = service_of(llm := eager(tiny, PredictionDrafter(), rows=9))
        request = service.request([5], {"max_tokens": len(prediction)})
        request = replace(request, forced=prediction, prediction=prediction)
        service.engine.submit(req := state_of(llm, request))
        preempted = 0
        while service.engine.requests:
            service.engine.step()
            if preempting and req.sequence and req.stats.tokens > max(160, preempted):
                preempted = req.stats.tokens
                service.engine._preempt(req)
        return req.stats.passes, req.stats.rejected

    assert counts(preempting=True) == counts(preempting=False)
