"""Check the container without a Docker engine.

It reads docker-compose.yml through Compose itself, then runs the Dockerfile's own install, start and
health commands in a clean folder, as a user who is not root. Usage: image.py COMPOSE_COMMAND...
"""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parent.parent
AS_USER = {"user": 10001, "group": 10001, "extra_groups": []} if os.geteuid() == 0 else {}


def check_compose(command):
    """Return the environment that Compose gives the container."""
    variables = os.environ | {"REDPOLL_MODEL": "distilbert/distilgpt2", "REDPOLL_API_KEY": "key"}

    def services(*flags):
        line = [*command, *flags, "config", "--format", "json"]
        return json.loads(subprocess.check_output(line, cwd=ROOT, env=variables))["services"]

    assert list(services()) == ["gpu"]
    both = services("--profile", "cpu")
    assert both["gpu"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert "deploy" not in both["cpu"]
    assert all(port["host_ip"] == "127.0.0.1" for service in both.values() for port in service["ports"])
    return both["cpu"]["environment"]


def run_image(folder, environment):
    source = folder / "src"
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
    text = text.replace("/opt/redpoll", f"{folder}/venv").replace("/data", f"{folder}/data")
    steps = [line.split(maxsplit=1) for line in text.splitlines() if line and not line.startswith("#")]
    last = dict(steps)
    for path in (source, folder / "data"):
        path.mkdir()
    # The system's Python, as in the image.
    variables = os.environ | {"PATH": "/usr/bin:/bin"} | dict(pair.split("=") for pair in last["ENV"].split())
    for verb, rest in steps:
        if verb == "COPY" and not rest.startswith("--from"):
            for name in rest.split()[:-1]:
                (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
        elif verb == "RUN" and "pip install" in rest:
            if AS_USER:
                subprocess.run(["chown", "-R", "10001", folder], check=True)
            subprocess.run(rest, shell=True, check=True, cwd=source, env=variables | {"PIP_QUIET": "1"}, **AS_USER)
    shutil.rmtree(source)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables |= environment | {"REDPOLL_PORT": str(port), "REDPOLL_HOST": "127.0.0.1"}
    options = {"cwd": "/", "env": variables, **AS_USER}
    health = json.loads(re.search(r"CMD (\[.*)", last["HEALTHCHECK"])[1])
    with subprocess.Popen(json.loads(last["ENTRYPOINT"]) + json.loads(last["CMD"]), **options) as server:
        try:
            deadline = time.monotonic() + 600
            while subprocess.run(health, stderr=subprocess.DEVNULL, **options).returncode:
                assert server.poll() is None and time.monotonic() < deadline, "the server did not become healthy"
                time.sleep(1)
            body = json.dumps({"prompt": "A", "max_tokens": 1, "logit_bias": {"3290": 100}}).encode()
            request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/completions", body)
            request.add_header("Authorization", "Bearer key")
            assert json.load(urllib.request.urlopen(request))["choices"][0]["text"] == " dog"
        finally:
            server.terminate()
    assert list((folder / "data").glob(".cache/redpoll/*/*")), "compiled kernels must land in the volume"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        run_image(Path(name), check_compose(sys.argv[1:]))
    print("The image's commands work.")
