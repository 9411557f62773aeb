"""Compare servers' throughput and latency on a uniform load: so many clients, each sending prompt after prompt."""

import itertools
import statistics
from dataclasses import dataclass, field

import numpy as np
from tqdm import tqdm

from .client import Json, Reply, Server, median_ratio, run_clients, turn_order
from .prompts import Messages, with_random_tag

COLUMN_TITLES = ["out tok/s", "in tok/s", "first ms", "p99", "gap ms", "p99", "ratio"]
COLUMN_WIDTH = 11


@dataclass(frozen=True)
class Load:
    prompts: list[Messages]
    num_clients: int
    num_requests: int  # in a round
    max_tokens: int


@dataclass
class Timings:
    """What one server did, over all the rounds. Rates are tokens a second, one for each round."""

    output_rates: list[float] = field(default_factory=list)
    prompt_rates: list[float] = field(default_factory=list)
    first_token_seconds: list[float] = field(default_factory=list)
    gap_seconds: list[float] = field(default_factory=list)

    def add_round(self, replies: list[Reply], seconds: float) -> None:
        self.output_rates.append(sum(reply.output_tokens for reply in replies) / seconds)
        self.prompt_rates.append(sum(reply.prompt_tokens for reply in replies) / seconds)
        for reply in replies:
            self.first_token_seconds.append(reply.first_token_seconds)
            self.gap_seconds += np.diff(reply.chunk_times).tolist()


async def compare(servers: list[Server], load: Load, num_rounds: int) -> list[Json]:
    """A result for each server."""
    all_prompts = itertools.cycle(load.prompts)
    timings = [Timings() for _ in servers]
    total_requests = num_rounds * len(servers) * load.num_requests
    with tqdm(total=total_requests, unit="request", leave=False, disable=None) as progress:
        for round_index in range(num_rounds):
            prompts = [tag_first_message(next(all_prompts)) for _ in range(load.num_requests)]
            for index in turn_order(len(servers), round_index):
                replies, seconds = await run_round(servers[index], prompts, load, progress)
                timings[index].add_round(replies, seconds)
    return [summarize(server.label, own, first=timings[0]) for server, own in zip(servers, timings, strict=True)]


def tag_first_message(messages: Messages) -> Messages:
    first, *later = messages
    return [first | {"content": with_random_tag(first["content"])}, *later]


async def run_round(server: Server, prompts: list[Messages], load: Load, progress: tqdm) -> tuple[list[Reply], float]:
    async def ask(messages: Messages) -> Reply:
        reply = await server.ask(messages, max_tokens=load.max_tokens)
        progress.update()
        return reply

    return await run_clients(load.num_clients, prompts, ask)


def summarize(label: str, timings: Timings, first: Timings) -> Json:
    return {
        "label": label,
        "output_tokens_per_second": statistics.median(timings.output_rates),
        "prompt_tokens_per_second": statistics.median(timings.prompt_rates),
        "first_token_ms": percentiles_in_ms(timings.first_token_seconds),
        "gap_ms": percentiles_in_ms(timings.gap_seconds),
        "first_server_ratio": median_ratio(first.output_rates, timings.output_rates),
    }


def percentiles_in_ms(seconds: list[float]) -> dict[str, float | None]:
    if not seconds:
        return {"median": None, "p99": None}
    median, p99 = 1000 * np.percentile(seconds, [50, 99])
    return {"median": median, "p99": p99}


def print_table(results: list[Json]) -> None:
    label_width = max(len(result["label"]) for result in results)

    def print_row(label: str, cells: list[str]) -> None:
        print(label.ljust(label_width) + "".join(cell.rjust(COLUMN_WIDTH) for cell in cells))

    print_row("", COLUMN_TITLES)
    for result in results:
        figures = [
            result["output_tokens_per_second"],
            result["prompt_tokens_per_second"],
            result["first_token_ms"]["median"],
            result["first_token_ms"]["p99"],
            result["gap_ms"]["median"],
            result["gap_ms"]["p99"],
            result["first_server_ratio"],
        ]
        print_row(result["label"], ["-" if figure is None else f"{figure:.2f}" for figure in figures])
