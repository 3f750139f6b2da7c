"""What a user sees of a drafter's exception, with and without `strict_drafts`."""

import gc
import json
import threading
import weakref

import pytest
from serving import serving
from support import eager, engine_of, eventually, held_pages, random_ids, state_of

import forerun
from forerun.api.llm import service_of
from forerun.api.loading import load_target

pytestmark = [pytest.mark.drafter_fallback, pytest.mark.timeout(60)]
OPTIONS = {"seed": 1, "max_tokens": 6}
METHODS = ["applies_to", "reusable", "read", "backlog", "catch_up", "propose", "observe", "release"]


class Picky(forerun.Drafter):
    """One method raises for a prompt that starts with 1."""

    reads = (-1,)

    def __init__(self, method):
        self.seen, usual = weakref.WeakSet(), getattr(self, method)

        def picky(first, *others):
            contexts = [draft.context for draft in first] if method == "propose" else [first]
            self.seen.update(contexts)
            if any(context.tokens[0] == 1 for context in contexts):
                raise ValueError("not\x1b[2Jthis")
            return usual(first, *others)

        setattr(self, method, picky)

    def backlog(self, context):
        return 1000

    def propose(self, drafts):
        for draft in drafts:
            draft.add(draft.frontier[0], 5)


def together(llm, prompts):
    """Returns each prompt's last event or error."""
    engine, ended = engine_of(llm), {}
    for i, prompt in enumerate(prompts):
        request = service_of(llm).request(prompt, OPTIONS)
        engine.submit(state_of(llm, request, lambda event, i=i: ended.update({i: event})))
    while engine.requests:
        engine.step()
    return [ended.pop(i) for i in range(len(prompts))]


def dividing(tokens):
    return 1 / 0


async def dividing_later(tokens):
    return 1 / 0


@pytest.mark.parametrize("draft", [Picky("propose"), dividing, dividing_later])
def test_the_traceback_is_shown_once_and_decoding_goes_on(tiny, draft, caplog):
    llm = tiny.with_draft(draft, draft_tokens=2)
    replies = llm.generate_many([[1], [1]], accept="typical", **OPTIONS)
    assert [reply.stats.tokens for reply in replies] == [6, 6]
    (message,) = [each for each in caplog.messages if "accept rule" not in each]
    assert message.count('File "') == message.count(f'File "{__file__}"') == 1
    assert "\x1b" not in message


@pytest.mark.parametrize("method", METHODS)
def test_strict_drafts_fail_only_the_culprit(tiny, tiny_folder, method, caplog):
    target, drafter = load_target(tiny_folder), Picky(method)
    llm = target.with_draft(drafter, draft_tokens=2, strict_drafts=True)
    good, bad, also_bad = together(llm, [[2], [1] * 9, [1, *random_ids(400)]])
    assert isinstance(bad, forerun.ForerunError)
    assert [type(error.__cause__) for error in (bad, also_bad)] == [ValueError] * 2
    assert ["in picky" in message for message in caplog.messages] == [True]
    assert good.reply.stats.drafted
    expected = eager(tiny).generate([2], **OPTIONS).token_ids
    assert good.reply.token_ids == llm.generate([2], trace=True, **OPTIONS).token_ids == expected
    del bad, also_bad
    engine_of(llm).cache.clear()
    gc.collect()
    assert (held_pages(target.model), len(drafter.seen)) == (0, 0)


def test_a_failure_in_the_prefill_ends_it(tiny_folder):
    llm = forerun.load(tiny_folder, draft=Picky("read"), strict_drafts=True)
    engine = engine_of(llm)
    engine.target.model.prefill_rows = 8
    engine.submit(state_of(llm, service_of(llm).request([1] * 50, OPTIONS)))
    engine.step()
    assert not engine.requests


def test_many_prompts_keep_the_drafters_exception_as_the_cause(tiny):
    llm = tiny.with_draft(Picky("read"), draft_tokens=2, strict_drafts=True)
    with pytest.raises(forerun.ForerunError, match="prompt 2") as caught:
        llm.generate_many([[2], [1] * 9], **OPTIONS)
    assert isinstance(caught.value.__cause__, ValueError)


@pytest.mark.parametrize("strict", [False, True])
def test_an_error_that_no_request_causes_alone_is_not_lost(tiny, strict, caplog):
    class Lone(forerun.Drafter):
        def propose(self, drafts):
            (_,) = drafts

    ends = together(tiny.with_draft(Lone(), draft_tokens=2, strict_drafts=strict), [[2], [3]])
    assert [isinstance(end, forerun.ForerunError) for end in ends] == [strict] * 2
    assert ["(_,) = drafts" in message for message in caplog.messages] == [True]


def test_a_late_calls_error_is_not_lost(tiny):
    go = threading.Event()
    llm = tiny.with_draft(lambda tokens: go.wait() / 0, draft_tokens=1, strict_drafts=True)
    engine, events = engine_of(llm), []
    engine.submit(state_of(llm, service_of(llm).request([1], {"max_tokens": 3}), events.append))
    engine.step()
    engine.step()
    go.set()
    eventually(engine.drafters.all[-1]._last.call.done)
    engine.step()  # the last token is never drafted
    assert isinstance(events[-1].__cause__, ZeroDivisionError)


def test_the_server_takes_the_blame_for_a_strict_drafter(tiny):
    with serving(tiny.with_draft(Picky("read"), draft_tokens=2, strict_drafts=True)) as served:
        failed, next_one = (
            served.http.post("/v1/completions", json={"model": "m", "prompt": prompt, **OPTIONS})
            for prompt in ([1], [2])
        )
    assert (failed.status_code, next_one.status_code) == (500, 200)
    assert "Picky failed" in failed.json()["error"]["message"]


def test_the_commands(run, tiny_folder, tmp_path):
    (tmp_path / "choosy.py").write_text("def f(tokens):\n    assert tokens[0] != 1\n")
    (file := tmp_path / "in.jsonl").write_text('{"prompt": [1]}\n{"prompt": [2]}')
    options = "--model", tiny_folder, "--draft", f"{tmp_path}/choosy.py:f", "--accept=typical"
    options += ("--max-tokens=4",)
    for command, expected in [
        (["generate", "--prompt-ids=1"], 0),
        (["generate", "--prompt-ids=1", "--strict-drafts"], 2),
        (["bench", "--prompts", file, "--strict-drafts"], 2),
        (["batch", file, "--strict-drafts"], 1),
    ]:
        status, out, err = run(*command, *options)
        assert (status, err.count("assert tokens[0] != 1")) == (expected, 1)
    assert ["error" in json.loads(line) for line in out.splitlines()] == [True, False]
