"""Today's model families beside llama-server binaries, and what a mixture of experts gains."""

import gc
import statistics
import time
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks import random_gguf
from benchmarks.internals import attended_bytes, cache_prompts, forget_prompts, take_turns
from benchmarks.llama_server import Launch, Peer
from benchmarks.processes import decoding_speed, prefill_speed, progress, run_forerun
from benchmarks.race import peers_of, race, ratios_of, speeds_of
from benchmarks.settings import Settings, defaults
from benchmarks.table import Figure, Table, megabytes
from forerun import _native

_SHAPES = {"gpt-oss-20b": random_gguf.GPT_OSS_20B, "qwen3-moe-15b": random_gguf.QWEN3_MOE_15B}
_SHAPES |= {"qwen3.5-4b": random_gguf.QWEN_35_4B, "gemma-4-e4b": random_gguf.GEMMA_4_E4B}
_COLUMNS = "Figure", "Fastest peer", "Peer", "Forerun", "Ratio"
_SPEEDS = {"decoding": decoding_speed, "prefill": prefill_speed}
_PROMPT_TOKENS, _TURN_S = 512, 5
_ROUNDS = 7  # a shared machine's speed can drift by a third from one turn to the next


def _file(settings: Settings, name: str | Path) -> Path:
    if str(name) in _SHAPES:
        return random_gguf.write(
            settings.work_file(f"random-{name}.gguf"), _SHAPES[name]
        ).absolute()
    return Path(name).expanduser().absolute()


@defaults(max_tokens=48, files=tuple(_SHAPES))
def families(settings: Settings) -> Table:
    """Races with drafting off on each of the --files, of which the defaults are random (29 GB)."""
    peers, rows, notes = peers_of(settings._replace(draft_file=None), needs_draft=False), {}, []
    for file in (_file(settings, name) for name in settings.files):
        turns = _Turns(settings, file)
        ours = [turns.ours()]
        theirs = {
            f"{name} `{flags}`": (turn := partial(turns.theirs, peer, flags), [turn()])
            for name, peer in peers.items()
            for flags in map(" ".join, product(*peer.kind.plain))
        }
        # Only those that came near to the best in either figure run again.
        best = {key: max(runs[0][key] for _, runs in theirs.values()) for key in _SPEEDS}
        near = [own for own in theirs.values() if any(own[1][0][k] > 0.93 * best[k] for k in best)]
        for _ in range(_ROUNDS - 1):
            ours.append(turns.ours())
            for turn, runs in near:
                runs.append(turn())
        for key in _SPEEDS:
            speeds = {name: _median(runs, key) for name, (_, runs) in theirs.items()}
            name, own = max(speeds, key=speeds.get), _median(ours, key)
            rows[f"{file.stem}: {key}, tokens/s"] = [name, speeds[name], own, own / speeds[name]]
            notes.append(
                f"{file.stem}, {key}: " + ", ".join(f"{n} {s:.1f}" for n, s in speeds.items())
            )
        share = Figure(_median(ours, "share"), ".0%")
        rows[f"{file.stem}: share of the memory bandwidth"] = ["", "", "", share]
    return Table(rows, _COLUMNS, notes, grouped=True)


def _median(runs: list[dict], key: str) -> Figure:
    return Figure(statistics.median(run[key] for run in runs))


class _Turns:
    """Loads one engine at a time, since two copies of a large file would not fit in memory."""

    def __init__(self, settings: Settings, file: Path) -> None:
        self._settings, self._file = settings, file

    def ours(self) -> dict:
        """This comes first, since it also makes the prompt."""
        gc.collect()
        loaded, settings = self._settings.load(model=self._file), self._settings
        llm, model, pool = loaded.with_draft("none"), loaded.model, loaded.placement.machine.pool
        story = settings.long_prompts(llm, _PROMPT_TOKENS)[1]  # its reply will not end early
        self._ids, self._threads = llm.encode(story), pool.size
        shares = []

        def generate(ids: list[int], max_tokens: int) -> dict:
            forget_prompts(llm)
            stats = llm.generate(ids, **settings.greedy | {"max_tokens": max_tokens}).stats
            cache = attended_bytes(model, len(ids) + stats.tokens // 2)
            speed = (sum(model.row_bytes()) + cache) * (stats.tokens - 1) / stats.decode_s
            shares.append(speed / _native.read_bandwidth(pool))  # which drifts on a shared machine
            return vars(stats)

        return self._timed("Forerun", generate) | {"share": statistics.median(shares[1:])}

    def theirs(self, peer: Peer, flags: str) -> dict:
        gc.collect()  # Forerun's copy
        context = len(self._ids) + self._settings.max_tokens + 256
        log = self._settings.work_file(f"{self._file.stem}.log").absolute()
        with Launch(self._file, None, self._threads, context, log).server(peer, flags) as server:
            return self._timed(f"{peer.kind.name} {flags}", server)

    def _timed(self, name: str, generate) -> dict:
        generate(self._ids[:48], 4)  # enough rows to bring most experts into memory
        runs, end = [], time.monotonic() + _TURN_S * self._settings.scale
        while not runs or time.monotonic() < end:
            runs.append(generate(self._ids, self._settings.max_tokens))
        speeds = {key: speed(runs) for key, speed in _SPEEDS.items()}
        progress(
            f"{self._file.stem}, {name}: " + ", ".join(f"{k} {v:.1f}" for k, v in speeds.items())
        )
        return speeds


@defaults(per_task=3)
def experts(settings: Settings) -> Table:
    """Races with drafts on the first of the --files, and compares each task with plain decoding."""
    file = settings.gguf_files()[0]
    runs, flags = race(settings, file, peers_of(settings, needs_draft=False))
    rows = {label.capitalize(): own for label, own in ratios_of(speeds_of(runs)).items()}
    loaded = settings.load(model=file)
    llms, seconds = [loaded.with_draft(draft) for draft in ("none", settings.draft)], {}
    for case in settings.cases():
        for llm in llms:
            cache_prompts(llm, [case.prompt])
        seconds.setdefault(case.task, []).append(take_turns(llms, [case.prompt], settings.greedy))
    for task, turns in seconds.items():
        plain_s, drafted_s = map(sum, zip(*turns, strict=True))
        rows[f"Relative to no draft: {task}"] = ["", "", "", plain_s / drafted_s]
    return Table(rows, _COLUMNS, [f"{name}: {own}" for name, own in flags.items()])


@defaults(files=("gpt-oss-20b",))
def experts_large(settings: Settings) -> Table:
    """Measures start-up and memory for the first of the --files (by default random, and 12 GB)."""
    file, prompt = _file(settings, settings.files[0]), "Why is the sky blue? " * settings.scaled(40)
    run = run_forerun("generate", prompt, "--max-tokens=16", *settings.flags(model=file))
    rows = {
        "File's size, MB": megabytes(size := file.stat().st_size),
        "Time to load, s": Figure(run.loaded_s),
        "Peak memory beyond the file's size, MB": megabytes(run.peak_bytes - size),
    }
    return Table(rows)
