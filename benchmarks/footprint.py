"""Start-up time and memory."""

import json
import tracemalloc
from pathlib import Path

import psutil

from benchmarks import random_gguf, random_model
from benchmarks.internals import models_of
from benchmarks.kernels import BANDWIDTH, bandwidth_share
from benchmarks.processes import Run, run_forerun
from benchmarks.settings import SMALL, Settings, defaults
from benchmarks.table import Figure, Table, megabytes
from forerun.api.loading import Loaded

QUESTION = "generate", "Why is the sky blue?", "--max-tokens=64", "--seed=0"
_RANDOM_8B = "random-8b"
_ENDLESS = '--logit-bias={"2": -100}'  # bans SmolLM2's end token
_TEXT = "The harbour closed after the river silted up, and for years the warehouses stood empty. "


def startup(settings: Settings) -> Table:
    """Measures the time to the first token and the peak memory of `forerun generate`."""
    run, _, beyond = _first_reply(settings, settings.load())
    rows = {
        "Time to the first token, s": Figure(run.first_output_s),
        "Peak memory beyond the weights and KV cache, MB": megabytes(beyond),
    }
    return Table(rows)


def _first_reply(settings: Settings, loaded: Loaded) -> tuple[Run, str, int]:
    """Returns a run of `forerun generate`, what it loaded, and its peak memory beyond the weights
    and KV caches."""
    llm = loaded.with_draft(settings.draft)
    needed = sum(model.weight_bytes + 128 * model.bytes_per_token for model in models_of(llm))
    run_forerun("generate", "Hi", "--max-tokens=1", *settings.flags())  # warms the disk cache
    run = run_forerun(*QUESTION, *settings.flags())
    return run, llm.description, run.peak_bytes - needed


def gguf_startup(settings: Settings) -> Table:
    """Measures the time to the first token and the memory, for the first of the --files."""
    return _gguf_footprint(settings, settings.gguf_files()[0])


@defaults(model=_RANDOM_8B, draft="none")
def gguf_large(settings: Settings) -> Table:
    """Measures the same for a random Q4_K_M file of Llama-3-8B's shape (5 GB on disk)."""
    is_8b = settings.model == _RANDOM_8B
    sizes = random_model.LLAMA_3_8B if is_8b else random_model.sizes_of(settings.model)
    name = _RANDOM_8B if is_8b else random_model.name_for(sizes)
    return _gguf_footprint(settings, random_gguf.write(settings.work_file(f"{name}.gguf"), sizes))


def _gguf_footprint(settings: Settings, file: Path) -> Table:
    settings = settings._replace(model=str(file))
    loaded = settings.load()
    run, description, beyond = _first_reply(settings, loaded)
    packed, size = (
        loaded.model.weight_bytes,
        sum(p.stat().st_size for p in loaded.source.gguf.paths),
    )
    rows = {
        "File": file.name,
        "File's size, MB": megabytes(size),
        "Time to the first token, s": Figure(run.first_output_s),
        "Packed weights, relative to the file": Figure(packed / size, ".3f"),
        "Peak memory, MB": megabytes(run.peak_bytes),
        "Peak memory beyond the file, draft and KV cache, MB": megabytes(beyond + packed - size),
    }
    return Table(rows, notes=[description])


@defaults(model=_RANDOM_8B, weights="int4", draft="none")
def large_model(settings: Settings) -> Table:
    """Measures start-up and decoding with a random model of Llama-3-8B's shape (16 GB on disk)."""
    if settings.model == _RANDOM_8B:
        folder = random_model.write(settings.work_file(_RANDOM_8B), random_model.LLAMA_3_8B)
        settings = settings._replace(model=str(folder))
    run = run_forerun(
        "generate", "--prompt-ids=1,2,3,4,5,6,7,8", "--max-tokens=1", *settings.flags()
    )
    loaded = settings.load()
    embedding = loaded.model.vocab_size * loaded.model.hidden_size * 8.5 / 8  # looked up, not read
    rows = {
        "Time to the first token, s": Figure(run.first_output_s, ".0f"),
        "Peak memory, GB": Figure(run.peak_bytes / 1e9),
        BANDWIDTH: bandwidth_share(loaded, [[1, 2, 3]] * settings.scaled(9), embedding),
    }
    return Table(rows)


@defaults(model=SMALL, weights="int8")
def memory(settings: Settings) -> Table:
    """Checks that memory stays flat over many short requests, and over a long batch file."""
    llm, held = settings.load().with_draft(random_model.useless_draft(settings)), []
    tracemalloc.start()
    for numbers in (
        range(settings.scaled(200)),
        range(settings.scaled(200), settings.scaled(1000)),
    ):
        for number in numbers:
            llm.generate([number + 9, 5, 6, 7], max_tokens=4)
        held.append((tracemalloc.get_traced_memory()[0], psutil.Process().memory_info().rss))
    tracemalloc.stop()
    rows = {
        "Growth of Python's heap over 800 requests, MB": (held[1][0] - held[0][0]) / 1e6,
        "Growth of the process over 800 requests, MB": megabytes(held[1][1] - held[0][1]),
    }
    for count in (1000, 10_000):
        source, out = settings.work_file("batch.jsonl"), settings.work_file("batch.out.jsonl")
        lines = (json.dumps({"id": n, "prompt": f"{n}"}) for n in range(settings.scaled(count)))
        source.write_text("\n".join(lines))
        out.unlink(missing_ok=True)  # the command would resume from it
        run = run_forerun("batch", source, "-o", out, "--raw", "--max-tokens=3", *settings.flags())
        rows[f"Peak for a batch file of {count:,} lines, MB"] = megabytes(run.peak_bytes)
    return Table(rows)


@defaults(model=SMALL)
def scaling(settings: Settings) -> Table:
    """Measures how time and peak memory grow when a job is ten times as large."""

    def run(*arguments, stdin=""):
        done = run_forerun(*arguments, "--seed=0", *settings.flags(), stdin=stdin)
        return f"{done.work_s:.1f} s, {done.peak_bytes / 1e6:.0f} MB"

    def sums(count, form=str):
        return "\n".join(form(f"What is {n} squared?") for n in range(count))

    def prompt(sentences):
        return run("generate", "-", "--max-tokens=1", stdin=_TEXT * sentences)

    def reply(tokens):
        return run(
            "generate", "Tell a story.", _ENDLESS, "--temperature=1", f"--max-tokens={tokens}"
        )

    def batch(size):
        options = _ENDLESS, "--max-tokens=12", f"--concurrency={size}"
        return run("batch", "-", *options, stdin=sums(size, json.dumps))

    jobs = {
        "A prompt of 500 tokens": (prompt, 28),
        "A reply of 200 tokens": (reply, 200),
        "A batch of 16 requests at once": (batch, 16),
        "A chat of 8 turns": (lambda turns: run("chat", "--max-tokens=12", stdin=sums(turns)), 8),
    }
    rows = {
        label: [job(settings.scaled(size * factor)) for factor in (1, 10)]
        for label, (job, size) in jobs.items()
    }
    return Table(rows, ("Job", "At this size", "At ten times the size"))
