"""`--backend cuda`, where CUDA does not start."""

import asyncio

import pytest
import torch

from redpoll.model.backends.driver import require_cuda
from redpoll.model.errors import StartupError
from redpoll.server.cluster.replica import Replica
from redpoll.server.settings import Settings
from support.families import NO_SYSTEM, byte_level, chat_model
from support.hub import files_in, local_hub
from support.servers import failure

NO_CARD = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
CAUSE = "CUDA did not start" if torch.version.cuda else "built without CUDA"


@pytest.fixture(scope="module")
def model():
    return chat_model("driver", byte_level(), NO_SYSTEM)


@pytest.mark.parametrize("flags", [[], ["--replicas", 2]], ids=["one engine", "replicas"])
def test_it_fails_before_any_download(flags, model, tmp_path):
    with local_hub(tmp_path) as hub:
        hub.repositories["org/model"] = {"main": files_in(model)}
        line = failure("org/model", "--backend", "cuda", *flags, **NO_CARD, **hub.variables)
    assert CAUSE in line
    assert hub.downloaded == []


def test_a_replica_checks_its_own_node_before_it_looks_for_the_model(monkeypatch):
    for name, value in NO_CARD.items():
        monkeypatch.setenv(name, value)
    replica = Replica.__new__(Replica)  # as Serve does, since the constructor is a coroutine
    asyncio.run(replica.__init__(Settings(model=["./missing"], backend="cuda"), home=None))
    replica.engine.close()
    assert CAUSE in str(asyncio.run(replica.open()))


@pytest.mark.parametrize(
    ("cuda_version", "driver"),
    [("12.8", "driver 525 or later"), ("13.0", "driver 580 or later"), ("99.0", "driver for CUDA 99.0")],
)
def test_it_names_the_cause_and_the_driver(cuda_version, driver, monkeypatch):
    def fail_to_start():
        raise RuntimeError("The driver is too old (found version 11040). Please update it.\nMore advice")

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    monkeypatch.setattr(torch.cuda, "init", fail_to_start)
    with pytest.raises(StartupError) as raised:
        require_cuda()
    [line] = str(raised.value).splitlines()
    assert "too old (found version 11040)" in line
    assert driver in line


def test_the_interpreter_needs_no_card(model):
    variables = NO_CARD | {"TRITON_INTERPRET": "1"}
    # Only an engine that has passed the check and been sent the model can find this fault.
    assert "model's own limit" in failure(model, "--backend", "cuda", "--max-context", 10**6, **variables)
