"""Other families' tokenizers, templates and generation configs, on tiny random weights."""

import json

import openai
import pytest
import torch
import transformers

from support.families import ALTERNATING, NO_SYSTEM, REASONING, TOOL_USE, byte_level, chat_model, sentencepiece
from support.models import oracle
from support.servers import as_messages, failure, serving

FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
SWITCH = {"type": "function", "function": {"name": "switch", "parameters": FLAG}}
CALL = {"id": "call_1", "type": "function", "function": {"name": "switch", "arguments": '{"on": true}'}}
LLAMA2 = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "LlamaTokenizer", "legacy": False}
LISTED = {"added_tokens_decoder": {"265": {"content": "<|end|>", "special": True}}, "eos_token": "<|end|>"}
BANS = {
    "do_sample": False,
    "num_beams": 4,
    "eos_token_id": 2,
    "max_new_tokens": 40,
    "min_new_tokens": 30,
    "no_repeat_ngram_size": 2,
    "suppress_tokens": list(range(3, 280)),
    "begin_suppress_tokens": list(range(280, 298)),
    "bad_words_ids": [[first, first + 1] for first in range(280, 300)],
}


@pytest.fixture(scope="module")
def folders():
    return {
        "alternating": chat_model("alternating", sentencepiece(), ALTERNATING),
        "normalized": chat_model("normalized", sentencepiece(normalized=True), ALTERNATING),
        "llama2": chat_model("llama2", sentencepiece(normalized=True), ALTERNATING, {"tokenizer_config.json": LLAMA2}),
        "reasoning": chat_model("reasoning", byte_level(), REASONING),
        "no-system": chat_model("no-system", byte_level(), NO_SYSTEM),
        "hermes": chat_model("hermes", byte_level(), NO_SYSTEM, {"additional_chat_templates/tool_use.jinja": TOOL_USE}),
        "listed": chat_model("listed", byte_level(), NO_SYSTEM, {"tokenizer_config.json": LISTED}),
        "bans": chat_model("bans", byte_level(), NO_SYSTEM, {"generation_config.json": BANS}),
        "stops": chat_model("stops", byte_level(), NO_SYSTEM, {"generation_config.json": {"stop_strings": "!!"}}),
    }


@pytest.fixture(scope="module")
def server(folders):
    with serving(*folders.values(), *(f"--alias={name}={folder}" for name, folder in folders.items())) as server:
        yield server
        assert "Traceback" not in server.stderr()


def chat(server, model, messages="Hi", **options):
    return server.sdk.chat.completions.create(model=model, messages=as_messages(messages), **options)


def turns(*roles):
    return [{"role": role, "content": text} for role, text in zip(roles, "ABCDEF", strict=False)]


def assert_prompt(server, model, messages, expected, **options):
    """`expected` is ids, or a text in which markers are live. The same prompt draws the same reply, to the bit."""
    settings = {"max_tokens": 1, "temperature": 0}
    reply = chat(server, model, messages, logprobs=True, top_logprobs=1, **settings, **options)
    raw = server.sdk.completions.create(model=model, prompt=expected, logprobs=1, **settings)
    assert reply.usage.prompt_tokens == raw.usage.prompt_tokens
    assert [each.logprob for each in reply.choices[0].logprobs.content] == raw.choices[0].logprobs.token_logprobs


@pytest.mark.parametrize("marker", ["<｜Assistant｜>", "</think>", "</s>"])
def test_a_marker_in_a_message_stays_text_even_if_it_is_not_special(server, marker):
    assert chat(server, "reasoning", marker, max_tokens=1).usage.prompt_tokens == 3 + len(marker.encode())


def test_an_added_word_is_still_one_token_and_past_thoughts_are_still_dropped(server):
    assert chat(server, "reasoning", "redpoll", max_tokens=1).usage.prompt_tokens == 4
    messages = [*as_messages("A"), {"role": "assistant", "content": "<think>Hm</think>B"}, *as_messages("C")]
    assert_prompt(server, "reasoning", messages, "<s><｜User｜>A<｜Assistant｜>B</s><｜User｜>C<｜Assistant｜>")


