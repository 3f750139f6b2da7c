"""Runs a `llama-server` binary, of llama.cpp or of ik_llama.cpp, and times its replies."""

import json
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection, HTTPException
from itertools import count
from pathlib import Path
from typing import NamedTuple

from forerun import ForerunError

DRAFT = "DRAFT"  # stands for the draft model's file in flags
_PATIENCE_S = 600  # for a start or a reply
_ALWAYS = "--jinja --cache-ram 0 --ctx-checkpoints 0"
_GREEDY = {"temperature": 0, "top_k": 1, "samplers": ["top_k"], "repeat_penalty": 1}


class Kind(NamedTuple):
    """An engine, and the flags that are worth trying with it."""

    name: str
    sign: str  # in its --help. The first kind that matches wins.
    plain: tuple[tuple[str, ...], ...]  # for each choice that is not about speculation, its options
    draft: str  # for a draft model, given the most draft tokens and their least probability
    lookups: tuple[str, ...]  # speculation with no model
    autotune: str | None
    long_lookups: tuple[str, ...]  # for replies that mostly copy


KINDS = (
    Kind(
        "ik_llama.cpp",
        "--run-time-repack",
        (("-rtr -thp", "-thp"), ("-fa on", "-fa off")),
        f"-md {DRAFT} --spec-type draft:n_max={{}},p_min={{}}",
        (
            "--spec-type suffix:n_max=8,n_min=1,suffix_min_match_len=3",
            "--spec-type suffix:n_max=4,n_min=1,suffix_min_match_len=2",
            "--spec-type ngram-mod:n_max=7,n_min=1,ngram_size_n=4",
        ),
        "--spec-autotune",
        (
            "--spec-type suffix:n_max=16,n_min=1,suffix_min_match_len=3",
            "--spec-type ngram-mod:n_max=32,n_min=2,ngram_size_n=8",
        ),
    ),
    Kind(
        "llama.cpp",
        "--flash-attn",
        (("-fa on", "-fa off"),),
        f"-md {DRAFT} --spec-type draft-simple --spec-draft-n-max {{}} --spec-draft-p-min {{}}",
        (
            "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3",
            "--spec-type ngram-map-k --spec-ngram-map-k-size-n 3 --spec-ngram-map-k-size-m 7",
            "--spec-type ngram-mod --spec-ngram-mod-n-match 4 --spec-ngram-mod-n-min 1 "
            "--spec-ngram-mod-n-max 7",
        ),
        None,
        (
            "--spec-type ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 15",
            "--spec-type ngram-mod --spec-ngram-mod-n-match 8 --spec-ngram-mod-n-min 2 "
            "--spec-ngram-mod-n-max 31",
        ),
    ),
)


class Peer(NamedTuple):
    path: Path
    kind: Kind
    version: str

    @classmethod
    def at(cls, path: str) -> "Peer":
        """Asks a binary what it is."""
        binary = Path(path).expanduser().absolute()
        usage = _says(binary, "--help")
        version = re.search(r"^version: (.+)", _says(binary, "--version"), re.M)
        kinds = [kind for kind in KINDS if kind.sign in usage and "--port" in usage]
        if not (version and kinds):
            raise ForerunError(f"{path} does not answer --help and --version as llama-server does")
        return cls(binary, kinds[0], version[1].strip())


def _says(binary: Path, flag: str) -> str:
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    try:
        return subprocess.run([binary, flag], stdin=subprocess.DEVNULL, timeout=60, **output).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ForerunError(f"cannot run {binary} ({error}): give a llama-server binary") from None


class Launch(NamedTuple):
    """What all servers of one race are started with."""

    file: Path
    draft_file: Path | None
    threads: int
    context: int
    log: Path
    slots: int = 1  # each has the whole context

    @property
    def draft_name(self) -> str:
        return self.draft_file.name if self.draft_file else ""

    @contextmanager
    def server(self, peer: Peer, flags: str):
        """Yields a Server. Between replies it is suspended, so that its threads cannot spin while
        another engine is timed."""
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        command = [peer.path, "--host", "127.0.0.1", "--port", port, "-m", self.file]
        command += ["-t", self.threads, "-c", self.context * self.slots, "--parallel", self.slots]
        command += _ALWAYS.split()
        command += [self.draft_file if word == DRAFT else word for word in flags.split()]
        env = {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_")}
        with self.log.open("a") as log:
            print("\n$", *command, file=log, flush=True)
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(map(str, command), cwd=self.log.parent, env=env, **streams)

        def failure(what: str) -> ForerunError:
            return ForerunError(f"{peer.path} with `{flags}` {what}: see {self.log}")

        try:
            if not _comes_up(process, port):
                raise failure("did not start")
            yield Server(process, port, failure)
        finally:
            process.kill()
            process.wait()


class Server(NamedTuple):
    process: subprocess.Popen
    port: int
    failure: Callable[[str], ForerunError]

    def __call__(self, ids: list[int], max_tokens: int, reuse: bool = False) -> dict:
        """Times one greedy reply. With `reuse`, the server may keep a prefix of its last prompt."""
        return self.batch([ids], max_tokens, reuse)[0]

    def batch(self, prompts: list[list[int]], max_tokens: int, reuse: bool) -> list[dict]:
        """Sends the prompts at once, each to its own slot."""
        self.process.send_signal(signal.SIGCONT)
        with ThreadPoolExecutor(len(prompts)) as threads:
            runs = list(threads.map(partial(self._reply, max_tokens, reuse), count(), prompts))
        self.process.send_signal(signal.SIGSTOP)
        return runs

    def _reply(self, max_tokens: int, reuse: bool, slot: int, ids: list[int]) -> dict:
        request = {"prompt": ids, "n_predict": max_tokens, "cache_prompt": reuse, "id_slot": slot}
        started = time.perf_counter()
        try:
            answer = _ask(self.port, "POST", "/completion", json.dumps(request | _GREEDY))
        except (OSError, HTTPException) as error:
            status = self.process.poll()
            ended = "" if status is None else f" and ended with status {status}"
            raise self.failure(f"failed a request ({error}){ended}") from None
        waited_s, timings = time.perf_counter() - started, answer["timings"]
        if timings["prompt_n"] != len(ids) and not reuse:
            raise self.failure(f"prefilled {timings['prompt_n']} of a prompt's {len(ids)} tokens")
        # Both engines divide their time at the first token, as Forerun's statistics do. Timing a
        # stream in the client would instead take a core from them for each token.
        return {
            "prompt_tokens": len(ids),
            "cached_tokens": len(ids) - timings["prompt_n"],
            "tokens": timings["predicted_n"],
            "first_token_s": timings["prompt_ms"] / 1000,
            "decode_s": timings["predicted_ms"] / 1000,
            "waited_s": waited_s,
            "drafted": timings.get("draft_n", 0),
            "accepted": timings.get("draft_n_accepted", 0),
        }


def _comes_up(process: subprocess.Popen, port: int) -> bool:
    deadline = time.monotonic() + _PATIENCE_S
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError, HTTPException):
            _ask(port, "GET", "/health")
            return True
        time.sleep(0.05)
    return False


def _ask(port: int, *request: str) -> dict:
    with closing(HTTPConnection("127.0.0.1", port, timeout=_PATIENCE_S)) as connection:
        connection.request(*request, headers={"Content-Type": "application/json"})
        if (response := connection.getresponse()).status != 200:
            raise HTTPException(f"status {response.status}")
        return json.load(response)
