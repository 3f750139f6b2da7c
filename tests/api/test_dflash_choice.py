"""`auto` finds a model's DFlash drafter, and one that does not suit is refused in a line."""

import json
import shutil

import numpy as np
import pytest
from dflash_drafters import DFlash
from gguf_files import gguf_contents, write_gguf
from own_drafters import draft_of, mtp_for, mtp_gguf_contents
from references import edited
from safetensors.torch import load_file, save_file
from stores import COMMIT, add_to_ollama, files_in
from support import CHATML, sentencepiece_tokenizer, tiny_model
from tiny_families import FAMILIES

from forerun.models import dflash_pairs

LOOKUP = "lookup + recycle"
TOKENS = [*map(chr, range(33, 127)), *(f"<{n}>" for n in range(187))]
CHATS = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "gpt-2"}
CHATS |= {"tokenizer.ggml.tokens": [*TOKENS[:-1], "ab"], "tokenizer.ggml.merges": ["a b"]}
CHATS |= {"tokenizer.chat_template": CHATML}


@pytest.fixture(scope="module")
def dflash():
    return DFlash.of(tiny_model("qwen3", num_hidden_layers=4, head_dim=16, vocab_size=len(TOKENS)))


@pytest.fixture(scope="module")
def files(dflash, tmp_path_factory):
    dflash.target.save_pretrained((folder := tmp_path_factory.mktemp("dflash")) / "target")
    sentencepiece_tokenizer().save(str(folder / "target/tokenizer.json"))
    (folder / "target/tokenizer_config.json").write_text(json.dumps({"chat_template": CHATML}))
    dflash.save(folder / "draft")
    write(folder / "draft.gguf", dflash.gguf_contents())
    return folder


def write(path, contents, keys=None, tensors=None):
    kept = {name: x for name, x in (contents[1] | (tensors or {})).items() if x is not None}
    return write_gguf(path, contents[0] | (keys or {}), kept)


@pytest.fixture
def published(files, home, own_hub, monkeypatch):
    monkeypatch.setitem(dflash_pairs.DFLASH, "our/Tiny-1B", "our/draft")
    own_hub.files["draft", COMMIT] = files_in(files / "draft")
    for name in ("Tiny-1B", "Tiny-1B-tuned"):
        own_hub.files[name, COMMIT] = files_in(files / "target")


@pytest.mark.parametrize("command", ["load", "pull"])
def test_a_published_drafter_is_fetched_for_its_target_alone(published, own_hub, run, command):
    assert draft_of("our/Tiny-1B-tuned") == LOOKUP
    assert run("pull", "our/Tiny-1B")[0] == 0 if command == "pull" else draft_of("our/Tiny-1B")
    own_hub.paths.clear()
    assert (draft_of("our/Tiny-1B"), own_hub.paths) == ("our/draft (DFlash, int8) + lookup", [])
    listed = {m["name"]: m["draft"] for m in json.loads(run("models", "--json")[1])["models"]}
    assert listed == {"our/Tiny-1B": "our/draft", "our/Tiny-1B-tuned": None}


@pytest.mark.parametrize(
    ("name", "taken"), [("Tiny 1B", True), ("Our_Tiny 1B", True), ("Tiny 1B Base", False)]
)
def test_a_gguf_file_is_told_by_its_name(dflash, published, tmp_path, name, taken):
    path = write(tmp_path / "m.gguf", gguf_contents(dflash.target), CHATS | {"general.name": name})
    assert draft_of(path) == ("our/draft (DFlash, int8) + lookup" if taken else LOOKUP)


def test_the_table_has_the_published_names():
    assert dflash_pairs.dflash_for_id("qwen/qwen3.5-9b") == "z-lab/Qwen3.5-9B-DFlash"
    coder = dflash_pairs.dflash_for_gguf("Qwen3-Coder-30B-A3B-Instruct")
    assert coder == "z-lab/Qwen3-Coder-30B-A3B-DFlash"
    assert dflash_pairs.dflash_for_gguf("Meta Llama 3.1 8B Instruct").endswith("UltraChat")
    assert dflash_pairs.dflash_for_gguf("Qwen3 4B Instruct 2507") is None


