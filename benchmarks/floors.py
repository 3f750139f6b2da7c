"""The figures that Forerun must reach, by benchmark and row. A floor limits a row's last cell."""

from typing import NamedTuple

from benchmarks.table import Table
from forerun import _native


class Floor(NamedTuple):
    at_least: float | None = None
    at_most: float | str | None = None  # a string names the row that holds the limit
    reason: str = ""


NO_REGRESSION = Floor(0.97, reason="A change must not slow the engine, give or take timing noise.")
NEVER_SLOWER = Floor(0.95, reason="Drafting must back off where it does not pay.")
_WIDE = "", "amx", "avx512_vnni", "avx512_bf16"  # values of FORERUN_KERNELS
_BEYOND_THE_FILES = Floor(at_most=400)
_PACKED = Floor(at_most=1.05, reason="Blocks are repacked, and not widened.")
_ON_ANY_GPU = {
    "Replies that differ from plain decoding's": Floor(at_most=0),
    "With the draft, relative to no draft": NEVER_SLOWER,
    "The same, relative to no draft": NEVER_SLOWER,
    "A tree of 32 rows, relative to one row": Floor(
        at_most=1.3, reason="Speculation pays only if extra rows are cheap."
    ),
    "The self-check, s": Floor(at_most=2),
}


def _groups(table: Table) -> list[str]:
    return list(dict.fromkeys(label.partition(": ")[0] for label in table.rows))


def _against_llama_servers(table: Table) -> dict[str, Floor]:
    """The lead depends on how cheap extra rows are, and only the files that were raced count."""
    floors = {}
    for group in _groups(table):
        kind, _, forced = group.partition(" on ")
        wide = "avx512_vnni" in _native.instruction_sets() and forced in _WIDE
        decoding, prefill, requests, others = (2.7, 2.2, 2.5, 1.8) if wide else (1.7, 1.2, 1.3, 1.5)
        if kind == "Q4_K_M":
            floors |= {
                f"{group}: decoding, tokens/s": Floor(decoding),
                f"{group}: prefill, tokens/s": Floor(prefill),
                f"{group}: all requests, s": Floor(requests),
                f"{group}: plain decoding, tokens/s": Floor(
                    1, reason="Kernels must not need drafts."
                ),
            }
        elif kind in ("Q4_0", "Q8_0", "IQ4_XS"):
            floors[f"{group}: decoding, tokens/s"] = Floor(others)
    return floors


def _without_a_sibling(table: Table) -> dict[str, Floor]:
    """Sampling must keep nine tenths of the floor. The floors are for AVX-512."""
    known = {"SmolLM3-3B": (2.0, 1.7), "OLMo-2-0425-1B-Instruct": (1.7, 1.5)}
    wide, floors = "avx512_vnni" in _native.instruction_sets(), {}
    for group in _groups(table):
        name, _, forced = group.partition(" on ")
        own = known.get(name.removesuffix("-Q4_K_M")) if wide and forced in _WIDE else None
        least = own and own[name.endswith("-Q4_K_M")]
        floors[f"{group}: greedy"] = Floor(least) if least else NEVER_SLOWER
        floors[f"{group}: temperature 0.7"] = Floor(0.9 * least) if least else NEVER_SLOWER
    return floors


def _for_each_group(floors: dict[str, Floor]):
    return lambda table: {f"{g}: {row}": own for g in _groups(table) for row, own in floors.items()}


