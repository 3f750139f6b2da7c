"""Forerun beside llama-server binaries, on the same GGUF files and the same token ids."""

import json
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.internals import forget_prompts
from benchmarks.llama_server import DRAFT, Launch, Peer
from benchmarks.processes import decoding_speed, interleave, prefill_speed, progress
from benchmarks.settings import Settings, defaults, gguf_type
from benchmarks.table import Figure, Table
from benchmarks.trial import WARM_UP, best_flags
from forerun import LLM, ForerunError

_RATIOS = "Figure", "Prompts", "Fastest peer", "Peer", "Forerun", "Times as fast"
_SPEEDS = "Decoding, tokens/s", "Prefill, tokens/s", "All requests, s"
_DETAILS = "Engine", "Version", "Flags", *_SPEEDS
_OURS, _OURS_PLAIN = "Forerun", "Forerun, plain"


@defaults(per_task=5)
def gguf(settings: Settings) -> Table:
    """Races Forerun against each --llama-server, on each of the --files."""
    files = settings.gguf_files()
    if not (settings.llama_server and settings.draft_file):
        raise ForerunError("gguf needs --llama-server with binaries, and --draft-file for them")
    if len({gguf_type(file) for file in files}) < len(files):
        raise ForerunError("the rows are named by the files' types, so give one file of each type")
    gguf_type(settings.draft_file)  # a wrong path would only look like a peer that cannot draft
    peers, ratios, details = {}, {}, {}
    for number, peer in enumerate(map(Peer.at, settings.llama_server), 1):
        peers[peer.kind.name + f" ({number})" * (peer.kind.name in peers)] = peer
    for file in files:
        runs, about = _race(settings, file, peers)
        speeds = {name: _Speeds.of(own, runs[_OURS]) for name, own in runs.items()}
        for label, cells in _ratios(speeds).items():
            ratios[f"{gguf_type(file)}: {label}"] = [str(len(runs[_OURS])), *cells]
        for name, own in speeds.items():
            details[f"{gguf_type(file)}: {name}"] = [*about.get(name, ("", "")), *own]
        if file != files[-1]:  # a later file may fail
            progress(Table(ratios, _RATIOS).markdown())
    return Table(ratios, _RATIOS, grouped=True, details=Table(details, _DETAILS, grouped=True))


def _race(settings: Settings, file: Path, peers: dict[str, Peer]) -> tuple[dict, dict]:
    """Returns each engine's runs, and each peer's version and flags."""
    loaded = settings.load(model=file)
    llm, plain = loaded.with_draft(settings.draft), loaded.with_draft("none")
    prompts, about = [llm.encode(prompt) for prompt in settings.prompts()], {}
    warm_up, model = llm.encode(WARM_UP), loaded.model
    context = max(map(len, [warm_up, *prompts])) + settings.max_tokens + 256
    raw = settings.work_file(f"{file.stem}-{time.strftime('%Y%m%d-%H%M%S')}.jsonl").absolute()
    threads, draft_file = loaded.placement.machine.pool.size, settings.draft_file.absolute()
    launch = Launch(file, draft_file, threads, context, raw.with_suffix(".log"))
    progress(f"{llm.description}\nEach reply's timings go to {raw}")
    size = model.layers, model.hidden_size, model.vocab_size
    chosen = {name: best_flags(peer, launch, llm, settings, size) for name, peer in peers.items()}
    engines = {_OURS: partial(_forerun, llm), _OURS_PLAIN: partial(_forerun, plain)}

    def timed(name: str, number: int) -> dict:
        run = engines[name](prompts[number], settings.max_tokens)
        with raw.open("a") as out:
            print(json.dumps({"engine": name, "prompt": number} | run), file=out)
        progress(
            f"{number + 1}/{len(prompts)} {name}: prefill of {run['prompt_tokens']} in "
            f"{run['first_token_s']:.1f} s, decoding of {run['tokens']} in {run['decode_s']:.1f} s"
        )
        return run

    with ExitStack() as stack:
        for name, roles in chosen.items():
            for role, flags in roles.items():
                label, peer = f"{name}, {role}", peers[name]
                engines[label] = generate = stack.enter_context(launch.server(peer, flags))
                generate(warm_up, 8)
                about[label] = peer.version, f"`{flags.replace(DRAFT, draft_file.name)}`"
        for name in (_OURS, _OURS_PLAIN):
            engines[name](warm_up, 8)
        return interleave({n: partial(timed, n) for n in engines}, range(len(prompts))), about


def _forerun(llm: LLM, ids: list[int], max_tokens: int) -> dict:
    forget_prompts(llm)  # the peers do not reuse even the system prompt
    stats = llm.generate(ids, temperature=0, seed=0, max_tokens=max_tokens).stats
    assert not stats.cached_tokens
    return vars(stats)


class _Speeds(NamedTuple):
    decoding: Figure
    prefill: Figure
    seconds: Figure

    @classmethod
    def of(cls, runs: list[dict], ours: list[dict]) -> "_Speeds":
        """Engines round differently, so their replies differ. Each is timed at Forerun's length."""
        decoding, tokens = decoding_speed(runs), sum(run["tokens"] - 1 for run in ours)
        seconds = sum(run["first_token_s"] for run in runs) + tokens / decoding
        return cls(Figure(decoding), Figure(prefill_speed(runs), ".0f"), Figure(seconds, ".0f"))


def _ratios(speeds: dict[str, _Speeds]) -> dict[str, list]:
    """Sets each of Forerun's figures against the peer and setting that is best at it."""
    peers = [name for name in speeds if name not in (_OURS, _OURS_PLAIN)]

    def row(figure: str, ours: str = _OURS, among: list[str] = peers) -> list:
        value = {name: getattr(speeds[name], figure) for name in speeds}
        power = -1 if figure == "seconds" else 1
        best = max(among, key=lambda name: value[name] ** power)
        return [best, value[best], value[ours], (value[ours] / value[best]) ** power]

    plain = [name for name in peers if name.endswith(", plain")]
    return {
        "decoding, tokens/s": row("decoding"),
        "prefill, tokens/s": row("prefill"),
        "all requests, s": row("seconds"),
        "plain decoding, tokens/s": row("decoding", _OURS_PLAIN, plain),
    }
