"""The server under hostile bodies, and under a long run of mixed requests."""

import json
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import psutil

from benchmarks.internals import leaked_pages
from benchmarks.processes import progress
from benchmarks.settings import SMALL, Settings, defaults, from_tests
from benchmarks.table import Figure, Table, megabytes
from forerun.server.heap import use_one_heap

_CHAT, _TEXT = "/v1/chat/completions", "/v1/completions"
_HI = [{"role": "user", "content": "Hi"}]
_CACHE_MB = 128  # so that the prefix cache is full early, and any later growth is a leak


def _worst_bodies(scaled, context: int) -> dict[str, tuple[str, dict]]:
    """Each is about as large, or as costly, as the limits allow."""
    many, long = scaled(500_000), scaled(4_000_000)
    names = [f"k{n}" for n in range(scaled(2000))]
    containers = scaled(32_700)
    parts = [{"type": "text", "text": ""}] * containers
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"a": [1]}'}}
    turn = [*_HI, {"role": "assistant", "tool_calls": [call] * 6}]

    def chat(**fields):
        return _CHAT, {"messages": _HI, "max_tokens": 4} | fields

    def fitting(schema):
        return _TEXT, {"prompt": "JSON:", "max_tokens": 8, "response_format": {"schema": schema}}

    def objects(value):
        return {"type": "object", "properties": {name: value(n) for n, name in enumerate(names)}}

    own = {name: {"type": "string", "maxLength": 9 + n} for n, name in enumerate(names[:2])}
    tools = [
        {"type": "function", "function": {"name": name, "parameters": {"properties": own}}}
        for name in names[:128]
    ]
    return {
        "a million numbers as stop": chat(stop=[1] * 2 * many),
        "too many lists": chat(metadata={"a": [[]] * (many // 2)}),
        "empty lists": chat(metadata={"a": [[]] * containers}),
        "unknown fields": chat(**{f"{n:x}": 1 for n in range(many // 2)}),
        "logit_bias": chat(logit_bias={str(n): 1 for n in range(scaled(49_000))}),
        "stop_token_ids": chat(stop_token_ids=[1] * many),
        "stop strings": chat(stop=[f"{n:1024}" for n in range(64)], n=16),
        "content parts": chat(messages=[{"role": "user", "content": parts}]),
        "past calls": chat(messages=turn * scaled(2048)),
        "template variables": chat(chat_template_kwargs={"a": [[""] * 14] * containers}),
        "special tokens": chat(messages=[{"role": "user", "content": "<|im_end|>" * (long // 10)}]),
        "a long prompt": (_TEXT, {"prompt": "a b " * (long // 4)}),
        "a prompt of one word": (_TEXT, {"prompt": "=" * long}),
        "64 prompts of ids": (
            _TEXT,
            {"prompt": [[1] * min(many // 64, context - 1)] * 63 + [[-1]]},
        ),
        "a prediction": chat(prediction="a b " * (context // 2 - 40)),
        "a scored prompt": (_TEXT, {"prompt": [1] * scaled(400), "echo": True, "logprobs": 20}),
        "2,000 properties": fitting(objects(lambda n: {"type": "string", "maxLength": n})),
        "2,000 patterns": fitting(objects(lambda n: {"pattern": f"(?!x)a{{{n}}}"})),
        "a costly pattern": fitting({"type": "string", "pattern": "^(.*a.{40}){9}$"}),
        "a long enum": fitting({"enum": [f"{n:x}" for n in range(scaled(12_000))]}),
        "128 tools": chat(tools=tools, tool_choice="required"),
        "Responses items": (
            "/v1/responses",
            {"input": [{"role": "user", "content": parts}], "max_output_tokens": 4},
        ),
        "Messages blocks": (
            "/v1/messages",
            {"messages": [{"role": "user", "content": parts}], "max_tokens": 4},
        ),
        "tokenize": ("/tokenize", {"content": "a b " * scaled(65_000), "with_pieces": True}),
        "detokenize": ("/detokenize", {"tokens": [1] * scaled(131_000)}),
    }


@defaults(model=SMALL)
def hostile(settings: Settings) -> Table:
    """Sends the worst bodies ten at a time, while one client streams and one asks for /health."""
    flags = *settings.flags(), f"--cache-mb={_CACHE_MB}"
    with from_tests("serving.py", "serving_command")(*flags) as (process, served):
        threading.Thread(target=process.stderr.read, daemon=True).start()
        context = served.http.get("/v1/models").json()["data"][0]["max_model_len"]
        bodies = {
            name: (path, json.dumps(body, separators=(",", ":")))
            for name, (path, body) in _worst_bodies(settings.scaled, context).items()
        }
        memory, notes, figures = psutil.Process(process.pid).memory_info, [], []
        for _ in range(2):  # ordinary long prompts, which fill the prefix cache
            served.complete(random.choices(range(99), k=min(settings.scaled(4000), context // 2)))
        before = memory().rss
        for name, body in bodies.items():
            statuses, health, pause, seconds = _beside_a_stream(served, *body)
            time.sleep(0.5)
            figures.append((health, pause, sum(status >= 500 for status in statuses)))
            notes.append(
                f"{name}: status {set(statuses)} in {seconds:.1f} s, /health {health:.0f} ms, "
                f"pause {pause:.0f} ms, memory {memory().rss / 1e6:.0f} MB"
            )
            progress(notes[-1])
        health, pause, errors = zip(*figures, strict=True)
        rows = {
            "The slowest answer of `/health`, ms": Figure(max(health), ".0f"),
            "The longest pause of the stream, ms": Figure(max(pause), ".0f"),
            "Server errors": Figure(sum(errors), ".0f"),
            "Memory before, MB": megabytes(before),
            "Memory after, relative to before": memory().rss / before,
        }
    return Table(rows, notes=notes)


def _beside_a_stream(served, path: str, body: str) -> tuple[list[int], float, float, float]:
    """Returns ten statuses, the longest waits for /health and for a token in ms, and the time."""
    begun, done = threading.Event(), threading.Event()

    def stream() -> float:
        gaps, fields = [0.0], {"max_tokens": 200, "extra_body": {"ignore_eos": True}}
        while not done.is_set():
            times = []
            with served.complete([1], stream=True, **fields) as chunks:
                for _ in chunks:
                    times.append(time.perf_counter())
                    begun.set()
                    if done.is_set():
                        break
            gaps += [after - before for before, after in pairwise(times)]
        return max(gaps)

    def health() -> float:
        slowest = 0.0
        while not done.wait(0.01):
            started = time.perf_counter()
            served.http.get("/health").raise_for_status()
            slowest = max(slowest, time.perf_counter() - started)
        return slowest

    with ThreadPoolExecutor(12) as threads:
        watchers = [threads.submit(health), threads.submit(stream)]
        begun.wait(60)
        started, post = time.perf_counter(), partial(served.http.post, path, timeout=600)
        try:
            responses = list(threads.map(lambda data: post(content=data), [body.encode()] * 10))
        finally:
            done.set()
        seconds = time.perf_counter() - started
    return [r.status_code for r in responses], *(1000 * w.result() for w in watchers), seconds


@defaults(model=SMALL)
def soak(settings: Settings) -> Table:
    """Sends 20,000 mixed requests to all routes, and looks for errors and leaks."""
    use_one_heap()  # as `forerun serve` does
    llm = settings.load(cache_mb=_CACHE_MB).with_draft(settings.draft)
    outcomes, sizes = Counter(), {}
    with from_tests("serving.py", "serving")(llm) as served, ThreadPoolExecutor(12) as threads:
        for count in (5000, 10_000, 15_000, 20_000):
            numbers = range(outcomes.total(), settings.scaled(count))
            outcomes.update(threads.map(partial(_mixed_request, served), numbers))
            time.sleep(0.5)
            sizes[count] = psutil.Process().memory_info().rss
            progress(f"{count} requests: {sizes[count] / 1e6:.0f} MB")
    rows = {f"Memory after {n:,} requests, MB": megabytes(size) for n, size in sizes.items()}
    rows["Growth over the second half"] = Figure(sizes[20_000] / sizes[10_000] - 1, ".1%")
    errors = sum(count for (*_, status), count in outcomes.items() if status >= 500)
    rows["Server errors"] = Figure(errors, ".0f")
    rows["KV cache pages leaked"] = Figure(leaked_pages(llm), ".0f")
    notes = [
        f"{n} {kind} to {path}: status {code}" for (path, kind, code), n in sorted(outcomes.items())
    ]
    return Table(rows, notes=notes)


def _mixed_body(chance: random.Random, number: int) -> tuple[str, dict]:
    words = chance.choices(["rivers", "cats", "maths", "Paris", "bread", "rain", "music"], k=2)
    text = f"{number}: {' and '.join(words)}?"
    chat = {"messages": [{"role": "user", "content": text}]}
    schema, user = {"type": "object"}, f"user {chance.randrange(8)}"
    choices = {
        _CHAT: [
            chat | own
            for own in (
                {"n": 2},
                {"logprobs": True, "user": user},
                {"response_format": {"type": "json_object"}},
                {"prediction": "Cats and"},
                {"tools": [{"type": "function", "function": {"name": "f"}}]},
            )
        ],
        _TEXT: [
            {"prompt": text, "user": str(number)},
            {"prompt": text, "echo": True, "logprobs": 1},
        ],
        "/v1/responses": [
            {"input": text},
            {"input": text, "tools": [{"type": "function", "name": "f"}]},
        ],
        "/v1/messages": [chat, chat | {"tools": [{"name": "f", "input_schema": schema}]}],
        "/v1/messages/count_tokens": [chat],
        "/infill": [{"input_prefix": text, "input_suffix": "."}],
        "/tokenize": [{"content": text}],
        "/detokenize": [{"tokens": [number % 99]}],
    }
    return chance.choice([(path, body) for path, own in choices.items() for body in own])


def _mixed_request(served, number: int) -> tuple[str, str, int]:
    """Returns the route, the kind and the status. A tenth are dropped, and a tenth malformed."""
    chance = random.Random(number)
    if number % 50 == 2:
        path = chance.choice(
            ["/health", "/metrics", "/v1/models", "/v1/responses/x", "/", "/api/tags"]
        )
        return path, "plain", served.http.get(path).status_code
    path, body = _mixed_body(chance, number)
    if "token" not in path:
        body |= {"max_tokens": chance.randint(1, 8), "stream": chance.random() < 0.5}
    if number % 10 == 0 and "token" not in path:
        with served.http.stream("POST", path, json=body | {"stream": True, "max_tokens": 500}) as r:
            lines = r.iter_lines()
            for _ in range(chance.randint(1, 4)):
                next(lines, None)
        return path, "dropped", r.status_code
    if number % 10 == 1:
        spoilt = body | {chance.choice([*body]): chance.choice([-7, "x", [[]], {"a": None}])}
        content = chance.choice([json.dumps(spoilt), json.dumps(body)[:-3]])
        return path, "malformed", served.http.post(path, content=content).status_code
    response = served.http.post(path, json=body)  # a stream reports its failure in the body
    failed = response.status_code == 200 and '"error": {' in response.text
    return path, "valid", 500 if failed else response.status_code