FLOORS = {
    "compare": {
        "Decoding with the draft, tokens/s": NO_REGRESSION,
        "Decoding with no draft, tokens/s": NO_REGRESSION,
        "Prefill, tokens/s": NO_REGRESSION,
    },
    "peers": {
        "Decoding, tokens/s": Floor(2.6),
        "Prefill, tokens/s": Floor(1.2),
        "All requests, s": Floor(1.8),
    },
    "gguf": _against_llama_servers,
    "gguf-long": {"Decoding, tokens/s": Floor(2), "Prefill, tokens/s": Floor(1)},
    "gguf-batch": _for_each_group(
        {"eight at once, tokens/s": Floor(1.5), "relative to Forerun with no draft": Floor(0.97)}
    ),
    "families": _for_each_group(
        {
            "decoding, tokens/s": Floor(1, reason="Kernels must not need drafts."),
            "prefill, tokens/s": Floor(1),
            "share of the memory bandwidth": Floor(0.8),
        }
    ),
    "experts": lambda table: (
        {"Decoding, tokens/s": Floor(1.3)}
        | {
            label: Floor(
                0.97, reason="Each further row reads more experts, which drafts must pay for."
            )
            for label in table.rows
            if label.startswith("Relative")
        }
    ),
    "experts-large": {"Peak memory beyond the file's size, MB": Floor(at_most=1000)},
    "qwen": {
        "The ratio of the two": Floor(at_most=1.15),
        "Those that it reads": Floor(at_most="Those from the ninth reply's header on"),
        "One step of the drafter, relative to a pass": Floor(at_most=0.1),
        "Speed-up, with acceptance simulated at 75%": Floor(2),
    },
    "gemma": {
        "One step of the drafter, relative to a pass": Floor(at_most=0.05),
        "One step without clusters, as from a GGUF file": Floor(at_most=0.05),
        "Speed-up, with acceptance simulated at 75%": Floor(2),
        "The larger of the two, relative to that need": Floor(at_most=1.1),
    },
    "heads": {
        "The best head by itself: tokens per pass": Floor(1.9),
        "The best head by itself: speed-up": Floor(1.5),
    },
    "no-sibling": _without_a_sibling,
    "kernel-sets": lambda table: dict.fromkeys(
        table.rows, Floor(at_most=1.05, reason="The default kernels should be the fastest.")
    ),
    "decoding": {
        "Greedy": Floor(1.8),
        "Temperature 0.7": Floor(1.6),
        "An int8 target": Floor(1.3),
        "An int4 target": Floor(1.3),
        "No draft model, only `lookup` and `recycle`": Floor(1.3),
        "Editing a 60-line file that is given as `prediction`": Floor(4),
        "Stories at temperature 1, prefill included": Floor(
            1, reason="Other engines speed up code but slow down stories."
        ),
        "Error of the greedy speed-up that `estimate` predicts": Floor(at_most=0.2),
    },
    "long-context": {
        "Speed-up": Floor(1.5),
        "Plain time per token, relative to a short context": Floor(
            at_most="Bytes read per token, relative to a short context",
            reason="Attention should cost no more than reading the KV cache.",
        ),
    },
    "gpt2": {
        "Speed-up on a repeating text": Floor(
            2, reason="On a small model, a fixed cost per pass can cancel a high acceptance rate."
        ),
        "Speed-up on prose with distilgpt2 as the draft, prefill included": NEVER_SLOWER,
    },
    "jury": {
        "Decoding speed, relative to one plain model": Floor(1),
        "Peak memory, relative to one plain model": Floor(
            at_most=1.2, reason="Adapters share their base model's weights."
        ),
    },
    "hydra": {
        "Members whose logits differ from their own alone": Floor(at_most=0),
        "Decoding speed, relative to one plain model": Floor(1),
        "Peak memory less those, relative to one plain model": Floor(
            at_most=1.3, reason="Members share the layers that they have in common."
        ),
    },
    "questions": {
        "Questions whose answers, scores or branches differ": Floor(at_most=0),
        "The batch's speed, relative to one at a time": Floor(1),
    },
    "functions": lambda table: dict.fromkeys(
        table.rows, Floor(at_most=0.25, reason="Calls for different requests run at once.")
    ),
    "overhead": {
        "A draft model with random weights": NEVER_SLOWER,
        "Temperature 1.5": NEVER_SLOWER,
        "The small model as the target": NEVER_SLOWER,
        "16 requests at once": NEVER_SLOWER,
        "Slowdown when another process takes one core": Floor(
            at_most=2.5, reason="Losing one of two cores should cost little more than half."
        ),
    },
    "kernels": _for_each_group(
        {
            "time of a pass of 8 rows, relative to one row": Floor(
                at_most=1.5, reason="Speculation pays only if extra rows are cheap."
            ),
            "share of the memory bandwidth that plain decoding uses": Floor(
                0.85, reason="One row should be limited by reading the weights."
            ),
            "share of the peak arithmetic that prefill's matmuls reach": Floor(0.7),
        }
    ),
    "batching": {
        "Eight at once, relative to one at a time": Floor(2),
        "Eight at once, relative to eight with no draft": NEVER_SLOWER,
    },
    "batching-peer": {"Forerun, relative to the faster type": Floor(2)},
    "server": {
        "One client, relative to the library": Floor(0.95, reason="HTTP should cost little."),
        "Eight clients, relative to one": Floor(2),
        "Eight clients, relative to eight with no draft": NEVER_SLOWER,
    },
    "hostile": {
        "The slowest answer of `/health`, ms": Floor(at_most=100),
        "The longest pause of the stream, ms": Floor(at_most=500),
        "Server errors": Floor(at_most=0),
        "Memory after, relative to before": Floor(at_most=1.1),
    },
    "soak": {
        "Growth over the second half": Floor(at_most=0.02),
        "Server errors": Floor(at_most=0),
        "KV cache pages leaked": Floor(at_most=0),
    },
    "agent": {
        "Protocols whose tokens differ from the first's": Floor(at_most=0),
        "Tokens that later turns read again": Floor(at_most=0),
        "The slowest protocol, relative to that peer": Floor(at_most=0.4),
    },
    "commands": {
        "forerun --help, s": Floor(at_most=0.5),
        "forerun models, s": Floor(at_most=0.5),
        "forerun chat, until it takes keys, s": Floor(at_most=2),
    },
    "rendering": lambda table: dict.fromkeys(table.rows, Floor(0.95)),
    "startup": {
        "Time to the first token, s": Floor(at_most=6),
        "Peak memory beyond the weights and KV cache, MB": Floor(at_most=600),
    },
    "large-model": {
        "Time to the first token, s": Floor(at_most=45),
        "Peak memory, GB": Floor(at_most=7, reason="An 8B model should fit a laptop."),
        "Share of the memory bandwidth that plain decoding uses": Floor(0.7),
    },
    "gguf-startup": {
        "Time to the first token, s": Floor(at_most=3),
        "Packed weights, relative to the file": _PACKED,
        "Peak memory beyond the file, draft and KV cache, MB": _BEYOND_THE_FILES,
    },
    "gguf-large": {
        "Time to the first token, s": Floor(at_most=8),
        "Packed weights, relative to the file": _PACKED,
        "Peak memory beyond the file, draft and KV cache, MB": _BEYOND_THE_FILES,
    },
    "gguf-accuracy": {
        "Forerun": Floor(at_most="llama.cpp", reason="Speed must not come from coarser rounding.")
    },
    "gpu-small": _ON_ANY_GPU,
    "gpu-large": {
        **_ON_ANY_GPU,
        "With no draft, relative to `generate`": Floor(2),
        "With the draft, relative to the faster `generate`": Floor(3),
        "Share of it that plain decoding uses for weights": Floor(
            0.7, reason="One row should be limited by reading the weights."
        ),
    },
    "tables": lambda table: dict.fromkeys(table.rows, Floor(at_most=1.1)),
    "memory": {
        "Growth of Python's heap over 800 requests, MB": Floor(at_most=1),
        "Growth of the process over 800 requests, MB": Floor(
            at_most=20, reason="A drafter's state must not pile up while drafting is backed off."
        ),
    },
}


def floors_of(name: str, table: Table) -> dict[str, Floor]:
    floors = FLOORS.get(name, {})
    return floors(table) if callable(floors) else floors


def check(name: str, table: Table) -> tuple[Table, list[str]]:
    """Returns the table with a column of floors, and the labels of the rows that miss theirs.
    A row that is absent counts as a miss, so renaming a row cannot switch its floor off."""
    if name not in FLOORS:
        return table, []
    rows, misses = {label: [*table.cells(label), ""] for label in table.rows}, []
    for label, (low, high, reason) in floors_of(name, table).items():
        if label not in rows:
            misses.append(label)
            continue
        value = table.cells(label)[-1]
        high = table.cells(high)[-1] if isinstance(high, str) else high
        rows[label][-1] = f"at least {low:g}" if high is None else f"at most {high:.4g}"
        if not (value >= low if high is None else value <= high):
            misses.append(label)
            rows[label][-1] += f": MISSED. {reason}".rstrip()
    return Table(rows, [*table.columns, "Floor"]), misses
