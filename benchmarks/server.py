"""The HTTP server, driven by real clients."""

import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np

from benchmarks.settings import Settings, defaults, from_tests
from benchmarks.table import Figure, Table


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
