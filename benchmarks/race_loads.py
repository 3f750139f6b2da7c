"""Forerun beside llama-server binaries under heavier loads: a long context, and a batch."""

import re
import time
from functools import partial

from benchmarks.internals import cache_prompts, forget_prompts, take_turns
from benchmarks.llama_server import DRAFT
from benchmarks.processes import decoding_speed, interleave, prefill_speed, progress
from benchmarks.race import Field, group_of, peers_of
from benchmarks.settings import Settings, defaults
from benchmarks.table import Figure, Table

_COLUMNS = "Figure", "Fastest peer", "Peer", "Forerun", "Times as fast"


def gguf_long(settings: Settings) -> Table:
    """Races at 8,000 tokens of context, on the first of the --files."""
    file = settings.gguf_files()[0]
    field = Field(settings, file, peers_of(settings))
    # With a draft model, ik_llama.cpp aborts on a prompt this long.
    field.entrants = {
        name: (peer, flags)
        for name, (peer, flags) in field.entrants.items()
        if not (DRAFT in flags and peer.kind.name == "ik_llama.cpp")
    }
    prompts = [field.llm.encode(text) for text in settings.long_prompts(field.llm, 8000)]
    small = settings.load(model=file, cache_type="int8").with_draft(settings.draft)
    ours = {"Forerun": field.llm, "Forerun, int8 cache": small}

    def generate(llm, ids, max_tokens, reuse):
        if not reuse:
            forget_prompts(llm)
        return vars(llm.generate(ids, **settings.greedy | {"max_tokens": max_tokens}).stats)

    def timed(name, ids):
        run = engines[name](ids, settings.max_tokens, ids is not prompts[0])
        progress(
            f"{name}: {run['first_token_s']:.1f} s, {run['tokens']} in {run['decode_s']:.1f} s"
        )
        return run

    with field.servers(prompts) as servers:
        engines = {name: partial(generate, llm) for name, llm in ours.items()}
        for engine in engines.values():
            engine(field.warm_up, 8, False)
        engines |= servers
        runs = interleave({name: partial(timed, name) for name in engines}, prompts)
    speeds = {
        "Decoding": {name: Figure(decoding_speed(own)) for name, own in runs.items()},
        "Prefill": {name: Figure(prefill_speed(own[:1]), ".0f") for name, own in runs.items()},
    }
    rows = {
        f"{figure}{suffix}, tokens/s": _against(own, servers, name)
        for name, suffix in zip(ours, ("", " with an int8 cache"), strict=True)
        for figure, own in speeds.items()
    }
    flags = field.flags()
    notes = [f"{n} {flags[n]}: {[round(own[n], 1) for own in speeds.values()]}" for n in servers]
    return Table(rows, _COLUMNS, notes)


@defaults(max_tokens=64)
def gguf_batch(settings: Settings) -> Table:
    """Races with eight requests at once, on the first of the --files. Prompts are cached first."""
    file = settings.gguf_files()[0]
    field = Field(settings, file, peers_of(settings))
    # The trial ran one request at a time, so a batch gets each setting with either attention.
    # The one for prefill may suit many rows too, and runs without its speculation.
    field.entrants = {
        f"{name}, `-fa {choice}`": (
            peer,
            re.sub("-fa \\w+" + ".*" * name.endswith("fastest prefill"), f"-fa {choice}", flags),
        )
        for name, (peer, flags) in field.entrants.items()
        for choice in ("on", "off")
    }
    batches = [[field.llm.encode(prompt) for prompt in batch] for batch in settings.batches()]

    def ours(batch):
        cache_prompts(field.llm, batch)
        started = time.perf_counter()
        replies = field.llm.generate_many(batch, concurrency=len(batch), **settings.greedy)
        return sum(reply.stats.tokens for reply in replies), time.perf_counter() - started

    def theirs(server, batch):
        server.batch(batch, 4, reuse=True)  # enough tokens for a draft model to read the prompts
        # ik_llama.cpp may prefill a slot again if it must cut its cache back, so leave it short.
        server.batch([ids[:-1] for ids in batch], 1, reuse=True)
        runs = server.batch(batch, settings.max_tokens, reuse=True)
        if any(run["prompt_tokens"] - run["cached_tokens"] > 2 for run in runs):
            raise server.failure("prefilled a prompt again, which would count as its decoding")
        return sum(run["tokens"] for run in runs), max(run["waited_s"] for run in runs)

    with field.servers([ids for batch in batches for ids in batch], slots=8) as servers:
        engines = {name: partial(theirs, server) for name, server in servers.items()}
        runs = interleave({"Forerun": ours} | engines, batches)
    speeds = {
        name: Figure(sum(tokens for tokens, _ in own) / sum(seconds for _, seconds in own))
        for name, own in runs.items()
    }
    llms, turns = [field.loaded.with_draft(draft) for draft in ("none", settings.draft)], []
    for batch in batches:
        for llm in llms:
            cache_prompts(llm, batch)
        turns.append(take_turns(llms, batch, settings.greedy))
    plain_s, drafted_s = map(sum, zip(*turns, strict=True))
    group = group_of(file)
    rows = {
        f"{group}: eight at once, tokens/s": _against(speeds, servers, "Forerun"),
        f"{group}: relative to Forerun with no draft": ["", "", "", plain_s / drafted_s],
    }
    return Table(rows, _COLUMNS, [f"{name}: {speeds[name]:.1f}" for name in servers], grouped=True)


def _against(speeds: dict, peers, ours: str) -> list:
    best = max(peers, key=speeds.get)
    return [best, speeds[best], speeds[ours], speeds[ours] / speeds[best]]
