"""`redpoll serve`: start the engine, then serve HTTP until told to stop."""

import asyncio
import gc
import json
import shlex
import socket
from contextlib import closing

import uvicorn
import uvloop

from redpoll.model.errors import StartupError
from redpoll.model.files import find_model
from redpoll.server.api.access import Access, is_loopback
from redpoll.server.api.app import create_app
from redpoll.server.api.served import ServedModel
from redpoll.server.channel import Load
from redpoll.server.client import EngineClient
from redpoll.server.settings import Settings
from redpoll.server.text.profile import TextProfile


def serve(settings: Settings) -> None:
    # The port first: a busy one should not cost a download.
    with listen(settings.host, settings.port) as listener:
        if not (is_loopback(listener.getsockname()[0]) or settings.api_key or settings.allow_anonymous):
            raise StartupError(f"anyone who can reach {settings.host} could use it: set --api-key or --allow-anonymous")
        folder = find_model(settings.model)
        speculate = settings.speculation == "on"
        draft_folder = find_model(settings.draft_model) if settings.draft_model and speculate else None
        load = Load(folder, settings.backend_options, speculate, draft_folder)
        with closing(EngineClient(load)) as engine:
            try:
                text = TextProfile(folder)  # while the engine loads
            except StartupError:
                engine.wait_until_loaded()  # its complaint, if it has one, is the more basic
                raise
            names = list(dict.fromkeys([settings.model, *settings.alias]))
            model = ServedModel(names, text, engine, engine.wait_until_loaded())
            uvloop.run(run(model, listener, settings))


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address[:2], family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).split(" (while")[0]
        raise StartupError(f"cannot listen on {host} port {port}: {reason}; see --host and --port") from None


async def run(model: ServedModel, listener: socket.socket, settings: Settings) -> None:
    await model.engine.connect()
    config = uvicorn.Config(
        create_app([model], Access(settings.api_key, settings.allowed_host, settings.cors_origin)),
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=75,  # longer than clients keep theirs, so that none writes to a closing connection
        timeout_graceful_shutdown=30,
    )
    server = uvicorn.Server(config)
    lost = asyncio.create_task(model.engine.lost.wait())
    lost.add_done_callback(lambda _: setattr(server, "should_exit", True))
    gc.freeze()
    print(banner(model, listener, bool(settings.api_key)), flush=True)
    await server.serve([listener])
    if lost.done():
        raise StartupError(f"the engine stopped unexpectedly, with status {model.engine.process.wait()}")


def banner(model: ServedModel, listener: socket.socket, has_key: bool) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    capacity = model.loaded.capacity
    body = json.dumps({"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32})
    key = ' -H "Authorization: Bearer $REDPOLL_API_KEY"' if has_key else ""
    return (
        f"Model     {', '.join(model.names)}\n"
        f"Back end  {model.loaded.backend}\n"
        f"Cache     {capacity.num_blocks * capacity.block_size:,} tokens; context {capacity.max_context:,}\n"
        f"Serving   {url}/v1\n\n"
        f"curl {shlex.quote(url + '/v1/chat/completions')}{key} -d {shlex.quote(body)}"
    )
