"""Tests `forerun models`, `forerun pull`, and the model as an argument."""

import json

import pytest
from stores import (
    COMMIT,
    NEWER,
    TOKENS,
    add_to_cache,
    add_to_ollama,
    files_in,
    small_checkpoint,
    small_gguf,
)

from forerun.backends.source import Source
from forerun.models.pairs import Pair
from forerun.tokenizer import ollama_template

LIBRARY = "registry.ollama.ai/library"
pytestmark = pytest.mark.usefixtures("home")


@pytest.fixture
def hub(own_hub, monkeypatch, tmp_path):
    pair = Pair("llama", (len(TOKENS),), 96, 30_000, "our/small", "our/small-base")
    monkeypatch.setattr("forerun.models.pairs.PAIRS", [pair])
    own_hub.files["small", COMMIT] = files_in(small_checkpoint(tmp_path / "small"))
    for seed, commit in enumerate((COMMIT, NEWER)):
        folder = small_checkpoint(tmp_path / commit, 96, seed)
        own_hub.files["big", commit] = files_in(folder)
        path = small_gguf(tmp_path / "made/big-F16.gguf", width=96, layers=4, seed=seed)
        own_hub.files["big-GGUF", commit] = {path.name: path.read_bytes()}
    own_hub.files["small", NEWER] = own_hub.files["small", COMMIT]
    return own_hub


def reply(run, model):
    options = ("--max-tokens=6", "--seed=0", "--json", "hello")
    status, out, err = run("generate", f"--model={model}", *options)
    assert status == 0
    assert "notice" not in err
    assert "draft: our/small (int4)" in err
    return json.loads(out)["token_ids"]


@pytest.mark.parametrize("model", ["our/big", "our/big-GGUF", "our/big-GGUF:F16"])
def test_a_pulled_model_asks_the_hub_nothing_until_it_is_pulled_again(hub, run, model):
    status, out, err = run("pull", model)
    assert (status, out) == (0, "")
    assert f"{model} is ready to run offline, with our/small" in err
    hub.paths.clear()
    hub.branches["main"] = NEWER
    first = reply(run, model)
    assert not hub.paths
    assert run("pull", model)[0] == 0
    hub.shutdown()
    hub.server_close()
    assert reply(run, model) != first
    assert "cannot be reached" in run("pull", model)[2]


def test_an_update_that_fails_leaves_the_model_as_it_was(hub, run):
    run("pull", "our/big")
    first, hub.branches["main"] = reply(run, "our/big"), NEWER
    del hub.files["big", NEWER]["model.safetensors"]
    assert run("pull", "our/big")[0] == 2
    assert reply(run, "our/big") == first


def test_pulling_ollamas_model_fetches_its_drafter(hub, run, home):
    data = hub.files["big-GGUF", COMMIT]["big-F16.gguf"]
    add_to_ollama(home / "service", f"{LIBRARY}/big/latest", model=data)
    assert "no draft model" in run("pull", "ollama:big", "--draft=lookup")[2]
    assert not hub.paths
    assert "but not its draft: our/absent" in run("pull", "ollama:big", "--draft=our/absent")[2]
    assert run("pull", "ollama:big")[0] == 0
    hub.paths.clear()
    assert reply(run, "ollama:big")
    assert not hub.paths


@pytest.mark.parametrize("model", ["our/big", "our/big-GGUF"])
def test_pull_checks_memory_first(hub, refused, monkeypatch, model):
    for module in ("source", "native.weights"):
        monkeypatch.setattr(f"forerun.backends.{module}.available_memory", lambda: 10**6)
    assert "of memory" in refused("pull", model)
    assert not [file for file in hub.downloads if not file.endswith(".json")]


