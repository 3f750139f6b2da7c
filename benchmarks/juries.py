"""What a jury of five costs, beside one model that decodes plainly."""

from benchmarks import random_model
from benchmarks.footprint import QUESTION
from benchmarks.processes import run_forerun
from benchmarks.settings import Settings
from benchmarks.table import Figure, Table, megabytes
from forerun.backends.model import ForwardInput
from forerun.bench.bench import PLAIN, run_cases, summarize

_SPEED = "Decoding speed, relative to one plain model"


def jury(settings: Settings) -> Table:
    """Compares a jury of five LoRA adapters and its draft with one model that decodes plainly."""
    first, *others = members = random_model.adapters(settings, 5)
    together, alone = _peak_bytes(settings, members)
    speed = _speed(settings, settings.load(model=first, jurors=others))
    return Table({_SPEED: speed, "Peak memory, relative to one plain model": together / alone})


def hydra(settings: Settings) -> Table:
    """Does the same for five whole models that differ in their last three layers."""
    members, head_bytes = random_model.hydra(settings, 5)
    together, alone = _peak_bytes(settings, members)
    loaded = settings.load(model=members[0], jurors=members[1:])
    ids = loaded.with_draft("none").encode(settings.prompts()[0])
    found = _output(loaded.model, ids).members.values()
    apart = (_output(settings.load(model=member).model, ids).logits for member in members)
    differing = sum(a.tobytes() != b.tobytes() for a, b in zip(found, apart, strict=True))
    rows = {
        "Members whose logits differ from their own alone": Figure(differing, ".0f"),
        _SPEED: _speed(settings, loaded),
        "Peak memory, MB": megabytes(together),
        "Peak memory of one plain model, MB": megabytes(alone),
        "Weights of the four further heads, MB": megabytes(4 * head_bytes),
        "Peak memory less those, relative to one plain model": (together - 4 * head_bytes) / alone,
    }
    return Table(rows)


def _peak_bytes(settings: Settings, members: list) -> tuple[int, int]:
    jurors = (f"--juror={member}" for member in members[1:])
    together = run_forerun(*QUESTION, *settings.flags(model=members[0]), *jurors)
    return together.peak_bytes, run_forerun(*QUESTION, *settings.flags(draft="none")).peak_bytes


def _speed(settings: Settings, loaded) -> float:
    engines = {PLAIN: settings.load().with_draft("none"), "jury": loaded.with_draft(settings.draft)}
    cases = settings.cases()
    return summarize(cases, run_cases(engines, cases, settings.greedy)).overall["jury"].speedup


def _output(model, ids: list[int]):
    return model.forward([ForwardInput.chain(model.new_sequence(), ids, len(ids))])[0]
