"""What the container's files promise. `.ci/image.py` reads them through Compose, and `.ci/buildah.py` builds them."""

import re
from pathlib import Path

import pytest
import yaml

from redpoll.server.settings import Settings

ROOT = Path(__file__).parent.parent


@pytest.fixture(params=["gpu", "cpu"])
def service(request):
    return yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"][request.param]


def test_compose_passes_every_setting(service):
    variables = {f"REDPOLL_{name.upper()}" for name in Settings.model_fields} | {"REDPOLL_CONFIG", "HF_TOKEN"}
    environment = service["environment"]
    assert set(environment) == variables
    assert environment.pop("REDPOLL_HOST") == "0.0.0.0"
    for name, value in environment.items():
        assert value is None or value.startswith("${" + name + ":-"), f"{name} cannot be set"


def test_restarts_come_to_an_end(service):
    assert re.fullmatch(r"on-failure:[1-9]\d*", service["restart"])


def test_a_file_of_keys_is_neither_committed_nor_sent_to_a_build():
    assert ".env" in (ROOT / ".gitignore").read_text().splitlines()
    assert (ROOT / ".dockerignore").read_text().splitlines()[-1] == "**/.env"  # the last rule that matches wins
