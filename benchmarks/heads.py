"""Trained drafting heads beside a draft model."""

from pathlib import Path

from benchmarks.decoding import race
from benchmarks.settings import MEDIUM, Settings, defaults
from benchmarks.table import Table
from forerun import ForerunError


@defaults(model=MEDIUM)
def heads(settings: Settings) -> Table:
    """Compares the heads that --heads names with a draft model, each with and without lookup."""
    if not settings.heads:
        raise ForerunError("heads needs --heads with folders from `forerun train`")
    alone = [*settings.heads, settings.draft_model]
    drafts = ["lookup", *(choice for draft in alone for choice in (draft, [draft, "lookup"]))]
    results = race(settings, settings.load(), settings.cases(), drafts)
    labels = [f"None ({results[0].tokens_per_s:.1f} tokens/s)", *(Path(d).name for d in alone)]
    rows = {
        label: [one.tokens_per_pass, one.speedup, both.tokens_per_pass, both.speedup]
        for label, one, both in zip(labels, results[::2], results[1::2], strict=True)
    }
    best = max(results[2:-2:2], key=lambda result: result.speedup)
    rows["The best head by itself: tokens per pass"] = ["", "", "", best.tokens_per_pass]
    rows["The best head by itself: speed-up"] = ["", "", "", best.speedup]
    columns = "Tokens per pass", "Speed-up"
    return Table(rows, ("Draft", *columns, *(f"{column} with lookup" for column in columns)))
