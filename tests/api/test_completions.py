"""/v1/completions, through the SDK. A bias of 100 fixes the output, whatever the weights."""

import math

import pytest

from support.models import GPT2, oracle, oracle_logprobs

DOG, CAT, SPLIT, END = {"3290": 100}, {"3797": 100}, {"47490": 100}, {"50256": 100}


def both_ways(server, **options):
    """The text, finish reason and completion tokens, which must be the same streamed and whole."""
    whole = server.complete(**options)
    *chunks, last = server.complete(**options, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    assert [chunk.choices[0].finish_reason for chunk in chunks][-1] == whole.choices[0].finish_reason
    assert (last.choices, last.usage.completion_tokens) == ([], whole.usage.completion_tokens)
    return whole.choices[0].text, whole.choices[0].finish_reason, whole.usage.completion_tokens


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (" dog" * 16, "length", 16)),
        ({"stop": "og dog d"}, (" d", "stop", 3)),
        ({"stop": " dog dog cat", "max_tokens": 3}, (" dog" * 3, "length", 3)),
        ({"stop": [" dog dog dog", "g d", "og dog", "x", "y", ""]}, (" d", "stop", 2)),
        ({"stop": "dog", "extra_body": {"min_tokens": 3}}, (" dog dog ", "stop", 3)),
        ({"extra_body": {"max_completion_tokens": 2}}, (" dog dog", "length", 2)),
        ({"extra_body": {"stop_token_ids": [3290]}}, ("", "stop", 1)),
        ({"max_tokens": 0}, ("", "length", 0)),
        ({"max_tokens": 2, "echo": True}, ("Hello dog dog", "length", 2)),
        ({"logit_bias": END}, ("", "stop", 1)),
        ({"logit_bias": END, "max_tokens": 5, "extra_body": {"ignore_eos": True}}, ("", "length", 5)),
        ({"logit_bias": END | {"3290": 60}, "extra_body": {"min_tokens": 2}}, (" dog dog", "stop", 3)),
        ({"prompt": "", "max_tokens": 1}, (" dog", "length", 1)),
        ({"prompt": [13] * 1020}, (" dog" * 4, "length", 4)),
    ],
    ids=lambda value: str(value)[:60],
)
def test_where_the_text_ends(gpt2, options, expected):
    assert both_ways(gpt2, **{"logit_bias": DOG} | options) == expected


def test_a_character_split_over_tokens_is_sent_whole(gpt2):
    text, _, _ = both_ways(gpt2, logit_bias=SPLIT, max_tokens=4)
    assert text == (b"\xa9\xb6\xe6" * 4).decode(errors="replace")
    assert text.count("\u6a76") == 3


def test_choices_differ_and_repeat_with_the_seed(gpt2):
    first, second = (gpt2.complete("Once upon a time", n=4, seed=1) for _ in range(2))
    assert [choice.index for choice in first.choices] == [0, 1, 2, 3]
    assert len({choice.text for choice in first.choices}) == 4
    assert first.choices == second.choices
    assert first.usage.prompt_tokens == 4
    assert gpt2.complete("Once upon a time", seed=2).choices[0].text != first.choices[0].text
    assert gpt2.complete(max_tokens=30).choices[0].text != gpt2.complete(max_tokens=30).choices[0].text
    greedy = gpt2.complete(n=3, temperature=0).choices
    assert (len(greedy), len({choice.text for choice in greedy})) == (3, 1)


def test_several_prompts_answer_as_each_would_alone(gpt2):
    together = gpt2.complete(["One", "Two birds"], n=2, seed=3)
    alone = [choice.text for prompt in ("One", "Two birds") for choice in gpt2.complete(prompt, n=2, seed=3).choices]
    assert [choice.text for choice in together.choices] == alone
    assert together.usage.prompt_tokens == 3


def test_a_cached_prompt_is_reported_and_answered_alike(gpt2):
    cold, warm = (gpt2.complete(list(range(900, 964)), seed=1, logprobs=1) for _ in range(2))
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in (cold, warm)] == [0, 63]
    assert cold.choices == warm.choices


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_token_even_with_a_warm_cache(gpt2, max_tokens):
    prompt = [464, 3797, 3332, 319, 262, 2603, 13] * 30
    gpt2.complete(prompt, max_tokens=1)
    reply = gpt2.complete([prompt, prompt[:1]], max_tokens=max_tokens, echo=True, logprobs=1, logit_bias=END, n=2)
    logprobs, expected = reply.choices[0].logprobs, oracle_logprobs(oracle(GPT2), prompt + [50256] * max_tokens)
    assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0]) == (None, None)
    assert logprobs.token_logprobs[1:] == pytest.approx(expected, abs=0.05)
    assert logprobs.text_offset[:3] == [0, 3, 7]
    assert reply.choices[1].logprobs == logprobs
    assert len(reply.choices[2].logprobs.tokens) == 1 + max_tokens


def test_streamed_echo_scores_each_choice(gpt2):
    chunks = list(gpt2.complete("A b c", n=3, echo=True, logprobs=0, max_tokens=2, logit_bias=DOG, stream=True))
    for index in range(3):
        tokens = [t for chunk in chunks if chunk.choices[0].index == index for t in chunk.choices[0].logprobs.tokens]
        assert tokens == ["A", " b", " c", " dog", " dog"]


def test_logprobs_are_the_models_own_under_any_settings(gpt2):
    expected = oracle_logprobs(oracle(GPT2), [15496, 3797, 3797])
    options = {"temperature": 0.2, "top_p": 0.1, "presence_penalty": 2, "extra_body": {"repetition_penalty": 1.1}}
    logprobs = gpt2.complete(max_tokens=2, logprobs=20, logit_bias=CAT, **options).choices[0].logprobs
    assert logprobs.token_logprobs == pytest.approx(expected, abs=0.02)
    assert [top[" cat"] for top in logprobs.top_logprobs] == logprobs.token_logprobs
    assert len(logprobs.top_logprobs[0]) == 21
    assert all(math.isfinite(value) for top in logprobs.top_logprobs for value in top.values())


def test_logprobs_do_not_spell_out_a_stop(gpt2):
    choice = gpt2.complete(logit_bias=DOG, stop="g dog", logprobs=0).choices[0]
    assert (choice.text, choice.logprobs.tokens) == (" do", [" dog"])


@pytest.mark.parametrize(
    "options",
    [{"temperature": 1e-40}, {"top_p": 1e-9}, {"top_p": 0}, {"extra_body": {"top_k": 1}}, {"extra_body": {"min_p": 1}}],
)
def test_extreme_settings_give_the_greedy_text(gpt2, options):
    assert gpt2.complete(**options).choices[0].text == gpt2.complete(temperature=0).choices[0].text


def test_penalties_ignore_the_prompt(gpt2):
    options = {"prompt": " dog" * 40, "temperature": 0, "max_tokens": 1}
    assert gpt2.complete(**options, frequency_penalty=2, presence_penalty=2).choices[0].text == " dog"
