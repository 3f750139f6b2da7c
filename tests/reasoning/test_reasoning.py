import json
import math

import numpy as np
import pytest
import torch
from support import DISTILGPT2, GPT2, eager
from transformers import AutoModelForCausalLM

import forerun
from forerun.api.loading import load_target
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
        pieces = [llm.decode([token]).strip() for token in branch.token_ids]
        last = pieces.index(branch.answer)  # it goes on to another question, with other numbers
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
    pages, held = gpt2.model.pools[0].holders, []
    before = len(pages)
    llm = gpt2.with_draft("none")
    llm.reason(" word" * 330, max_tokens=6, progress=lambda *_: held.append(len(pages) - before))
    assert 6 <= max(held) <= 6 + 8  # each branch copies only the page that it writes to


def answer_to(question, text, cut=False, kind="auto", continues=False):
    found = Finder(kind, None, question, continues).find_all([text, r"\boxed{0}"], [cut, False])[0]
    return found and found.value


@pytest.mark.parametrize(
    ("value", "spellings"),
    [
        (
            "0.75",
            [r"\frac{3}{4}", r"$\dfrac34$", "¾", "3/4", "3 / 4", "0.75", ".75", "0,75", "75e-2"],
        ),
        ("1.5", ["1 1/2", "1½", r"1\frac{1}{2}", "1 and 1/2", "3/2"]),
        ("-0.5", [r"-\frac{1}{2}", r"\frac{-1}{2}", "\u22120.5", "-1/2"]),
        ("12", ["12 m^2", "12 m²", "12 cm^{3}", "12 m s^-1", "12 kg of CO2", "12%", "12th"]),
        ("0.0015", ["1.5e-3", "1.5E-03", r"1.5 \times 10^{-3}", "1.5 x 10^-3", "1.5\u00d710⁻³"]),
        ("3:45", ["3:45", "03:45", "3:45 pm", "3 hours 45 minutes"]),
        ("1200.5", ["€1.200,50", "$1,200.50", "1 200,50 €", "1'200.50", r"\$1{,}200.5"]),
        ("4250", ["4{,}250", "4,250", r"4\,250", r"4,\!250", "4\u202f250", "4.25 thousand"]),
        ("1200000", ["1.200.000", "1 200 000", "12,00,000", "1.2 million"]),
        ("1024", ["2^10", "2^{10}"]),
        (
            "26",
            [r"\boxed{\text{26}}", r"\boxed{26 \text{ cm}^2}", r"\boxed{x = 26}", r"\boxed{\$26}"],
        ),
        ("2√3", [r"2\sqrt{3}", r"\boxed{2\sqrt{3}}", "2√3"]),
        ("1/√2", [r"\frac{1}{\sqrt{2}}"]),
        ("3π/4", [r"\frac{3}{4}\pi", r"\frac{3\pi}{4}", "3π/4"]),
        ("2x", [r"\boxed{2x}"]),
        ("2024-05-01", ["2024-05-01"]),
    ],
)
def test_whole_quantities_pool(value, spellings):
    found = {text: answer_to(QUESTION, f"From 7 we get {text}.") for text in spellings}
    assert found == dict.fromkeys(spellings, value)