@pytest.mark.parametrize(("name", "cause"), [("gated", "is gated"), ("missing", "neither")])
def test_a_drafter_that_cannot_be_had_is_passed_over(
    published, monkeypatch, caplog, run, name, cause
):
    monkeypatch.setitem(dflash_pairs.DFLASH, "our/Tiny-1B", f"our/{name}")
    assert draft_of("our/Tiny-1B") == LOOKUP
    assert cause in caplog.text
    status, _, said = run("pull", "our/Tiny-1B")
    assert (status, cause in said) == (0, True)


def test_the_fitting_file_beside_a_model_is_taken(dflash, home, tmp_path, caplog):
    model, own = (
        write(tmp_path / "m.gguf", gguf_contents(dflash.target), CHATS),
        dflash.gguf_contents(),
    )
    write(tmp_path / "dflash-m.gguf", own, {"dflash.target_layers": [1, 9]})
    write(tmp_path / "dflash-m1.gguf", own, {"tokenizer.ggml.tokens": TOKENS[:200]})
    write(tmp_path / "dflash-m2.gguf", own, tensors={"markov_w1.weight": np.zeros((2, 2), "f")})
    write(tmp_path / "other-DFlash-F32.gguf", own, {"tokenizer.ggml.tokens": TOKENS})
    assert draft_of(model) == f"{tmp_path}/other-DFlash-F32.gguf (DFlash, int8) + lookup"
    assert not caplog.text
    write(tmp_path / "dflash-m.gguf", own, tensors={"fc.weight": None})
    assert draft_of(model).startswith(f"{tmp_path}/other-DFlash-F32.gguf")
    assert "fc.weight" in caplog.text
    layers = {
        "model": model.read_bytes(),
        "draft": (tmp_path / "other-DFlash-F32.gguf").read_bytes(),
    }
    add_to_ollama(home / ".ollama/models", "registry.ollama.ai/library/q/latest", **layers)
    assert draft_of("ollama:q") == "ollama:q's draft (DFlash, int8) + lookup"


def test_an_mtp_layer_comes_first_and_is_all_that_mtp_means(home, tmp_path, refused):
    target = tiny_model(FAMILIES["qwen3.5"][0], **FAMILIES["qwen3.5"][1], vocab_size=len(TOKENS))
    write(tmp_path / "dflash-m.gguf", DFlash.of(target).gguf_contents())
    plain = write(tmp_path / "plain.gguf", gguf_contents(target), CHATS)
    whole = write(tmp_path / "whole.gguf", mtp_gguf_contents(target, mtp_for(target)), CHATS)
    assert ("DFlash" in draft_of(plain), "MTP layer" in draft_of(whole)) == (True, True)
    assert "no MTP layer" in refused("generate", "--prompt-ids=1", "--model", plain, "--draft=mtp")


@pytest.fixture
def line(files, refused):
    def refusal(draft, *options):
        model = "--model", files / "target"
        return refused("generate", "--prompt-ids=1", *model, "--draft", draft, *options)

    return refusal


