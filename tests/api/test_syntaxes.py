"""Calls and thoughts in each template's own syntax, through the SDK, on tiny random weights."""

import json

import jsonschema
import pytest

from support.families import chat_model
from support.servers import as_messages, serving
from support.syntaxes import SYNTAXES, library_for

NAMES = ["xml", "ids", "python", "quoted", "channels"]
LONGEST_TAIL = 30  # tokens: what a grammar forces at the very end of a reply is never computed
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "pattern": "^[a-z]{3,8}$"},
        "days": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 7}, "maxItems": 3},
        "metric": {"type": "boolean"},
    },
    "required": ["city", "days", "metric"],
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}


@pytest.fixture(scope="module")
def server():
    sources = {name: SYNTAXES[name].template for name in NAMES}
    folders = {name: chat_model(name, library_for(source, "control"), source) for name, source in sources.items()}
    with serving(*folders.values(), *(f"--alias={name}={folder}" for name, folder in folders.items())) as server:
        yield server
        assert "Traceback" not in server.stderr()


def token_of(server, model, text):
    return server.http.post("/tokenize", json={"model": model, "prompt": text}).json()["tokens"][0]


@pytest.mark.parametrize("model", NAMES)
def test_a_call_is_valid_streams_and_is_found_in_the_cache_next_turn(server, model):
    # The template would not write these again, and the cache would end there.
    unwanted = [token_of(server, model, text) for text in ("\n", "<|aside>", "<|channel|>")]
    options = {"model": model, "tools": [WEATHER], "seed": 1, "logit_bias": dict.fromkeys(unwanted, -100)}
    options["extra_body"] = {"thinking_token_budget": 0}
    asked = options | {"messages": as_messages("Rain?"), "tool_choice": WEATHER}
    reply = server.sdk.chat.completions.create(**asked)
    [call] = reply.choices[0].message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), PARAMETERS)

    chunks = server.sdk.chat.completions.create(**asked, stream=True)
    parts = [each.function.arguments for chunk in chunks for each in chunk.choices[0].delta.tool_calls or []]
    assert "".join(parts) == call.function.arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": "No"}
    turn = {"role": "assistant", "tool_calls": [call.model_dump()]}
    later = server.sdk.chat.completions.create(**options, messages=[*asked["messages"], turn, result], max_tokens=1)
    assert later.usage.prompt_tokens_details.cached_tokens >= reply.usage.total_tokens - LONGEST_TAIL


@pytest.mark.parametrize("budget", [0, 7, 40])
def test_a_budget_ends_the_thoughts(server, budget):
    closer, letter = (token_of(server, "xml", text) for text in ("</think>", "a"))
    bias = {"logit_bias": {closer: -100, letter: 100}}  # a loop, which lookup drafts
    fields = {"model": "xml", "messages": as_messages("Hi"), "max_tokens": 60}
    reply = server.sdk.chat.completions.create(**fields, **bias, extra_body={"thinking_token_budget": budget})
    message = reply.choices[0].message
    assert (getattr(message, "reasoning_content", ""), message.content) == ("a" * budget, "a" * (59 - budget))

    response = server.sdk.responses.create(
        model="xml", input="Hi", max_output_tokens=60, reasoning={"max_tokens": budget}, extra_body=bias
    )
    assert response.output_text == message.content
