import json
import re
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
from gguf import TokenType
from gguf_files import write_gguf
from gguf_tokenizers import chat_gguf, ggml, sentencepiece_keys, tokenizer_keys, with_tokens
from hypothesis import given
from hypothesis import strategies as st
from llama_cpp_source import llama_cpp_source
from support import CHATML, GPT2, SMOL, eager, sentencepiece_tokenizer, with_tokenizer

import forerun
from forerun.api.loading import load_target
from forerun.engine.detokenizer import Detokenizer
from forerun.formats.gguf import Gguf
from forerun.tokenizer.gguf_vocabulary import GgufVocabulary
from forerun.tokenizer.prompts import PromptEncoder
from forerun.tokenizer.tokenizer import Tokenizer

TEXTS = [
    " hello  world\n\n\tit's   12345 O'CLOCK \r\n",
    "naïve e\u0301 中文 ½² 🦙\u200d a/b//\n HelloWorld's",
    "a<|im_end|> b<|endoftext|>",
]


def described(keys, architecture="llama"):
    """Returns what reading a file with these keys gives, without the time that writing takes."""
    numeric = (key for key, value in keys.items() if type(value) is list and value)
    arrays = {key: np.array(keys[key]) for key in numeric if type(keys[key][0]) is not str}
    metadata = {key: value for key, value in (keys | arrays).items() if value is not None}
    return Gguf("it", (), {"general.architecture": architecture, **metadata}, {})


def tokenizer_of(keys, architecture="llama"):
    return Tokenizer.from_gguf(described(keys, architecture))


def byte_level(words=(), merges=("a b",), **keys):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokens = [*alphabet, *(merge.replace(" ", "") for merge in merges), *words]
    own = {"model": "gpt2", "pre": "gpt-2", "merges": [*merges], "token_type": [1] * len(tokens)}
    return ggml(tokens=tokens, **own | keys)


def streamed(tokenizer, ids):
    text = Detokenizer(tokenizer, (), [])
    return "".join(map(text.push, ids)) + text.finish()


@pytest.mark.parametrize(("name", "pre"), [(SMOL, "smollm"), (GPT2, "gpt-2")])
def test_real_vocabularies_give_the_originals_ids(name, pre):
    original = Tokenizer.of(name)
    keys = tokenizer_keys(tokenizers.Tokenizer.from_str(original.to_json()), pre=pre)
    ours = tokenizer_of(keys)
    assert ours.vocabulary() == original.vocabulary()
    assert ours.hidden == original.hidden

    @given(st.lists(st.text() | st.sampled_from(TEXTS)).map("".join))
    def same(text):
        assert ours.encode(text, True) == original.encode(text, True)
        assert streamed(ours, ids := ours.encode(text)) == streamed(original, ids)

    same()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["llama-bpe", "llama-spm", "qwen2", "qwen35", "gemma-4", "phi-3", "gpt-2", "refact"]
)
def test_the_published_ids_of_llama_cpp(name):
    path = llama_cpp_source() / f"models/ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer.of(path)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts[: len(lines)], lines, strict=True):
        assert (ids := tokenizer.encode(text)) == [int(word) for word in line.split()], text
        assert tokenizer.decode(ids) == streamed(tokenizer, ids) == text


def test_sentencepiece_gives_the_originals_ids(tmp_path):
    ours, original = Tokenizer.of(chat_gguf(tmp_path / "m.gguf")), sentencepiece_tokenizer()
    for text in [*TEXTS, "hello world</s>world"]:
        assert ours.encode(text, True) == original.encode(text).ids
    assert streamed(ours, ours.encode(TEXTS[1])) == TEXTS[1]


@pytest.mark.parametrize(
    ("architecture", "keys", "pieces"),
    [
        ("llama", {}, "▁h </s> ▁h"),
        ("llama", {"add_space_prefix": False}, "h </s> h"),
        ("llama", {"metaspace.prepend_scheme": "first"}, "▁h </s> h"),
        ("gemma3", {}, "h </s> h"),
    ],
)
def test_where_sentencepiece_adds_a_space(architecture, keys, pieces):
    tokenizer = tokenizer_of(sentencepiece_keys(**keys), architecture)
    assert tokenizer.encode("h</s>h") == [*map(tokenizer.token_id, pieces.split())]


