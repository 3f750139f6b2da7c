"""What `/metrics` tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from forerun.engine.loop import Engine
from forerun.engine.request import RequestState

_TOTALS = {
    "prompt_tokens": ("prompt_tokens", "Tokens of prompts"),
    "cached_tokens": ("cached_tokens", "Tokens of prompts that were reused"),
    "tokens": ("generated_tokens", "Tokens of replies"),
    "passes": ("passes", "Passes that gave tokens, counted per reply"),
    "drafted": ("drafted_tokens", "Guesses that the target checked"),
    "accepted": ("accepted_tokens", "Guesses that it kept"),
}
_FIRST_TOKEN_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._totals = {
            field: Counter(f"forerun_{name}", text, registry=registry)
            for field, (name, text) in _TOTALS.items()
        }
        self._replies = Counter(
            "forerun_replies", "Replies, by how they ended", ["finish_reason"], registry=registry
        )
        self._first_token = Histogram(
            "forerun_first_token_seconds",
            "The wait for a reply's first token",
            buckets=_FIRST_TOKEN_BUCKETS,
            registry=registry,
        )
        self.refused = Counter("forerun_refused", "Calls that met a full queue", registry=registry)
        for name, text, read in (
            ("running", "Replies being written", lambda: _placed(engine, True)),
            ("waiting", "Replies waiting for room", lambda: _placed(engine, False)),
            ("cache_bytes", "The bytes in all KV caches", engine.cache.size),
        ):
            Gauge(f"forerun_{name}", text, registry=registry).set_function(read)

    def count(self, reqs: list[RequestState]) -> None:
        for req in reqs:
            self._replies.labels(req.finish_reason or "cancelled").inc()
            for field, total in self._totals.items():
                total.inc(getattr(req.stats, field))
            if req.stats.tokens:
                self._first_token.observe(req.stats.first_token_s)


def _placed(engine: Engine, in_cache: bool) -> int:
    return sum((req.sequence is not None) == in_cache for req in list(engine.requests))
