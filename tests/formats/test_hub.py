"""Tests downloads against a hub of our own on the loopback interface."""

import json
import os
import subprocess
import sys

import pytest
from stores import COMMIT, OLDER, files_in, serving_hub
from support import save_tiny, slow, tiny_model, with_tokenizer

from forerun.formats.config import Config
from forerun.models.pairs import pair_for


@pytest.fixture
def hub(tiny_folder):
    """Serves models as some mirrors do: with no listing, and a bare 404 for a missing file."""
    with serving_hub(lists=False) as server:
        server.files["tiny", COMMIT] = files_in(tiny_folder)
        yield server


@pytest.fixture
def generate(hub, tmp_path):
    environment = {
        **{name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ},
        "HF_HOME": str(tmp_path / "home"),
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
    }

    def run_generate(model, *more, prompt="--prompt-ids=1,2"):
        options = [prompt, "--max-tokens=4", "--seed=0", f"--model={model}"]
        command = [sys.executable, "-m", "forerun", "generate", *options, *more]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)

    run_generate.environment = environment
    return run_generate


def only_line(done):
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    return line


def test_a_downloaded_model_works_offline_and_another_says_why_not(hub, generate, tiny_folder):
    expected = generate(tiny_folder).stdout
    first = generate("our/tiny")
    assert first.stdout == expected != ""
    assert "downloading our/tiny" in first.stderr
    hub.shutdown()
    hub.server_close()
    assert generate("our/tiny").stdout == expected
    assert "cannot be reached" in only_line(generate("our/other"))


def test_a_cached_model_asks_the_hub_nothing(hub, generate):
    assert generate("our/tiny").returncode == 0
    hub.paths.clear()
    done = generate("our/tiny", "--draft=our/tiny")
    assert (done.returncode, "downloading" in done.stderr, hub.paths) == (0, False, [])


def test_shards_and_revisions(hub, generate, tmp_path):
    tiny_model(seed=1).save_pretrained(tmp_path / "older", max_shard_size="100KB")
    hub.files["tiny", OLDER] = files_in(tmp_path / "older")
    assert "model.safetensors.index.json" in hub.files["tiny", OLDER]
    expected = generate(tmp_path / "older").stdout
    assert generate("our/tiny", "--revision=v1").stdout == expected != generate("our/tiny").stdout
    assert generate(f"our/tiny@{OLDER}").stdout == expected
    assert "revision 'v2'" in only_line(generate("our/tiny", "--revision=v2"))


def test_a_templates_own_file_comes_before_the_configs(hub, generate, tmp_path):
    folder = with_tokenizer(tmp_path / "chat", chat_template="hello")
    hub.files["chat", COMMIT] = files_in(folder)
    assert generate("our/chat", prompt="Hi").stdout == generate(folder, prompt="Hi").stdout != ""


@pytest.mark.parametrize("missing", ["chat_template.jinja", "generation_config.json"])
def test_what_another_program_left_out_of_the_cache(hub, generate, tmp_path, missing):
    folder = with_tokenizer(tmp_path / "chat", generation={"max_new_tokens": 4, "top_k": 1})
    hub.files["chat", COMMIT] = files = files_in(folder)
    cached = tmp_path / "home/hub/models--our--chat"
    for name, data in {"refs/main": COMMIT.encode()}.items() | {
        (f"snapshots/{COMMIT}/{name}", data) for name, data in files.items() if name != missing
    }:
        (cached / name).parent.mkdir(parents=True, exist_ok=True)
        (cached / name).write_bytes(data)
    options = {"prompt": "Hello"}
    generate.environment["HF_HUB_OFFLINE"] = "1"
    assert f"without {missing}" in only_line(generate("our/chat", **options))
    del generate.environment["HF_HUB_OFFLINE"]
    found, expected = (generate(name, "--json", **options).stdout for name in ("our/chat", folder))
    assert json.loads(found)["token_ids"] == json.loads(expected)["token_ids"]


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"model_type": "mamba"}, []),
        slow({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, []),
        ({"model_type": "mamba"}, ["--model=our/tiny", "--juror=our/odd"]),
        ({"model_type": "mlp_speculator", "emb_dim": 8}, ["--model=TINY", "--draft=our/odd"]),
    ],
)
def test_a_refusal_comes_before_any_weights(hub, generate, tiny_folder, changes, options):
    files = files_in(tiny_folder)
    config = json.dumps(json.loads(files["config.json"]) | changes).encode()
    hub.files["odd", COMMIT] = files | {"config.json": config}
    options = [option.replace("TINY", str(tiny_folder)) for option in options]
    assert "our/odd" in only_line(generate("our/odd", *options))
    assert not [path for path in hub.paths if path.endswith(".safetensors")]


def test_an_unknown_model(generate):
    assert "check the name" in only_line(generate("our/absent"))


def test_a_gated_model(generate):
    line = only_line(generate("our/gated"))
    assert "https://huggingface.co/our/gated" in line
    assert "hf auth login" in line


def test_auto_falls_back_to_lookup_with_a_notice(generate, tmp_path):
    sizes = {"vocab_size": 49152, "hidden_size": 960, "tie_word_embeddings": True}
    done = generate(save_tiny(tmp_path / "smol-like", **sizes))
    notice, start, *_ = done.stderr.splitlines()
    assert done.returncode == 0
    assert notice.startswith("notice: drafting by lookup")
    assert "draft: lookup" in start


@pytest.mark.parametrize(
    ("kind", "vocabulary", "width", "draft"),
    [
        ("gpt2", 50257, 1280, "openai-community/gpt2"),
        ("gpt2", 50257, 768, None),
        ("llama", 49152, 2048, "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("llama", 128256, 4096, "unsloth/Llama-3.2-1B-Instruct"),
        ("qwen2", 152064, 3584, "Qwen/Qwen2.5-0.5B-Instruct"),
        ("qwen3", 151936, 4096, "Qwen/Qwen3-0.6B"),
        ("mistral", 32000, 4096, None),
    ],
)
def test_auto_picks_the_familys_smallest(kind, vocabulary, width, draft):
    values = {"model_type": kind, "vocab_size": vocabulary}
    values["n_embd" if kind == "gpt2" else "hidden_size"] = width
    pair = pair_for(Config("model", values))
    assert (pair and pair.draft(chats=True)) == draft


def test_auto_reads_a_multimodal_checkpoints_text_config():
    values = {"model_type": "gemma3", "text_config": {"hidden_size": 2560}}  # as Gemma 3 4B's
    assert pair_for(Config("model", values)).draft(chats=False) == "unsloth/gemma-3-270m"
    values["text_config"]["hidden_size"] = 640
    assert pair_for(Config("model", values)) is None