def test_phi_3s_markers_swallow_white_space():
    tokenizer = tokenizer_of(sentencepiece_keys(), "phi3")
    assert tokenizer.encode("<|im_start|>\nhello") == tokenizer.encode("<|im_start|>hello")


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("gpt-2", "aBc|'s| 1234|./|e|\u0301|\n|/"),
        ("smollm refact", "aBc|'s| |1|2|3|4|./|e|\u0301|\n|/"),
        ("llama-bpe lfm2 dbrx smaug-bpe", "aBc|'s| |123|4|./|e|\u0301\n|/"),
        ("qwen2 deepseek-r1-qwen", "aBc|'s| |1|2|3|4|./|e|\u0301\n|/"),
        ("qwen35", "aBc|'s| |1|2|3|4|./|e\u0301|\n|/"),
        ("gpt-4o", "a|Bc's| |123|4|./|e\u0301|\n|/"),
        ("tekken", "a|Bc|'s| |1|2|3|4|./|e\u0301|\n|/"),
    ],
)
def test_each_pre_tokenizer_splits_in_its_way(names, words):
    text = words.replace("|", "")
    for name in names.split():
        backend = GgufVocabulary(described(byte_level(pre=name))).backend()
        spans = [span for _, span in backend.pre_tokenizer.pre_tokenize_str(text)]
        assert [text[start:end] for start, end in spans] == words.split("|")


def test_whole_words_and_nfc():
    lengths = {"llama-bpe": 1, "tekken": 1, "dbrx": 3}
    for pre, length in lengths.items():
        assert len(tokenizer_of(byte_level(["xyz"], pre=pre)).encode("xyz")) == length
    for pre, stated, composes in [("qwen2", None, 1), ("qwen2", False, 0), ("qwen35", True, 1)]:
        tokenizer = tokenizer_of(byte_level(pre=pre, **{"normalizer.nfc": stated}))
        assert (tokenizer.encode("e\u0301") == tokenizer.encode("\u00e9")) == composes


@pytest.mark.parametrize("pre", [None, "default"])
def test_ollamas_llama_3_names_no_pre_tokenizer_and_too_few_ends(pre):
    markers = ["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|eot_id|>"]
    keys = byte_level(["xyz"], pre=pre, bos_token_id=258, eos_token_id=259)
    keys = with_tokens(keys, dict.fromkeys(markers, TokenType.CONTROL))
    assert tokenizer_of(keys).encode("xyz", True) == [258, 257]
    assert GgufVocabulary(described(keys)).end_tokens() == [259, 261]


def test_tokens_beyond_the_embedding_are_text(tmp_path):
    keys = with_tokens(sentencepiece_keys(), {"<image>": TokenType.CONTROL})
    rows = len(keys["tokenizer.ggml.tokens"]) - 1
    tensors = {"token_embd.weight": np.zeros((rows, 2), np.float32)}
    path = write_gguf(tmp_path / "m.gguf", keys | {"general.architecture": "gemma3"}, tensors)
    assert max(Tokenizer.of(path).encode("<image>")) < rows


def test_a_user_defined_token_is_matched_whole_and_shown():
    tokenizer = tokenizer_of(with_tokens(byte_level(), {"<think>": TokenType.USER_DEFINED}))
    ids = tokenizer.encode("a<think>b")
    assert (len(ids), streamed(tokenizer, ids)) == (3, "a<think>b")


@pytest.mark.parametrize("kind", [TokenType.CONTROL, TokenType.NORMAL])
def test_a_reply_ends_at_a_marker_that_the_file_does_not_name(tmp_path, kind):
    added = {"</s>": TokenType.NORMAL, "<|endoftext|>": TokenType.CONTROL, "<|im_end|>": kind}
    keys = with_tokens(byte_level(eos_token_id=258), added) | ggml(scores=None)
    llm = eager(load_target(chat_gguf(tmp_path / "m.gguf", keys)))
    ended, going = (llm.generate("a", logit_bias={i: 99}, max_tokens=2) for i in (259, 257))
    assert (ended.finish_reason, ended.text) == ("stop", "")
    assert (going.finish_reason, going.text) == ("length", "</s></s>")
    assert llm.encode("<|im_end|>").count(259) == 1  # the template's, and not the user's


def test_which_tokens_end_a_reply():
    def ends(*added, **keys):
        keys = with_tokens(byte_level(**keys), dict.fromkeys(added, TokenType.CONTROL))
        return GgufVocabulary(described(keys)).end_tokens()

    assert ends(eot_token_id=3, eom_token_id=4, eos_token_ids=[5, -1, 9999]) == [3, 4, 5]
    assert ends("<|end|>", "</s>") == [257, 258]
    assert ends("<|end|>", "<|return|>") == [258]


