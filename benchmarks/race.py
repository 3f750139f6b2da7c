"""Forerun beside llama-server binaries, on the same GGUF files and the same token ids."""

import json
import os
import time
from contextlib import ExitStack, contextmanager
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
SPEEDS = "Decoding, tokens/s", "Prefill, tokens/s", "All requests, s"
_DETAILS = "Engine", "Flags", *SPEEDS
_OURS, _OURS_PLAIN = "Forerun", "Forerun, plain"


@defaults(per_task=5)
def gguf(settings: Settings) -> Table:
    """Races Forerun against each --llama-server, on each of the --files."""
    files, ratios, details = settings.gguf_files(), {}, {}
    peers = peers_of(settings)
    if len({gguf_type(file) for file in files}) < len(files):
        raise ForerunError("the rows are named by the files' types, so give one file of each type")
    for file in files:
        runs, about = race(settings, file, peers)
        speeds = speeds_of(runs)
        for label, cells in ratios_of(speeds).items():
            ratios[f"{group_of(file)}: {label}"] = [str(len(runs[_OURS])), *cells]
        for name, own in speeds.items():
            details[f"{group_of(file)}: {name}"] = [about.get(name, ""), *own]
        if file != files[-1]:  # a later file may fail
            progress(Table(ratios, _RATIOS).markdown())
    return Table(ratios, _RATIOS, grouped=True, details=Table(details, _DETAILS, grouped=True))


def group_of(file: Path) -> str:
    """Names a race by the file's type, and by the kernels if they are not the default."""
    return " on ".join(filter(None, [gguf_type(file), os.environ.get("FORERUN_KERNELS")]))


def peers_of(settings: Settings, needs_draft: bool = True) -> dict[str, Peer]:
    """`needs_draft` is for a model with a sibling, without which the race would be unfair."""
    if not settings.llama_server or (needs_draft and not settings.draft_file):
        wanted = ", and --draft-file for them" * needs_draft
        raise ForerunError(f"a race needs --llama-server with binaries{wanted}")
    for file in (*settings.gguf_files(), settings.draft_file) if settings.draft_file else ():
        gguf_type(file)  # a wrong path would only look like a peer that cannot draft
    peers = {}
    for number, peer in enumerate(map(Peer.at, settings.llama_server), 1):
        peers[peer.kind.name + f" ({number})" * (peer.kind.name in peers)] = peer
        progress(f"{peer.path} is {peer.kind.name} {peer.version}")
    return peers


class Field:
    """Forerun on one file, and each peer with the flags that a trial found best."""

    def __init__(self, settings: Settings, file: Path, peers: dict[str, Peer]) -> None:
        self.loaded = loaded = settings.load(model=file)
        self.llm, model = loaded.with_draft(settings.draft), loaded.model
        self.warm_up = self.llm.encode(WARM_UP)
        stamp = time.strftime("%Y%m%d-%H%M%S")
        self.raw = settings.work_file(f"{file.stem}-{stamp}.jsonl").absolute()
        threads = loaded.placement.machine.pool.size
        draft_file = settings.draft_file and settings.draft_file.absolute()
        self._launch = Launch(file, draft_file, threads, 0, self.raw.with_suffix(".log"))
        self._reply_tokens = settings.max_tokens
        progress(self.llm.description)
        size = model.layers, model.hidden_size, model.vocab_size
        self.entrants = {
            f"{name}, {role}": (peer, flags)
            for name, peer in peers.items()
            for role, flags in best_flags(peer, self._launch, self.llm, settings, size).items()
        }

    def enter_long_lookups(self) -> None:
        """Gives each peer the flags for replies that mostly copy, which the trial's do not. A long
        draft is verified as a prompt is read, so the other flags are those of the best prefill."""
        roles = {label.rpartition(", "): entrant for label, entrant in self.entrants.items()}
        best = {
            name: own
            for (name, _, role), own in roles.items()
            if role in ("plain", "fastest prefill")
        }
        self.entrants = {
            f"{name}, long lookup {number}": (peer, f"{flags.partition('--spec')[0].strip()} {own}")
            for name, (peer, flags) in best.items()
            for number, own in enumerate(peer.kind.long_lookups, 1)
        }

    @contextmanager
    def servers(self, prompts: list[list[int]], slots: int = 1):
        """Yields a warm server for each entrant, with room for these prompts."""
        context = max(map(len, [self.warm_up, *prompts])) + self._reply_tokens + 256
        launch, servers = self._launch._replace(context=context, slots=slots), {}
        with ExitStack() as stack:
            for label, entrant in self.entrants.items():
                try:
                    servers[label] = stack.enter_context(launch.server(*entrant))
                except ForerunError as error:  # no trial has tried these flags in this setting
                    if (slots == 1 and "long" not in label) or "--spec" not in entrant[1]:
                        raise
                    progress(f"Skipped: {error}")
                    continue
                servers[label](self.warm_up, 8)
            yield servers

    def flags(self) -> dict[str, str]:
        draft = self._launch.draft_name
        return {name: f"`{own.replace(DRAFT, draft)}`" for name, (_, own) in self.entrants.items()}


def race(settings: Settings, file: Path, peers: dict[str, Peer]) -> tuple[dict, dict]:
    """Returns each engine's runs, and each peer's flags."""
    field = Field(settings, file, peers)
    llm, plain = field.llm, field.loaded.with_draft("none")
    prompts = [llm.encode(prompt) for prompt in settings.prompts()]
    engines = {_OURS: partial(_forerun, llm), _OURS_PLAIN: partial(_forerun, plain)}
    progress(f"Each reply's timings go to {field.raw}")

    def timed(name: str, number: int) -> dict:
        run = engines[name](prompts[number], settings.max_tokens)
        with field.raw.open("a") as out:
            print(json.dumps({"engine": name, "prompt": number} | run), file=out)
        progress(
            f"{number + 1}/{len(prompts)} {name}: prefill of {run['prompt_tokens']} in "
            f"{run['first_token_s']:.1f} s, decoding of {run['tokens']} in {run['decode_s']:.1f} s"
        )
        return run

    with field.servers(prompts) as servers:
        for engine in engines.values():
            engine(field.warm_up, 8)
        engines |= servers
        runs = interleave({name: partial(timed, name) for name in engines}, range(len(prompts)))
    return runs, field.flags()


def _forerun(llm: LLM, ids: list[int], max_tokens: int) -> dict:
    forget_prompts(llm)  # the peers do not reuse even the system prompt
    stats = llm.generate(ids, temperature=0, seed=0, max_tokens=max_tokens).stats
    assert not stats.cached_tokens
    return vars(stats)


class Speeds(NamedTuple):
    decoding: Figure
    prefill: Figure
    seconds: Figure

    @classmethod
    def of(cls, runs: list[dict], ours: list[dict]) -> "Speeds":
        """Engines round differently, so their replies differ. Each is timed at Forerun's length."""
        decoding, tokens = decoding_speed(runs), sum(run["tokens"] - 1 for run in ours)
        seconds = sum(run["first_token_s"] for run in runs) + tokens / decoding
        return cls(Figure(decoding), Figure(prefill_speed(runs), ".0f"), Figure(seconds, ".0f"))


def speeds_of(runs: dict[str, list]) -> dict[str, Speeds]:
    return {name: Speeds.of(own, runs[_OURS]) for name, own in runs.items()}


def ratios_of(speeds: dict[str, Speeds]) -> dict[str, list]:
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
