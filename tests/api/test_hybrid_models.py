"""Models with recurrent and sliding layers, through a real server."""

import openai
import pytest
import torch

from support.families import OPENS_THOUGHTS, byte_level, chat_model
from support.models import oracle
from support.servers import serving

FAMILIES = ["qwen3.5", "lfm2", "gemma4"]
HISTORY = "The redpoll is a small finch of northern birch woods. " * 8


@pytest.fixture(scope="module")
def folders():
    return {name: chat_model(name, byte_level(), OPENS_THOUGHTS, family=name) for name in FAMILIES}


@pytest.fixture(scope="module")
def server(folders):
    aliases = [f"--alias={name}={folder}" for name, folder in folders.items()]
    with serving(*folders.values(), *aliases, "--cache-tokens", 8192) as server:
        yield server
        assert "Traceback" not in server.stderr()


@pytest.mark.parametrize("model", FAMILIES)
def test_a_chat_never_reads_its_history_again(server, model):
    messages = []
    num_earlier = 0
    for turn in range(3):
        messages.append({"role": "user", "content": f"{turn} {HISTORY}"})
        usage = server.sdk.chat.completions.create(model=model, messages=messages, max_tokens=40, seed=turn).usage
        assert usage.prompt_tokens_details.cached_tokens >= num_earlier - 8
        num_earlier = usage.prompt_tokens
        messages.append({"role": "assistant", "content": "Quite so."})


@pytest.mark.parametrize("model", FAMILIES)
def test_choices_and_a_longer_prompt_go_on_from_the_first(server, model):
    settings = {"model": model, "max_tokens": 12, "seed": 1, "logprobs": 0}
    alone = server.sdk.completions.create(prompt=HISTORY, **settings)
    together = server.sdk.completions.create(prompt=HISTORY, n=4, **settings).choices
    assert together[0].logprobs == alone.choices[0].logprobs
    assert len({choice.text for choice in together}) == 4
    longer = server.sdk.completions.create(prompt=f"{HISTORY}It eats seeds.", **settings)
    assert longer.usage.prompt_tokens_details.cached_tokens >= alone.usage.prompt_tokens - 1


def test_the_snapshots_show_in_the_metrics(server):
    server.sdk.completions.create(model="qwen3.5", prompt="A bird", max_tokens=2)
    assert server.metric("snapshots") > 0
    assert 0 < server.metric("snapshot_bytes") <= server.metric("snapshot_bytes_limit")
    assert server.metric("cache_bytes") > server.metric("snapshot_bytes")


def test_an_image_is_refused(server):
    content = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
    with pytest.raises(openai.BadRequestError, match="image"):
        server.sdk.chat.completions.create(model="qwen3.5", messages=[{"role": "user", "content": content}])


@pytest.mark.parametrize(("model", "layer"), [("qwen3.5", 0), ("gemma4", 2)])
@torch.no_grad()
def test_inspect_counts_the_layers_that_have_attention(server, folders, model, layer):
    prompt = HISTORY[:40]
    found = server.http.post("/v1/inspect", json={"model": model, "prompt": prompt, "layer": layer, "head": 1}).json()
    expected = oracle(folders[model])
    expected.set_attn_implementation("eager")
    output = expected(torch.tensor([byte_level().encode(prompt).ids]), output_attentions=True)
    torch.testing.assert_close(torch.tensor(found["attention"]), output.attentions[layer][0, 1], atol=1e-3, rtol=0)
    assert len(found["lens"]) == expected.config.num_hidden_layers
