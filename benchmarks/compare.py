"""This build beside another, to catch a change in speed or in output."""

import os
from functools import partial
from uuid import uuid4

from benchmarks.processes import decoding_speed, interleave, prefill_speed, worker
from benchmarks.settings import Settings
from benchmarks.table import Table
from forerun import ForerunError
from forerun.api.workload import BUILT_IN


def compare(settings: Settings) -> Table:
    """Compares this build's speed and output with those of the build that --against names."""
    if not (settings.against and (settings.against / "forerun/__init__.py").is_file()):
        raise ForerunError("compare needs --against with a folder that holds a forerun package")
    drafted, plain = _take_turns(settings, settings.draft), _take_turns(settings, "none")
    speeds = {
        "Decoding with the draft, tokens/s": map(decoding_speed, drafted),
        "Decoding with no draft, tokens/s": map(decoding_speed, plain),
        "Prefill, tokens/s": map(prefill_speed, plain),
    }
    rows = {label: [this, other, this / other] for label, (this, other) in speeds.items()}
    pairs = [pair for builds in (drafted, plain) for pair in zip(*builds, strict=True)]
    for label, key in (("Token ids", "token_ids"), ("Log-probabilities", "logprobs")):
        same = all(this[key] == other[key] for this, other in pairs)
        rows[label] = ["", "", "identical" if same else "DIFFERENT"]
    return Table(rows, ("Figure", "This build", "Other build", "This against other"))


def _take_turns(settings: Settings, draft: str) -> list[list[dict]]:
    """Returns this build's runs and the other's. Both stay loaded, and one computes at a time."""
    prompts, folder = settings.prompts(), str(settings.against.resolve())
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))}

    def run(build, prompt):
        # Prefill is timed in the plain run. With a draft, a fresh salt would also make lookup
        # forget earlier replies, which it does not in normal use.
        salt = {"cache_salt": uuid4().hex} if draft == "none" else {}
        return build(prompt, **settings.greedy, **salt)

    with (
        worker("forerun", folder=None, **settings.loading(draft=draft)) as this,
        worker("forerun", env=env, folder=folder, **settings.loading(draft=draft)) as other,
    ):
        builds = {"this": partial(run, this), "other": partial(run, other)}
        interleave(builds, [case.prompt for case in BUILT_IN[:2]])  # a warm-up
        return list(interleave(builds, prompts).values())
