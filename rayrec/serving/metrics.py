"""The server's figures for Prometheus."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from rayrec.serving.drift_metrics import drift_metrics
from rayrec.serving.live import LiveService
from rayrec.serving.replies import Reply

_TEXT_FORMAT = b"text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)


class ServerMetrics:
    """Counts requests and batches, and reads the model's state when asked. No label holds a request's text."""

    def __init__(self, live: LiveService, labels: Mapping[str, str], num_waiting: Callable[[], int]) -> None:
        self._live = live
        self._labels = dict(labels)
        self._num_waiting = num_waiting
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...], *label_names: str) -> Histogram:
            return Histogram(name, meaning, label_names, registry=registry, buckets=buckets)

        self._requests = Counter("rayrec_requests", "Requests answered.", ["route", "status"], registry=registry)
        self._shed = Counter("rayrec_shed_requests", "Requests refused with 503 under overload.", registry=registry)
        self._latency = histogram("rayrec_request_duration_seconds", "From headers to answer.", _SECONDS, "route")
        self._batch_requests = histogram("rayrec_batch_requests", "Requests scored together.", _SIZES)
        self._batch_rows = histogram("rayrec_batch_rows", "Rows scored together.", _SIZES)
        self._batch_seconds = histogram("rayrec_batch_duration_seconds", "The time to score a batch.", _SECONDS)

    def request_counter(self, route: str) -> Callable[[int, float], None]:
        """A function that counts a request of the route by its status and its seconds."""
        latency = self._latency.labels(route)
        counter_of = cache(lambda status: self._requests.labels(route, status))

        def count(status: int, seconds: float) -> None:
            counter_of(status).inc()
            if status == 503:
                self._shed.inc()  # and not timed, or overload would seem to lower the latency
            else:
                latency.observe(seconds)

        return count

    def count_batch(self, num_requests: int, num_rows: int, seconds: float) -> None:
        self._batch_requests.observe(num_requests)
        self._batch_rows.observe(num_rows)
        self._batch_seconds.observe(seconds)

    def reply(self) -> Reply:
        return Reply(generate_latest(self), 200, _TEXT_FORMAT)

    def collect(self) -> Iterator[Metric]:
        """All metrics, with the server's own labels and without the series of their creation times."""
        for metric in (*self._registry.collect(), *self._present_state()):
            metric.samples = [
                sample._replace(labels=sample.labels | self._labels)
                for sample in metric.samples
                if not sample.name.endswith("_created")
            ]
            yield metric

    def _present_state(self) -> Iterator[Metric]:
        live, service = self._live, self._live.current
        yield GaugeMetricFamily("rayrec_waiting_requests", "Requests that wait to be scored.", self._num_waiting())
        yield CounterMetricFamily("rayrec_swaps", "Models that replaced an earlier one.", live.num_swaps)
        yield CounterMetricFamily("rayrec_refused_swaps", "Models that failed their checks.", live.num_refusals)
        info = GaugeMetricFamily("rayrec_model_info", "The model that answers.", labels=["version", "task"])
        info.add_metric([service.version, service.model.config.task], 1)
        yield info
        yield from drift_metrics(service)
