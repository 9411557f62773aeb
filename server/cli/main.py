"""The `redpoll` command."""

import argparse
import sys
from collections.abc import Callable
from importlib.metadata import version

import httpx

from ...model.errors import StartupError
from .. import settings
from . import chat
from .bench import command as bench
from .http_client import Refused

EXIT_INTERRUPTED = 130  # what a shell reports after Ctrl-C


def main() -> None:
    try:
        run_command(sys.argv[1:])
    except (StartupError, Refused, httpx.InvalidURL) as error:
        sys.exit(f"redpoll: {error}")
    except httpx.RequestError as error:
        sys.exit(f"redpoll: no answer from {error.request.url}: {error}")
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)


def run_command(arguments: list[str]) -> None:
    # Two modes of `bench` run an engine in this process, so they are imported only when asked for. They parse their
    # own flags, because argparse cannot take either a subcommand or a list of URLs in the same place.
    match arguments:
        case ["bench", "engine", *mode_arguments]:
            from .bench import engine

            engine.main(mode_arguments)
        case ["bench", "host", *mode_arguments]:
            from .bench import host

            host.main(mode_arguments)
        case _:
            flags = build_parser().parse_args(arguments)
            flags.run(flags)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="redpoll", description="An OpenAI-compatible inference server.")
    parser.add_argument("--version", action="version", version=version("redpoll"))
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def add_command(name: str, purpose: str, run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.set_defaults(run=run)
        return command

    settings.add_flags(add_command("serve", "serve a model; each flag is also a REDPOLL_* variable", serve))
    chat.add_flags(add_command("chat", "talk to a running server", chat.chat))
    bench.add_flags(add_command("bench", "time and compare running servers, or time the engine alone", bench.run))
    return parser


def serve(flags: argparse.Namespace) -> None:
    from .serve import serve  # not at the top: the other commands start sooner without the web framework

    serve(settings.read_settings(flags))
