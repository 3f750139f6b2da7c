"""`auto` finds the drafter that a model was published with, and does without one that fails."""

import json

import pytest
from gguf_files import gguf_contents, write_gguf
from own_drafters import (
    assistant_for,
    assistant_gguf_contents,
    draft_of,
    mtp_alone,
    mtp_for,
    mtp_gguf_contents,
    save_with_mtp,
)
from references import edited
from safetensors.torch import load_file, save_file
from stores import COMMIT, add_to_ollama, files_in
from support import CHATML, sentencepiece_tokenizer, tiny_model
from tiny_families import FAMILIES, GEMMA_4_LARGE

from forerun.backends.choice import choose_placement
from forerun.backends.source import Source
from forerun.models import pairs

LOOKUP = "lookup + recycle"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Returns a folder with a checkpoint, a GGUF file with its MTP layer, and the two parts."""
    target = tiny_model(FAMILIES["qwen3.5"][0], **FAMILIES["qwen3.5"][1])
    folder, mtp = tmp_path_factory.mktemp("qwen"), mtp_for(target)
    keys, tensors = mtp_gguf_contents(target, mtp)
    write_gguf(folder / "whole.gguf", keys, tensors)
    write_gguf(folder / "layer.gguf", keys, mtp_alone(tensors, 4))
    write_gguf(folder / "plain.gguf", *gguf_contents(target))
    save_with_mtp(folder / "checkpoint", target, mtp)
    target.save_pretrained(folder / "dropped")
    return folder


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    built, (family, settings) = sentencepiece_tokenizer(), FAMILIES["gemma 4"]
    target = tiny_model(family, vocab_size=built.get_vocab_size(), **settings)
    target.save_pretrained((folder := tmp_path_factory.mktemp("gemma")) / "it")
    built.save(str(folder / "it/tokenizer.json"))
    (folder / "it/tokenizer_config.json").write_text(json.dumps({"chat_template": CHATML}))
    (assistant := assistant_for(target, **GEMMA_4_LARGE)).save_pretrained(folder / "assistant")
    write_gguf(folder / "plain.gguf", *gguf_contents(target))
    write_gguf(folder / "assistant.gguf", *assistant_gguf_contents(assistant))
    assistant_for(target).save_pretrained(folder / "other")
    return folder


@pytest.mark.parametrize("draft", ["auto", "mtp"])
@pytest.mark.parametrize("file", ["checkpoint", "whole.gguf"])
def test_an_mtp_layer_in_the_models_own_files_is_taken(qwen, home, file, draft, caplog):
    expected = "its own (MTP layer, int8)" + " + lookup" * (draft == "auto")
    assert (draft_of(qwen / file, draft=draft), caplog.text) == (expected, "")


def test_a_config_that_declares_an_mtp_layer_proves_nothing(qwen, home, refused):
    assert "mtp_num_hidden_layers" in (qwen / "dropped/config.json").read_text()
    assert draft_of(qwen / "dropped") == LOOKUP
    line = refused("generate", "--prompt-ids=1", "--model", qwen / "dropped", "--draft=mtp")
    assert "lacks the tensor mtp.fc.weight" in line
    assert draft_of(qwen / "dropped", draft=qwen / "layer.gguf").endswith("(MTP layer, int8)")


def test_a_damaged_mtp_layer_does_not_stop_the_model(qwen, home, tmp_path, caplog):
    tensors = load_file(file := edited(qwen / "checkpoint", tmp_path) / "model.safetensors")
    save_file({name: x for name, x in tensors.items() if name != "mtp.norm.weight"}, file)
    assert draft_of(file.parent) == LOOKUP
    assert ["mtp.norm.weight" in record.message for record in caplog.records] == [True]


def test_the_fitting_drafter_beside_a_file_is_taken(qwen, gemma, home, tmp_path, caplog):
    files = {"qwen-3.6.gguf": qwen / "plain.gguf", "gemma.gguf": gemma / "plain.gguf"}
    files |= {f"mtp-qwen-3.{minor}.gguf": qwen / "layer.gguf" for minor in (5, 6, 8)}
    for name, file in (files | {"mtp-x.gguf": gemma / "assistant.gguf"}).items():
        (tmp_path / name).write_bytes(file.read_bytes())
    assert draft_of(tmp_path / "qwen-3.6.gguf").startswith(f"{tmp_path}/mtp-qwen-3.6.gguf (MTP")
    assert draft_of(tmp_path / "gemma.gguf").startswith(f"{tmp_path}/mtp-x.gguf (assistant")
    assert not caplog.text
    (tmp_path / "mtp-x.gguf").write_bytes(b"GGUF")
    assert draft_of(tmp_path / "gemma.gguf") == LOOKUP


def test_ollamas_draft_layer_is_taken(gemma, home):
    layers = {"model": gemma / "plain.gguf", "draft": gemma / "assistant.gguf"}
    layers = {kind: file.read_bytes() for kind, file in layers.items()}
    add_to_ollama(home / ".ollama/models", "registry.ollama.ai/library/g/latest", **layers)
    assert draft_of("ollama:g") == "ollama:g's draft (assistant, int8) + lookup"


def test_a_repositorys_mtp_file_is_fetched_once_with_its_size(qwen, home, own_hub, caplog, run):
    files = {"m-Q4_K_M.gguf": qwen / "plain.gguf", "MTP/mtp-m-Q8_0.gguf": qwen / "layer.gguf"}
    own_hub.files["m", COMMIT] = {name: file.read_bytes() for name, file in files.items()}
    assert draft_of("our/m", draft="none") == "none"
    assert own_hub.downloads == ["m-Q4_K_M.gguf"]
    own_hub.sizes["MTP/mtp-m-Q8_0.gguf"] = 120_000_000
    assert "(MTP layer, int8) + lookup" in draft_of("our/m")
    assert "downloading our/m:MTP/mtp-m-Q8_0.gguf (0.12 GB)" in caplog.text
    own_hub.paths.clear()
    assert "(MTP layer, int8) + lookup" in draft_of("our/m")
    (listed,) = json.loads(run("models", "--json")[1])["models"]
    assert (own_hub.paths, "mtp-m-Q8_0" in listed["draft"], listed["draft_on_disk"]) == (
        [],
        True,
        True,
    )


@pytest.mark.parametrize("command", ["load", "pull"])
def test_gemmas_assistant_is_fetched_with_its_size(
    gemma, home, own_hub, monkeypatch, caplog, run, command
):
    monkeypatch.setitem(pairs.ASSISTANTS, 72, "our/assistant")
    own_hub.files["assistant", COMMIT] = files_in(gemma / "assistant")
    said = (
        run("pull", gemma / "it")[2] if command == "pull" else draft_of(gemma / "it") + caplog.text
    )
    assert "downloading our/assistant (0.00 GB)" in said
    own_hub.paths.clear()
    assert (draft_of(gemma / "it"), own_hub.paths) == (
        "our/assistant (assistant, int8) + lookup",
        [],
    )
    assert json.loads(run("models", "--json")[1]) == {"models": []}


@pytest.mark.parametrize(
    ("name", "cause"),
    [("gated", "is gated"), ("missing", "neither"), ("offline", "be reached"), ("other", "shape")],
)
def test_the_model_runs_without_an_assistant_that_cannot_be_had(
    gemma, home, own_hub, monkeypatch, caplog, name, cause
):
    monkeypatch.setitem(pairs.ASSISTANTS, 72, f"our/{name}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", name == "offline")
    own_hub.files["other", COMMIT] = files_in(gemma / "other")
    assert draft_of(gemma / "it") == LOOKUP
    assert [cause in record.message for record in caplog.records] == [True]
    assert "model.safetensors" not in own_hub.downloads


def test_a_drafter_that_does_not_suit_is_refused_in_a_line(qwen, gemma, tiny_folder, refused):
    def line(model, *options):
        return refused("generate", "--prompt-ids=1", "--model", model, *options)

    assert "give it as --draft" in line(gemma / "assistant")
    assert "give it as --draft" in line(gemma / "assistant.gguf")
    assert "give it as --draft" in line(qwen / "layer.gguf")
    assert "give it as --draft" in line(gemma / "it", "--juror", gemma / "assistant")
    assert "give it as --draft" in line(qwen / "plain.gguf", "--juror", qwen / "layer.gguf")
    assert "native back end" in line(
        gemma / "it", "--backend=torch", "--draft", gemma / "assistant"
    )
    assert "vocabulary" in line(qwen / "checkpoint", "--draft", gemma / "assistant")
    assert "family has no MTP layer" in line(tiny_folder, "--draft=mtp")
    assert "give it as --draft" in refused("pull", gemma / "assistant")
    assert "no MTP layer" in refused("pull", qwen / "dropped", "--draft=mtp")


@pytest.mark.parametrize("family", ["qwen3.5", "lfm2", "gemma 4 small", "gemma 4"])
def test_auto_leaves_a_gpu_idle_for_what_torch_cannot_run(family, tmp_path, monkeypatch):
    monkeypatch.setattr("forerun.backends.choice._sees_a_gpu", lambda: True)
    tiny_model(FAMILIES[family][0], **FAMILIES[family][1]).save_pretrained(tmp_path)
    placement = choose_placement(Source.of(tmp_path, "model"), "auto", None, "stored", 1)
    assert placement.device == ("cuda" if family == "gemma 4" else None)
