"""Encoders and encoder-decoders, on every back end, against transformers."""

import numpy as np
import pytest
import torch

from redpoll.server.engine.protocol import Request, Sampling
from support.engines import BACKENDS_SLOW_CUDA, always_drafting, load, run, spoil_cache, tokens_of
from support.models import ENCODERS, VOCAB, oracle, random_tokens, tiny


def encoding(index, tokens):
    return Request(index, tokens, 0, num_input=len(tokens))


def decoding(index, tokens, count):
    return Request(index, [*tokens, 0], count, Sampling(index, top_logprobs=0), num_input=len(tokens))


@pytest.mark.parametrize("backend", BACKENDS_SLOW_CUDA)
@pytest.mark.parametrize("name", ["bert", "cross-encoder"])
def test_vectors_match_transformers(name, backend):
    engine, model = load(tiny(name), backend, dtype="float32", max_context=80), oracle(tiny(name), ENCODERS[name][2])
    spoil_cache(engine.backend)
    inputs = [torch.tensor(random_tokens(length, length)) for length in (70, 1, 19)]
    segments = [(torch.arange(len(each)) > 8) * (name == "cross-encoder") * 1 for each in inputs]
    requests = [encoding(at, (inputs[at] + VOCAB * segments[at]).tolist()) for at in range(3)]
    for [update], tokens, segment in zip(run(engine, requests), inputs, segments, strict=True):
        output = model(tokens[None], token_type_ids=segment[None])[0][0].detach()
        expected = output.mean(0) if name == "bert" else output
        np.testing.assert_allclose(np.frombuffer(update.prompt.vector, np.float32), expected, atol=2e-4)


@pytest.mark.parametrize("backend", BACKENDS_SLOW_CUDA)
@pytest.mark.parametrize("name", ["t5", "t5-gated"])
def test_t5_matches_transformers(name, backend):
    engine, model = load(tiny(name), backend, dtype="float32", max_context=128), oracle(tiny(name), ENCODERS[name][2])
    spoil_cache(engine.backend)
    requests = [decoding(0, random_tokens(70), 4 if backend == "cuda" else 50), decoding(1, random_tokens(5), 3)]
    for request, updates in zip(requests, run(engine, requests), strict=True):
        labels = torch.tensor([tokens_of(updates)])
        logprobs = model(torch.tensor([request.prompt[:-1]]), labels=labels).logits.detach().log_softmax(2)
        expected = logprobs.gather(2, labels[..., None]).flatten()
        np.testing.assert_allclose([update.score.logprob for update in updates], expected, atol=5e-4)


@pytest.mark.parametrize("name", ENCODERS)
def test_same_bits(name):
    def request(index, length):
        tokens = random_tokens(length, index)
        return decoding(index, tokens, 60) if "t5" in name else encoding(index, tokens)

    def bits(engine, requests):
        return [(u.token, u.score, u.prompt and u.prompt.vector) for u in run(always_drafting(engine), requests)[-1]]

    probe, crowd = request(0, 45), [request(index, 3 * index) for index in range(1, 20)]
    alone = bits(load(tiny(name)), [probe])
    assert bits(load(tiny(name), threads=3), [*crowd, probe]) == alone
    engine = load(tiny(name), max_context=128, cache_tokens=128)
    assert bits(engine, [request(30, 40), probe]) == alone
    assert engine.scheduler.num_preemptions > 0 or "t5" not in name