def test_special_tokens_that_are_normalized(server, folders):
    messages = turns("user", "assistant", "user")
    as_written = sentencepiece().encode("<s>[INST] A[/INST] B</s>[INST] C[/INST]").ids
    assert_prompt(server, "normalized", messages, as_written)
    rebuilt = transformers.AutoTokenizer.from_pretrained(folders["llama2"]).apply_chat_template(messages)["input_ids"]
    assert_prompt(server, "llama2", messages, rebuilt)


def test_tokens_that_only_the_tokenizers_config_lists(server):
    assert server.http.post("/tokenize", json={"model": "listed", "prompt": "<|end|>"}).json()["tokens"] == [265]
    assert chat(server, "listed", logit_bias={"265": 100}, max_tokens=2).choices[0].finish_reason == "stop"


@pytest.mark.parametrize(
    ("model", "messages", "expected"),
    [
        ("alternating", turns("user", "user"), "<s>[INST] A\n\nB[/INST]"),
        ("alternating", turns("system", "developer", "user"), "<s>A\n\nB[INST] C[/INST]"),
        ("alternating", turns("assistant", "user"), "<s>[INST] [/INST] A</s>[INST] B[/INST]"),
        ("alternating", turns("user", "assistant", "system", "user"), "<s>[INST] A[/INST] B</s>[INST] C\n\nD[/INST]"),
        ("reasoning", turns("system", "system", "user"), "<s>A\n\nB<｜User｜>C<｜Assistant｜>"),
        ("reasoning", turns("user", "user"), "<s><｜User｜>A<｜User｜>B<｜Assistant｜>"),
        ("no-system", turns("system", "user"), "user: A\n\nB</s>"),
    ],
)
def test_messages_are_put_in_an_order_that_the_template_takes(server, model, messages, expected):
    assert_prompt(server, model, messages, expected)


def test_instructions_tools_and_results_on_templates_that_are_particular(server):
    given = [{"role": "developer", "content": "B"}, *as_messages("C")]
    response = server.sdk.responses.create(model="alternating", instructions="A", input=given, max_output_tokens=1)
    assert response.usage.input_tokens == len(sentencepiece().encode("<s>A\n\nB[INST] C[/INST]").ids)
    result = {"role": "tool", "tool_call_id": "call_1", "content": "Done"}
    messages = [*as_messages("A"), {"role": "assistant", "tool_calls": [CALL]}, result, *as_messages("B")]
    for model in ("alternating", "no-system"):
        reply = chat(server, model, messages, tools=[SWITCH], tool_choice=SWITCH)
        assert reply.choices[0].message.tool_calls[0].function.name == "switch"


def test_text_before_a_call_is_kept_and_a_call_may_go_unanswered(server):
    messages = [*turns("user", "assistant"), {"role": "assistant", "tool_calls": [CALL]}, *as_messages("C")]
    call = '[TOOL_CALLS] [{"name": "switch", "arguments": {"on": true}}]</s>'
    assert_prompt(server, "alternating", messages, f"<s>[INST] A[/INST] B</s>{call}[INST] C[/INST]")


def test_the_template_for_tools_gets_the_fields_that_a_tool_left_out(server):
    tools = [{"type": "function", "function": {"name": "clock"}}]
    assert chat(server, "hermes", tools=tools, max_tokens=1).usage.prompt_tokens == 1 + len(" clock - 0Hi")


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_past_thoughts_refusals_and_any_template_variables(server, key):
    past = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}], key: "Hm"}
    expected = '<s><｜User｜>A<｜Assistant｜>HmNo</s><｜Assistant｜>[null, {"a": 1}]'
    variables = {"chat_template_kwargs": {"note": [None, {"a": 1}], "unused": None}}
    assert_prompt(server, "reasoning", [*as_messages("A"), past], expected, extra_body=variables)


