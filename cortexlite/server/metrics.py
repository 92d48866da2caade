"""Prometheus metrics. Only the names of served models become labels."""

from collections.abc import Iterator

from msgspec.structs import asdict
from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from cortexlite.pool.pool import Pool
from cortexlite.protocols.reply import Accumulator

_FIRST_TOKEN_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_FROM_REQUESTS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens"),
    "cached_tokens": ("cached_tokens", "Prompt tokens found in the KV cache"),
    "completion_tokens": ("completion_tokens", "Tokens generated"),
    "prefill_seconds": ("prompt_seconds", "Time spent decoding prompts"),
    "decode_seconds": ("completion_seconds", "Time spent generating"),
}
_FROM_WORKERS = {
    "waiting": (GaugeMetricFamily, "sequences_waiting", "Sequences or inputs in the queue"),
    "running": (GaugeMetricFamily, "sequences_running", "Sequences being decoded"),
    "cells_used": (GaugeMetricFamily, "kv_cells_used", "KV cells in use, cached prefixes too"),
    "drafted": (CounterMetricFamily, "draft_tokens", "Tokens drafted"),
    "drafts_accepted": (CounterMetricFamily, "draft_tokens_accepted", "Drafted tokens kept"),
    "cells": (GaugeMetricFamily, "kv_cells", "KV cells in all"),
}


class Metrics(Collector):
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self._requests = self._counter("requests", "Requests answered", "status")
        self._totals = {field: self._counter(*text) for field, text in _FROM_REQUESTS.items()}
        self.first_token = Histogram(
            "cortexlite_time_to_first_token_seconds",
            "From a request's arrival to its first token",
            ["model"],
            buckets=_FIRST_TOKEN_BUCKETS,
            registry=self.registry,
        )

    def count_request(self, model: str, status: int, accumulator: Accumulator | None) -> None:
        self._requests.labels(model, status).inc()
        if accumulator:
            for field, counter in self._totals.items():
                counter.labels(model).inc(getattr(accumulator, field))

    def collect(self) -> Iterator[Metric]:
        """Called for each scrape, to read the loaded models' current figures."""
        figures = {}
        for resident in self._pool.residents:
            assert resident.worker and resident.profile
            stats = asdict(resident.worker.stats)
            figures[resident.model.name] = stats | {"cells": resident.profile.cells}
        for field, (kind, name, meaning) in _FROM_WORKERS.items():
            family = kind(f"cortexlite_{name}", meaning, labels=["model"])
            for model, values in figures.items():
                family.add_metric([model], values[field])
            yield family

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"cortexlite_{name}", meaning, ["model", *labels], registry=self.registry)
