import pytest
from support import (
    DISTILGPT2,
    SMOL,
    eager,
    run_together,
    save_tiny,
    simulated_speedup,
    slow,
    with_tokenizer,
)

from forerun.api.loading import load_target
from forerun.drafters.retokenizing import RetokenizingDrafter

PROMPTS = {
    "English": "The cat sat on the mat. The dog sat on the log. The cat sat on",
    "Japanese": "猫が好きです。" * 5,
    "emoji": "Привет 🦊🎉 мир! " * 5,
}


@pytest.fixture(scope="module", params=["native", slow("torch")])
def llm(request):
    target = load_target(SMOL, "f32", backend=request.param)
    return target.with_draft(DISTILGPT2, "f32", draft_tokens=4)


@pytest.mark.parametrize(("language", "temperature"), [*((p, 0) for p in PROMPTS), ("emoji", 0.5)])
def test_the_text_is_unchanged_and_draft_tokens_survive_the_round_trip(
    llm, language, temperature, caplog
):
    options = {"raw": True, "temperature": temperature, "seed": 1, "max_tokens": 24}
    events = list(llm.stream(PROMPTS[language], **options))
    plain = llm.generate(PROMPTS[language], max_draft_tokens=0, **options)
    assert "through text" in llm.description
    assert events[-1].reply.token_ids == plain.token_ids
    assert events[-1].reply.stats.accepted >= (1 if temperature else 6)
    if language != "English" and temperature == 0:  # it repeats itself, so the draft can know
        assert any(event.accepted and not event.text.isascii() for event in events)
    assert not caplog.records


def test_under_the_planner_past_the_drafts_window(smol, caplog):
    llm, options = smol.with_draft(DISTILGPT2), {"raw": True, "temperature": 0, "max_tokens": 40}
    prompt = "The cat sat on the mat. " * 160
    reply = llm.generate(prompt, **options)
    assert reply.token_ids == llm.generate(prompt, max_draft_tokens=0, **options).token_ids
    assert not caplog.records


@pytest.fixture(scope="module")
def granite():
    """Its tokenizer has one token for ".\\n\\n" and for "198", where SmolLM2's has three."""
    return load_target("ibm-granite/granite-4.0-350m", "int8")


@pytest.fixture(scope="module")
def drafted(granite, smol):
    return eager(
        granite, RetokenizingDrafter(smol.model, smol.tokenizer, granite.tokenizer), rows=8
    )


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("The war ended in 1984 with photosynthesis.\n\n", {"198", ".\n\n"}),
        ("if x:\n        return y\n", {"       "}),  # SmolLM2 has these with the line break
    ],
)
def test_no_token_is_lost_where_the_vocabularies_cut_differently(drafted, text, tokens):
    options = {"raw": True, "temperature": 0, "max_tokens": 30, "trace": True}
    reply = drafted.generate(text * 5, **options)
    assert reply.text.startswith(text * 2)
    accepted = {drafted.decode([token]) for step in reply.trace for token in step.kept[:-1]}
    assert tokens <= accepted
    assert reply.stats.tokens / reply.stats.passes > 4


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_batch_of_chats_gets_trees_and_the_same_text(drafted, temperature):
    prompts = ["Name three rivers.", "Write a haiku about 猫."]
    options = {"temperature": temperature, "seed": 3, "max_tokens": 16}
    plain = [drafted.generate(p, max_draft_tokens=0, **options).token_ids for p in prompts]
    replies = run_together(drafted, prompts, **options)
    assert [reply.token_ids for reply in replies] == plain
    assert all(reply.stats.accepted for reply in replies)
    trace = drafted.generate(prompts[0], trace=True, **options).trace
    assert any(len({*step.parents}) < len(step.parents) for step in trace)


def test_a_draft_does_not_depend_on_how_the_text_was_read(granite, smol):
    """Under `rejection` the text depends on the drafts, so a preemption must not change them."""

    def drafts(forgets):
        drafter = RetokenizingDrafter(smol.model, smol.tokenizer, granite.tokenizer)
        if forgets:
            drafter.observe = lambda context, outcome: drafter.release(context)
        options = {"accept": "rejection", "temperature": 1, "seed": 5, "max_tokens": 20}
        return eager(granite, drafter).generate("Count from 1990 on.", trace=True, **options).trace

    assert any(len(step.kept) > 1 for step in drafts(False))
    assert drafts(True) == drafts(False)


def test_the_planner_leaves_a_useless_one_alone(tmp_path):
    target = load_target(with_tokenizer(tmp_path / "target"))
    draft = load_target(save_tiny(tmp_path / "draft", seed=1, vocab_size=257), tokenizer="bytes")
    drafter = RetokenizingDrafter(draft.model, draft.tokenizer, target.tokenizer)
    options = {"max_tokens": 200, "temperature": 0, "repetition_penalty": 2}
    prompts = [[5 + n] for n in range(6)]
    assert simulated_speedup(target, drafter, {draft.model: 0.3}, prompts, **options) > 0.95
