"""The HTTP server, driven by real clients."""

import json
import random
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np
import psutil

from benchmarks.internals import leaked_pages
from benchmarks.settings import SMALL, Settings, defaults, from_tests
from benchmarks.table import Figure, Table, megabytes


@defaults(per_task=1, max_tokens=64)
def server(settings: Settings) -> Table:
    """Compares one HTTP client with the library, and eight clients with one."""
    # Each way has its own engine, since lookup remembers replies.
    library, totals = settings.load().with_draft(settings.draft), defaultdict(lambda: np.zeros(2))

    def in_library(prompt):
        stats = library.generate(prompt, **settings.greedy).stats
        return stats.tokens - 1, stats.decode_s

    serving_command = from_tests("serving.py", "serving_command")
    with ExitStack() as stack:
        one, eight, plain = (
            stack.enter_context(serving_command(*settings.flags(draft=draft)))[1]
            for draft in (settings.draft, settings.draft, "none")
        )
        singly = [("library", in_library), ("one", partial(_streamed, one, settings.max_tokens))]
        at_once = [("eight", eight), ("plain", plain)]
        for prompts in settings.batches():
            for prompt in prompts:
                singly.reverse()
                for way, measure in singly:
                    totals[way] += measure(prompt)
            at_once.reverse()
            for way, served in at_once:
                totals[way] += _together(served, settings.max_tokens, prompts)
    speed = {way: Figure(tokens / seconds) for way, (tokens, seconds) in totals.items()}
    rows = {
        "The library, tokens/s": speed["library"],
        "One client, tokens/s": speed["one"],
        "Eight clients, tokens/s": speed["eight"],
        "One client, relative to the library": speed["one"] / speed["library"],
        "Eight clients, relative to one": speed["eight"] / speed["one"],
        "Eight clients, relative to eight with no draft": speed["eight"] / speed["plain"],
    }
    return Table(rows)


def _streamed(served, max_tokens, prompt):
    """Returns the tokens after the first, and the seconds that the client waited for them."""
    chunks = served.chat(prompt, temperature=0, max_tokens=max_tokens, stream=True)
    arrivals = [(time.perf_counter(), chunk.choices[0]) for chunk in chunks][1:]
    return arrivals[-1][1].forerun["stats"]["tokens"] - 1, arrivals[-1][0] - arrivals[0][0]


def _together(served, max_tokens, prompts):
    for prompt in prompts:  # so that only decoding is left to time
        _streamed(served, 16, prompt)  # enough tokens for a draft model to read it too
    started = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as threads:
        runs = list(threads.map(partial(_streamed, served, max_tokens), prompts))
    return sum(tokens + 1 for tokens, _ in runs), time.perf_counter() - started


@defaults(model=SMALL)
def soak(settings: Settings) -> Table:
    """Sends the server 2,000 mixed requests, and looks for errors and leaks."""
    llm, outcomes, rows = settings.load().with_draft(settings.draft), Counter(), {}
    with from_tests("serving.py", "serving")(llm) as served, ThreadPoolExecutor(12) as threads:
        for count in (750, 2000):
            numbers = range(outcomes.total(), settings.scaled(count))
            outcomes.update(threads.map(partial(_mixed_request, served), numbers))
            resident = psutil.Process().memory_info().rss
            rows[f"Memory after {count:,} requests, MB"] = megabytes(resident)
    errors = sum(count for (_, status), count in outcomes.items() if status >= 500)
    rows["Server errors"] = Figure(errors, ".0f")
    rows["KV cache pages leaked"] = Figure(leaked_pages(llm), ".0f")
    return Table(rows, notes=[f"{n} {kind}: status {code}" for (kind, code), n in outcomes.items()])


def _mixed_request(served, number):
    """Returns the kind of request, and its status. A tenth are dropped, and a tenth malformed."""
    chance, path = random.Random(number), "/v1/chat/completions"
    words = chance.choices(["rivers", "cats", "maths", "Paris", "bread", "rain", "music"], k=2)
    body = {"messages": [{"role": "user", "content": f"{number}: {' and '.join(words)}?"}]}
    body |= {"max_tokens": chance.randint(1, 8), "stream": chance.random() < 0.5}
    as_json = {"response_format": {"type": "json_object"}}
    body |= chance.choice([{}, {"n": 2}, {"logprobs": True}, as_json, {"prediction": "Cats and"}])
    if number % 10 == 0:
        with served.http.stream("POST", path, json=body | {"stream": True, "max_tokens": 500}) as r:
            lines = r.iter_lines()
            for _ in range(chance.randint(1, 4)):
                next(lines, None)
        return "dropped", r.status_code
    if number % 10 == 1:
        spoilt = [json.dumps(body | bad) for bad in ({"n": -1}, {"messages": 3}, {"top_k": "x"})]
        content = chance.choice([*spoilt, json.dumps(body)[:-9]])
        return "malformed", served.http.post(path, content=content).status_code
    response = served.http.post(path, json=body)  # a stream reports its failure in the body
    return "valid", 500 if '{"error"' in response.text else response.status_code
