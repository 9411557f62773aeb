"""Models that come from the hub: what is fetched, when, and what a cached copy is trusted for."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from safetensors.torch import save

from support.families import NO_SYSTEM, TOOL_USE, byte_level, chat_model
from support.hub import files_in, local_hub
from support.models import EMBED, oracle, tiny
from support.servers import failure, serving

TOOL = {"type": "function", "function": {"name": "clock"}}


@pytest.fixture
def hub(tmp_path):
    with local_hub(tmp_path) as hub:
        yield hub


@pytest.fixture(scope="module")
def files():
    return files_in(chat_model("hub", byte_level(), NO_SYSTEM))


def template_of(server, name):
    return server.http.get("/tokenizer_info", params={"model": name}).json()["chat_template"]


@pytest.mark.slow
def test_the_part_of_a_snapshot_that_transformers_cached_is_not_taken_for_the_whole(tmp_path):
    variables = {"HF_HOME": str(tmp_path), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    load = (
        f"import transformers as t; t.AutoModel.from_pretrained('{EMBED}'); t.AutoTokenizer.from_pretrained('{EMBED}')"
    )
    subprocess.run([sys.executable, "-c", load], env=os.environ | variables, check=True)
    assert "may be missing modules.json" in failure(EMBED, HF_HUB_OFFLINE="1", **variables)
    for more in ({}, {"HF_HUB_OFFLINE": "1"}):
        with serving(EMBED, env=os.environ | variables | more) as server:
            [entry] = server.lax_sdk.embeddings.create(model=EMBED, input="A redpoll").data
            assert np.linalg.norm(entry.embedding) == pytest.approx(1)
            assert server.sdk.models.retrieve(EMBED).max_model_len == 256


def test_a_revision_a_tool_template_and_a_file_that_went_missing(hub, files, tmp_path):
    second = files | {"chat_template.jinja": b"{{ 2 }}", "additional_chat_templates/tool_use.jinja": TOOL_USE.encode()}
    hub.repositories["org/chat"] = {"main": files, "v2": second}
    with serving("org/chat", "org/chat@v2", env=os.environ | hub.variables) as server:
        assert [template_of(server, name) for name in ("org/chat", "org/chat@v2")] == [NO_SYSTEM, "{{ 2 }}"]
        body = {"model": "org/chat@v2", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        usage = server.sdk.chat.completions.create(**body, tools=[TOOL]).usage
        assert usage.prompt_tokens == 1 + len(" clock - 0Hi")
    assert "no revision v3" in failure("org/chat@v3", **hub.variables)

    for path in tmp_path.glob("hub/*/snapshots/*/chat_template.jinja"):
        path.unlink()
    assert "lacks chat_template.jinja" in failure("org/chat", HF_HUB_OFFLINE="1", **hub.variables)
    with serving("org/chat", env=os.environ | hub.variables) as server:
        assert template_of(server, "org/chat") == NO_SYSTEM


def test_only_what_is_read_is_fetched(hub, files):
    single = {"model.safetensors": save(oracle(tiny("llama2")).state_dict()), "train_data.json": b"[]"}
    unsharded = {name: data for name, data in files.items() if not name.endswith(".safetensors")}  # its index is stale
    hub.repositories["org/chat"] = {"main": unsharded | single}
    with serving("org/chat", env=os.environ | hub.variables):
        assert "org/chat/train_data.json" not in hub.downloaded


def configured(files, **changes):
    return files | {"config.json": json.dumps(json.loads(files["config.json"]) | changes).encode()}


def renamed(files, old, new):
    return {new if old in name else name: data for name, data in files.items()}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda files: configured(files, quantization_config={"quant_method": "hqq"}), ["hqq", "original weights"]),
        (lambda files: renamed(files, "tokenizer.json", "tokenizer.model"), ["tokenizer.model", "save_pretrained"]),
        (lambda files: renamed(files, "safetensors", "pytorch_model.bin"), ["pytorch_model.bin", "only safetensors"]),
        (lambda files: configured(files, intermediate_size=10**11), ["not enough memory", "--quantize int8"]),
        (lambda files: configured(files, rope_parameters={"rope_type": "axial"}), ["'axial' is not supported"]),
        (
            lambda files: configured(files, model_type="bert", architectures=["BertForTokenClassification"]),
            ["BertForTokenClassification is not supported"],
        ),
    ],
    ids=["hqq", "sentencepiece", "pickle", "too large", "rope", "token classifier"],
)
def test_a_model_that_cannot_be_served_is_refused_before_its_weights_are_fetched(hub, files, change, words):
    hub.repositories["org/model"] = {"main": change(files)}
    line = failure("org/model", **hub.variables)
    assert all(each in line for each in words), line
    assert not [name for name in hub.downloaded if name.endswith((".safetensors", ".bin"))]


def test_a_mistyped_path_is_called_one(hub, tmp_path, monkeypatch):
    (tmp_path / "models/llama").mkdir(parents=True)
    (tmp_path / "models/llama/config.json").touch()
    monkeypatch.chdir(tmp_path)
    line = failure("models/lama", **hub.variables)
    assert "not a folder, and the hub has no such model" in line
    assert line.endswith("did you mean models/llama?")
    assert "is a file" in failure("models/llama/config.json", **hub.variables)
