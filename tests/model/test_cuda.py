"""The CUDA back end: on a card if there is one, else in Triton's interpreter."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from redpoll.model.backends.cuda.launch import Card
from redpoll.model.backends.cuda.selfcheck import SelfCheck
from redpoll.model.errors import StartupError
from redpoll.server.engine.protocol import Request, Sampling
from support import compile_for_card
from support.engines import load, run, tokens_of
from support.models import random_tokens, tiny


@pytest.mark.parametrize("name", ["gpt2-unusual", "qwen3", "mistral"])
@pytest.mark.parametrize("lengths", [(2, 5, 1), (67, 3)], ids=["split", "whole"])
def test_each_kernel_matches_the_reference(name, lengths):
    engine, reference = (load(tiny(name), each, dtype="float32", cache_tokens=256) for each in ("cuda", "reference"))
    for index, length in enumerate(lengths):
        engine.add(Request(index, random_tokens(length, index), 1))
    batch, tuned = engine.scheduler.schedule({}).batch(), engine.backend.lowering
    tuned.cache.fill_(torch.nan)
    if tuned.device.type == "cpu":
        tuned.card = Card(90, 227 << 10, 1)  # so that the tiles for many rows run too
    bucket = 16 if len(batch.tokens) <= 16 else 128

    def compare():
        steps = zip(tuned.program.ops, tuned.launches(bucket), reference.backend.forward(batch), strict=False)
        for op, launch, expected in steps:
            launch()
            found = tuned.buffers[op.out][: len(expected), : op.out.width]
            torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)

    next(engine.backend.couriers).run(batch, bucket, compare)


def test_steps_overlap_and_tokens_stay_on_the_card():
    requests = [Request(index, random_tokens(3 + 6 * index, index), 6 - index, Sampling(index)) for index in range(3)]
    engine, batches = load(tiny("mistral"), "cuda", False, dtype="float32"), []
    launch = engine.backend.launch
    engine.backend.launch = lambda batch: batches.append(batch) or launch(batch)
    expected = run(load(tiny("mistral"), "reference"), requests)
    assert list(map(tokens_of, run(engine, requests))) == list(map(tokens_of, expected))
    assert batches[1].tokens.tolist() == [-1, -2, -3]
    assert len(engine.backend.lowering.launches(1)) == 6 * 2 + 3  # and the embedding, the head and the sampler


@pytest.fixture
def ordered_products(monkeypatch):
    """Make the interpreter add a product's terms one by one. BLAS rounds by a row's place in its tile."""

    def dot(self, left, right, sums, *_):
        terms = left.data.astype("f4").T[:, :, None] * right.data.astype("f4")[:, None]
        return interpreter.TensorHandle(np.concatenate([sums.data[None], terms]).cumsum(0)[-1], sums.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


def test_chunks_buckets_and_split_keys_change_no_bit(ordered_products):
    request = Request(0, random_tokens(135), 2, Sampling(top_logprobs=3))
    whole, chunked = (load(tiny("llama3"), "cuda", step_tokens=rows) for rows in (256, 44))
    first, second = ([update[:3] for update in run(engine, [request])[0]] for engine in (whole, chunked))
    assert first == second


def test_the_start_up_check_passes_right_kernels_and_refuses_wrong_ones(ordered_products, capsys):
    backend = load(tiny("gpt2"), "cuda", max_context=20, step_tokens=16).backend
    tuned = backend.lowering
    check = SelfCheck(tuned.program, backend.capacity, tuned.device)
    backend.verify(check)
    assert torch.cuda.is_available() or "one shape" not in capsys.readouterr().err
    tuned.weights[tuned.program.ops[1].weight].neg_()
    with pytest.raises(StartupError, match="--backend reference"):
        backend.verify(check)


@pytest.mark.parametrize("name", ["bert", "t5", "mixtral"])
def test_the_start_up_check_passes_the_other_forms_of_model(ordered_products, name):
    backend = load(tiny(name), "cuda", max_context=4, step_tokens=8).backend
    check = SelfCheck(backend.lowering.program, backend.capacity, backend.lowering.device)
    check.compare_with_reference(backend.launch)
    assert check.buckets_agree(backend.launch, backend.buckets)


def test_tiles_that_change_bits_are_replaced_by_one_tile(ordered_products, capsys):
    backend = load(tiny("gpt2"), "cuda", max_context=8, step_tokens=2).backend
    check = SelfCheck(backend.lowering.program, replace(backend.capacity, max_samples=2), backend.lowering.device)
    graph = backend.graphs[1, False]
    backend.graphs[1, False] = lambda: (graph(), backend.lowering.results[:, 1].add_(1))
    backend.verify(check)
    assert "one shape" in capsys.readouterr().err


def test_every_variant_compiles_within_shared_memory():
    variables = os.environ | {"TRITON_INTERPRET": "0"}

    def compile_for(capability):
        return subprocess.run([sys.executable, compile_for_card.__file__, str(capability)], env=variables).returncode

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(compile_for, [75, 80, 90])) == [0, 0, 0]
