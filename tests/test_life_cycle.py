"""How the server ends: by a signal, or because its engine died or hung."""

import os
import shutil
import signal
from pathlib import Path

import httpx
import openai
import pytest

from redpoll.model.backends import resources
from redpoll.model.checkpoint.locate import find_model
from support.models import DISTIL
from support.servers import eventually, serving


def started_stream(server, tokens, n=1):
    stream = server.complete(max_tokens=tokens, n=n, stream=True, extra_body={"ignore_eos": True})
    next(stream)
    return stream


def is_gone(process):
    return not process.is_running() or process.status() == "zombie"


def test_a_dead_engine_fails_its_streams_and_the_server_exits():
    with serving(DISTIL) as server:
        stream = started_stream(server, 1000)
        server.engine.kill()
        with pytest.raises(openai.APIError, match="engine"):
            list(stream)
        assert server.process.wait(30) == 1


@pytest.mark.slow
@pytest.mark.parametrize("is_busy", [False, True])
def test_a_hung_engine_turns_health_red_and_is_killed(is_busy):
    with serving(DISTIL, "--step-timeout", 4) as server:
        stream = started_stream(server, 1000) if is_busy else None
        engine = server.engine
        engine.suspend()
        eventually(lambda: server.http.get("/health").status_code == 503)
        if stream:
            with pytest.raises(openai.APIError, match="engine"):
                list(stream)
        assert server.process.wait(30) == 1
        assert is_gone(engine)
        assert "no progress" in server.stderr()


@pytest.mark.slow
def test_sigterm_stops_admission_drains_and_then_ends_what_is_left():
    with serving(DISTIL, "--drain-seconds", 6, start_new_session=True) as server:
        endless = started_stream(server, 1000, n=64)
        short = started_stream(server, 12)
        engine = server.engine
        os.killpg(server.process.pid, signal.SIGTERM)
        assert [chunk.choices[0].finish_reason for chunk in short][-1] == "length"
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{server.url}/health")
        with pytest.raises(openai.APIError, match="shut down"):
            list(endless)
        assert server.process.wait(30) == 0
        assert is_gone(engine)


@pytest.mark.slow
def test_the_engine_does_not_outlive_the_server():
    with serving(DISTIL) as server:
        engine = server.engine
        server.process.kill()
        eventually(lambda: is_gone(engine))


@pytest.mark.slow
def test_it_serves_with_no_network_and_nowhere_to_write():
    hub = find_model(DISTIL).parents[2]
    nowhere = {"HOME": "/proc/none", "XDG_CACHE_HOME": "/proc/none", "HF_HUB_CACHE": str(hub), "HF_HUB_OFFLINE": "1"}
    with serving(DISTIL, env=os.environ | nowhere, cwd="/proc") as server:
        assert server.complete(max_tokens=2, logit_bias={"3290": 100}).choices[0].text == " dog dog"


@pytest.mark.parametrize(
    ("files", "most"),
    [
        ({"cpu.max": "100000 100000"}, 1),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "150000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ({"cpu.max": "max 100000"}, None),
    ],
)
def test_threads_follow_the_containers_quota(tmp_path, monkeypatch, files, most):
    monkeypatch.setattr(resources, "CGROUP", tmp_path)
    unlimited = resources.available_cores()
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert resources.available_cores() == (most or unlimited)


@pytest.mark.slow
def test_a_damaged_kernel_cache_is_compiled_again(tmp_path):
    with serving(DISTIL):
        shutil.copytree(
            Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "redpoll"), tmp_path / "redpoll"
        )
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    for path in tmp_path.rglob("*.nbc"):
        data = path.read_bytes()
        path.write_bytes(data[:5000] + bytes(50_000) + data[55_000:])
    for compiles in (True, False):
        with serving(DISTIL, env=variables) as server:
            assert server.complete(max_tokens=2, logit_bias={"3290": 100}).choices[0].text == " dog dog"
            assert ("Compiling" in server.stderr()) == compiles


def test_one_thread_means_one_and_the_load_shows_progress():
    with serving(DISTIL, "--threads", 1) as server:
        assert server.engine.num_threads() == 1
        assert "loading 81 million weights" in server.stderr()
