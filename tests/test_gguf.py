"""GGUF files in a real server, and from the hub."""

import os
import subprocess
import sys

import numpy as np
import pytest

from support.families import NO_SYSTEM
from support.gguf_files import Type, converted, original, tiny_gguf
from support.hub import files_in, local_hub
from support.models import oracle, oracle_logprobs, random_tokens
from support.servers import failure, serving

# It prints each model's file, and fails if finding one and reading its text took torch.
FIND = """
import sys
from redpoll.model.checkpoint.locate import find_model
from redpoll.server.text.profile import TextProfile
for name in sys.argv[1:]:
    print(TextProfile(find_model(name)).folder.path.name)
assert not {"torch", "gguf"} & sys.modules.keys()
"""


@pytest.fixture
def hub(tmp_path):
    folder = tmp_path / "repository"
    chat = tiny_gguf().changed({"tokenizer.chat_template": NO_SYSTEM})
    chat.write(folder / "m-Q4_K_M.gguf")
    chat.write(folder / "m-F16.gguf")
    chat.write(folder / "F32/m-F32.gguf", split_max_tensors=12)
    with local_hub(tmp_path / "home") as hub:
        files = files_in(folder)
        hub.repositories["org/m"] = {
            "main": files | {"config.json": b"{}"},
            "v2": {"new-F16.gguf": files["m-F16.gguf"]},
        }
        yield hub


def found(*names, **variables):
    command = [sys.executable, "-c", FIND, *names]
    return subprocess.check_output(command, env=os.environ | variables, text=True).split()


def test_only_the_tagged_file_is_fetched_and_then_needs_no_network(hub):
    assert found("org/m:f16", "org/m:F32", **hub.variables) == ["m-F16.gguf", "m-F32-00001-of-00002.gguf"]
    parts = [f"org/m/F32/m-F32-0000{number}-of-00002.gguf" for number in (1, 2)]
    assert sorted(hub.downloaded) == [*parts, "org/m/m-F16.gguf"]

    names = ["org/m", "org/m@v2", "org/m:F16@v2", "org/m@v2:F16", "org/m:m-F16.gguf"]
    files = ["m-Q4_K_M.gguf", *["new-F16.gguf"] * 3, "m-F16.gguf"]
    assert found(*names, **hub.variables) == files
    assert found(*names, HF_HUB_OFFLINE="1", **hub.variables) == files


def test_a_file_that_another_program_cached_is_served_offline(hub):
    fetch = "import huggingface_hub as hub; hub.hf_hub_download('org/m', 'm-F16.gguf')"
    subprocess.run([sys.executable, "-c", fetch], env=os.environ | hub.variables, check=True)
    assert found("org/m:F16", "org/m", HF_HUB_OFFLINE="1", **hub.variables) == ["m-F16.gguf"] * 2


def test_a_wrong_tag_an_unknown_architecture_or_a_damaged_file_gets_one_line(hub, tmp_path):
    line = failure("org/m:Q2_K", **hub.variables)
    assert "no GGUF file for Q2_K" in line
    assert "m-Q4_K_M.gguf" in line
    other = tiny_gguf().changed({"general.architecture": "mamba"}).write(tmp_path / "other.gguf")
    hub.repositories["org/other"] = {"main": {other.name: other.read_bytes()}}
    assert "architecture 'mamba' of other.gguf" in failure("org/other", **hub.variables)
    assert hub.downloaded == []
    (tmp_path / "cut.gguf").write_bytes(hub.repositories["org/m"]["main"]["m-F16.gguf"][:-100])
    assert "truncated or damaged" in failure(tmp_path / "cut.gguf")


@pytest.mark.slow
def test_a_server_on_a_file_with_a_quantized_draft(tmp_path):
    folder = original("llama3", hidden_size=96, intermediate_size=64)
    contents = converted(folder).changed({"tokenizer.chat_template": NO_SYSTEM})
    draft = contents.quantized(Type.Q4_0).write(tmp_path / "draft.gguf")
    with serving(contents.write(tmp_path / "sha256-0a1b"), "--draft-model", draft) as server:
        tokens = random_tokens(20)
        [choice] = server.complete(tokens, echo=True, logprobs=0, max_tokens=0).choices
        np.testing.assert_allclose(
            choice.logprobs.token_logprobs[1:], oracle_logprobs(oracle(folder), tokens), atol=0.02
        )

        usage = server.chat("</s>", max_tokens=8, extra_body={"ignore_eos": True}).usage
        assert (usage.prompt_tokens, usage.completion_tokens) == (len("user: </s>") + 1, 8)

        schema = {"name": "answer", "strict": True, "schema": {"type": "boolean"}}
        [choice] = server.chat(response_format={"type": "json_schema", "json_schema": schema}).choices
        assert choice.message.content in ("true", "false")

        inspection = server.http.post("/v1/inspect", json={"prompt": "abc"}).raise_for_status().json()
        assert len(inspection["attention"]) == 3
