"""Prometheus metrics. The engine keeps most counts, so nothing here runs for each token."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from oploom.engine.generation import Stats
from oploom.protocols import Call

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2.5, 5)]

_GAUGES = {
    "waiting": ("requests_waiting", "Replies in the queue"),
    "running": ("requests_running", "Replies that are being made"),
    "cache_tokens": ("kv_cache_capacity_tokens", "The size of the KV cache"),
    "used_cache_tokens": ("kv_cache_used_tokens", "The part of it that running replies hold"),
}
_COUNTERS = {
    "steps": "Passes through the model",
    "prompt_tokens": "Tokens of prompts",
    "cached_tokens": "Tokens of prompts that were hits in the prefix cache",
    "completion_tokens": "Tokens of replies",
    "drafted_tokens": "Tokens that were drafted for speculation",
    "accepted_tokens": "Drafted tokens that were accepted",
    "preemptions": "Times that a running reply had to give up its KV cache",
}


class Metrics:
    def __init__(self, stats: Callable[[], Stats]) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_EngineCollector(stats))
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "oploom_http_requests", "Requests that ended", ["route", "status"], registry=registry
        )
        self._first_token = self._histogram(
            "time_to_first_token", "From a request's arrival to a reply's first token"
        )
        self._between_tokens = self._histogram(
            "time_between_tokens", "The mean gap between the tokens of a reply"
        )
        self._duration = self._histogram(
            "request_duration", "From the arrival of a request for replies to its end"
        )

    def count(self, route: str, status: int) -> None:
        self._requests.labels(route, status).inc()

    def time(self, call: Call, arrived: float, ended: float) -> None:
        self._duration.observe(ended - arrived)
        for index, stream in enumerate(call.streams):
            first, last = stream.timing.first_token, stream.timing.last_token
            if first is None or last is None:
                continue
            self._first_token.observe(first - arrived)
            if (usage := call.exchange.usages.get(index)) and usage.completion_tokens > 1:
                self._between_tokens.observe((last - first) / (usage.completion_tokens - 1))

    def _histogram(self, name: str, text: str) -> Histogram:
        return Histogram(f"oploom_{name}_seconds", text, buckets=_SECONDS, registry=self.registry)


class _EngineCollector(Collector):
    def __init__(self, stats: Callable[[], Stats]) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        yield GaugeMetricFamily("oploom_engine_up", "0 once it has died", stats.failure is None)
        for field, (name, text) in _GAUGES.items():
            yield GaugeMetricFamily(f"oploom_{name}", text, getattr(stats, field))
        for field, text in _COUNTERS.items():
            yield CounterMetricFamily(f"oploom_{field}", text, getattr(stats, field))