@pytest.mark.parametrize(
    ("question", "text", "value"),
    [
        (OPTIONS, "The answer is (B). Option (A) is wrong.", "B"),
        (OPTIONS, "Answer: **B**\nAs for (A), it is a tree.", "B"),
        (OPTIONS, "(B) is correct, unlike (A).", "B"),
        (OPTIONS, "B) Pear. The other, (A), is a tree.", "B"),
        (OPTIONS, "I would take (B), and (A) is incorrect.", "B"),
        (OPTIONS, r"So \boxed{\text{(B)}}", "B"),
        (OPTIONS, "The answer is A. No, wait: the answer is B.", "B"),
        (OPTIONS, "I choose B, because (A) is a tree.", "B"),
        (QUESTION, "Answer: 3 apples were mine. I got 2. So 5 are.", "5"),
        (QUESTION, "The answer is 3 apples + 2 apples = 5 apples in 1 bag.", "5"),
        (QUESTION, "My first answer was 8, but really it's 5.", "5"),
        (QUESTION, "The answer is 5. 5 - 2 = 3, so it's right.", "5"),
        (QUESTION, "Answer: 5 apples\nThat took 2 steps.", "5"),
        ("What is 17 squared?", "17 x 17 = 289", "289"),
        ("Tom has 5 apples and eats 2. What remains?", "So 3 remain.", "3"),
        ("Tom has 5 apples and eats 2. Can you tell me the rest?", "So 3 remain.", "3"),
        ("小明有5个苹果,吃了2个,还剩几个?", "还剩3个。", "3"),
        ("Plan A: $5. Plan B: $7. How much more is the second?", "B is $2 more.", "2"),
        ("Which country has the largest area?", "Canada, of 13 parts", "canada, of 13 parts"),
        ("What does 'ubiquitous' mean?", "All over, since 1830", "all over, since 1830"),
        ("What is the root cause of WWI?", "Pacts, by 1914", "pacts, by 1914"),
        (QUESTION, "The answer is 5. It took 2 steps.", "5"),
        (QUESTION, "**Final answer:** $5 for the 2 of them", "5"),
        (QUESTION, "The answer is 3 + 2 = 5 apples in 1 bag.", "5"),
        (QUESTION, "Here is how to find the answer:\n1. Add 3 and 2 to get 5", "5"),
        (QUESTION, "The answer is the sum of 3 and 2, which is 5.", "5"),
        ("Who was the first man on the Moon?", "Armstrong, in 1969.", "armstrong, in 1969"),
        ("Which team won the 1998 World Cup?", "France, by 3-0", "france, by 3-0"),
        ("What is the capital of France?", "Paris, since 987", "paris, since 987"),
        ("In what year did people land on the Moon?", "That was in 1969.", "1969"),
        ("How many legs has a spider?", "It has 8.", "8"),
        ("Ana tiene 3 gatos y 2 perros. ¿Cuántos animales tiene?", "Tiene 5.", "5"),
    ],
)
def test_the_answer_that_is_meant(question, text, value):
    assert answer_to(question, text) == value


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("20 less 8", None),
        ("The answer is 1", None),
        ("The answer is 20 - ", None),
        ("The answer is 20 - 8 which is", None),
        ("Answer: 20 people were on the bus. 8 got", None),
        ("<think>The answer is 8, or", None),
        ("The answer is 12, since 20", "12"),
        (r"So \boxed{12}", "12"),
    ],
)
def test_a_reply_that_was_cut_has_only_an_answer_that_it_stated(text, value):
    assert answer_to(QUESTION, text, cut=True) == value


@pytest.mark.parametrize(
    ("question", "text"),
    [
        ("Q: What is 2 + 2?\nA:", " 4\n\nQ: What is 3 + 4?\nA: 7"),
        ("Q: What is 2 + 2?\nA:", " 4. Q: And 3 + 4? A: The answer is 7."),
        ("What is 2 + 2?", " 4\nWhat is 3 + 4? 7"),
        ("What is 2 + 2?", "\nIt is 4.\n\nAnn has 3 cats and gets 4. How many of the 2 kinds? 7"),
        ("What is 2 + 2?", " 4\n\nCompute 3 + 4.\n7"),
        ("What is 2 + 2?", " 4.\nBob has 3 cats and 4 dogs. How many pets?\n7"),
        ("Frage: 2 + 2\nAntwort:", " 4\nFrage: 3 + 4\nAntwort: 7"),
        ("What is 2 + 2?", "\nWhat is 2 + 2?\nWe take 2, and get 4"),
    ],
)
def test_a_base_models_next_question_is_not_read(question, text):
    assert answer_to(question, text, continues=True) == "4"


def test_branches_that_are_cut_off_cast_no_vote():
    llm = scripted([("a 20 - 8 is, as", 0.4, 1), ("b take 8 off it", 0.35, 1), ("c 12", 0.25, 0.8)])
    result = llm.reason("Q", max_tokens=10)
    assert (result.answer, result.text) == ("12", "c 12")
    assert [branch.finish_reason for branch in result.branches] == ["length", "length", "stop"]
    assert llm.reason("Q", max_tokens=2).answer is None


def test_a_files_name_is_no_question(refused, tmp_path):
    (tmp_path / "problems.jsonl").write_text("{}")
    assert "forerun reason - <" in refused("reason", tmp_path / "problems.jsonl")
    assert "forerun batch" in refused("generate", tmp_path / "problems.jsonl")
