"""Models that have no sibling, with the general draft model that `auto` gives them."""

import os
from dataclasses import dataclass
from pathlib import Path

from benchmarks.settings import Settings, defaults
from benchmarks.table import Figure, Table
from forerun import LLM
from forerun.api.loading import DEFAULT_MODEL
from forerun.bench.bench import PLAIN, run_cases, summarize

MODELS = "HuggingFaceTB/SmolLM3-3B", "allenai/OLMo-2-0425-1B-Instruct"


@dataclass
class _Sampling:
    """Takes turns with the greedy engines, at another temperature."""

    llm: LLM

    def generate(self, prompt, **options):
        return self.llm.generate(prompt, **options | {"temperature": 0.7})


def _rows(settings: Settings, model: str) -> dict:
    loaded, cases = settings.load(model=model), settings.cases()
    engines = {
        PLAIN: loaded.with_draft("none"),
        "greedy": loaded.with_draft(settings.draft),
        "sampled": _Sampling(loaded.with_draft(settings.draft)),
    }
    plain, greedy, sampled = summarize(
        cases, run_cases(engines, cases, settings.greedy)
    ).overall.values()
    assert greedy.same_text
    name = Path(model).name.removesuffix(".gguf")
    name += f" on {kernels}" if (kernels := os.environ.get("FORERUN_KERNELS")) else ""

    def row(result):
        drafting = Figure(sum(each.decode_share for each in result.drafters.values()), ".0%")
        first = Figure(len(cases), ".0f"), Figure(plain.tokens_per_s)
        return [*first, result.tokens_per_pass, drafting, result.speedup]

    return {f"{name}: greedy": row(greedy), f"{name}: temperature 0.7": row(sampled)}


@defaults(per_task=5)
def no_sibling(settings: Settings) -> Table:
    """Measures the speed-up of models with no sibling: --files, --model, or else two usual ones."""
    named = MODELS if settings.model == DEFAULT_MODEL else [settings.model]
    rows = {}
    for model in map(str, settings.gguf_files()) if settings.files else named:
        rows |= _rows(settings, model)
    columns = "Prompts", "Plain tokens/s", "Tokens per pass", "Time drafting", "Speed-up"
    return Table(rows, ("Case", *columns), grouped=True)
