"""Tests which draft model `auto` finds for a GGUF target."""

import json

import pytest
from stores import (
    COMMIT,
    TOKENS,
    add_to_cache,
    add_to_ollama,
    files_in,
    small_checkpoint,
    small_gguf,
)

import forerun
from forerun.api.siblings import Siblings
from forerun.backends.source import Source
from forerun.models.pairs import Pair

OTHER_TOKENS = [*TOKENS[:3], *TOKENS[4:259], TOKENS[3], *TOKENS[259:]]
BASE = {"tokenizer.chat_template": None}


@pytest.fixture
def target(home, tmp_path):
    return small_gguf(tmp_path / "models/big.gguf", width=96, layers=4)


@pytest.fixture
def usual(own_hub, monkeypatch, tmp_path):
    """The files of the family's usual draft model, which the hub has as our/small."""
    pair = Pair("llama", (len(TOKENS),), 96, 30_000, "our/small", "our/small-base")
    monkeypatch.setattr("forerun.models.pairs.PAIRS", [pair])
    own_hub.files["small", COMMIT] = files_in(small_checkpoint(tmp_path / "usual"))
    return own_hub.files["small", COMMIT]


def draft_of(target, **options):
    return forerun.load(target, **options).description.split("draft: ")[1].split(", back end")[0]


def ranking(target):
    return [each.name.split("/")[-1] for each in Siblings().drafts(Source.of(target, "model"))]


@pytest.mark.parametrize("place", ["beside", "checkpoint", "hub", "ollama", "lmstudio", "moved"])
def test_a_sibling_on_disk_comes_before_a_download(target, usual, home, own_hub, tmp_path, place):
    name = {
        "beside": target.with_name("small.gguf"),
        "lmstudio": home / ".lmstudio/models/someone/small/small.gguf",
        "moved": tmp_path / "disk/someone/small/small.gguf",
    }.get(place, tmp_path / "small.gguf")
    data = small_gguf(name).read_bytes()
    if place == "checkpoint":
        name = small_checkpoint(target.with_name("small"))
    elif place == "hub":
        name = "our/small-GGUF:F16"
        add_to_cache(home, "our/small-GGUF", {"small-F16.gguf": data})
    elif place == "ollama":
        name = "ollama:small:latest"
        add_to_ollama(home / "service", "registry.ollama.ai/library/small/latest", model=data)
    elif place == "moved":
        (home / "studio").mkdir(parents=True)
        (home / ".lmstudio-home-pointer").write_text(f"{home}/studio\n")
        settings = {"downloadsFolder": str(tmp_path / "disk")}
        (home / "studio/settings.json").write_text(json.dumps(settings))
    assert draft_of(target) == f"{name} (int4) + lookup"
    assert not own_hub.paths


def test_the_usual_draft_is_fetched_and_then_comes_first(target, usual, own_hub, always_drafting):
    assert draft_of(target) == "our/small (int4) + lookup"
    small_gguf(target.with_name("small.gguf"))
    own_hub.paths.clear()
    assert (draft_of(target), own_hub.paths) == ("our/small (int4) + lookup", [])
    drafted, plain = (
        forerun.load(target, draft=draft).generate("hello", max_tokens=12, seed=0)
        for draft in ("auto", "none")
    )
    assert drafted.token_ids == plain.token_ids
    assert drafted.stats.drafted


def test_no_weights_are_fetched_for_another_vocabulary(target, usual, own_hub):
    small_gguf(target, width=96, layers=4, tokens=OTHER_TOKENS)
    assert draft_of(target) == "lookup + recycle"
    assert "model.safetensors" not in own_hub.downloads


def test_no_download_for_a_target_that_few_bits_make_cheap(target, usual):
    small_gguf(target, width=96, layers=1, dtype="Q4_0")
    assert ranking(target) == []