OWN = {"mask_token_id": 99, "target_layer_ids": [2, 0]}


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"hidden_size": 64}, "hidden size of 64"),
        ({"vocab_size": 300}, "vocabulary of 300"),
        ({"num_target_layers": 36}, "layer count of 36"),
        ({"dflash_config": OWN | {"target_layer_ids": [0, 3]}}, "enters layer 4"),
        ({"dflash_config": OWN | {"target_layer_ids": "0"}}, "target_layer_ids"),
        ({"dflash_config": OWN | {"mask_token_id": 281}}, "mask_token_id = 281"),
        ({"dflash_config": OWN | {"attention_value_scale": 0.7}}, "attention_value_scale"),
        ({"dflash_config": None}, "target_layer_ids"),
        ({"block_size": 1}, "block_size"),
        ({"is_causal": "no"}, "is_causal"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        ({"draft_vocab_size": 100}, "draft_vocab_size"),
        ({"architectures": ["DFlash2DraftModel"]}, "is a DFlash 2 drafter"),
        ({"dflash_config": OWN | {"selector_rank": 8}}, "is a DFlash 2 drafter"),
        ({"architectures": ["Qwen3DSparkModel"], "dflash_config": None}, "is a DSpark drafter"),
        ({"speculators_model_type": "dspark", "dflash_config": None}, "is a DSpark drafter"),
    ],
)
def test_a_misfit_is_refused_before_its_weights_are_fetched(
    files, home, own_hub, tmp_path, line, refused, changes, said
):
    own_hub.files["draft", COMMIT] = files_in(edited(files / "draft", tmp_path, **changes))
    assert said in line("our/draft")
    if " is a " in f" {said}":
        assert said in refused("pull", files / "target", "--draft=our/draft")
        assert said in refused("generate", "--prompt-ids=1", "--model=our/draft")
    assert "model.safetensors" not in own_hub.downloads


def test_its_kin_are_refused_as_gguf_files(dflash, files, home, own_hub, tmp_path, line):
    for kin, name in (("DSpark", "markov_w1"), ("DFlash 2", "selector_hidden")):
        tensors = {f"{name}.weight": np.zeros((2, 2), "f")}
        path = write(tmp_path / "d.gguf", dflash.gguf_contents(), tensors=tensors)
        assert f"is a {kin} drafter" in line(path)
    names = "dspark-m-F32.gguf", "m-DFlash2-F16.gguf", "dflash-m-F32.gguf"
    data = (files / "draft.gguf").read_bytes()
    own_hub.files["both", COMMIT] = {names[0]: data, names[2]: data, "m-Q8_0.gguf": b""}
    own_hub.files["two", COMMIT], own_hub.gguf = {names[1]: data}, {"architecture": "dflash"}
    assert "is a DSpark drafter" in line(f"our/both:{names[0]}")
    assert "is a DFlash 2 drafter" in line("our/two")
    assert not own_hub.downloads
    assert draft_of(files / "target", draft=f"our/both:{names[2]}").endswith("(DFlash, int8)")


def test_a_damaged_drafter_is_refused(dflash, files, tmp_path, line):
    file = shutil.copytree(files / "draft", tmp_path / "d") / "model.safetensors"
    whole = {name: x.clone() for name, x in load_file(file).items()}
    for changes, said in (
        ({"hidden_norm.weight": None}, "lacks the tensor"),
        ({"fc.weight": whole["fc.weight"][:, :72].contiguous()}, "of shape [72, 72]"),
        ({"d2t": whole["norm.weight"].clone()}, "has the tensor 'd2t'"),
        ({"markov_head.markov_w1.weight": whole["norm.weight"].clone()}, "is a DSpark drafter"),
    ):
        save_file({name: x for name, x in (whole | changes).items() if x is not None}, file)
        assert said in line(file.parent)
    file.write_bytes(file.read_bytes()[:-9])
    assert "truncated" in line(file.parent)
    for key in ("dflash.target_layers", "tokenizer.ggml.mask_token_id"):
        path = write(tmp_path / "d.gguf", dflash.gguf_contents(), {key: None})
        assert key.rpartition(".")[2] in line(path)


def test_it_drafts_only_and_only_on_the_native_back_end(files, line, refused):
    for path in (files / "draft", files / "draft.gguf"):
        assert "give it as --draft" in refused("generate", "--prompt-ids=1", "--model", path)
    assert "native back end" in line(files / "draft", "--backend=torch")
