"""Real weights against transformers in float32."""

import inspect
import pydoc_data.topics

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from redpoll.server.engine.protocol import Request, Sampling
from support.engines import load, prompt_logprobs, run, tokens_of
from support.models import DISTIL, GPT2, PYTHIA, SMOL, oracle, oracle_logprobs

MANUAL = inspect.cleandoc("\n".join(pydoc_data.topics.topics.values()))[:80_000]


@pytest.fixture(scope="module", params=[GPT2, DISTIL, SMOL, PYTHIA])
def real(request):
    return request.param, oracle(request.param), AutoTokenizer.from_pretrained(request.param)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("reference", marks=pytest.mark.slow)])
def test_float32_gives_the_same_greedy_text(real, backend):
    name, model, tokenizer = real
    prompt = tokenizer.encode("In the long winter the small birds of the north")
    request = Request(0, prompt, 64, Sampling(temperature=0, top_logprobs=0))
    [updates] = run(load(name, backend, dtype="float32"), [request])
    with torch.no_grad():
        logprobs = model(torch.tensor([prompt + tokens_of(updates)])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
    assert tokens_of(updates) == logprobs.argmax(1).tolist()
    np.testing.assert_allclose([update.score.logprob for update in updates], logprobs.amax(1), atol=1e-3)


@pytest.mark.slow
def test_the_default_precision_holds_over_the_full_context(real):
    name, model, tokenizer = real
    context = model.config.max_position_embeddings
    tokens = tokenizer.encode(MANUAL)[:context]
    assert len(tokens) == context
    errors = np.abs(prompt_logprobs(load(name), tokens) - oracle_logprobs(model, tokens))
    print(f"{name}: mean logprob error {errors.mean():.5f}, in the last 256 tokens {errors[-256:].mean():.5f}")
    assert max(errors[:256].mean(), errors.mean(), errors[-256:].mean()) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quantize", "limits"), [("int8", (0.0025, 0.015)), ("int4", (0.14, 0.16))], ids=["int8", "int4"]
)
def test_rounded_weights_diverge_little_from_float32(real, quantize, limits):
    """The limits are SmolLM2's and the others'."""
    name, model, tokenizer = real
    tokens, divergences = tokenizer.encode(MANUAL), []
    engine = load(name, quantize=quantize)
    logits = engine.backend.lowering.output  # the API shows only the top 20
    for start in range(0, 16_000, 4000):
        prompt, found = tokens[start : start + 384], []
        engine.add(Request(0, prompt, 0, Sampling(top_logprobs=0), score_prompt=True))
        while engine.busy:
            engine.step()
            found.append(logits.log_softmax(1))
        with torch.no_grad():
            expected = model(torch.tensor([prompt])).logits[0].log_softmax(1)
        divergences.append((expected.exp() * (expected - torch.cat(found))).sum(1).mean())
    print(f"{name}: mean KL divergence of {quantize} {np.mean(divergences):.5f}")
    assert np.mean(divergences) < limits[name != SMOL]
