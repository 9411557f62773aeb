"""The sampler draws from the distribution that transformers defines, and all back ends draw alike."""

import random
from collections import Counter

import numpy as np
import pytest
import scipy.stats
import torch
import transformers
from safetensors.torch import save_file

from redpoll.model.backends.noise import NOISE_RANGE, noise_bits
from redpoll.server.engine.protocol import Request, Sampling
from support.engines import BACKENDS, TUNED_SLOW_CUDA, load, run, tokens_of
from support.models import VOCAB, oracle, random_tokens, tiny


def next_logits(tokens):
    with torch.no_grad():
        return oracle(tiny("llama2"))(torch.tensor([tokens])).logits[:, -1]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 7},
        {"top_p": 0.4},
        {"min_p": 0.15, "temperature": 1.5},
        {"temperature": 0.7, "top_k": 40, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.6},
    ],
    ids=str,
)
def test_draws_follow_the_distribution(settings):
    prompt, count, sampling = random_tokens(30), 10_000, Sampling(**settings)
    logits = next_logits(prompt)
    for processor in [
        transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
        transformers.TemperatureLogitsWarper(sampling.temperature),
        transformers.TopKLogitsWarper(sampling.top_k or VOCAB),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ]:
        logits = processor(torch.tensor([prompt]), logits)
    expected = logits[0].double().softmax(0).numpy() * count

    requests = [Request(seed, prompt, 1, Sampling(seed, **settings)) for seed in range(count)]
    drawn = [updates[0].token for updates in run(load(tiny("llama2"), dtype="float32"), requests)]
    observed = np.bincount(drawn, minlength=VOCAB)
    assert not observed[expected == 0].any()
    bins = np.where(expected < 5, expected.argmax(), np.arange(VOCAB))  # chi-squared needs no tiny bins
    observed, expected = (np.bincount(bins, each)[np.unique(bins)] for each in (observed, expected))
    assert scipy.stats.chisquare(observed, expected).pvalue > 0.001


def test_noise_is_uniform_and_independent_across_positions_and_tokens():
    uniform = noise_bits(12, 34, np.arange(400)[:, None], np.arange(500)) / NOISE_RANGE
    for first, second in [(uniform[::2], uniform[1::2]), (uniform[:, ::2], uniform[:, 1::2])]:
        cells = np.histogram2d(first.ravel(), second.ravel(), 20, [[0, 1], [0, 1]])[0]
        assert scipy.stats.chisquare(cells.ravel()).pvalue > 0.001


def random_request(index):
    pick = random.Random(index).choice
    sampling = Sampling(
        seed=index,
        temperature=pick([0, 0.3, 1, 2]),
        top_k=pick([0, 0, 1, 5, 100, 300, 5000]),
        top_p=pick([1, 1, 0.9, 0.3, 0]),
        min_p=pick([0, 0, 0.1, 1]),
        repetition_penalty=pick([1, 1, 0.7, 1.5]),
        frequency_penalty=pick([0, 0, -1.5, 0.7]),
        presence_penalty=pick([0, 0, -2, 1]),
        logit_bias=pick([{}, {}, {7: 4.0, 300: 3.0}, dict.fromkeys(range(250), -100.0)]),
        top_logprobs=pick([None, 0, 3, 20]),
    )
    ends = frozenset(range(0, VOCAB, 9))
    return Request(index, random_tokens(3 + index % 9, index), 8, sampling, end_tokens=ends, min_tokens=pick([0, 6]))


@pytest.mark.parametrize("backend", TUNED_SLOW_CUDA)
def test_tuned_samplers_draw_what_the_reference_draws(backend):
    requests = [random_request(index) for index in range(200 if backend == "cpu" else 24)]
    found, expected = (run(load(tiny("llama2"), name, dtype="float32"), requests) for name in (backend, "reference"))
    for ours, theirs in zip(found, expected, strict=True):
        assert tokens_of(ours) == tokens_of(theirs)
        for a, b in zip(ours, theirs, strict=True):
            if b.score:
                assert a.score.logprob == pytest.approx(b.score.logprob, abs=1e-4)
                np.testing.assert_allclose(a.score.top, b.score.top, atol=1e-4)


def test_frequency_and_presence_count_generated_tokens_only():
    prompt = random_tokens(200)
    sampling = Sampling(temperature=0, frequency_penalty=-0.4, presence_penalty=0.9)
    tokens = tokens_of(run(load(tiny("llama2"), "reference"), [Request(0, prompt, 20, sampling)])[0])
    with torch.no_grad():
        logits = oracle(tiny("llama2"))(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 :]
    for step, token in enumerate(tokens):
        for seen, count in Counter(tokens[:step]).items():
            logits[step, seen] -= -0.4 * count + 0.9
        assert token == logits[step].argmax()


@pytest.mark.parametrize("backend", BACKENDS)
def test_logits_that_are_not_finite_fail_only_their_request(tmp_path, backend):
    model = oracle(tiny("llama2"))
    model.model.embed_tokens.weight.data[5] = torch.nan
    model.config.save_pretrained(tmp_path)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    requests = [Request(0, [4, 5, 6], 3), Request(1, [4, 6], 3, Sampling(logit_bias={5: -100}))]
    failed, fine = run(load(tmp_path, backend, dtype="float32"), requests)
    assert [update.finish for update in failed] == ["error"]
    assert [update.finish for update in fine] == [None, None, "length"]
