"""Collects the Prometheus metrics that `/metrics` serves."""

from functools import partial
from itertools import chain

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from forerun.engine.loop import Engine
from forerun.engine.request import RequestState

_TOTALS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens received"),
    "cached_tokens": ("cached_tokens", "Prompt tokens taken from the prefix cache"),
    "tokens": ("generated_tokens", "Tokens generated"),
    "passes": ("passes", "Forward passes that gave tokens, counted per reply"),
    "drafted": ("drafted_tokens", "Draft tokens verified"),
    "accepted": ("accepted_tokens", "Draft tokens accepted"),
}


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, namespace="forerun", registry=registry)
        self._totals = {field: counter(*described) for field, described in _TOTALS.items()}
        self._replies = counter("replies", "Replies, by how they ended", ["finish_reason"])
        self.refused = counter("refused", "Calls refused because the queue was full")
        self._first_token = Histogram(
            "forerun_first_token_seconds",
            "Time to a reply's first token",
            buckets=(0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120),
            registry=registry,
        )
        for name, text, read in (
            ("running", "Replies being written", lambda: _placed(engine, True)),
            ("waiting", "Replies waiting for room", lambda: _placed(engine, False)),
            ("cache_bytes", "The bytes in all KV caches", engine.cache.size),
        ):
            Gauge(f"forerun_{name}", text, registry=registry).set_function(read)

    def count(self, reqs: list[list[RequestState]]) -> None:
        for req in chain.from_iterable(reqs):
            self._replies.labels(req.finish_reason or "cancelled").inc()
            for field, total in self._totals.items():
                total.inc(getattr(req.stats, field))
            if req.stats.tokens:
                self._first_token.observe(req.stats.first_token_s)


def _placed(engine: Engine, in_cache: bool) -> int:
    return sum((req.sequence is not None) == in_cache for req in list(engine.requests))
