"""Runs benchmarks and prints their tables. The exit status is 1 if a figure misses its floor.

Run it on a quiet machine. The floors are meant for each benchmark's default models and sizes.
"""

import argparse
import sys
import textwrap
from importlib import import_module

from benchmarks import floors, page
from benchmarks.settings import OPTIONS, ROOT, Settings
from forerun import ForerunError

PAGE = ROOT / "docs/performance.md"

# Each is module.function. The function takes Settings and returns a Table, and the first line of
# its docstring is its help.
_FUNCTIONS = (
    "compare.compare",
    "peers.peers",
    "race.gguf",
    "race_loads.gguf_long",
    "race_loads.gguf_batch",
    "families.families",
    "families.experts",
    "families.experts_large",
    "own_drafters.qwen",
    "own_drafters.gemma",
    "decoding.decoding",
    "decoding.long_context",
    "decoding.gpt2",
    "general_draft.no_sibling",
    "juries.jury",
    "juries.hydra",
    "functions.functions",
    "overhead.overhead",
    "planner.planner",
    "breakdown.breakdown",
    "kernels.kernels",
    "kernels.kernel_sets",
    "cores.cores",
    "roofline.roofline",
    "batching.batching",
    "batching.batching_peer",
    "server.server",
    "server_load.hostile",
    "server_load.soak",
    "agent.agent",
    "terminal.commands",
    "terminal.rendering",
    "footprint.startup",
    "footprint.large_model",
    "footprint.gguf_startup",
    "footprint.gguf_large",
    "footprint.memory",
    "footprint.scaling",
    "tables.tables",
    "accuracy.accuracy",
    "accuracy.gguf_accuracy",
    "plugin.plugin",
    "heads.heads",
    "branches.branches",
    "branches.questions",
    "gsm8k.gsm8k",
    "gpu.gpu_small",
    "gpu.gpu_large",
)
BENCHMARKS = {
    function.replace("_", "-"): getattr(import_module(f"benchmarks.{module}"), function)
    for module, function in (entry.split(".") for entry in _FUNCTIONS)
}
_NOT_ON_THE_PAGE = ("model", "draft", "weights", "max_tokens", "scale")


def _parser() -> argparse.ArgumentParser:
    listing = ["benchmarks, each with the defaults that it changes:"]
    for name, function in BENCHMARKS.items():
        own = (f"--{k.replace('_', '-')}={v}" for k, v in getattr(function, "defaults", {}).items())
        text = " ".join([f"  {name:14}", function.__doc__.splitlines()[0], *own])
        listing.append(textwrap.fill(text, 100, subsequent_indent=" " * 17, break_on_hyphens=False))
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n".join(listing),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("names", nargs="+", choices=BENCHMARKS, metavar="NAME", help="See below.")
    for name, (default, kind, text) in OPTIONS.items():
        parsing = {bool: {"action": "store_true"}, list: {"nargs": "+"}}.get(kind, {"type": kind})
        text += f" Default: {default}." if default else ""
        parser.add_argument(f"--{name.replace('_', '-')}", help=text, **parsing)
    return parser


def settings_for(name: str, **given) -> Settings:
    return Settings(**getattr(BENCHMARKS[name], "defaults", {}) | given)


def main(arguments: list[str]) -> int:
    given = vars(_parser().parse_args(arguments))
    names, missed = given.pop("names"), False
    try:
        if given.get("write"):  # checked first, so that a mistake does not waste a long run
            if changed := [key.replace("_", "-") for key in _NOT_ON_THE_PAGE if key in given]:
                raise ForerunError(f"the page describes the defaults, so drop --{changed[0]}")
            for name in names:
                page.split(PAGE, name)
            page.require_processor(PAGE)
        for name in names:
            settings = settings_for(name, **given)
            table = BENCHMARKS[name](settings)
            report, misses = floors.check(name, table)
            tables = (each.markdown() for each in (report, table.details) if each)
            print(f"## {name}\n", *tables, *table.notes, "", sep="\n", flush=True)
            for label in misses:
                print(f"{name} missed its floor: {label}", file=sys.stderr)
            missed |= bool(misses)
            if settings.write:
                page.write(PAGE, name, table)
    except ForerunError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return int(missed)
