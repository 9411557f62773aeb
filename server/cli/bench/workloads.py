"""The five standard workloads of docs/performance.md, and the table that compares servers on them."""

import itertools
import random
import statistics
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from tqdm import tqdm

from ..http_client import Refused
from .client import Json, Server, median_ratio, run_clients, turn_order
from .prompts import (
    DOCUMENT_LENGTH,
    built_in_documents,
    built_in_questions,
    read_prompts,
    user_message,
    with_random_tag,
)

# A file's entries are told apart by their length in characters. Those in between are not used.
QUESTIONS_ARE_UNDER = 600
DOCUMENTS_ARE_OVER = 2000

WARM_UP_TOKENS = 8
SYSTEM_MESSAGE_LENGTH = 2000
LATER_TURNS = ["Could you go into more detail?", "What would that look like in practice?"]
# A model's own generation config may set a penalty, which only some servers would apply.
NO_PENALTY = {"repetition_penalty": 1.0}


class Texts(NamedTuple):
    """Endless supplies. All the workloads draw from the same two, so a text comes round again as late as it can."""

    questions: Iterator[str]
    documents: Iterator[str]


class Job(NamedTuple):
    """What one client does before it takes the next: a request, or a whole conversation."""

    text: str
    system_message: str = ""


class Ticket(BaseModel):
    """A question, as a help desk would file it."""

    model_config = ConfigDict(extra="forbid", strict=True)

    subject: str = Field(max_length=60)
    department: Literal["science", "humanities", "everyday"]
    is_urgent: bool
    tags: list[Annotated[str, Field(max_length=20)]] = Field(max_length=3)


TICKET_FORMAT = {
    "type": "json_schema",
    "json_schema": {"name": "ticket", "strict": True, "schema": Ticket.model_json_schema()},
}


async def answer_question(server: Server, job: Job) -> int:
    reply = await server.ask([user_message(job.text)], max_tokens=128, **NO_PENALTY)
    return reply.output_tokens


async def read_document(server: Server, job: Job) -> int:
    reply = await server.ask([user_message(job.text)], max_tokens=1, **NO_PENALTY)
    return reply.prompt_tokens


async def hold_conversation(server: Server, job: Job) -> int:
    messages = [{"role": "system", "content": job.system_message}]
    output_tokens = 0
    for text in [job.text, *LATER_TURNS]:
        messages.append(user_message(text))
        reply = await server.ask(messages, max_tokens=48, **NO_PENALTY)
        messages.append({"role": "assistant", "content": reply.text})
        output_tokens += reply.output_tokens
    return output_tokens


async def file_ticket(server: Server, job: Job) -> int:
    """A reply that is cut off or breaks the schema takes its time and counts for nothing."""
    request = user_message(f"File a help desk ticket, in JSON, for: {job.text}")
    reply = await server.ask([request], max_tokens=160, response_format=TICKET_FORMAT, **NO_PENALTY)
    is_valid = reply.finish_reason == "stop" and is_ticket(reply.text)
    return reply.output_tokens if is_valid else 0


def is_ticket(text: str) -> bool:
    try:
        Ticket.model_validate_json(text)
    except ValidationError:
        return False
    return True


@dataclass(frozen=True)
class Workload:
    name: str
    do_job: Callable[[Server, Job], Awaitable[int]]  # returns the tokens that count
    num_clients: int
    num_jobs: int  # in a round
    unit: str = "output tok/s"
    sends_documents: bool = False  # in place of questions
    has_system_message: bool = False  # the start of a document, which all of a round's jobs share

    def draw_jobs(self, texts: Texts) -> list[Job]:
        """One round's, to be given to every server."""
        system_message = ""
        if self.has_system_message:
            system_message = with_random_tag(next(texts.documents))[:SYSTEM_MESSAGE_LENGTH]
        supply = texts.documents if self.sends_documents else texts.questions
        return [Job(with_random_tag(next(supply)), system_message) for _ in range(self.num_jobs)]


