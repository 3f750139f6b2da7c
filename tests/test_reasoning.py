import json
import math

import numpy as np
import pytest
import torch
from support import DISTILGPT2, GPT2, eager
from transformers import AutoModelForCausalLM

import forerun
from forerun.loading import load_target
from forerun.reasoning.answers import Finder

QUESTION = "Q: I have 3 apples and buy 2 more. How many apples do I have?\nA:"
OPTIONS = "Which is a fruit?\nA) Oak\nB) Pear"


@pytest.fixture(scope="module")
def reference():
    return AutoModelForCausalLM.from_pretrained(GPT2, attn_implementation="eager").requires_grad_(
        False
    )


def reference_margins(reference, prompt, reply):
    logits = reference(torch.tensor([prompt + reply[:-1]])).logits[0, -len(reply) :]
    first, second = logits.softmax(-1).topk(2).values.T
    return (first - second).numpy()


@pytest.mark.parametrize("draft", ["none", "auto", DISTILGPT2])
def test_each_branch_is_a_greedy_run_from_its_first_token(gpt2, draft):
    llm, plain = gpt2.with_draft(draft, draft_tokens=3), eager(gpt2)
    events = [[] for _ in range(4)]
    result = llm.reason(
        QUESTION, branches=4, max_tokens=16, progress=lambda n, e: events[n].append(e)
    )
    assert len({branch.token_ids[0] for branch in result.branches}) == 4
    for branch, own in zip(result.branches, events, strict=True):
        start = plain.encode(QUESTION) + branch.token_ids[:1]
        alone = plain.generate(start, temperature=0, max_tokens=15, logprobs=2)
        assert [event.logprob for event in own[1:]] == alone.logprobs
        assert own[-1].reply.stats.cached_tokens == len(start) - 2
    assert any(event.accepted for own in events for event in own) == (draft != "none")
    greedy = plain.generate(QUESTION, temperature=0, max_tokens=16)
    assert llm.reason(QUESTION, branches=1, max_tokens=16).reply.token_ids == greedy.token_ids
    assert len(llm.reason(QUESTION, top_p=0, max_tokens=2).branches) == 1


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_figures_match_transformers(reference, backend):
    llm = load_target(GPT2, backend=backend).with_draft("lookup")
    prompt, result = llm.encode(QUESTION), llm.reason(QUESTION, branches=4, max_tokens=12)
    answered = [branch for branch in result.branches if branch.answer]
    assert answered
    for branch in answered:
        last = max(n for n, t in enumerate(branch.token_ids) if llm.decode([t]).strip().isdigit())
        expected = reference_margins(reference, prompt, branch.token_ids)[last]
        assert branch.confidence == pytest.approx(expected, abs=1e-4)

    result = llm.reason(QUESTION, select="entropy", max_tokens=12)
    assert len(result.branches) == 3
    for branch in result.branches:
        ids = torch.tensor([prompt + branch.token_ids[:1]])
        weights = reference(ids, output_attentions=True).attentions[-1][0, :, -1]
        entropies = -(weights * weights.log2()).sum(-1)
        expected = [
            entropies.mean(),
            entropies.var(),
            0.8 * entropies.mean() + 0.2 * entropies.var(),
        ]
        np.testing.assert_allclose(
            [branch.entropy, branch.varentropy, branch.weighted], expected, atol=1e-3
        )
    winner = result.branches[result.winner]
    assert winner.weighted == min(branch.weighted for branch in result.branches)
    confidence = reference_margins(reference, prompt, winner.token_ids).mean()
    assert result.score == pytest.approx((confidence**winner.weighted) ** 0.33, abs=1e-3)


