"""GET /metrics: the HTTP process's own, then those that the engine reports."""

from collections.abc import Iterator

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..served import ServedModel, served_models

router = APIRouter()

# Each goes by its name in the engine's Report.
ENGINE_GAUGES = {
    "requests_running": "Choices being computed",
    "requests_waiting": "Choices waiting for room",
    "kv_blocks_used": "Cache blocks that running choices hold",
    "kv_blocks": "Cache blocks in all",
    "window_blocks_used": "Sliding layers' blocks that running choices hold",
    "window_blocks": "Sliding layers' blocks in all",
    "snapshots": "Saved states of recurrent layers",
    "snapshot_bytes": "Memory that those take",
    "snapshot_bytes_limit": "The most that they, and running choices' states, can take",
    "cache_bytes": "Cache memory of every kind that has been written to",
    "engines": "Engines that are up",
}
ENGINE_COUNTERS = {
    "preemptions": "Preemptions",
    "draft_tokens": "Guessed tokens",
    "draft_tokens_accepted": "Right guesses",
}


class EngineCollector(Collector):
    def __init__(self, models: list[ServedModel]) -> None:
        self.models = models

    def collect(self) -> Iterator[Metric]:
        for name, description in ENGINE_GAUGES.items():
            gauge = GaugeMetricFamily(f"redpoll_{name}", description, labels=["model"])
            for model in self.models:
                gauge.add_metric([model.name], model.engine.levels[model.index, name])
            yield gauge
        for name, description in ENGINE_COUNTERS.items():
            counter = CounterMetricFamily(f"redpoll_{name}", description, labels=["model"])
            for model in self.models:
                counter.add_metric([model.name], model.engine.totals[model.index, name])
            yield counter


@router.get("/metrics")
async def read_metrics(request: Request) -> Response:
    engine_registry = CollectorRegistry()
    engine_registry.register(EngineCollector(served_models(request)))
    return Response(generate_latest(REGISTRY) + generate_latest(engine_registry), media_type=CONTENT_TYPE_LATEST)
