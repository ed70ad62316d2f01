"""The server's Prometheus metrics."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from headrace.server.application import FrontMetrics

# From the engine's statistics: the name of each, and what it means.
_GAUGES = {
    "running": ("num_requests_running", "Answers that are being computed."),
    "waiting": ("num_requests_waiting", "Answers in the queue."),
    "usage": ("kv_cache_usage_perc", "The share of the pool that is in use, from 0 to 1."),
    "peak_ram_bytes": ("peak_ram_bytes", "The peak of resident memory."),
}
_COUNTERS = {
    "prompt_tokens": ("prefix_cache_queries", "Prompt tokens that were looked for."),
    "cached_tokens": ("prefix_cache_hits", "Prompt tokens that were not computed."),
    "output_tokens": ("generation_tokens", "Tokens of answers."),
    "preemptions": ("num_preemptions", "Times that an answer gave its blocks back."),
    "steps": ("steps", "Passes through the model."),
    "draft_tokens": ("spec_decode_num_draft_tokens", "Guesses that a pass checked."),
    "accepted_tokens": ("spec_decode_num_accepted_tokens", "Guesses that held."),
    "draft_seconds": ("spec_decode_draft_seconds", "Time spent guessing."),
    "weight_read_bytes": ("weight_read_bytes", "Bytes of weights read from disk."),
    "weight_wait_seconds": ("weight_wait_seconds", "Time spent waiting for weights."),
    "expert_reads": ("expert_reads", "Times that a step took an expert from disk."),
    "expert_hits": ("expert_hits", "Times that a step found an expert in memory."),
    "experts_read_ahead": ("experts_read_ahead", "Experts that were read on a prediction."),
    "experts_foreseen": ("experts_foreseen", "Of those, the ones that the step then used."),
}
_TIER_COUNTERS = {
    "loaded_bytes": "Bytes of blocks restored.",
    "load_seconds": "The time that restores took.",
    "damaged_blocks": "Blocks that failed their check.",
    "recomputed_blocks": "Blocks that were there, but quicker to compute.",
}


class Metrics(FrontMetrics):
    def __init__(self, statistics: Callable[[], dict[str, Any]]) -> None:
        self._statistics = statistics
        super().__init__()
        self.between_tokens = self.histogram("inter_token_latency", "Between steps of an answer.")

    def collect(self) -> Iterator[Metric]:
        """A model that embeds has no cache, and only some of the figures."""
        figures = self._statistics()
        if cache := figures.get("cache"):
            figures["usage"] = cache["blocks_in_use"] / cache["blocks"]
        for kind, listed in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for key, (name, text) in listed.items():
                if key in figures:
                    yield kind(f"headrace_{name}", text, figures[key])
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {
            key: CounterMetricFamily(f"headrace_kv_{key}", text, labels=["tier"])
            for key, text in _TIER_COUNTERS.items()
        }
        families["blocks"] = GaugeMetricFamily(
            "headrace_kv_blocks", "Blocks held.", labels=["tier"]
        )
        for key, family in families.items():
            for tier, own in cache["tiers"].items() if cache else ():
                family.add_metric([tier], own[key])
            yield family