def test_offline_it_says_so_in_one_line(target, usual, own_hub, caplog):
    own_hub.shutdown()
    own_hub.server_close()
    assert draft_of(target) == "lookup + recycle"
    (line,) = caplog.messages
    assert "cannot be reached" in line


def test_what_would_hurt_is_passed_over(target, caplog):
    unfit = {
        "wide": {"width": 64, "layers": 6, "dtype": "Q4_0"},
        "toy": {"width": 16},
        "shallow": {"layers": 2},
        "other": {"tokens": OTHER_TOKENS},
        "plain": {"keys": BASE},
        "small-base": {},
        "unnamed": {"keys": {"tokenizer.ggml.eos_token_id": 0}},
        "small-embedding": {},
        "experts": {"keys": {"llama.expert_count": 8}},
        "odd": {"keys": {"llama.attention.head_count": "two", "general.name": [1.5]}},
        "cut": {},
    }
    for name, settings in unfit.items():
        path = small_gguf(target.with_name(f"{name}.gguf"), **settings)
    path.write_bytes(path.read_bytes()[:-100])
    assert draft_of(target) == "lookup + recycle"
    (line,) = caplog.messages
    assert line.startswith("drafting by lookup")
    small_gguf(target, width=96, layers=4, keys=BASE)
    assert "plain.gguf" in ranking(target)


def test_the_order_of_siblings(target):
    best_first = {
        "8": {"dtype": "Q8_0"},
        "16": {},
        "4": {"dtype": "Q4_0"},
        "coder": {"dtype": "Q8_0"},
        "deeper": {"layers": 5},
        "2": {"dtype": "Q4_0", "keys": {"general.file_type": 10}},
    }
    for name, settings in best_first.items():
        small_gguf(target.with_name(f"{name}.gguf"), **settings)
    assert ranking(target) == [f"{name}.gguf" for name in best_first]
    assert ranking(target.rename(target.with_name("big-coder.gguf")))[0] == "coder.gguf"


def test_a_sibling_that_fails_to_load_gives_way_to_the_next(target):
    small_gguf(target.with_name("a.gguf"), keys={"llama.feed_forward_length": 64})
    good = small_gguf(target.with_name("b.gguf"), layers=4)
    assert ranking(target) == ["a.gguf", "b.gguf"]
    assert draft_of(target) == f"{good} (int4) + lookup"


def test_a_named_draft_goes_through_text_only_for_another_vocabulary(target, tmp_path):
    assert "through text" not in draft_of(target, draft=small_checkpoint(tmp_path / "same"))
    other = small_gguf(tmp_path / "other.gguf", tokens=OTHER_TOKENS)
    assert "through text" in draft_of(target, draft=other)


@pytest.mark.parametrize(
    ("dtype", "width", "options", "expected"),
    [
        ("Q8_0", 96, {}, "int4"),
        ("Q8_0", 96, {"draft_weights": "int8"}, "int8"),
        ("Q8_0", 192, {}, "int4"),
        ("Q8_0", 256, {}, "int8"),
        ("F16", 96, {}, "int4"),
        ("F16", 192, {}, "int8"),
        ("F16", 192, {"weights": "int4"}, "int4"),
    ],
)
def test_a_draft_that_is_dear_beside_its_target_gets_int4(
    home, tmp_path, dtype, width, options, expected
):
    target = small_gguf(tmp_path / "big.gguf", width=width, layers=4, dtype=dtype)
    draft = small_gguf(tmp_path / "small.gguf")
    assert draft_of(target, draft=draft, **options) == f"{draft} ({expected})"


def test_a_draft_beside_the_slower_torch_back_end_stays_int8(home, tmp_path):
    target, draft = small_checkpoint(tmp_path / "big", 48), small_checkpoint(tmp_path / "small")
    assert draft_of(target, draft=draft, backend="native") == f"{draft} (int4)"
    assert draft_of(target, draft=draft, backend="torch", device="cpu") == f"{draft} (int8)"
