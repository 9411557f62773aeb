"""Tool calls and reasoning, through the SDK."""

import json

import jsonschema
import openai
import pytest

from redpoll.model.checkpoint.locate import find_model
from redpoll.server.text.profile import TextProfile
from support.models import SMOL
from support.servers import as_messages, serving

CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 12}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Today's weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock"}},
]
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
ROUND_TRIP = [
    *as_messages("What is the weather in Oslo?"),
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "Hail, 41 degrees"},
]
END = "2"


def check(choice):
    assert choice.finish_reason == "tool_calls"
    for call in choice.message.tool_calls:
        schema = {"weather": CITY, "clock": {"const": {}}}[call.function.name]
        jsonschema.validate(json.loads(call.function.arguments), schema)
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]


@pytest.mark.parametrize("seed", range(4))
def test_a_required_call_is_valid_and_the_same_streamed(smol, seed):
    options = {"tools": TOOLS, "tool_choice": "required", "seed": seed}
    whole = smol.chat(ROUND_TRIP[:1], **options).choices[0]
    assert whole.message.content is None
    with smol.sdk.chat.completions.stream(model=SMOL, messages=ROUND_TRIP[:1], **options) as stream:
        assert check(stream.get_final_completion().choices[0]) == check(whole)


def test_parallel_calls_and_their_deltas(smol):
    options = {"tools": TOOLS, "tool_choice": "required", "logit_bias": {END: -100}, "seed": 0}
    deltas = [call for chunk in smol.chat(**options, stream=True) for call in chunk.choices[0].delta.tool_calls or []]
    firsts = [next(delta for delta in deltas if delta.index == index) for index in range(16)]
    assert all(delta.id and delta.type == "function" and delta.function.name for delta in firsts)
    assert len({delta.id for delta in firsts}) == sum(bool(delta.id or delta.function.name) for delta in deltas) == 16
    assert len(check(smol.chat(**options, parallel_tool_calls=False).choices[0])) == 1


def test_tool_choice(smol):
    def named(name):
        return {"type": "function", "function": {"name": name}}

    assert check(smol.chat(tools=TOOLS, tool_choice=named("clock")).choices[0]) == [("clock", "{}")]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named("weather")]}}
    assert dict(check(smol.chat(tools=TOOLS, tool_choice=allowed).choices[0])).keys() == {"weather"}
    for choice in ("none", "auto"):
        message = smol.chat(tools=TOOLS, tool_choice=choice, max_tokens=3, logit_bias={"2767": 100}).choices[0].message
        assert (message.content, message.tool_calls) == (" dog" * 3, None)
    for options in [{"tools": TOOLS, "tool_choice": named("other")}, {"tool_choice": "required"}]:
        with pytest.raises(openai.BadRequestError, match="tool_choice"):
            smol.chat(**options)


def test_a_stop_string_does_not_cut_a_call(smol):
    assert check(smol.chat(tools=TOOLS, tool_choice="required", stop=["}", "\n"], seed=0).choices[0])


def test_tools_and_results_reach_a_template_that_knows_neither(smol):
    messages = json.loads(json.dumps(ROUND_TRIP).replace("null", '""'))
    messages[1]["tool_calls"][0]["function"]["arguments"] = {"city": "Oslo"}
    profile = TextProfile(find_model(SMOL))
    text = profile.template.render(messages, TOOLS)
    assert all(part in text for part in ["Today's weather", '{"city": "Oslo"}', "<tool_response>\nHail, 41 degrees"])
    assert smol.chat(ROUND_TRIP, tools=TOOLS, max_tokens=1).usage.prompt_tokens == len(profile.tokenizer.encode(text))


NATIVE = """{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls %}<tool_call>{{ call.function.arguments.city }}{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
<think>{{ '</think>' if enable_thinking is false }}"""


@pytest.fixture(scope="module")
def reasoner(tmp_path_factory):
    """SmolLM2 with a template in Qwen3's manner. Its word "dog" is respelled as the end of its thoughts."""
    folder = tmp_path_factory.mktemp("reasoner")
    for name in ("config.json", "model.safetensors"):
        (folder / name).symlink_to(find_model(SMOL) / name)
    spec = json.loads((find_model(SMOL) / "tokenizer.json").read_text())
    model = spec["model"]
    model["vocab"]["</think>"] = model["vocab"].pop("Ġdog")
    model["merges"] = [merge for merge in model["merges"] if "Ġdog" not in (merge.replace(" ", ""), *merge.split(" "))]
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "chat_template.jinja").write_text(NATIVE)
    with serving(folder) as server:
        yield server


