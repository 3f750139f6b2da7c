"""Text goes from one tokenizer's tokens into another's."""

from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CHATML, GPT2, SMOL, sentencepiece_tokenizer

from forerun.tokenizer.respelling import Speller
from forerun.tokenizer.tokenizer import Tokenizer
from forerun.tokenizer.turns import PromptTranslator

GRANITE = "ibm-granite/granite-4.0-350m"
NAMES = [SMOL, GRANITE, "sentencepiece", "bytes"]
TEXT = " In 1984 it rained.\n\n**Note:** photosynthesis, 猫が好き 🦊\ndef f(x):\n    return x"


@cache
def tokenizer(name):
    return (
        Tokenizer(sentencepiece_tokenizer(), {}) if name == "sentencepiece" else Tokenizer.of(name)
    )


def respelt(text, source, into):
    reader, writer = Speller(tokenizer(source), False), Speller(tokenizer(into), True)
    ids = ()
    for token in tokenizer(source).encode_bytes(text.encode()):
        ids = writer.extended(ids, reader.bytes_of(token))
    return list(ids)


@pytest.mark.parametrize(("text", "into"), [(TEXT, SMOL), (" hello world\n猫", "sentencepiece")])
def test_a_token_at_a_time_gives_the_tokens_of_the_whole_text(text, into):
    assert respelt(text, GRANITE, into) == tokenizer(into).encode_bytes(text.encode())


@given(st.text("ab .\n1é猫🦊", max_size=20), st.sampled_from(NAMES), st.sampled_from(NAMES))
def test_no_byte_is_lost_or_added(text, source, into):
    ids = respelt(text, source, into)
    assert b"".join(map(tokenizer(into).token_bytes, ids)) == text.encode()


def test_the_same_tokens_are_found_across_ways_of_writing_a_space():
    ours, theirs = tokenizer("sentencepiece"), tokenizer(SMOL)
    same = ours.ids_of(theirs)
    assert same[theirs.token_id("Ġhello")] == ours.token_id("▁hello")
    assert same[theirs.token_id("Ġcat")] == -1


def chat_ids(name, *texts, system=None):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    messages = [{"role": "system", "content": system}] * bool(system) + messages
    return tokenizer(name).encode_chat(tokenizer(name).render_chat(messages, {}, None))


@pytest.mark.parametrize("texts", [["Hi?"], ["Hi?", "Hello.", "And\nthen?"]])
@pytest.mark.parametrize(("source", "into"), [(GRANITE, SMOL), (SMOL, GRANITE)])
def test_a_chat_is_rewritten_in_the_other_template(source, into, texts):
    translate = PromptTranslator(tokenizer(source), tokenizer(into))
    assert translate(chat_ids(source, *texts)) == chat_ids(into, *texts)


def test_a_system_message_goes_before_the_first_question():
    translate = PromptTranslator(tokenizer(GRANITE), tokenizer(SMOL))
    ids = translate(chat_ids(GRANITE, "Hi?", system="You are a pirate."))
    assert ids == chat_ids(SMOL, "You are a pirate.\n\nHi?")


def test_raw_text_and_models_without_a_template_get_the_text():
    raw = tokenizer(GRANITE).encode("Once upon a time")
    assert PromptTranslator(tokenizer(GRANITE), tokenizer(SMOL))(raw) == tokenizer(SMOL).encode(
        "Once upon a time"
    )
    chat = PromptTranslator(tokenizer(SMOL), tokenizer(GPT2))(chat_ids(SMOL, "Hi?"))
    assert tokenizer(GPT2).decode(chat).endswith("user\nHi?\nassistant\n")


def test_a_template_that_fails_gives_the_text():
    broken = tokenizer(SMOL).with_template("{{ raise_exception('no') }}" + CHATML)
    ids = PromptTranslator(tokenizer(GRANITE), broken)(chat_ids(GRANITE, "Hi?"))
    assert "Hi?" in broken.decode(ids)
