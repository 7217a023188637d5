"""What /metrics reports."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from thermo_engine.api.client import EngineClient

_PREFIX = "thermo_engine_"
_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)


class Metrics(Collector):
    """The server's counters, and the engine's load at the time of each scrape."""

    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(f"{_PREFIX}requests", "Completion requests ended.", ["status"], registry=registry)
        self.open_requests = Gauge(f"{_PREFIX}open_requests", "Requests running or waiting.", registry=registry)
        self.prompt_tokens = Counter(f"{_PREFIX}prompt_tokens", "Prompt tokens received.", registry=registry)
        self.generated_tokens = Counter(f"{_PREFIX}generated_tokens", "Tokens generated.", registry=registry)
        self.first_token_seconds = Histogram(
            f"{_PREFIX}first_token_seconds", "Time to a request's first token.", buckets=_SECONDS, registry=registry
        )
        self.request_seconds = Histogram(
            f"{_PREFIX}request_seconds", "Time to the end of a served request.", buckets=_SECONDS, registry=registry
        )
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        load = self._engine.core.load()
        yield GaugeMetricFamily(f"{_PREFIX}running_traces", "Traces in the batch.", load.running_traces)
        yield GaugeMetricFamily(f"{_PREFIX}waiting_traces", "Traces waiting for the batch.", load.waiting_traces)
        yield GaugeMetricFamily(f"{_PREFIX}pages_in_use", "KV pages that traces hold.", load.pages_in_use)
        yield GaugeMetricFamily(f"{_PREFIX}pages", "KV pages in all.", load.pages)
        yield CounterMetricFamily(f"{_PREFIX}preemptions", "Times a trace gave up its pages.", load.preemptions)
