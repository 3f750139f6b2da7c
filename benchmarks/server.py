"""The server against the library, with eight clients, and under 2,000 mixed requests."""

import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np
import psutil
import workload
from workload import DRAFT, ROOT, TARGET

import forerun
from forerun.api.llm import service_of
from forerun.api.loading import load_target

sys.path.append(str(ROOT / "tests"))
from serving import serving, serving_command

TOKENS = 64


def streamed(served, prompt, max_tokens=TOKENS):
    """The tokens after the first, and the seconds that a client waited for them."""
    chunks = served.chat(prompt, temperature=0, max_tokens=max_tokens, stream=True)
    arrivals = [(time.perf_counter(), chunk.choices[0]) for chunk in chunks][1:]
    return arrivals[-1][1].forerun["stats"]["tokens"] - 1, arrivals[-1][0] - arrivals[0][0]


def together(served, prompts):
    for prompt in prompts:  # so that only decoding is left to time
        streamed(served, prompt, max_tokens=2)
    started = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as threads:
        tokens = sum(count + 1 for count, _ in threads.map(partial(streamed, served), prompts))
    return tokens, time.perf_counter() - started


def speed(arguments):
    """Each way has an engine of its own, since lookup remembers replies."""
    library, totals = forerun.load(), {}
    with ExitStack() as stack:
        one, eight, plain = (
            stack.enter_context(serving_command("--draft", draft))[1]
            for draft in ("auto", "auto", "none")
        )

        def in_library(prompt):
            stats = library.generate(prompt, temperature=0, max_tokens=TOKENS).stats
            return stats.tokens - 1, stats.decode_s

        def add(way, measured):
            totals[way] = [a + b for a, b in zip(totals.get(way, (0, 0)), measured, strict=True)]

        singly = [("The library", in_library), ("One client", partial(streamed, one))]
        at_once = [("Eight clients", eight), ("Eight clients, draft none", plain)]
        for prompts in workload.eights(arguments):
            for prompt in prompts:
                singly.reverse()
                for way, measure in singly:
                    add(way, measure(prompt))
            at_once.reverse()
            for way, served in at_once:
                add(way, together(served, prompts))
    for way, (tokens, seconds) in totals.items():
        print(f"| {way} | {tokens / seconds:.1f} |")


def turns(arguments):
    """Eight at once, with drafts and without, and with no HTTP."""
    loaded, seconds = load_target(TARGET), np.zeros(2)
    engines = [loaded.with_draft(draft) for draft in ("none", "auto")]
    services = [service_of(llm) for llm in engines]
    for prompts in workload.eights(arguments):
        for llm, service in zip(engines, services, strict=True):
            llm.generate_many(prompts, max_tokens=2)
            service.worker.wait()
        seconds += workload.take_turns(services, prompts, {"temperature": 0, "max_tokens": TOKENS})
    print(f"| Eight at once, against draft none | {seconds[0] / seconds[1]:.2f} |")


def mixed_request(served, number):
    chance = random.Random(number)
    words = chance.choices(["rivers", "cats", "maths", "Paris", "bread", "rain", "music"], k=2)
    body = {"messages": [{"role": "user", "content": f"{number}: {' and '.join(words)}?"}]}
    body |= {"max_tokens": chance.randint(1, 8), "stream": chance.random() < 0.5}
    body |= chance.choice(
        [
            {},
            {"n": 2},
            {"logprobs": True},
            {"response_format": {"type": "json_object"}},
            {"prediction": "Cats and"},
        ]
    )
    path = "/v1/chat/completions"
    if number % 10 == 0:
        with served.http.stream("POST", path, json=body | {"stream": True, "max_tokens": 500}) as r:
            lines = r.iter_lines()
            for _ in range(chance.randint(1, 4)):
                next(lines, None)
        return f"dropped {r.status_code}"
    if number % 10 == 1:
        spoilt = [
            json.dumps(body | fault) for fault in ({"n": -1}, {"messages": 3}, {"top_k": "x"})
        ]
        content = chance.choice([*spoilt, json.dumps(body)[:-9]])
        return f"malformed {served.http.post(path, content=content).status_code}"
    response = served.http.post(path, json=body)
    return "failed" if '{"error"' in response.text else f"whole {response.status_code}"


def soak(arguments):
    llm, outcomes = forerun.load(DRAFT), Counter()
    service = service_of(llm)
    with serving(llm) as served, ThreadPoolExecutor(12) as threads:
        for start in range(0, 2000, 250):
            outcomes.update(threads.map(partial(mixed_request, served), range(start, start + 250)))
            print(f"| {start + 250} requests | {psutil.Process().memory_info().rss / 1e6:.0f} MB |")
    service.worker.wait()
    service.engine.target.sequences.clear()
    print(dict(outcomes), "pages leaked:", len(service.engine.target.model.pages.holders))


if __name__ == "__main__":
    workload.run_part(__doc__, speed, turns, soak)
