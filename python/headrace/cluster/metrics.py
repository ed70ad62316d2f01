"""The router's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import Counter
from prometheus_client.core import GaugeMetricFamily, Metric

from headrace.cluster.workers import Workers
from headrace.server.application import FrontMetrics


class RouterMetrics(FrontMetrics):
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        super().__init__()
        self.retries = Counter(
            "headrace_retries", "Requests that went to another worker.", registry=self.registry
        )
        self.rejections = Counter(
            "headrace_rejections", "Requests that went to none.", ["cause"], registry=self.registry
        )

    def collect(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("headrace_worker_up", "1 if it takes requests.", labels=["worker"])
        calls = GaugeMetricFamily("headrace_worker_requests", "Open on it.", labels=["worker"])
        for worker in self._workers.all:
            up.add_metric([worker.url], worker.state == "up")
            calls.add_metric([worker.url], len(worker.calls))
        return iter((up, calls))
