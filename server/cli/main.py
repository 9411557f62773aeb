"""The `redpoll` command."""

import argparse
import sys
from importlib.metadata import version

import httpx

from ...model.errors import StartupError
from .. import settings
from . import chat as terminal
from .bench import servers
from .http_client import Refused


def serve(flags: argparse.Namespace) -> None:
    from .serve import serve

    serve(settings.read_settings(flags))


def main() -> None:
    parser = argparse.ArgumentParser(prog="redpoll", description="An OpenAI-compatible inference server.")
    parser.add_argument("--version", action="version", version=version("redpoll"))
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, purpose, add_flags, run in [
        ("serve", "serve a model; each flag is also a REDPOLL_* variable", settings.add_flags, serve),
        ("chat", "talk to a running server", terminal.add_flags, terminal.chat),
        ("bench", "time and compare running servers", servers.add_flags, servers.bench),
    ]:
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.set_defaults(run=run)
        add_flags(command)
    flags = parser.parse_args()
    try:
        flags.run(flags)
    except (StartupError, Refused, httpx.InvalidURL) as error:
        sys.exit(f"redpoll: {error}")
    except httpx.RequestError as error:
        sys.exit(f"redpoll: no answer from {error.request.url}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