def test_reasoning_is_kept_apart_and_a_call_or_schema_comes_after_it(reasoner):
    options = {"logit_bias": {"2767": 7}, "seed": 1, "max_tokens": 600}
    reply = reasoner.chat(ROUND_TRIP, tools=TOOLS, tool_choice=TOOLS[0], **options)
    assert check(reply.choices[0])
    assert reply.choices[0].message.reasoning_content
    assert 1 < reply.usage.completion_tokens_details.reasoning_tokens < reply.usage.completion_tokens

    options["response_format"] = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    message = reasoner.chat(**options).choices[0].message
    jsonschema.validate(json.loads(message.content), CITY)
    chunks = [chunk.choices[0].delta.model_dump() for chunk in reasoner.chat(**options, stream=True)]
    assert "".join(chunk.get("reasoning_content", "") for chunk in chunks) == message.reasoning_content

    for switch in [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]:
        assert not hasattr(reasoner.chat(**options, extra_body=switch).choices[0].message, "reasoning_content")


def test_responses_have_a_reasoning_item(reasoner):
    options = {"input": "Hello", "max_output_tokens": 600, "extra_body": {"seed": 1, "logit_bias": {"2767": 7}}}
    shape = {"format": {"type": "json_schema", "name": "city", "schema": CITY}}
    with reasoner.sdk.responses.stream(model=reasoner.model, text=shape, **options) as stream:
        thought, message = stream.get_final_response().output
    assert (thought.type, message.type) == ("reasoning", "message")
    assert thought.content[0].text


def tool_with(schema, **more):
    parameters = {"type": "object", "properties": {"x": schema}, "required": ["x"]}
    return {"type": "function", "function": {"name": "odd", "parameters": parameters, **more}}


@pytest.mark.parametrize(
    ("schema", "kind"),
    [
        ({"type": "string", "format": "path", "maxLength": 8}, str),
        ({"type": "array", "items": {"type": "boolean"}, "uniqueItems": True, "maxItems": 2}, list),
        ({"type": "object", "propertyNames": {"maxLength": 2}, "maxProperties": 0}, dict),
        ({"type": "boolean", "not": {"const": 1}}, bool),
        ({"type": "string", "pattern": "^(?!0)[0-9]{2}$"}, str),
    ],
    ids=str,
)
def test_what_cannot_be_enforced_is_refused_only_if_strict(smol, schema, kind):
    tool = tool_with(schema)
    [call] = smol.chat(tools=[*TOOLS, tool], tool_choice=tool, seed=0).choices[0].message.tool_calls
    assert isinstance(json.loads(call.function.arguments)["x"], kind)
    with pytest.raises(openai.BadRequestError, match="the tool 'odd'"):
        smol.chat(tools=[*TOOLS, tool_with(schema, strict=True)])


@pytest.mark.parametrize(
    "more", [{"required": []}, {"description": "None", "$schema": "http://json-schema.org/schema#"}]
)
def test_a_tool_with_no_parameters_gets_no_arguments(smol, more):
    tool = {
        "type": "function",
        "function": {"name": "clock", "parameters": {"type": "object", "properties": {}} | more},
    }
    reply = smol.chat(tools=[tool], tool_choice=tool, logit_bias={"18": 20}, max_tokens=40)  # a quotation mark
    assert check(reply.choices[0]) == [("clock", "{}")]


def test_parameters_may_list_their_types(smol):
    tool = {"type": "function", "function": {"name": "weather", "parameters": CITY | {"type": ["object", "null"]}}}
    assert check(smol.chat(tools=[tool], tool_choice=tool, seed=0).choices[0])


def test_a_call_that_is_cut_before_its_name_ends_is_content(smol):
    message = smol.chat(tools=TOOLS, tool_choice="required", max_tokens=8).choices[0].message
    assert (message.content[:12], message.tool_calls) == ("<tool_call>\n", None)
