"""Forerun beside other engines. All get the same token ids, and take turns prompt by prompt."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial

from benchmarks.internals import catch_up_seconds, forget_prompts
from benchmarks.processes import decoding_speed, interleave, worker
from benchmarks.race import SPEEDS, Speeds
from benchmarks.settings import Settings, defaults
from benchmarks.table import Figure, Table
from forerun import ForerunError
from forerun.api.workload import BUILT_IN
from forerun.bench.plot import plot_speeds

_NAMES = {"openvino": "OpenVINO GenAI", "transformers": "transformers"}
_SETTINGS = {"openvino": ["plain", 2, 3, 4, 5, 7], "transformers": ["plain", "adaptive", 4]}


@defaults(per_task=5)
def peers(settings: Settings) -> Table:
    """Races Forerun against OpenVINO GenAI if --openvino is given, and else transformers."""
    if (settings.write or settings.openvino) and len(settings.openvino) != 3:
        raise ForerunError("the docs' table needs --openvino with three paths: PYTHON TARGET DRAFT")
    loading = {"transformers": {"target": settings.model, "draft": settings.draft_model}}
    if settings.openvino:
        paths = dict(zip(("python", "target", "draft"), settings.openvino, strict=True))
        loading = {"openvino": paths}
    cases, loaded = settings.cases(), settings.load()
    llm, plain = loaded.with_draft(settings.draft), loaded.with_draft("none")
    prompts, trial = ([llm.encode(case.prompt) for case in of] for of in (cases, BUILT_IN[:4]))
    engines = {
        "Forerun": partial(_forerun, llm, settings.greedy),
        "Forerun, plain": partial(_forerun, plain, settings.greedy),
    }
    prefillers = {}
    with ExitStack() as stack:
        workers = {kind: stack.enter_context(worker(kind, **of)) for kind, of in loading.items()}
        for kind, ask in workers.items():
            setting = _best_setting(ask, _SETTINGS[kind], trial, settings.scaled(40))
            name = f"{_NAMES[kind]}, {setting}{' draft tokens' * isinstance(setting, int)}"
            engines[name] = partial(ask, setting=setting, max_tokens=settings.max_tokens)
            prefillers[name] = partial(ask, setting="plain", max_tokens=1)  # a draft would slow it
        for name in ("Forerun", "Forerun, plain"):
            engines[name](trial[0])
        both = engines | {(name, "prefill"): run for name, run in prefillers.items()}
        runs = interleave(both, prompts)
    prefills = {name: runs.pop((name, "prefill")) for name in prefillers}

    speeds = {name: Speeds.of(own, runs["Forerun"]) for name, own in runs.items()}
    for name, own in (runs | prefills).items():
        seconds = sum(run["first_token_s"] + run.get("catch_up_s", 0) for run in own)
        speeds[name] = speeds[name]._replace(
            prefill=Figure(sum(map(len, prompts)) / seconds, ".0f")
        )
    (peer,) = prefillers
    rows = {
        label: [peer, theirs, ours, (ours / theirs) ** power]
        for label, theirs, ours, power in zip(
            SPEEDS, speeds[peer], speeds["Forerun"], (1, 1, -1), strict=True
        )
    }
    rows[SPEEDS[1]][0] = f"{peer.partition(', ')[0]}, plain"
    by_task = defaultdict(dict)
    for task in [*dict.fromkeys(case.task for case in cases), "overall"]:
        for name, own in runs.items():
            chosen = [
                r for r, case in zip(own, cases, strict=True) if task in (case.task, "overall")
            ]
            by_task[task][name] = decoding_speed(chosen)
    chart = partial(plot_speeds, title=f"{settings.model}, 16-bit weights, greedy", speeds=by_task)
    notes = [
        f"{name}: {', '.join(f'{figure:.1f}' for figure in own)}" for name, own in speeds.items()
    ]
    columns = "Figure", "Fastest peer", "Peer", "Forerun", "Times as fast"
    return Table(rows, columns, notes, chart=chart)


def _forerun(llm, options: dict, ids: list[int]) -> dict:
    forget_prompts(llm)
    before, stats = catch_up_seconds(llm), llm.generate(ids, **options).stats
    return vars(stats) | {"catch_up_s": catch_up_seconds(llm) - before}


def _best_setting(ask, choices: list, prompts: list, max_tokens: int):
    for setting in choices[:2]:  # the first calls compile
        ask(prompts[0], 6, setting)
    engines = {setting: partial(ask, max_tokens=max_tokens, setting=setting) for setting in choices}
    runs = interleave(engines, prompts)
    return max(runs, key=lambda setting: decoding_speed(runs[setting]))
