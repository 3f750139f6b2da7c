"""Downloads, against a hub of our own on the loopback interface."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import save_tiny

from forerun.checkpoints.config import Config
from forerun.checkpoints.pairs import draft_for

COMMIT = "a" * 40


@pytest.fixture
def hub(tiny_folder):
    files = {path.name: path.read_bytes() for path in tiny_folder.iterdir()}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            status, headers, body = 200, {"X-Repo-Commit": COMMIT}, b"{}"
            if "/api/" in self.path and ("/our/tiny" in self.path or "/our/gated" in self.path):
                listing = [
                    {"type": "file", "path": n, "size": len(files[n]), "oid": "0"} for n in files
                ]
                info = {
                    "id": "our/tiny",
                    "sha": COMMIT,
                    "siblings": [{"rfilename": n} for n in files],
                }
                body = json.dumps(listing if "/tree/" in self.path else info).encode()
            elif self.path.startswith("/our/tiny"):
                body = files[self.path.rsplit("/", 1)[1]]
                headers["ETag"] = hashlib.sha256(body).hexdigest()
            else:
                status = 401
                headers = {"X-Error-Code": "GatedRepo" if "gated" in self.path else "RepoNotFound"}
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def generate(hub, tmp_path):
    environment = {
        "PATH": os.environ["PATH"],
        "HF_HOME": str(tmp_path / "home"),
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
    }

    def run_generate(model, *more):
        options = ["--prompt-ids=1,2", "--max-tokens=4", "--seed=0", f"--model={model}"]
        command = [sys.executable, "-m", "forerun", "generate", *options, *more]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)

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


def test_only_a_missing_tokenizer_sends_a_cached_model_to_the_hub(hub, generate, tiny_folder):
    assert generate("our/tiny").returncode == 0
    hub.paths.clear()
    done = generate(tiny_folder, "--draft=our/tiny")
    assert (done.returncode, "downloading" in done.stderr, hub.paths) == (0, False, [])
    generate("our/tiny")
    assert hub.paths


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
        ("llama", 128256, 4096, "meta-llama/Llama-3.2-1B-Instruct"),
        ("qwen2", 152064, 3584, "Qwen/Qwen2.5-0.5B-Instruct"),
        ("qwen3", 151936, 4096, "Qwen/Qwen3-0.6B"),
        ("mistral", 32000, 4096, None),
    ],
)
def test_auto_picks_the_familys_smallest(kind, vocabulary, width, draft):
    values = {"model_type": kind, "vocab_size": vocabulary}
    values["n_embd" if kind == "gpt2" else "hidden_size"] = width
    assert draft_for(Config("model", values), has_chat_template=True) == draft
