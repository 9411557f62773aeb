"""A seeded request's tokens and logprobs are the same to the last bit, whatever else happens."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from redpoll.model.batch import Result
from redpoll.model.checkpoint.locate import find_model
from redpoll.model.tokenizer.tokenizer import Tokenizer
from redpoll.server.engine.protocol import Request, Sampling
from support import engines
from support.engines import always_drafting, run, tokens_of
from support.models import GPT2, SMOL, TINY, VOCAB, tiny

SAMPLING = Sampling(seed=7, temperature=0.9, top_p=0.95, repetition_penalty=1.1, frequency_penalty=0.2, top_logprobs=5)


def request(index, length, max_tokens=40):
    return Request(index, random.Random(index).choices(range(VOCAB), k=length), max_tokens, SAMPLING)


def bits(updates):
    return [(update.token, update.score) for update in updates]


needs_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="only a card shows how its sums round")
REAL = [(SMOL, "int8"), (SMOL, "none"), (GPT2, "none")]
CASES = [(name, "cpu", "none") for name in TINY]
CASES += [(name, "cpu", "none") for name in ("llama2:Q4_0", "mixtral:Q5_1")]
CASES += [pytest.param(name, "cpu", quantize, marks=pytest.mark.slow) for name, quantize in REAL]
ON_CARD = ["gpt2", "mistral", "mixtral", "gemma2", "olmo3", "qwen3-next", "gemma4", "lfm2-moe"]
CASES += [pytest.param(name, "cuda", "none", marks=needs_card) for name in ON_CARD]
CASES += [("llama3", "cpu", "int4")]
CASES += [pytest.param("llama3", "cuda", quantize, marks=needs_card) for quantize in ("int8", "int4")]


def model_named(name):
    if ":" in name:
        from support.gguf_files import quantized_gguf  # a bare GPU host runs this file without the gguf package

        return quantized_gguf(*name.split(":"))
    return name if "/" in name else tiny(name, torch.bfloat16)


@pytest.mark.parametrize(("name", "backend", "quantize"), CASES)
def test_same_bits(name, backend, quantize):
    load = partial(engines.load, backend=backend, quantize=quantize)
    model, probe = model_named(name), request(0, 90)
    crowd = [request(index, 5 + 7 * index, 20 + index) for index in range(1, 15)]

    engine = load(model, speculate=False)
    [alone] = run(engine, [probe])
    [cached] = run(engine, [probe])
    assert cached[0].prompt.num_cached == 89
    assert bits(cached) == bits(alone)

    engine = always_drafting(load(model), with_model=False)
    guessed = replace(probe, prediction=[7 if at % 9 == 8 else token for at, token in enumerate(tokens_of(alone))])
    assert bits(run(engine, [guessed])[0]) == bits(alone)
    assert 10 < engine.num_accepted < engine.num_drafted

    if engine.backend.capacity.has_rough_steps:
        engine = always_drafting(load(model))
        assert bits(run(engine, [probe, crowd[0]])[0]) == bits(alone)
        assert engine.num_accepted > 30

    small = engines.load(model, backend, quantize="int8" if quantize == "none" else "none").backend
    engine = always_drafting(load(model, draft=small))
    assert bits(run(engine, [probe, crowd[0]])[0]) == bits(alone)
    assert engine.num_accepted > 10

    assert bits(run(load(model), [*crowd[:7], probe, *crowd[7:]])[7]) == bits(alone)
    assert bits(run(load(model, step_tokens=7), [probe])[0]) == bits(alone)
    for threads in (1, 3):
        assert bits(run(load(model, threads=threads), [probe])[0]) == bits(alone)

    engine = load(model, max_context=192, cache_tokens=192)
    assert bits(run(engine, [request(1, 60, 100), probe])[1]) == bits(alone)
    assert engine.scheduler.num_preemptions > 0


GRAMMARS = [
    'start: (/[a-z ]{5,20}/ ". The next part of it all is: ")+',
    'start: %json {"type": "array", "minItems": 99, "items": {"type": "object", "required": ["bird"],'
    ' "properties": {"bird": {"type": "string", "maxLength": 40}}, "additionalProperties": false}}',
]


@pytest.mark.slow
@pytest.mark.parametrize(("quantize", "grammar", "top_logprobs"), [("none", 0, 5), ("int8", 0, 5), ("none", 1, None)])
def test_same_bits_with_a_grammar(quantize, grammar, top_logprobs):
    from redpoll.server.engine.grammar import GrammarCompiler  # a bare GPU host runs this file without llguidance

    compiler = GrammarCompiler(Tokenizer(find_model(SMOL)), 49152)
    probe = replace(request(0, 50, 60), sampling=replace(SAMPLING, top_logprobs=top_logprobs))
    load = partial(engines.load, SMOL, quantize=quantize)

    def reply(engine, others=(), **changes):
        for other in others:
            engine.add(other)
        engine.add(replace(probe, **changes), compiler.start(GRAMMARS[grammar]))
        updates = []
        while engine.busy:
            updates += [update for update in engine.step() if update.id == 0]
        return bits(updates)

    alone = reply(load(speculate=False))
    assert len(alone) == 60
    prediction = [7 if at % 19 == 18 else token for at, (token, _) in enumerate(alone)]
    for with_model in (True, False):
        assert reply(engine := always_drafting(load(), with_model), prediction=prediction) == alone
        assert engine.num_accepted > 3
    assert reply(always_drafting(load(threads=3)), [request(index, 9 * index) for index in range(1, 6)]) == alone
    cramped = always_drafting(load(step_tokens=5, max_context=192, cache_tokens=192))
    assert reply(cramped, [request(1, 60, 100)]) == alone

    engine = always_drafting(load())  # as on a GPU, whose copy of each result outlives the next step
    launch, engine.backend.overlaps = engine.backend.launch, True
    engine.backend.launch = lambda batch: partial(Result, *map(np.copy, launch(batch)()[:4]))
    assert reply(engine) == alone


def test_a_grammar_gives_the_same_masks_whatever_was_guessed():
    from redpoll.server.engine.grammar import GrammarCompiler

    compiler, generator = GrammarCompiler(Tokenizer(find_model(SMOL)), 49152), random.Random(0)
    for grammar in GRAMMARS:
        plain, guessing, steps = compiler.start(grammar), compiler.start(grammar), []
        end = compiler.tokenizer.eos_token
        assert plain.advance(None) == guessing.advance(None)
        for _ in range(200):
            mask = plain.masks[0]
            allowed = np.unpackbits(mask.view(np.uint8), bitorder="little").nonzero()[0].tolist()
            token = generator.choice([each for each in allowed if each != end])
            steps.append((mask, token, plain.advance(token)))
        for at, (mask, token, forced) in enumerate(steps):
            if generator.random() < 0.5:
                draft = [
                    each if generator.random() < 0.8 else generator.randrange(49152)
                    for _, each, _ in steps[at : at + 5]
                ]
                guessing.look_ahead(draft)
            assert (guessing.masks[0] == mask).all()
            assert guessing.advance(token) == forced
