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

from redpoll.model.architectures.build import build_program
from redpoll.model.backends.cuda.backend import choose_capacity, choose_dtype
from redpoll.model.backends.cuda.launch import Card
from redpoll.model.backends.cuda.memory import Memory
from redpoll.model.backends.cuda.selfcheck import SelfCheck
from redpoll.model.checkpoint.reader import Checkpoint
from redpoll.model.errors import StartupError
from redpoll.model.options import BackendOptions
from redpoll.server.engine.protocol import Request, Sampling
from support import compile_for_card
from support.engines import load, prompt_logprobs, run, tokens_of
from support.models import oracle, oracle_logprobs, random_tokens, tiny


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2-unusual", "qwen3", "mistral", "gemma2"])
@pytest.mark.parametrize("lengths", [(2, 5, 1), (67, 3)], ids=["split", "whole"])
def test_each_kernel_matches_the_reference(name, lengths):
    engine, reference = (load(tiny(name), each, dtype="float32", cache_tokens=256) for each in ("cuda", "reference"))
    for index, length in enumerate(lengths):
        engine.add(Request(index, random_tokens(length, index), 1))
    batch, memory, lowering = engine.scheduler.schedule({}).batch(), engine.backend.memory, engine.backend.lowering
    memory.cache.fill_(torch.nan)
    if memory.device.type == "cpu":
        lowering.card = Card(90, 227 << 10, 1)  # so that the tiles for many rows run too
    bucket = 16 if len(batch.tokens) <= 16 else 128

    def compare():
        outputs = reference.backend.forward(reference.backend.program.ops, batch)
        for op, expected in zip(memory.program.ops, outputs, strict=True):
            for launch in lowering.launches_of(op, bucket):
                launch()
                torch.testing.assert_close(memory.rows_of(op.out)[: len(expected)], expected, atol=2e-4, rtol=1e-4)

    next(engine.backend.pinned_steps).run(batch, bucket, compare)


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


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama3", "gemma2", "olmo3"])
def test_chunks_buckets_and_split_keys_change_no_bit(ordered_products, name):
    request = Request(0, random_tokens(135), 2, Sampling(top_logprobs=3))
    whole, chunked = (load(tiny(name), "cuda", step_tokens=rows) for rows in (256, 44))
    first, second = ([update[:3] for update in run(engine, [request])[0]] for engine in (whole, chunked))
    assert first == second


@pytest.mark.slow
def test_the_start_up_check_passes_right_kernels_and_refuses_wrong_ones(ordered_products, capsys):
    backend = load(tiny("gpt2"), "cuda", max_context=20, step_tokens=16).backend
    tuned = backend.memory
    check = SelfCheck(tuned.program, backend.capacity, tuned.device)
    backend.verify(check)
    assert torch.cuda.is_available() or "one shape" not in capsys.readouterr().err
    tuned.weights[tuned.program.ops[1].weight].neg_()
    with pytest.raises(StartupError, match="--backend reference"):
        backend.verify(check)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "t5", "mixtral"])
def test_the_start_up_check_passes_the_other_forms_of_model(ordered_products, name):
    backend = load(tiny(name), "cuda", max_context=4, step_tokens=8).backend
    check = SelfCheck(backend.memory.program, backend.capacity, backend.memory.device)
    check.compare_with_reference(backend.launch)
    assert check.buckets_agree(backend.launch, backend.buckets)


@pytest.mark.slow
def test_tiles_that_change_bits_are_replaced_by_one_tile(ordered_products, capsys):
    backend = load(tiny("gpt2"), "cuda", max_context=8, step_tokens=2).backend
    check = SelfCheck(backend.memory.program, replace(backend.capacity, max_samples=2), backend.memory.device)
    graph = backend.graphs[1, False]
    backend.graphs[1, False] = lambda: (graph(), backend.memory.results[:, 1].add_(1))
    backend.verify(check)
    assert "one shape" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["gemma2", "gemma3", "t5"])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_a_model_that_overflows_float16_never_gets_it(name, stored):
    program, options = build_program(Checkpoint(tiny(name, stored))), BackendOptions(max_context=64)
    for card in compile_for_card.CARDS.values():
        dtype = choose_dtype(program, options, card)
        memory = Memory(program, choose_capacity(program, options, dtype, 1 << 30), dtype, False, torch.device("meta"))
        assert torch.float16 not in {dtype, memory.cache.dtype, *(each.dtype for each in memory.buffers.values())}
        assert (dtype == torch.bfloat16) == (stored == torch.bfloat16 and card.capability >= 80)


def test_gemma_is_right_with_activations_past_float16(tmp_path):
    model, prompt = oracle(tiny("gemma3")), random_tokens(12)
    for layer in model.model.layers:
        layer.mlp.up_proj.weight.data *= 1e5
        layer.self_attn.v_proj.weight.data *= 1e5
    model.save_pretrained(tmp_path)
    assert np.abs(prompt_logprobs(load(tmp_path, "cuda"), prompt) - oracle_logprobs(model, prompt)).mean() < 0.01


@pytest.mark.slow
def test_every_variant_compiles_within_shared_memory():
    variables = os.environ | {"TRITON_INTERPRET": "0"}

    def compile_for(capability):
        return subprocess.run([sys.executable, compile_for_card.__file__, str(capability)], env=variables).returncode

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(compile_for, [75, 80, 90])) == [0, 0, 0]
