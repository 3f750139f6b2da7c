"""Forerun as a plug-in for transformers' `generate`."""

from functools import partial

import forerun
from benchmarks.processes import decoding_speed, interleave, total_seconds
from benchmarks.settings import Settings, defaults
from benchmarks.table import Figure, Table
from benchmarks.worker import load_transformers

_CALLS = {
    "`generate()`": "plain",
    "`generate(assistant_model=draft)`": "adaptive",
    "`generate(custom_generate=assisted(draft))`": "plugin",
}


@defaults(per_task=1)
def plugin(settings: Settings) -> Table:
    """Compares the plug-in with transformers' own plain and assisted generation."""
    texts = ["Count to ten.", *settings.prompts()]
    warm_up, *prompts = map(settings.load().with_draft("none").encode, texts)
    run = load_transformers(settings.model, settings.draft_model, "bfloat16", forerun.hf.assisted)
    calls = {label: partial(run, setting=setting) for label, setting in _CALLS.items()}
    for call in calls.values():
        call(warm_up, 8)
    calls = {label: partial(call, max_tokens=settings.max_tokens) for label, call in calls.items()}
    rows = {
        label: [Figure(decoding_speed(runs)), Figure(total_seconds(runs), ".0f")]
        for label, runs in interleave(calls, prompts).items()
    }
    return Table(rows, ("Call", "Decoding, tokens/s", "All requests, s"))
