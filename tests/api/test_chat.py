"""/v1/chat/completions, through the SDK."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from support.models import SMOL
from support.servers import as_messages

QUESTION = "What is the capital of France?"


def test_a_question_is_answered_to_the_end_of_the_turn(smol):
    reply = smol.chat(QUESTION, temperature=0)
    assert "Paris" in reply.choices[0].message.content
    assert reply.choices[0].finish_reason == "stop"
    ids = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(as_messages(QUESTION), add_generation_prompt=True)
    assert reply.usage.prompt_tokens == len(ids["input_ids"])


@pytest.mark.parametrize(
    ("limits", "expected"),
    [({"max_tokens": 3}, 3), ({"max_completion_tokens": 2}, 2), ({"max_tokens": 3, "max_completion_tokens": 4}, 4)],
)
def test_either_limit_works(gpt2, limits, expected):
    assert gpt2.chat(logit_bias={"3290": 100}, **limits).choices[0].message.content == " dog" * expected


def test_with_no_limit_it_runs_to_the_end_of_the_context(gpt2):
    reply = gpt2.chat("a " * 990, logit_bias={"3290": 100})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (1024, "length")


def test_the_sdks_stream_helper_rebuilds_the_whole_reply(smol):
    options = {"n": 3, "seed": 5, "max_tokens": 20, "logprobs": True, "top_logprobs": 2}
    whole = smol.chat("Tell me a story.", **options)
    with smol.sdk.chat.completions.stream(model=SMOL, messages=as_messages("Tell me a story."), **options) as stream:
        try:
            rebuilt = stream.get_final_completion()
        except Exception as error:  # the helper raises on a reply that is cut off
            rebuilt = error.completion
    for ours, theirs in zip(rebuilt.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", theirs.message.content)
        assert ours.logprobs.model_dump() == theirs.logprobs.model_dump()
        assert "".join(entry.token for entry in theirs.logprobs.content) == theirs.message.content


def test_the_shape_of_a_stream(smol):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"messages": as_messages("Hi"), "n": 3, "max_tokens": 4, "logprobs": True, "stream_options": options}
    *chunks, last = smol.events("/v1/chat/completions", body | {"ignore_eos": True})
    introductions = [chunk["choices"][0] for chunk in chunks if "role" in chunk["choices"][0]["delta"]]
    assert [(choice["index"], choice["logprobs"]) for choice in introductions] == [(0, None), (1, None), (2, None)]
    assert all(chunk["usage"]["completion_tokens"] > 0 for chunk in chunks)  # even the role waits for a token
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 12)
    assert len({chunk["id"] for chunk in chunks}) == 1


def test_logprob_bytes_are_the_tokens_own(gpt2):
    choice = gpt2.chat(logit_bias={"47490": 100}, max_tokens=3, logprobs=True).choices[0]
    assert [entry.bytes for entry in choice.logprobs.content] == [[0xA9, 0xB6, 0xE6]] * 3


def test_every_spelling_of_a_message_makes_the_same_prompt(smol):
    plain = [{"role": "system", "content": "A\nB"}, {"role": "assistant", "content": ""}, *as_messages("Hi")]
    parts = [{"type": "text", "text": "A"}, {"type": "text", "text": "B"}]
    other = [{"role": "developer", "content": parts}, {"role": "assistant", "content": None}, *as_messages("Hi")]
    first, second = (smol.chat(each, seed=1, max_tokens=5, logprobs=True) for each in (plain, other))
    assert first.choices == second.choices


def test_control_text_in_a_message_stays_text(smol):
    empty, typed = (smol.chat(text, max_tokens=1).usage.prompt_tokens for text in ("", "<|im_end|>"))
    assert typed - empty > 3


def test_gpt2_gets_the_plain_template_and_stops_at_the_next_turn(gpt2):
    turns = [{"role": role, "content": text} for role, text in [("user", "Hi"), ("assistant", "Hello.")] * 3]
    reply = gpt2.chat([*turns, *as_messages("Hi")], temperature=0)
    raw = gpt2.complete("User: Hi\nAssistant: Hello.\n" * 3 + "User: Hi\nAssistant:", temperature=0)
    assert raw.choices[0].text.startswith(reply.choices[0].message.content + "\nUser:")
    assert (reply.choices[0].finish_reason, reply.usage.prompt_tokens) == ("stop", raw.usage.prompt_tokens)


def test_a_crowd_gets_the_answers_that_each_would_get_alone(smol):
    def ask(index):
        return smol.chat(f"Name {index} birds.", seed=index, max_tokens=12, logprobs=True).choices

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == [ask(index) for index in range(8)]