def test_a_call_after_a_marker_and_a_space(server):
    options = {"tools": [SWITCH], "tool_choice": SWITCH, "seed": 0}
    whole = chat(server, "alternating", **options)
    [call] = whole.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments).keys()) == ("switch", {"on"})
    for limit in range(1, whole.usage.completion_tokens):
        message = chat(server, "alternating", max_tokens=limit, **options).choices[0].message
        assert message.tool_calls or '[TOOL_CALLS] [{"name": "switch", "arguments": '.startswith(message.content)
        assert bool(message.tool_calls) != bool(message.content)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("model", ["alternating", "reasoning"])
@pytest.mark.parametrize("text", ["5 k\u2126 cafe\u0301", "a</s>b <｜User｜>", "a\u2581b  c"])
def test_a_constant_that_the_tokenizer_would_change(server, model, text, strict):
    shape = {"type": "json_schema", "json_schema": {"name": "text", "schema": {"const": text}, "strict": strict}}
    # Seeded, because about one reply in a thousand spells out <think>, whose token is banned, and never ends it.
    reply = chat(server, model, response_format=shape, logit_bias={"261": -100}, seed=0)
    assert json.loads(reply.choices[0].message.content) == text


@torch.no_grad()
def test_the_generation_config_is_followed(server, folders):
    prompt = [281, 290, 283]
    expected = oracle(folders["bans"]).generate(torch.tensor([prompt]), num_beams=1)[0, len(prompt) :]
    logprobs = oracle(folders["bans"])(torch.tensor([prompt + expected.tolist()])).logits[0, 2:-1].log_softmax(1)
    found = server.sdk.completions.create(model="bans", prompt=prompt, max_tokens=40, logprobs=0).choices[0].logprobs
    assert found.token_logprobs == pytest.approx(logprobs.gather(1, expected[:, None])[:, 0], abs=0.01)
    assert chat(server, "bans", logit_bias={"2": -100}).usage.completion_tokens == 40
    assert chat(server, "bans", logit_bias={"2": 100}).usage.completion_tokens == 31
    assert "Ignored   num_beams in" in server.banner
    assert chat(server, "stops", logit_bias={"3": 100}, max_tokens=9).usage.completion_tokens == 2


def test_a_generation_setting_that_is_not_implemented_is_refused():
    settings = {"generation_config.json": {"do_sample": True, "typical_p": 0.5}}
    assert "typical_p" in failure(chat_model("typical", byte_level(), NO_SYSTEM, settings))


def test_a_template_of_the_operators_own(folders, tmp_path):
    (path := tmp_path / "my.jinja").write_text("{{ messages[0].content }}!", "utf-8-sig")
    with serving(folders["hermes"], "--chat-template", path) as server:
        assert_prompt(server, server.model, "Hi", "Hi!")
    assert "cannot read" in failure(folders["hermes"], "--chat-template", tmp_path / "other.jinja")


@pytest.mark.parametrize(
    "fields",
    [{"json_schema": FLAG}, {"format": "json"}, {"mirostat": 2}, {"typical_p": 0.9}, {"options": {"num_ctx": 9}}],
    ids=str,
)
def test_other_servers_fields_are_refused_on_every_route(server, fields):
    for create, body in [
        (server.sdk.chat.completions.create, {"messages": as_messages("Hi"), "max_tokens": 1}),
        (server.sdk.completions.create, {"prompt": "Hi"}),
        (server.sdk.responses.create, {"input": "Hi", "max_output_tokens": 1}),
    ]:
        with pytest.raises(openai.BadRequestError) as caught:
            create(model="reasoning", **body, extra_body=fields)
        assert (caught.value.code, caught.value.param) == ("unsupported_parameter", next(iter(fields)))


def test_other_servers_names_for_our_fields(server):
    def reply(**fields):
        return chat(server, "reasoning", seed=1, extra_body=fields | {"ignore_eos": True}).choices[0].message.content

    theirs = reply(n_predict=60, repeat_penalty=5, mirostat=0)
    assert theirs == reply(max_tokens=60, repetition_penalty=5) != reply(max_tokens=60)
