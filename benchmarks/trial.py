"""Finds a llama-server's best flags, by a short trial on prompts that the race does not use.

Each setting gets a new server, since some drafters would remember the last setting's replies.
"""

import json
import zlib
from typing import NamedTuple

from benchmarks.llama_server import DRAFT, Launch, Peer
from benchmarks.page import this_processor
from benchmarks.processes import decoding_speed, prefill_speed, progress
from benchmarks.settings import Settings
from forerun import LLM, ForerunError
from forerun.api.workload import BUILT_IN

WARM_UP = BUILT_IN[7].prompt
_DRAFTS = (2, 0), (3, 0), (5, 0), (8, 0.6)  # the most draft tokens, and their least probability
_TIE = 0.97  # a setting this near to the best is not worth the time of racing both


def best_flags(peer: Peer, launch: Launch, llm: LLM, settings: Settings, size: tuple) -> dict:
    """Returns the flags to race, by their role. They are kept for other files of this size."""
    built, tokens = peer.path.stat().st_mtime_ns, settings.scaled(48)
    key = peer, built, launch.threads, launch.draft_name, size, tokens, this_processor()
    path = settings.work_file(f"{peer.kind.name}-flags-{zlib.crc32(str(key).encode()):08x}.json")
    if not path.exists():
        # Attention's share of the time shows only in a long context.
        text = llm.encode(" ".join(case.prompt for case in BUILT_IN), raw=True)
        long = llm.encode(llm.decode((text * 2)[: settings.scaled(560)]) + f"\n\n{WARM_UP}")
        # As in the race, a third of the replies can quote their prompts.
        short = [llm.encode(BUILT_IN[number].prompt) for number in (0, 8, 10)]
        trial = _Trial(peer, launch, llm.encode(WARM_UP)[-16:], long, short, tokens)
        path.write_text(json.dumps(trial.choose(), indent=1))
    progress(f"{peer.kind.name} races with the flags in {path}. Delete it for a new trial.")
    return json.loads(path.read_text())


class _Trial(NamedTuple):
    peer: Peer
    launch: Launch
    warm_up: list[int]
    long: list[int]
    short: list[list[int]]
    tokens: int

    def choose(self) -> dict[str, str]:
        kind, (plain, prefill) = self.peer.kind, self._plain()
        speeds = {}

        def best(*choices: str) -> str | None:
            speeds.update({choice: self._speculating(plain, choice) for choice in choices})
            return max(filter(speeds.get, choices), key=speeds.get, default=None)

        drafts = [kind.draft.format(*each) for each in _DRAFTS if self.launch.draft_file]
        draft, lookup = best(*drafts), best(*kind.lookups)
        if draft and lookup:
            best(f"{lookup} {draft}")
        if kind.autotune:
            best(f"{max(speeds, key=speeds.get)} {kind.autotune}")
        if not speeds[winner := max(speeds, key=speeds.get)]:
            raise ForerunError(f"{self.peer.path} cannot speculate at all: see {self.launch.log}")
        roles = {"plain": plain, "speculative": f"{plain} {winner}"}
        if DRAFT in winner and lookup:  # the trial's short prompts hide a draft model's prefill
            roles["lookup"] = f"{plain} {lookup}"
        if prefill != plain:  # it speculates too, so that it can also win at whole requests
            roles["fastest prefill"] = f"{prefill} {lookup or ''}".strip()
        return roles

    def _plain(self) -> tuple[str, str]:
        """Returns the flags that decode the fastest, and those that prefill the fastest."""
        runs, choices = {}, self.peer.kind.plain

        def fastest(speed) -> tuple:
            return max(runs, key=lambda options: speed(runs[options]))

        starts = {tuple(options[0] for options in choices)}
        for at, options in enumerate(choices):  # one choice at a time, from the best so far
            for tried in sorted({(*s[:at], o, *s[at + 1 :]) for s in starts for o in options}):
                if tried not in runs:
                    runs[tried] = self._run(" ".join(tried), [self.long])
            starts = {fastest(decoding_speed), fastest(prefill_speed)}
        decodes, prefills = fastest(decoding_speed), fastest(prefill_speed)
        if prefill_speed(runs[decodes]) >= _TIE * prefill_speed(runs[prefills]):
            prefills = decodes
        elif decoding_speed(runs[prefills]) >= _TIE * decoding_speed(runs[decodes]):
            decodes = prefills
        return " ".join(decodes), " ".join(prefills)

    def _speculating(self, plain: str, drafting: str) -> float:
        """Returns the decoding speed, or 0 if this build lacks the setting."""
        try:
            return decoding_speed(self._run(f"{plain} {drafting}", self.short))
        except ForerunError as error:
            progress(f"Skipped: {error}")
            return 0

    def _run(self, flags: str, prompts: list) -> list[dict]:
        context = max(map(len, prompts)) + self.tokens + 256
        with self.launch._replace(context=context).server(self.peer, flags) as generate:
            generate(self.warm_up, 3)
            runs = [generate(ids, self.tokens) for ids in prompts]
        accepted, drafted = (sum(run[key] for run in runs) for key in ("accepted", "drafted"))
        progress(
            f"Trial of {self.peer.kind.name}: decoding {decoding_speed(runs):.1f}, prefill "
            f"{prefill_speed(runs):.0f}, {accepted} of {drafted} draft tokens accepted: {flags}"
        )
        return runs
