"""A hub on the loopback interface, and small models in the places where users keep theirs."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import gguf
import numpy as np
from gguf_files import write_gguf
from support import CHATML, save_tiny, sentencepiece_tokenizer

COMMIT, OLDER, NEWER = "a" * 40, "b" * 40, "c" * 40
_BUILT = sentencepiece_tokenizer()
TOKENS = list(map(_BUILT.id_to_token, range(_BUILT.get_vocab_size())))


class _Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, unquote(self.path.partition("?")[0])
        server.paths.append(path)
        status, headers, body = 404, {}, b""
        listing = path.startswith("/api/") and server.lists
        start, middle = ("/api/models/our/", "/revision/") if listing else ("/our/", "/resolve/")
        name, _, place = path.removeprefix(start).partition(middle)
        revision, _, file = place.partition("/")
        commit = server.branches.get(revision, revision)
        files = server.files.get((name, commit), {})
        if place and (name, COMMIT) not in server.files:
            status = 401
            headers = {"X-Error-Code": "GatedRepo" if name == "gated" else "RepoNotFound"}
        elif listing and server.listing_status != 200:
            status = server.listing_status
        elif listing and files:
            sizes = {each: server.sizes.get(each, len(data)) for each, data in files.items()}
            siblings = [{"rfilename": each, "size": size} for each, size in sizes.items()]
            info = {"id": f"our/{name}", "sha": commit, "siblings": siblings, "gguf": server.gguf}
            status, body = 200, json.dumps(info).encode()
        elif listing:
            headers = {"X-Error-Code": "RevisionNotFound"}
        elif file in files:
            status, body = 200, files[file]
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}
            server.downloads += [file] * (self.command == "GET")
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@contextmanager
def serving_hub(lists=True):
    """Serves `files`, by the name after our/ and the commit. Some mirrors serve no listing."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as server:
        server.files, server.sizes, server.paths, server.downloads = {}, {}, [], []
        server.listing_status = 200
        server.lists, server.gguf, server.branches = lists, None, {"main": COMMIT, "v1": OLDER}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def small_gguf(path, width=32, layers=3, dtype="F16", seed=0, tokens=TOKENS, keys=None, **writing):
    """Writes a random Llama that chats, with the tokens of `sentencepiece_tokenizer`."""
    random, kind = np.random.default_rng(seed), gguf.GGMLQuantizationType[dtype]

    def matrix(rows):
        return gguf.quantize(random.normal(0, 0.3, (rows, width)).astype("f4"), kind), dtype

    tensors = {"token_embd.weight": matrix(len(tokens)), "output_norm.weight": np.ones(width, "f4")}
    for layer in range(layers):
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            tensors[f"blk.{layer}.{name}.weight"] = matrix(width)
        for name in ("attn_norm", "ffn_norm"):
            tensors[f"blk.{layer}.{name}.weight"] = np.ones(width, "f4")
    own = {
        "general.architecture": "llama",
        "llama.block_count": layers,
        "llama.context_length": 256,
        "llama.embedding_length": width,
        "llama.feed_forward_length": width,
        "llama.attention.head_count": 2,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [-float(index) for index in range(len(tokens))],
        "tokenizer.ggml.token_type": [6 if "<0x" in t else 3 if t[0] == "<" else 1 for t in tokens],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": CHATML,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_gguf(path, own | (keys or {}), tensors, **writing)


def small_checkpoint(folder, width=24, seed=0):
    """Saves a Llama that chats, with the same tokens."""
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 3}
    save_tiny(folder, seed=seed, vocab_size=len(TOKENS), eos_token_id=2, **sizes)
    _BUILT.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHATML}))
    return folder


def add_to_cache(home, repository, files, commit=COMMIT):
    """Puts files into the hub's cache as another program would."""
    folder = home / "hub" / f"models--{repository.replace('/', '--')}"
    placed = {f"snapshots/{commit}/{name}": data for name, data in files.items()}
    for name, data in (placed | {"refs/main": commit.encode()}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def add_to_ollama(store, place, **layers):
    """Adds a manifest at registry/namespace/name/tag. Each keyword is a layer's type, or config."""
    listed = []
    for kind, data in layers.items():
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        (store / f"blobs/sha256-{digest}").write_bytes(data)
        media_type = f"application/vnd.ollama.image.{kind}"
        listed.append({"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)})
    config = {"config": listed.pop(list(layers).index("config"))} if "config" in layers else {}
    manifest = store / "manifests" / place
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed, **config}))
    return manifest
