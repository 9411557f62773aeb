"""GET /metrics. Every label comes from a fixed set."""

from collections.abc import Iterator

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..served import ServedModel, served_models

router = APIRouter()
SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]

REQUESTS = Counter("redpoll_http_requests", "HTTP requests", ["route", "status"])
PROMPT_TOKENS = Counter("redpoll_prompt_tokens", "Tokens in", ["model"])
CACHED_TOKENS = Counter("redpoll_cached_tokens", "Tokens in that were found in the cache", ["model"])
OUTPUT_TOKENS = Counter("redpoll_output_tokens", "Tokens out", ["model"])
QUEUE = Histogram("redpoll_queue_seconds", "A choice's wait for its first step", ["model"], buckets=SECONDS)
FIRST_TOKEN = Histogram("redpoll_first_token_seconds", "Time to a request's first token", ["model"], buckets=SECONDS)
GAP = Histogram("redpoll_gap_seconds", "Time between a request's deliveries of tokens", ["model"], buckets=SECONDS)

# The engine's own, by their names in a Report.
LEVELS = {
    "requests_running": "Choices being computed",
    "requests_waiting": "Choices waiting for room",
    "kv_blocks_used": "Cache blocks that running choices hold",
    "kv_blocks": "Cache blocks in all",
    "engines": "Engines that are up",
}
COUNTS = {"preemptions": "Preemptions", "draft_tokens": "Guessed tokens", "draft_tokens_accepted": "Right guesses"}


class EngineCollector(Collector):
    def __init__(self, models: list[ServedModel]) -> None:
        self.models = models

    def collect(self) -> Iterator[Metric]:
        for name, meaning in (LEVELS | COUNTS).items():
            kind = GaugeMetricFamily if name in LEVELS else CounterMetricFamily
            family = kind(f"redpoll_{name}", meaning, labels=["model"])
            for model in self.models:
                family.add_metric(
                    [model.names[0]],
                    (model.engine.levels if name in LEVELS else model.engine.totals)[model.index, name],
                )
            yield family


@router.get("/metrics")
async def read_metrics(request: Request) -> Response:
    engines = CollectorRegistry()
    engines.register(EngineCollector(served_models(request)))
    return Response(generate_latest(REGISTRY) + generate_latest(engines), media_type=CONTENT_TYPE_LATEST)
