"""The speed of `reason`, which decodes several branches of one prompt at once."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.processes import run_forerun
from benchmarks.settings import Settings, defaults, from_tests
from benchmarks.table import Figure, Table

_QUESTIONS = [
    "A shop sells pens at 3 for $2 and pads at $1.50 each. What do 12 pens and 5 pads cost?",
    "Mia reads 18 pages a day on weekdays and twice that at weekends. How many in 3 weeks?",
]


@defaults(max_tokens=128)
def branches(settings: Settings) -> Table:
    """Times eight replies as branches, one after another, and as a batch in transformers."""
    import torch
    from transformers import AutoModelForCausalLM

    loaded, rest, seconds = settings.load(), settings.max_tokens - 1, np.zeros(3)
    model = AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.bfloat16)
    together, apart = (loaded.with_draft(settings.draft) for _ in range(2))
    for question in _QUESTIONS:
        times = [time.perf_counter()]
        found = together.reason(question, max_tokens=settings.max_tokens).branches
        found = [branch for branch in found if len(branch.token_ids) > 1]  # else it ended at once
        starts = [together.encode(question) + branch.token_ids[:1] for branch in found]
        times.append(time.perf_counter())
        for start, branch in zip(starts, found, strict=True):
            reply = apart.generate(start, temperature=0, max_tokens=rest)
            assert reply.token_ids == branch.token_ids[1:]
        times.append(time.perf_counter())
        model.generate(torch.tensor(starts), max_new_tokens=rest, do_sample=False)
        seconds += np.diff([*times, time.perf_counter()]) / len(_QUESTIONS)
    labels = (
        "As branches of `reason`",
        "One after another, with the draft",
        "As one batch in transformers",
    )
    rows = dict(zip(labels, map(Figure, seconds), strict=True))
    return Table(rows, ("Seconds for eight replies", "Measured"))


@defaults(max_tokens=256)
def questions(settings: Settings) -> Table:
    """Reasons about twenty math problems as a batch, through the server, and one at a time."""
    lines = settings.data_file("gsm8k.jsonl").read_text().splitlines()[: settings.scaled(20)]
    asked, limit = [json.loads(line)["question"] for line in lines], settings.max_tokens
    (source := settings.work_file("questions.jsonl")).write_text("\n".join(lines))
    (out := settings.work_file("questions.out.jsonl")).unlink(missing_ok=True)
    llm, alone, alone_s = settings.load().with_draft(settings.draft), [], 0.0

    def one_at_a_time(part):
        started = time.perf_counter()
        alone.extend(llm.reason(question, max_tokens=limit).to_dict() for question in part)
        return time.perf_counter() - started

    # Its halves come before and after the other ways, so a drift of the machine's speed cancels.
    alone_s += one_at_a_time(asked[: len(asked) // 2])
    command = "batch", source, "-o", out, "--reason", f"--max-tokens={limit}"
    batch_s = run_forerun(*command, *settings.flags()).work_s
    with from_tests("serving.py", "serving_command")(*settings.flags()) as (_, served):

        def over_http(question):
            reply = served.chat(question, max_tokens=limit, extra_body={"reason": True})
            return reply.choices[0].forerun

        started = time.perf_counter()
        with ThreadPoolExecutor(8) as clients:
            by_server = list(clients.map(over_http, asked))
        server_s = time.perf_counter() - started
    alone_s += one_at_a_time(asked[len(asked) // 2 :])

    by_batch = map(json.loads, out.read_text().splitlines())
    differing = sum(
        any(
            own[key] != results[0][key]
            for own in results
            for key in ("answer", "score", "branches")
        )
        for results in zip(alone, by_batch, by_server, strict=True)
    )
    rows = {
        "Questions whose answers, scores or branches differ": Figure(differing, ".0f"),
        "One at a time, s": Figure(alone_s),
        "As a batch, s": Figure(batch_s),
        "From eight clients of the server, s": Figure(server_s),
        "The batch's speed, relative to one at a time": alone_s / batch_s,
    }
    return Table(rows)