@pytest.mark.parametrize(
    ("text", "spelled", "value"),
    [
        ("So 2 cost 1,000", "1,000", "1000"),
        ("It is $18.00.", "18.00", "18"),
        ("It fell to -3.", "-3", "-3"),
        ("That is 5-3", "3", "3"),
        ("A loss of -$4.50", "-$4.50", "-4.5"),
        ("He ate 3/4 of it.", "3/4", "0.75"),
        ("He ate 2/6", "2/6", "1/3"),
        ("Primes are 2,3,5", "5", "5"),
        ("First 12, and then she", "12", "12"),
        ("So \\boxed{\\frac{3}{4}}, in 2 steps", "\\frac{3}{4}", "0.75"),
        ("Take 7, so \\boxed{", "7", "7"),
        ("<think>It is 9.</think> It is 8.", "8", "8"),
    ],
)
def test_answers(text, spelled, value):
    answer, nothing = Finder("auto", None, QUESTION).find_all([text, "I do not know."])
    assert (text[answer.start : answer.end], answer.value, nothing) == (spelled, value, None)


def test_other_kinds_of_answer():
    def values(kind, texts, pattern=None, question=QUESTION):
        return [found and found.value for found in Finder(kind, pattern, question).find_all(texts)]

    choices = ["B", "The answer is B.", "I think (B), not 2.", "B) Pear", "A pear"]
    assert values("auto", choices, question=OPTIONS) == ["B"] * 4 + [None]
    assert values("auto", ["Paris.", " paris", ""]) == ["paris", "paris", None]
    assert values("number", ["Paris."]) == [None]
    assert values("auto", ["so: yes. so: no", "3"], r"so: (\w+)") == ["no", None]


def scripted(paths, opening=""):
    """A byte model that starts each path with its share, and is as sure as given of the rest."""

    def target(tokens):
        if opening.startswith(said := tokens.text.removeprefix("Q")) and said != opening:
            return {ord(opening[len(said)]): 1.0}
        if not (said := said.removeprefix(opening)):
            return {ord(path[0]) if path else 256: share for path, share, _ in paths}
        path, _, sure = next(entry for entry in paths if entry[0].startswith(said))
        return {ord(path[len(said)]) if said != path else 256: sure, 0: 1 - sure}

    return forerun.load(target, "bytes")


def test_equal_answers_pool_and_an_empty_branch_does_no_harm():
    llm = scripted([("", 0.4, 1), ("a 7", 0.3, 0.95), ("b 5", 0.2, 0.8), ("c 5.0", 0.1, 0.85)])
    pooled, single = llm.reason("Q"), llm.reason("Q", pool=False)
    assert [branch.answer for branch in pooled.branches] == [None, "7", "5", "5"]
    assert (pooled.text, pooled.answer, pooled.score) == ("c 5.0", "5", pytest.approx(1.3))
    assert (single.text, single.score) == ("a 7", pytest.approx(0.9))
    assert len(llm.reason("Q", top_p=0.75).branches) == 3  # the token that crosses the cut stays
    assert llm.reason("Q", branches=1).answer is None


def test_a_thinking_model_branches_after_its_opening():
    llm = scripted([("a 7", 0.6, 0.7), ("b 5", 0.4, 0.9)], opening="<think>\n")
    result = llm.reason("Q")
    assert [branch.text for branch in result.branches] == ["<think>\na 7", "<think>\nb 5"]
    assert [branch.first_token for branch in result.branches] == ["a", "b"]


def test_the_command(run, refused):
    options = "reason", QUESTION, "--model", GPT2, "--branches=3", "--max-tokens=10"
    result = json.loads(run(*options, "--json")[1])
    assert {
        "text",
        "token_ids",
        "finish_reason",
        "seed",
        "stats",
        "answer",
        "score",
    } < result.keys()
    assert result["text"] == result["branches"][result["winner"]]["text"]
    assert math.isfinite(result["score"])
    _, out, _ = run(*options)
    assert out.count("*") == 1
    assert out.endswith(result["text"].rstrip("\n") + "\n")
    assert "Varentropy" in run(*options, "--select=entropy")[1]
    assert "branches must" in refused(*options, "--branches=0")
    assert "regular expression" in refused(*options, "--answer-pattern=(")


def test_the_prompts_pages_are_held_once(gpt2):
    pages, held = gpt2.model.pages.holders, []
    before = len(pages)
    llm = gpt2.with_draft("none")
    llm.reason(" word" * 330, max_tokens=6, progress=lambda *_: held.append(len(pages) - before))
    assert 6 <= max(held) <= 6 + 8  # each branch copies only the page that it writes to
