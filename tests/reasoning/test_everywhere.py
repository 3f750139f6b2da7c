"""Reasoning gives the same results in the library, in a batch and over HTTP."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from serving import serving
from support import SMOL, eager, engine_of, with_tokenizer

import forerun
from forerun.api.loading import load_target
from forerun.reasoning.answers import is_correct

QUESTIONS = [f"What is {n} + {n * n % 7}? Reply with the number." for n in range(20)]
OPTIONS = {"branches": 3, "max_tokens": 14}
VERDICT = ("answer", "score", "winner", "branches")


def verdict(result):
    result = result if isinstance(result, dict) else result.to_dict()
    return {name: result[name] for name in VERDICT}


@pytest.fixture(scope="module")
def one_at_a_time(smol):
    llm = smol.with_draft("none")
    return [llm.reason(question, **OPTIONS) for question in QUESTIONS]


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    return load_target(with_tokenizer(tmp_path_factory.mktemp("wordy")))


@pytest.fixture
def batch(run, tmp_path):
    def run_batch(records, *options, model=SMOL, name="in.jsonl"):
        text = records if isinstance(records, str) else "\n".join(map(json.dumps, records))
        (tmp_path / name).write_text(text)
        files = tmp_path / name, "-o", tmp_path / "out"
        status, _, err = run("batch", *files, "--model", model, *options)
        return status, [*map(json.loads, (tmp_path / "out").read_text().splitlines())], err

    return run_batch


def test_twenty_questions_in_the_library(smol, one_at_a_time):
    async def together():
        return await asyncio.gather(*(llm.areason(each, **OPTIONS) for each in QUESTIONS[:6]))

    llm, expected = smol.with_draft("lookup"), list(map(verdict, one_at_a_time))
    assert list(map(verdict, llm.reason_many(QUESTIONS, **OPTIONS))) == expected
    assert list(map(verdict, asyncio.run(together()))) == expected[:6]
    assert len({each["answer"] for each in expected}) > 5


def test_twenty_questions_over_http(smol, one_at_a_time):
    with serving(smol.with_draft("lookup")) as served:
        for question, expected in zip(QUESTIONS, one_at_a_time, strict=True):
            found = served.chat(question, max_tokens=14, extra_body={"branches": 3})
            (choice,), tokens = found.choices, sum(len(b.token_ids) for b in expected.branches)
            assert (choice.message.content, choice.logprobs) == (expected.text, None)
            assert verdict(choice.forerun) == verdict(expected)
            assert found.usage.completion_tokens == tokens
            unseen = found.usage.completion_tokens_details.reasoning_tokens
            assert unseen == tokens - len(expected.reply.token_ids)
        chunks = list(served.chat(question, stream=True, extra_body=OPTIONS))
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
        assert verdict(chunks[-1].choices[0].forerun) == verdict(expected)


def test_twenty_questions_in_a_batch_that_resumes_and_scores(batch, smol, one_at_a_time, tmp_path):
    truths = [n + n * n % 7 for n in range(20)]
    records = [
        {"question": question, "answer": f"Add 2 numbers.\n#### {truth}"}
        for question, truth in zip(QUESTIONS, truths, strict=True)
    ]
    batch(records, "--branches=3", "--max-tokens=14")
    (tmp_path / "out").write_text("".join((tmp_path / "out").read_text().splitlines(True)[:15]))
    status, results, err = batch(records, "--branches=3", "--max-tokens=14")
    assert (status, "has 15 of the 20" in err) == (0, True)
    assert list(map(verdict, results)) == list(map(verdict, one_at_a_time))
    assert [result["input_answer"] for result in results] == [r["answer"] for r in records]
    greedy = eager(smol).reason_many(QUESTIONS, branches=1, max_tokens=14)
    assert [result["greedy_answer"] for result in results] == [each.answer for each in greedy]
    right = [
        sum(each.answer == str(truth) for each, truth in zip(own, truths, strict=True))
        for own in (one_at_a_time, greedy)
    ]
    shares = [f"{count / 20:.1%} ({count})" for count in right]
    assert f"20 lines: {shares[0]} by reasoning, {shares[1]} by greedy" in " ".join(err.split())
    assert 0 < right[0] < 20
    assert "other options" in batch(records, "--branches=2", "--max-tokens=14")[2]


def test_the_greedy_answer_is_known_when_entropy_chooses_another_branch(batch, smol):
    table = "Prompt;Gold\n" + "".join(f"{question};1\n" for question in QUESTIONS[:6])
    options = "--select=entropy", "--top-p=1", "--max-tokens=14", "--expected=gold"
    _, results, _ = batch(table, *options, name="in.csv")
    llm = eager(smol)
    alone = llm.reason_many(QUESTIONS[:6], select="entropy", top_p=1, max_tokens=14)
    assert list(map(verdict, results)) == list(map(verdict, alone))
    greedy = llm.reason_many(QUESTIONS[:6], branches=1, max_tokens=14)
    assert [result["greedy_answer"] for result in results] == [each.answer for each in greedy]
    assert any(result["winner"] for result in results)


def test_each_line_chooses_whether_and_how_to_reason(batch, wordy):
    data = {"reason": "why", "pool": "train", "answer": "7"}
    records = [
        {"prompt": "hello", **data},
        {"prompt": "hello", "reason": True},
        {"prompt": "hello", "branches": 2, "pool": False, "answer": "whole"},
        {"prompt": "hello", "select": "entropy", "top_p": 0},
        {"prompt": "hello", "branches": 2, "temperature": 1, "answer": "7"},
        {"prompt": "hello", "branches": "many"},
    ]
    status, results, err = batch(records, "--max-tokens=5", "--temperature=2", model=wordy.name)
    assert (status, "accuracy on" in err) == (1, False)
    assert [len(result.get("branches", ())) for result in results] == [0, 8, 2, 1, 0, 0]
    assert {key: results[0][key] for key in data} == data
    own = eager(wordy).reason("hello", branches=2, pool=False, answer="whole", max_tokens=5)
    assert verdict(results[2]) == verdict(own)
    assert results[4]["error"].startswith("temperature does not apply")
    assert ("answer" in results[4], results[4]["input_answer"]) == (False, "7")
    assert results[5]["error"].startswith("branches must be")


def test_mistakes_on_the_command_line_wait_for_no_model(refused, tmp_path):
    (tmp_path / "in").write_text('{"prompt": "hello", "answer": 1}')
    command = "batch", tmp_path / "in", "--model", tmp_path / "absent"
    assert "temperature does not apply" in refused(*command, "--reason", "--temperature=1")
    assert "--no-reason" in refused(*command, "--expected=answer", "--no-reason")
    assert "answer under 'gold'" in refused(*command, "--expected=gold")


def test_a_question_beside_unknown_keys_is_not_taken_for_the_whole_prompt(wordy):
    with pytest.raises(forerun.ForerunError, match="'choices' may be a part of the question"):
        eager(wordy).reason_many([{"question": "Which?", "choices": ["a", "b"]}])


def test_a_spreadsheet_of_questions_and_answers(batch, wordy):
    table = "\ufeffQuestion,Answer,Pool,idx\r\nhello,5,1.50,0\r\nworld,,FALSE,1\r\n"
    options = "--branches=2", "--max-tokens=3"
    status, (first, second), err = batch(table, *options, model=wordy.name, name="in.csv")
    assert (status, "accuracy on 1 lines" in err) == (0, True)
    assert (first["Pool"], first["Answer"], "correct" in second) == ("1.50", "5", False)
    assert verdict(second) == verdict(
        eager(wordy).reason("world", branches=2, max_tokens=3, pool=False)
    )


def test_arrays_and_options_in_the_wrong_place(wordy):
    llm, array = eager(wordy), np.array([1, 2])
    assert llm.reason_many([{"question": "hello", "Answer": 1, "answer": array}], max_tokens=2)
    for name in ("stop_token_ids", "logit_bias"):
        with pytest.raises(forerun.ForerunError, match=f"{name} must be"):
            llm.reason("hello", **{name: array})
    with pytest.raises(forerun.ForerunError, match="call reason_many"):
        llm.generate_many(["hello"], branches=2)


def test_a_slow_pattern_holds_up_no_other_request(wordy, monkeypatch):
    llm, began, go_on = eager(wordy), threading.Event(), threading.Event()

    def matches(pattern, text):
        began.set()
        return [] if go_on.wait(30) else 1 / 0

    monkeypatch.setattr("forerun.common.patterns.Pattern.matches", matches)
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(llm.reason, "hello", answer_pattern=".", max_tokens=2)
        assert began.wait(60)
        llm.generate("hello", max_tokens=2)
        go_on.set()
        assert slow.result().answer is None


def test_branches_of_different_questions_share_passes(wordy):
    llm, sizes = eager(wordy), []
    engine_of(llm).planner.costs.record = lambda rows, seconds, prefill: sizes.append(
        0 if prefill else rows
    )
    llm.reason_many([f"hello {n}" for n in range(12)], max_tokens=20)
    assert max(sizes) > 48


def test_cancelling_stops_every_branch(wordy):
    async def main():
        begun = asyncio.Event()
        task = asyncio.create_task(llm.areason("hello", progress=lambda *_: begun.set()))
        await begun.wait()
        task.cancel()
        await asyncio.wait([task])

    llm, passes = eager(wordy), []
    engine_of(llm).planner.costs.record = lambda *sizes, **kind: passes.append(time.sleep(0.01))
    asyncio.run(main())
    assert (engine_of(llm).requests, len(passes) < 200) == ([], True)


def test_a_branch_that_fails_fails_its_question_alone():
    def target(tokens):
        if tokens.text == "bad2":
            raise forerun.ForerunError("no")
        return {ord("1"): 0.6, ord("2"): 0.4}

    async def main():
        each = (llm.areason(prompt, max_tokens=50) for prompt in ("bad", "good"))
        return await asyncio.gather(*each, return_exceptions=True)

    llm = forerun.load(target, "bytes")
    assert list(map(type, asyncio.run(main()))) == [forerun.ForerunError, forerun.Reasoning]
    assert not engine_of(llm).requests


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": 0.7}, "temperature"),
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"branches": 65}, "branches"),
        ({"answer": "poem"}, "answer"),
        ({"answer_pattern": "("}, "answer_pattern"),
        ({"answer_pattern": "(a{9999}){9999}"}, "answer_pattern"),
        ({"answer_pattern": "(?x)a{1#,\n0000000}"}, "answer_pattern"),
        ({"answer_pattern": r"(?:(.)|(.)|(.))*\2\3(?<=\0)", "max_tokens": 60}, "answer_pattern"),
    ],
)
def test_the_server_names_the_field_that_it_refuses(wordy, fields, param, monkeypatch):
    monkeypatch.setattr("forerun.common.patterns.MAX_SECONDS", 0.05)
    with serving(eager(wordy)) as served:
        with pytest.raises(openai.BadRequestError) as refusal:
            served.chat("hello", extra_body={"reason": True, **fields})
        assert refusal.value.param == param
        assert served.chat("hello", temperature=0, max_tokens=2, extra_body={"reason": True})


@pytest.mark.parametrize(
    ("answer", "expected", "correct"),
    [
        ("1200", "So 3 * 400.\n#### 1,200", True),
        ("18", 18.0, True),
        ("0.00001", 1e-05, True),
        ("0.75", r"It is \boxed{\frac{3}{4}}.", True),
        ("5", "$5", True),
        ("B", "(b)", True),
        ("A", "A. rock", True),
        ("B", "A. rock", False),
        ("yes", True, True),
        ("yes", False, False),
        ("paris", ["Lyon", "Paris."], True),
        ("18", "180", False),
        ("5", "5 + 3", False),
        (None, "None", False),
    ],
)
def test_answers_are_compared_by_value(answer, expected, correct):
    assert is_correct(answer, expected) == correct
