"""The order of `auto` past a model's own drafters and the siblings of a GGUF file."""

import json

import pytest
from stores import COMMIT, TOKENS, files_in, small_checkpoint, small_gguf
from support import save_tiny

import forerun
from forerun.models.pairs import Pair

OTHER_TOKENS = [*TOKENS[:3], *TOKENS[4:259], TOKENS[3], *TOKENS[259:]]


def draft_of(target, **options):
    return forerun.load(target, **options).description.split("draft: ")[1].split(", back end")[0]


@pytest.fixture
def general(home, own_hub, monkeypatch, tmp_path):
    """The hub has a general draft model, which pays for the widest of these tests' targets."""
    monkeypatch.setattr("forerun.models.pairs._SMOL", "our/general")
    monkeypatch.setattr("forerun.models.pairs.LEAST_BYTES_FOR_GENERAL", 400_000)
    own_hub.files["general-Instruct", COMMIT] = files_in(small_checkpoint(tmp_path / "general"))


def test_a_model_without_a_sibling_gets_the_general_one(general, tmp_path, run, always_drafting):
    target = small_gguf(tmp_path / "models/big.gguf", width=96, layers=4, tokens=OTHER_TOKENS)
    assert "with our/general-Instruct" in "".join(run("pull", target)[1:])
    assert draft_of(target) == "our/general-Instruct (int4) through text + lookup + recycle"
    drafted, plain = (
        forerun.load(target, draft=draft).generate("hello", max_tokens=12, seed=0)
        for draft in ("auto", "none")
    )
    assert drafted.token_ids == plain.token_ids
    assert drafted.stats.drafted

    sibling = small_gguf(target.with_name("small.gguf"), tokens=OTHER_TOKENS)
    assert draft_of(target) == f"{sibling} (int4) + lookup"


def test_a_missing_sibling_is_passed_over_aloud(general, tmp_path, monkeypatch, run, caplog):
    pair = Pair("llama", (len(TOKENS),), 96, 30_000, "our/missing", "our/missing")
    monkeypatch.setattr("forerun.models.pairs.PAIRS", [pair])
    target = small_checkpoint(tmp_path / "big", 96)
    monkeypatch.setattr("forerun.models.pairs.LEAST_BYTES_FOR_GENERAL", 1)
    status, _, said = run("pull", target)
    assert (status, "our/missing" in said, "with our/general" in said) == (0, True, True)
    caplog.clear()
    assert "our/general" in draft_of(target)
    assert "our/missing" in caplog.text
    monkeypatch.setattr("forerun.models.pairs.LEAST_BYTES_FOR_GENERAL", 10**12)
    assert "but not its draft: our/missing" in run("pull", target)[2]


def test_nothing_is_fetched_for_a_target_that_is_too_quick(general, own_hub, tmp_path):
    target = small_gguf(tmp_path / "big.gguf", width=96, layers=4, tokens=OTHER_TOKENS)
    assert draft_of(target, weights="int4") == "lookup + recycle"
    assert not own_hub.paths


def test_offline_it_drafts_by_lookup_and_says_so_once(general, own_hub, tmp_path, caplog):
    own_hub.shutdown()
    own_hub.server_close()
    assert draft_of(small_gguf(tmp_path / "a/big.gguf", width=96, layers=4)) == "lookup + recycle"
    (line,) = caplog.messages
    assert "cannot be reached" in line


@pytest.fixture
def family(home, own_hub, monkeypatch, tmp_path):
    """The hub has our/base, its fine-tune our/tuned with more tokens, and their usual draft."""
    pair = Pair("llama", (len(TOKENS),), 96, 30_000, "our/small", "our/small")
    monkeypatch.setattr("forerun.models.pairs.PAIRS", [pair])
    own_hub.files["small", COMMIT] = files_in(small_checkpoint(tmp_path / "small"))
    base = json.loads((small_checkpoint(tmp_path / "base", 96) / "config.json").read_text())
    own_hub.files["base", COMMIT] = {"config.json": json.dumps(base).encode()}
    own_hub.files["tuned", COMMIT] = {
        "config.json": json.dumps(base | {"vocab_size": len(TOKENS) + 2}).encode(),
        "README.md": b"---\nbase_model:\n- our/base\n---\n",
    }


@pytest.mark.parametrize(
    ("header", "found"),
    [
        ("base_model: our/base", True),
        ("base_model: our/tuned", True),
        ("base_model: our/missing", False),
        ("base_model: {folder}", False),
        ("base_model: [", False),
        ("license: mit", False),
    ],
)
def test_a_fine_tune_with_more_tokens_gets_the_sibling_of_its_base(family, tmp_path, header, found):
    target = save_tiny(tmp_path / "mine", hidden_size=96, vocab_size=len(TOKENS) + 4)
    card = f"---\n{header.replace('{folder}', str(tmp_path / 'base'))}\n---\n# Mine\n"
    (target / "README.md").write_text(card)
    assert draft_of(target) == ("our/small (int4) + lookup" if found else "lookup + recycle")


def test_a_gguf_file_names_its_base_too(family, tmp_path):
    sizes = {"width": 96, "layers": 4, "tokens": [*TOKENS, "<extra>"]}
    assert draft_of(small_gguf(tmp_path / "a/big.gguf", **sizes)) == "lookup + recycle"
    keys = {"general.base_model.0.repo_url": "https://huggingface.co/our/base"}
    target = small_gguf(tmp_path / "b/big.gguf", **sizes, keys=keys)
    assert draft_of(target) == "our/small (int4) + lookup"


def test_a_mixture_of_experts_gets_no_general_draft(general, own_hub, monkeypatch, tmp_path):
    monkeypatch.setattr("forerun.models.pairs.LEAST_BYTES_FOR_GENERAL", 0)
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    assert draft_of(save_tiny(tmp_path / "experts", "qwen3_moe", **experts)) == "lookup + recycle"
    assert not own_hub.paths