def test_models_lists_each_store(hub, run, home, tmp_path):
    assert "no models" in run("models")[2]
    checkpoint, data = hub.files["big", COMMIT], hub.files["big-GGUF", COMMIT]["big-F16.gguf"]
    add_to_cache(home, "our/big", checkpoint)
    add_to_cache(home, "our/big-GGUF", {"big-Q8_0.gguf": data})
    add_to_cache(home, "our/big-GGUF", {"big-F16.gguf": data, "mmproj-F16.gguf": b""}, NEWER)
    for name, own in {"mamba": "MambaForCausalLM", "bert": "BertForMaskedLM"}.items():
        config = json.dumps({"model_type": name, "architectures": [own]}).encode()
        add_to_cache(home, f"our/{name}", checkpoint | {"config.json": config})
    add_to_cache(home, "our/cut", checkpoint | {"model.safetensors": b"short"})
    add_to_cache(home, "our/tokenizer", {"tokenizer.json": b"{}"})
    add_to_ollama(home / "service", f"{LIBRARY}/big/1b", model=data)
    add_to_ollama(home / "service", f"{LIBRARY}/broken/1b").write_text("{")
    folder = home / ".lmstudio/models/someone/small"
    small = small_gguf(folder / "small\x1b[2J\n.gguf", keys={"general.file_type": 1})

    listed = {each["name"]: each for each in json.loads(run("models", "--json")[1])["models"]}
    shown = {
        name: (each["weights"], each["native"], each["draft"]) for name, each in listed.items()
    }
    assert shown == {
        "our/big": ("f32", True, "our/small"),
        "our/big-GGUF:F16": ("f16", True, str(small)),
        f"our/big-GGUF:Q8_0@{COMMIT}": ("f16", True, str(small)),
        "our/cut": (None, False, None),
        "our/mamba": ("f32", False, None),
        "ollama:big:1b": ("f16", True, str(small)),
        "ollama:broken:1b": (None, False, None),
        str(small): ("f16", True, None),
    }
    assert listed["ollama:big:1b"]["bytes"] == len(data)
    assert all(Source.of(name, "model") for name in listed if listed[name]["native"])
    status, out, err = run("models")
    assert (status, len(out.splitlines()), len(err.splitlines())) == (0, len(listed) + 1, 3)
    assert "our/small (to download)" in out
    assert "\x1b" not in out
    assert not hub.paths


def test_the_model_as_an_argument(run, refused, tmp_path):
    path = small_gguf(tmp_path / "m.gguf")
    options = ("--max-tokens=4", "--seed=0", "--draft=none")
    status, out, _ = run("chat", path, *options, stdin=b"hello\n")
    assert (status, out) == run("chat", "--model", path, *options, stdin=b"hello\n")[:2]
    assert status == 0
    assert "no file absent.gguf" in refused("serve", "absent.gguf", "--port=0")
    for command in ("chat", "serve"):
        assert "give one model" in refused(command, path, "--model=our/other")


def test_a_model_whose_turns_only_ollamas_code_writes_is_no_base_model(home, tmp_path, refused):
    data = small_gguf(tmp_path / "m.gguf", keys={"tokenizer.chat_template": None}).read_bytes()
    layers = {"model": data, "template": b"{{ .Prompt }}", "config": b'{"renderer": "cogito"}'}
    add_to_ollama(home / "service", f"{LIBRARY}/m/latest", **layers)
    assert "--chat-template" in refused("generate", "--model=ollama:m", "--draft=none", "hello")


def test_pull_fetches_the_template_that_an_ollama_model_borrows(
    hub, home, run, monkeypatch, tmp_path
):
    monkeypatch.setattr(
        ollama_template, "LENDERS", [ollama_template.Lender("llama", (), "our/big")]
    )
    data = small_gguf(tmp_path / "m.gguf", keys={"tokenizer.chat_template": None}).read_bytes()
    add_to_ollama(home / "service", f"{LIBRARY}/m/latest", model=data, template=b"<|im_start|>")
    assert run("pull", "ollama:m")[0] == 0
    hub.shutdown()
    hub.server_close()
    assert run("generate", "--model=ollama:m", "--max-tokens=2", "hello")[0] == 0
