"""Speed-ups over plain decoding. The engines take turns prompt by prompt."""

import json
from pathlib import Path

import forerun
from benchmarks import random_model
from benchmarks.settings import Settings, defaults
from benchmarks.table import Figure, Table
from forerun.api.workload import BUILT_IN, Case
from forerun.bench.bench import PLAIN, Result, run_cases, summarize
from forerun.bench.passes import time_passes


def race(settings: Settings, loaded, cases, drafts: list, **options) -> list[Result]:
    """Returns the result of plain decoding, and then each draft's. All must write the same text."""
    engines = {n or PLAIN: loaded.with_draft(draft) for n, draft in enumerate(["none", *drafts])}
    results = summarize(cases, run_cases(engines, cases, settings.greedy | options)).overall
    assert all(result.same_text for result in results.values())
    return list(results.values())


def decoding(settings: Settings) -> Table:
    """Measures the speed-up over plain decoding for several samplers, weight types and tasks."""
    loaded, cases = settings.load(), settings.cases()

    def drafted(loaded, cases, **options):
        return race(settings, loaded, cases, [settings.draft], **options)[1]

    _, greedy, no_model = race(settings, loaded, cases, [settings.draft, ["lookup", "recycle"]])
    prompts = settings.work_file("prompts.jsonl")
    prompts.write_text("\n".join(json.dumps(vars(case)) for case in cases))
    sizes = {"prompt_tokens": settings.scaled(300), "reply_tokens": settings.max_tokens}
    expected = forerun.estimate(prompts=prompts, **sizes, **settings.loading()).speedup
    error = abs(expected / greedy.speedup - 1)
    lines = Path(random_model.__file__).read_text().splitlines(keepends=True)
    source = "".join(lines[: settings.scaled(60)])
    request = "Rename LLAMA_3_8B to LARGE_MODEL in this file. Reply with the whole file."
    edit = Case("edit", f"{request}\n\n```python\n{source}```")
    edited = drafted(loaded, [edit], prediction=source, max_tokens=settings.scaled(600))
    stories = drafted(loaded, BUILT_IN[5::6], temperature=1, max_tokens=settings.scaled(128))
    rows = {
        "Greedy": greedy.speedup,
        "Temperature 0.7": drafted(loaded, cases, temperature=0.7).speedup,
        "An int8 target": drafted(settings.load(weights="int8"), cases).speedup,
        "An int4 target": drafted(settings.load(weights="int4"), cases).speedup,
        "No draft model, only `lookup` and `recycle`": no_model.speedup,
        "Editing a 60-line file that is given as `prediction`": edited.speedup,
        "Stories at temperature 1, prefill included": stories.request_speedup,
        "Error of the greedy speed-up that `estimate` predicts": Figure(error, ".0%"),
    }
    note = f"Greedy decoding yields {greedy.tokens_per_pass:.2f} tokens per pass."
    return Table(rows, ("Case", "Speed-up"), [note])


def long_context(settings: Settings) -> Table:
    """Measures decoding with 4,000 tokens of context."""
    loaded, length = settings.load(), settings.scaled(4000)
    model, llm = loaded.model, loaded.with_draft("none")
    cases = [Case("long", prompt) for prompt in settings.long_prompts(llm, 4000)]
    plain, drafted = race(settings, loaded, cases, [settings.draft])
    short_s = time_passes(model, (1,), context=64, repeats=30).by_rows[1]
    short, long = (model.weight_bytes + n * model.bytes_per_token for n in (64, length + 50))
    rows = {
        "Speed-up": drafted.speedup,
        "Plain time per token, relative to a short context": 1 / plain.tokens_per_s / short_s,
        "Bytes read per token, relative to a short context": long / short,
    }
    return Table(rows)


@defaults(model="openai-community/gpt2", draft="distilbert/distilgpt2")
def gpt2(settings: Settings) -> Table:
    """Measures the speed-up of a model so small that the engine's own time matters."""
    loaded, cycle = settings.load(), Case("cycle", " red green blue" * 6)
    _, repeating = race(settings, loaded, [cycle], ["auto"], max_tokens=settings.scaled(200))
    _, prose = race(settings, loaded, BUILT_IN, [settings.draft], temperature=0.7)
    rows = {
        "Speed-up on a repeating text": repeating.speedup,
        "Speed-up on prose with distilgpt2 as the draft, prefill included": prose.request_speedup,
    }
    return Table(rows)
