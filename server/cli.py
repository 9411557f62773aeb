"""The `redpoll` command."""

import argparse
import sys
from importlib.metadata import version

from redpoll.model.errors import StartupError
from redpoll.server.settings import add_flags, read_settings


def main() -> None:
    parser = argparse.ArgumentParser(prog="redpoll", description="An OpenAI-compatible inference server.")
    parser.add_argument("--version", action="version", version=version("redpoll"))
    commands = parser.add_subparsers(dest="command", required=True)
    epilog = "Each setting can also come from a variable, such as REDPOLL_MAX_CONTEXT."
    add_flags(commands.add_parser("serve", help="serve a model", epilog=epilog))
    flags = parser.parse_args()
    try:
        from redpoll.server.serve import serve

        serve(read_settings(flags))
    except StartupError as error:
        sys.exit(f"redpoll: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
