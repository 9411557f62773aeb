"""Bad input gets a short 4xx that names the cause."""

import json

import openai
import pytest

from support.models import SMOL
from support.servers import as_messages

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
GOOD = {"prompt": "Hi", "messages": as_messages("Hi"), "max_tokens": 1}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def error_of(response, status=400):
    assert response.status_code == status
    assert len(response.content) < 600
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"prompt": [50257]}, "prompt"),
        (COMPLETIONS, {"prompt": [[1], [-1]]}, "prompt"),
        (COMPLETIONS, {"prompt": [10**30]}, "prompt"),
        (COMPLETIONS, {"prompt": [1, 2.5] * 100_000}, "prompt.1"),
        (COMPLETIONS, {"prompt": ["a"] * 65, "n": 2}, "n"),
        (COMPLETIONS, {"logit_bias": {"50257": 1}}, "logit_bias"),
        (COMPLETIONS, {"logit_bias": {"5": 101}}, "logit_bias.5"),
        (COMPLETIONS, {"stop_token_ids": [-5]}, "stop_token_ids"),
        (COMPLETIONS, {"temperature": "NaN"}, "temperature"),
        (COMPLETIONS, {"top_p": "x" * 100_000}, "top_p"),
        (COMPLETIONS, {"max_tokens": -1}, "max_tokens"),
        (COMPLETIONS, {"min_tokens": 2}, "min_tokens"),
        (COMPLETIONS, {"stop": ["a"] * 33}, "stop"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"suffix": "x"}, "suffix"),
        (COMPLETIONS, {"best_of": 3}, "best_of"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "wizard", "content": "x"}]}, "messages.0.role"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages.0.content.0.type"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"n": 0}, "n"),
    ],
    ids=lambda value: str(value)[:40],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_field_is_named(gpt2, path, fields, param, stream):
    assert error_of(gpt2.http.post(path, json=GOOD | fields | {"stream": stream}))["param"] == param


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"null", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}', b"[" * 100_000],
    ids=lambda body: str(body[:30]),
)
def test_a_bad_body(gpt2, body):
    assert "JSON" in error_of(gpt2.http.post(COMPLETIONS, content=body))["message"]


def test_past_the_context(gpt2):
    with pytest.raises(openai.BadRequestError) as caught:
        gpt2.complete([13] * 1000, max_tokens=25)
    assert caught.value.code == "context_length_exceeded"
    assert all(words in caught.value.message for words in ("maximum context length is 1024", "1000", "1025"))
    huge = gpt2.http.post(CHAT, json={"messages": as_messages("word " * 3_000_000)})
    assert error_of(huge)["code"] == "context_length_exceeded"


def test_models_by_name_alias_and_path(gpt2, smol):
    assert [model.id for model in gpt2.sdk.models.list()] == ["gpt2", "davinci-002"]
    assert gpt2.sdk.completions.create(model="davinci-002", prompt="Hi", max_tokens=1).model == "davinci-002"
    assert smol.sdk.models.retrieve(SMOL).id == smol.http.get(f"/v1/models/{SMOL}").json()["id"] == SMOL
    error = error_of(gpt2.http.post(CHAT, json=GOOD | {"model": "gpt-4o"}), 404)
    assert error["code"] == "model_not_found"
    assert "gpt2, davinci-002" in error["message"]
    assert "--alias" in error["message"]


def test_unknown_routes_answer_in_the_same_shape(gpt2):
    error_of(gpt2.http.get("/v1/nothing"), 404)
    error_of(gpt2.http.get(CHAT), 405)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize("content_type", [None, "application/x-www-form-urlencoded", "text/plain"])
def test_requests_as_people_write_them(gpt2, path, content_type):
    nulls = dict.fromkeys(["model", "n", "stop", "temperature", "logit_bias", "stream", "stream_options", "tools"])
    body = json.dumps(
        GOOD | nulls | {"user": "u", "metadata": {}, "service_tier": "auto", "novel": 1, "seed": -(2**70)}
    )
    headers = {"content-type": content_type} if content_type else {}
    assert gpt2.http.post(path, content=body.encode("utf-8-sig"), headers=headers).status_code == 200
