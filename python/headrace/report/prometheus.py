"""A training run's events as Prometheus metrics."""

import math
import threading
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, make_asgi_app

from headrace.errors import InputError
from headrace.server.access import local_only
from headrace.server.capacity import Capacity
from headrace.server.transport import HttpServer, bind, is_loopback

# Within the margin of the run's plan.
_CONNECTIONS_BYTES = 2**20

# For each event, the fields that become gauges: their names and what they mean.
_GAUGES = {
    "plan": {
        "updates": ("steps", "Steps in the whole run."),
        "step_seconds": ("planned_step_seconds", "The plan's time for a step."),
        "ram_limit_bytes": ("ram_limit_bytes", "The cap on resident memory."),
    },
    "step": {
        "step": ("step", "The last finished step."),
        "epoch": ("epoch", "Passes over the data so far."),
        "loss": ("loss", "The last step's loss."),
        "grad_norm": ("grad_norm", "The last step's gradient norm, before clipping."),
        "learning_rate": ("learning_rate", "The last step's learning rate."),
        "eval_loss": ("eval_loss", "The last held-out loss."),
        "eval_accuracy": ("eval_accuracy", "The last accuracy on a graph's valid split."),
        "seconds": ("step_seconds", "The last step's time."),
        "tokens_per_second": ("tokens_per_second", "The mean speed of the run."),
        "labelled_nodes_per_second": ("labelled_nodes_per_second", "That of a graph's run."),
        "peak_ram_bytes": ("peak_ram_bytes", "The peak of resident memory."),
        "peak_vram_bytes": ("peak_vram_bytes", "The peak of the device's own memory."),
    },
    "save": {
        "step": ("checkpoint_step", "The step of the last checkpoint."),
        "bytes_per_second": ("checkpoint_bytes_per_second", "The last save's bandwidth."),
        "queue_seconds": ("checkpoint_queue_seconds", "Its time behind other transfers."),
        "service_seconds": ("checkpoint_service_seconds", "Its time at the drive."),
    },
}
_GAUGES["eval"] = {"eval_loss": _GAUGES["step"]["eval_loss"]}
_GAUGES["resume"] = {"step": _GAUGES["save"]["step"]}

# The fields of a step that add up.
_COUNTERS = {
    "wait_seconds": "Time spent waiting for transfers.",
    "disk_read_bytes": "Bytes of tensors read from disk.",
    "disk_written_bytes": "Bytes of tensors written to disk.",
}


class MetricsServer:
    def __init__(self, host: str, port: int, unit: str) -> None:
        self._registry = CollectorRegistry()
        self._gauges: dict[str, Gauge] = {}  # Each appears with its first value.
        self._counters = {
            key: Counter(f"headrace_{key}", text, registry=self._registry)
            for key, text in ({unit: "What this process has trained on."} | _COUNTERS).items()
        }
        self._warnings = Counter(
            "headrace_warnings", "Warnings of the watch.", ["signal"], registry=self._registry
        )
        try:
            listener = bind(host, port)
        except InputError as error:
            raise InputError(f"--metrics-port: {error}") from None
        app = make_asgi_app(self._registry)
        if is_loopback(listener):
            app = local_only(app, [host])
        self._server = HttpServer(app, listener, Capacity(_CONNECTIONS_BYTES, "--metrics-port"))
        self.url = f"{self._server.url}/metrics"
        self._thread = threading.Thread(target=self._server.run, daemon=True)
        self._thread.start()

    def event(self, event: dict[str, Any]) -> None:
        fields = event.get("plan", event)
        for key, (name, text) in _GAUGES.get(event["event"], {}).items():
            if key in fields:
                if name not in self._gauges:
                    self._gauges[name] = Gauge(f"headrace_{name}", text, registry=self._registry)
                self._gauges[name].set(math.nan if fields[key] is None else fields[key])
        if event["event"] == "step":
            for key, counter in self._counters.items():
                counter.inc(event[key])
            for warning in event.get("warnings", []):
                self._warnings.labels(warning["signal"]).inc()

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join()