SOLO = Workload("solo", answer_question, num_clients=1, num_jobs=6)
CROWD = Workload("crowd", answer_question, num_clients=16, num_jobs=32)
DOCUMENT = Workload("document", read_document, num_clients=1, num_jobs=4, unit="prompt tok/s", sends_documents=True)
CONVERSATION = Workload("conversation", hold_conversation, num_clients=4, num_jobs=4, has_system_message=True)
STRUCTURED = Workload("structured", file_ticket, num_clients=4, num_jobs=8, unit="valid JSON tok/s")
WORKLOADS = {workload.name: workload for workload in [SOLO, CROWD, DOCUMENT, CONVERSATION, STRUCTURED]}


def read_texts(path: Path | None, workloads: list[Workload]) -> Texts:
    """The built-in texts, or those of a file of prompts, which must have each kind that the workloads need."""
    if path is None:
        return Texts(itertools.cycle(built_in_questions()), itertools.cycle(built_in_documents()))
    entries = ["\n".join(message["content"] for message in messages) for messages in read_prompts(path)]
    random.Random(0).shuffle(entries)  # a data set is often sorted by category
    questions = [entry for entry in entries if len(entry) < QUESTIONS_ARE_UNDER]
    documents = [entry[:DOCUMENT_LENGTH] for entry in entries if len(entry) > DOCUMENTS_ARE_OVER]
    for workload in workloads:
        if not questions and not workload.sends_documents:
            raise Refused(f"{workload.name} needs a prompt under {QUESTIONS_ARE_UNDER} characters, and {path} has none")
        if not documents and (workload.sends_documents or workload.has_system_message):
            raise Refused(f"{workload.name} needs a prompt over {DOCUMENTS_ARE_OVER} characters, and {path} has none")
    return Texts(itertools.cycle(questions), itertools.cycle(documents))


async def compare(servers: list[Server], workload: Workload, texts: Texts, num_rounds: int) -> Json:
    rates: list[list[float]] = [[] for _ in servers]  # by server, then by round
    with tqdm(desc=workload.name, total=num_rounds * len(servers), unit="turn", leave=False, disable=None) as progress:
        for round_index in range(num_rounds):
            jobs = workload.draw_jobs(texts)
            for index in turn_order(len(servers), round_index):
                do_job = partial(workload.do_job, servers[index])
                token_counts, seconds = await run_clients(workload.num_clients, jobs, do_job)
                rates[index].append(sum(token_counts) / seconds)
                progress.update()
    results = [
        {
            "label": server.label,
            "tokens_per_second": statistics.median(own_rates),
            "rounds": own_rates,
            "first_server_ratio": median_ratio(rates[0], own_rates),
        }
        for server, own_rates in zip(servers, rates, strict=True)
    ]
    return {"workload": workload.name, "unit": workload.unit, "servers": results}


class Table:
    """A row for each workload, printed as it ends: each server's rate, then the first server's ratio to each other."""

    NAME_WIDTH = max(map(len, WORKLOADS))
    FIGURE_WIDTH = 8

    def __init__(self, labels: list[str]) -> None:
        first, *others = labels
        self.titles = labels + [f"{first}/{other}" for other in others]

    def print_header(self) -> None:
        self._print_line("workload", self.titles, "unit")

    def print_row(self, result: Json) -> None:
        rates = [server["tokens_per_second"] for server in result["servers"]]
        ratios = [server["first_server_ratio"] for server in result["servers"][1:]]
        cells = [f"{rate:.1f}" for rate in rates]
        cells += ["-" if ratio is None else f"{ratio:.2f}x" for ratio in ratios]
        self._print_line(result["workload"], cells, result["unit"])

    def _print_line(self, name: str, cells: list[str], unit: str) -> None:
        widths = [max(len(title), self.FIGURE_WIDTH) for title in self.titles]
        aligned = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
        print(name.ljust(self.NAME_WIDTH), *aligned, unit, sep="  ", flush=True)
