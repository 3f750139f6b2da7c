import pytest
from support import DISTILGPT2, SMOL, slow

from forerun.api.loading import load_target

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
