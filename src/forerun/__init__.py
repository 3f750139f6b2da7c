"""Forerun makes a language model write the same text, sooner."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from forerun.api.llm import LLM
    from forerun.api.loading import load
    from forerun.bench.estimates import Estimate, estimate
    from forerun.common.errors import ForerunError
    from forerun.engine.context import Context
    from forerun.engine.draft import Draft
    from forerun.engine.drafter import Drafter, Outcome
    from forerun.engine.events import Event, Reply, Stats
    from forerun.reasoning.scoring import Reasoning

__all__ = [
    "LLM",
    "Context",
    "Draft",
    "Drafter",
    "Estimate",
    "Event",
    "ForerunError",
    "Outcome",
    "Reasoning",
    "Reply",
    "Stats",
    "estimate",
    "load",
]

_HOMES = (
    "common.errors",
    "engine.events",
    "engine.drafter",
    "engine.draft",
    "reasoning.scoring",
    "api.llm",
    "api.loading",
    "bench.estimates",
)


def __getattr__(name: str) -> Any:
    """Names load on first use: `hf` needs torch, and the command must start by catching Ctrl-C."""
    if name == "hf":
        return importlib.import_module("forerun.hf")
    if name not in __all__:
        raise AttributeError(f"module 'forerun' has no attribute {name!r}")
    modules = (importlib.import_module(f"forerun.{home}") for home in _HOMES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def __dir__() -> list[str]:
    return __all__