@pytest.mark.parametrize("model", ["gemma4", "llama"])
@pytest.mark.parametrize("template", ["{{ bos_token }}" + CHATML, CHATML, None])
def test_gemma_4_gets_exactly_one_bos(model, template):
    keys = tokenizer_keys(sentencepiece_tokenizer(), model=model, add_bos_token=False)
    keys |= ggml(bos_token_id=1) | {"tokenizer.chat_template": template}
    encoder = PromptEncoder(tokenizer_of(keys, "gemma4"), 999, 999)
    chats = ([{"role": "user", "content": text}] for text in ("hello", "<s>"))
    for prompt in ("hello", "<s>hello", *chats):
        ids = encoder.encode(prompt, isinstance(prompt, str), {}).ids
        assert (ids[0], ids.count(1)) == (1, 1)


def test_the_vocabulary_is_that_of_the_original_whatever_the_converter(tmp_path):
    original = sentencepiece_tokenizer()
    original.add_tokens(["▁▁", "<think>"])
    expected = Tokenizer(original, {}).vocabulary()
    assert {"<s>", "<0x00>", "▁▁", "ld"} <= expected.keys()
    for kind in (TokenType.NORMAL, TokenType.USER_DEFINED, TokenType.UNUSED):
        keys = with_tokens(sentencepiece_keys(), {"<think>": kind, "[PAD282]": kind})
        if kind == TokenType.USER_DEFINED:
            keys["tokenizer.ggml.tokens"][expected["▁▁"]] = "  "
            keys["tokenizer.ggml.token_type"][expected["▁▁"]] = int(kind)
        assert (ours := tokenizer_of(keys)).vocabulary() == expected
        assert ours.token_bytes(282) == b""
        assert 282 not in ours.encode("[PAD282]")
    keys["tokenizer.ggml.tokens"][expected["ld"]] = "dl"
    assert tokenizer_of(keys).vocabulary() != expected

    path, folder = chat_gguf(tmp_path / "m.gguf"), with_tokenizer(tmp_path / "folder")
    for model, draft in [(path, folder), (folder, path)]:
        assert "through text" not in forerun.load(model, draft=draft).description


@pytest.mark.parametrize("keys", [sentencepiece_keys(), byte_level() | ggml(scores=None)])
def test_json_follows_its_schema(tmp_path, keys):
    keys = with_tokens(keys, {"  ": TokenType.USER_DEFINED, "<|end|>": 3, "[PAD9]": 5})
    llm = eager(load_target(chat_gguf(tmp_path / "m.gguf", keys)))
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": [["hello  wörld"]]}}}
    reply = llm.generate([7], response_format=schema, seed=0)
    assert json.loads(reply.text) == ["hello  wörld"]


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        (byte_level(model="bert"), "the tokenizer model 'bert'; Forerun reads gpt2, llama"),
        (byte_level(pre="chatglm\x1b"), r"pre-tokenizer 'chatglm\x1b'; Forerun reads gpt-2"),
        (byte_level(pre=None), "does not say how its tokenizer splits text"),
        (byte_level(["a"]), "a token occurs twice"),
        (byte_level(["a" * 2000]), "over 1,024 characters"),
        (byte_level(merges=["no pe"]), "damaged tokenizer"),
        (byte_level() | ggml(merges=["ab ab"]), "the merge 'ab ab' gives no token"),
        (byte_level(token_type=[1]), "token_type does not cover its tokens"),
        (sentencepiece_keys(scores=None), "scores does not cover its tokens"),
    ],
)
def test_a_bad_tokenizer_gets_one_line(keys, problem):
    with pytest.raises(forerun.ForerunError, match=re.escape(problem)):
        tokenizer_of(keys)


@pytest.mark.parametrize("keys", [sentencepiece_keys(), byte_level()])
def test_no_value_gives_a_traceback(keys):
    good = described(keys)
    named = "bos_token_id eos_token_id eos_token_ids unknown_token_id add_bos_token pre merges"
    odd = [True, -1, 2**63, 0.5, "", [], [""], ["a b c"], np.zeros(0), np.full(300, np.nan)]
    refusals = []
    for key in {*good.metadata, *ggml(**dict.fromkeys(named.split()))}:
        for value in [*odd, np.ones(300, bool), np.arange(300, dtype=np.uint8)]:
            try:
                tokenizer = Tokenizer.from_gguf(
                    replace(good, metadata=good.metadata | {key: value})
                )
            except forerun.ForerunError as error:
                refusals.append(str(error))
            else:
                tokenizer.decode(tokenizer.encode("hello é", True))
    assert refusals
    assert all(line.isprintable() for line in refusals)


def test_markers_of_turns_are_control_tokens_whatever_their_type():
    added = dict.fromkeys(("<start_of_turn>", "<end_of_turn>"), TokenType.NORMAL)
    tokenizer = tokenizer_of(with_tokens(byte_level(), added))
    assert (
        tokenizer.encode("<start_of_turn><end_of_turn>")
        == [257, 258]
        == sorted(tokenizer.hidden)[-2:]
    )
