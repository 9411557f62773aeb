"""Check the container without a Docker engine.

It reads docker-compose.yml through Compose itself, then runs the Dockerfile's own install, start and
health commands in a clean folder, as a user who is not root. buildah.py builds the images for real.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parent.parent
AS_USER = {"user": 10001, "group": 10001, "extra_groups": []} if os.geteuid() == 0 else {}


def compose_services(settings, *flags, env_file=os.devnull):
    """The services as Compose resolves them, with none of this checkout's or this shell's own settings."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("REDPOLL_", "HF_TOKEN"))}
    command = [ROOT / ".ci/compose", "--file", "docker-compose.yml", "--env-file", env_file, *flags]
    output = subprocess.check_output([*command, "config", "--format", "json"], cwd=ROOT, env=variables | settings)
    return json.loads(output)["services"]


def environment_of(service):
    return {name: value for name, value in service["environment"].items() if value is not None}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def check_compose(folder):
    """Return the environment that Compose gives the container."""
    settings = {"REDPOLL_MODEL": "distilbert/distilgpt2", "REDPOLL_API_KEY": "key"}
    assert list(compose_services(settings)) == ["gpu"]
    both = compose_services(settings, "--profile", "cpu")
    assert both["gpu"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert both["gpu"]["environment"]["REDPOLL_BACKEND"] == "cuda"
    assert "deploy" not in both["cpu"]
    assert both["cpu"]["build"]["args"]["DEVICE"] == "cpu"
    assert "cuda" not in both["cpu"]["build"]["args"]["BASE"]
    assert all(port["host_ip"] == "127.0.0.1" for service in both.values() for port in service["ports"])

    env_file = folder / ".env"
    env_file.write_text("REDPOLL_CONFIG=exact\nREDPOLL_PORT=9000\nREDPOLL_THREADS=1\n")
    from_shell = {"REDPOLL_THREADS": "2", "REDPOLL_BACKEND": "reference"}
    expected = {"REDPOLL_CONFIG": "exact", "REDPOLL_PORT": "9000"} | from_shell
    for service in compose_services(from_shell, "--profile", "cpu", env_file=env_file).values():
        assert expected.items() <= service["environment"].items()
        assert [(port["published"], port["target"]) for port in service["ports"]] == [("9000", 9000)]
    return environment_of(both["cpu"])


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
        elif verb == "RUN" and ("-m venv" in rest or "pip install" in rest):
            if AS_USER:
                subprocess.run(["chown", "-R", "10001", folder], check=True)
            subprocess.run(rest, shell=True, check=True, cwd=source, env=variables | {"PIP_QUIET": "1"}, **AS_USER)
    shutil.rmtree(source)

    port = free_port()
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
        run_image(Path(name), check_compose(Path(name)))
    print("The image's commands work.")
