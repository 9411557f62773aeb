"""`redpoll serve`, from its start to its end."""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from redpoll.model.architectures.build import build_program
from redpoll.model.backends.capacity import plan_capacity
from redpoll.model.backends.cuda.backend import choose_capacity
from redpoll.model.checkpoint.locate import find_model
from redpoll.model.checkpoint.reader import RandomCheckpoint
from redpoll.model.errors import StartupError
from redpoll.model.options import BackendOptions
from redpoll.server.cli.bench.engine import shapes
from redpoll.server.settings import add_flags, presets, read_settings
from support.engines import load
from support.models import DISTIL, tiny
from support.servers import failure, serving

ROOT = Path(__file__).parent.parent


def settings_from(*arguments):
    add_flags(parser := argparse.ArgumentParser())
    return read_settings(parser.parse_args(arguments))


def test_flags_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    (config := tmp_path / "my.toml").write_text(
        'port = 1\r\nthreads = 1\r\nmax-context = 1\r\nalias = "a"', "utf-8-sig"
    )
    for name, value in {"PORT": "2", "THREADS": "2", "HOST": ""}.items():
        monkeypatch.setenv(f"REDPOLL_{name}", value)
    settings = settings_from("--config", str(config), "--port", "3")
    assert (settings.port, settings.threads, settings.max_context) == (3, 2, 1)
    assert (settings.alias, settings.host) == (["a"], "127.0.0.1")
    assert settings_from("A", "B", "--alias", "a,b=B").names() == [["A", "a"], ["B", "b"]]
    config.write_text("prot = 1")
    with pytest.raises(StartupError, match=r"prot in .*my\.toml: there is no such setting"):
        settings_from("--config", str(config))


@pytest.mark.parametrize("name", presets())
def test_presets_are_valid(name):
    assert settings_from("--config", name) != settings_from()


@pytest.mark.slow
def test_each_failure_to_start_is_one_clear_line(tmp_path):
    assert "no/such-model" in failure("no/such-model", HF_HUB_OFFLINE="1")
    assert "neither a folder nor a hub model" in failure("./not/a/folder")
    assert "--api-key" in failure("--host", "0.0.0.0")
    assert "--dtype" in failure("--dtype", "int3")
    assert "limit of 1024" in failure(DISTIL, "--max-context", 5000)
    assert "not enough memory" in failure(DISTIL, "--cache-tokens", 10**12)
    assert "use --max-context 512" in failure(DISTIL, "--cache-tokens", 512, "--max-context", 1024)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "Address already in use" in failure("--port", busy.getsockname()[1])

    shutil.copy(find_model(DISTIL) / "config.json", tmp_path)
    with (find_model(DISTIL) / "model.safetensors").open("rb") as weights:
        (tmp_path / "model.safetensors").write_bytes(weights.read(100_000))
    assert "truncated" in failure(tmp_path)
    shutil.copytree(tiny("gpt2"), other := tmp_path / "other")
    (other / "config.json").write_text('{"model_type": "mamba"}')
    assert "'mamba' is not supported" in failure(other)


def test_weights_that_do_not_fit_are_refused_before_they_are_read():
    backend = load(tiny("gpt2"), "reference").backend
    sizes = {"item_size": 2, "max_rows": 1, "max_samples": 1, "cache_share": 1}
    with pytest.raises(StartupError, match="not enough memory: the weights need"):
        plan_capacity(backend.program, BackendOptions(), backend.layout, free_bytes=1000, **sizes)


def test_the_printed_curl_line_works(smol):
    assert "127.0.0.1" in smol.url
    output = subprocess.check_output(smol.banner.splitlines()[-1], shell=True)
    assert json.loads(output)["choices"][0]["message"]["role"] == "assistant"


def test_the_wheel_holds_every_file_and_serves_outside_the_checkout(tmp_path):
    source, site, folders = tmp_path / "source", tmp_path / "site", ["configs", "model", "server"]
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "__pycache__", "*.egg-info"))
    expected = {f"redpoll/{p.relative_to(source)}" for f in folders for p in (source / f).rglob("*") if p.is_file()}
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source], check=True)
    [wheel] = tmp_path.glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected

    subprocess.run([*pip, "install", "--no-deps", "--target", site, wheel], check=True)
    options = {"command": site / "bin/redpoll", "cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    with serving("--config", "gpt2", "--backend", "reference", **options) as server:
        assert server.complete(max_tokens=1, logit_bias={"3290": 100}).choices[0].text == " dog"


def test_the_context_shrinks_to_fit_unless_it_was_asked_for():
    program = build_program(RandomCheckpoint(shapes()["llama-3.1-8b"], torch.device("cpu")))
    on_24_gb = choose_capacity(program, BackendOptions(), torch.bfloat16, int(0.9 * 23.5e9))
    assert 16_384 < on_24_gb.max_context == on_24_gb.num_blocks * on_24_gb.block_size < 131_072
    with pytest.raises(StartupError, match="use --max-context"):
        choose_capacity(program, BackendOptions(max_context=131_072), torch.bfloat16, int(0.9 * 23.5e9))
    shared = choose_capacity(program, BackendOptions(num_later_models=1), torch.bfloat16, int(0.9 * 23.5e9))
    assert shared.num_blocks <= on_24_gb.num_blocks / 2
    with serving(DISTIL, "--cache-tokens", 512) as server:
        assert "context 512, reduced from 1,024" in server.banner
        assert server.chat(logit_bias={"3290": 100}).usage.total_tokens == 512
