"""The Prometheus metrics that the HTTP process keeps. Every label comes from a fixed set."""

from prometheus_client import Counter, Histogram

BUCKETS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]  # from 1 ms to 500 s

REQUESTS = Counter("redpoll_http_requests", "HTTP requests", ["route", "status"])
PROMPT_TOKENS = Counter("redpoll_prompt_tokens", "Tokens in", ["model"])
CACHED_TOKENS = Counter("redpoll_cached_tokens", "Tokens in that were found in the cache", ["model"])
OUTPUT_TOKENS = Counter("redpoll_output_tokens", "Tokens out", ["model"])
QUEUE = Histogram("redpoll_queue_seconds", "A choice's wait for its first step", ["model"], buckets=BUCKETS)
FIRST_TOKEN = Histogram("redpoll_first_token_seconds", "Time to a request's first token", ["model"], buckets=BUCKETS)
GAP = Histogram("redpoll_gap_seconds", "Time between a request's deliveries of tokens", ["model"], buckets=BUCKETS)
