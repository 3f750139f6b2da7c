"""Forerun makes a language model write the same text, sooner."""

import importlib
from typing import Any

from forerun.engine.draft import Draft
from forerun.engine.drafter import Context, Drafter, Outcome
from forerun.engine.events import Event, Reply, Stats
from forerun.errors import ForerunError
from forerun.llm import LLM
from forerun.loading import load
from forerun.measuring.estimates import Estimate, estimate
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


def __getattr__(name: str) -> Any:
    """`forerun.hf` imports torch, so it waits until it is used."""
    if name == "hf":
        return importlib.import_module("forerun.hf")
    raise AttributeError(f"module 'forerun' has no attribute {name!r}")
