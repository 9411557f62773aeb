"""The flags of `redpoll bench` for running servers, and the choice between its two kinds of load."""

import argparse
import asyncio
import json
import sys
from pathlib import Path

from ..http_client import Refused, add_server_flags
from . import uniform, workloads
from .client import Json, connect
from .prompts import read_prompts

DEFAULT_CLIENTS = 1
DEFAULT_REQUESTS_PER_CLIENT = 4
DEFAULT_MAX_TOKENS = 128
OTHER_MODES = ("engine", "host")
OTHER_MODES_HELP = """other modes, which need no server and have their own --help:
  redpoll bench engine  time the engine alone, on random weights
  redpoll bench host    time the host's share of a GPU step"""


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = OTHER_MODES_HELP
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("urls", nargs="*", default=["http://127.0.0.1:8000"], metavar="[LABEL=]URL")
    parser.add_argument(
        "--workloads",
        metavar="all|NAME[,NAME...]",
        help=f"run standard workloads: {', '.join(workloads.WORKLOADS)}",
    )
    parser.add_argument(
        "--prompts", type=Path, help="a prompt a line, or JSON lines with text, prompt, messages or turns"
    )
    parser.add_argument("--rounds", type=positive, default=3, help="default: 3")
    parser.add_argument("--raw", action="store_true", help="use /v1/completions, for a model with no chat template")
    parser.add_argument("--extra", type=json.loads, default={}, metavar="JSON", help="more fields for each request")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    add_server_flags(parser)

    load = parser.add_argument_group("a load of your own, without --workloads")
    load.add_argument("--clients", type=positive, help=f"requests in flight at once (default: {DEFAULT_CLIENTS})")
    load.add_argument(
        "--requests", type=positive, help=f"in a round (default: {DEFAULT_REQUESTS_PER_CLIENT} for each client)"
    )
    load.add_argument("--max-tokens", type=positive, help=f"default: {DEFAULT_MAX_TOKENS}")


def positive(text: str) -> int:
    number = int(text)
    if number < 1:
        raise ValueError
    return number


def run(flags: argparse.Namespace) -> None:
    check_flags(flags)
    compare = compare_on_uniform_load if flags.workloads is None else compare_on_workloads
    results = asyncio.run(compare(flags))
    if flags.json:
        flags.json.write_text(json.dumps(results, indent=1) + "\n")


def check_flags(flags: argparse.Namespace) -> None:
    for mode in OTHER_MODES:
        if mode in flags.urls:
            raise Refused(f"{mode} must come first, and takes no URL: see redpoll bench {mode} --help")
    if not isinstance(flags.extra, dict):
        raise Refused("--extra must be a JSON object")
    if flags.json and not flags.json.parent.is_dir():
        raise Refused(f"there is no folder {flags.json.parent}")
    if flags.workloads is not None:
        load_flags = {"--clients": flags.clients, "--requests": flags.requests, "--max-tokens": flags.max_tokens}
        for flag, value in load_flags.items():
            if value is not None:
                raise Refused(f"{flag} cannot be used with --workloads: each workload sets its own")


async def compare_on_uniform_load(flags: argparse.Namespace) -> list[Json]:
    num_clients = flags.clients or DEFAULT_CLIENTS
    load = uniform.Load(
        prompts=read_prompts(flags.prompts),
        num_clients=num_clients,
        num_requests=flags.requests or DEFAULT_REQUESTS_PER_CLIENT * num_clients,
        max_tokens=flags.max_tokens or DEFAULT_MAX_TOKENS,
    )
    async with connect(flags, warm_up_tokens=load.max_tokens) as servers:
        results = await uniform.compare(servers, load, flags.rounds)
    uniform.print_table(results)
    return results


async def compare_on_workloads(flags: argparse.Namespace) -> list[Json]:
    chosen = choose_workloads(flags.workloads, is_raw=flags.raw)
    texts = workloads.read_texts(flags.prompts, chosen)
    results = []
    async with connect(flags, warm_up_tokens=workloads.WARM_UP_TOKENS) as servers:
        table = workloads.Table([server.label for server in servers])
        table.print_header()
        for workload in chosen:
            result = await workloads.compare(servers, workload, texts, flags.rounds)
            table.print_row(result)
            results.append(result)
    return results


def choose_workloads(given: str, is_raw: bool) -> list[workloads.Workload]:
    known = workloads.WORKLOADS
    names = list(known) if given == "all" else [name.strip() for name in given.split(",")]
    for name in names:
        if name not in known:
            raise Refused(f"there is no workload {name!r}: give all, or some of {','.join(known)}")
    chosen = [known[name] for name in dict.fromkeys(names)]
    if is_raw and workloads.STRUCTURED in chosen:
        chosen.remove(workloads.STRUCTURED)
        if not chosen:
            raise Refused("--raw cannot be used with structured, which needs the chat route")
        print("--raw skips structured, which needs the chat route", file=sys.stderr)
    return chosen
