"""The CUDA back end: on a card if there is one, else in Triton's interpreter."""

import numpy as np
import pytest
import torch

from redpoll.model.architectures.build import build_program
from redpoll.model.backends.cuda.backend import choose_capacity, choose_dtype
from redpoll.model.backends.cuda.launch import INTERPRETER, Card
from redpoll.model.backends.cuda.lowering.step import Lowering
from redpoll.model.backends.cuda.memory import Memory
from redpoll.model.backends.cuda.tiles import Tiling
from redpoll.model.batch import lone_batch
from redpoll.model.checkpoint.reader import Checkpoint
from redpoll.model.options import BackendOptions
from redpoll.model.program.ops import Experts
from redpoll.server.engine.protocol import Request, Sampling
from support import compile_for_card
from support.engines import load, prompt_logprobs, run, spoil_cache, tokens_of
from support.models import oracle, oracle_logprobs, random_tokens, tiny


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2-unusual", "qwen3", "mistral", "gemma2"])
@pytest.mark.parametrize("lengths", [(2, 5, 1), (67, 3)], ids=["few rows", "many rows"])
def test_each_kernel_matches_the_reference(name, lengths):
    engine, reference = (load(tiny(name), each, dtype="float32", cache_tokens=256) for each in ("cuda", "reference"))
    for index, length in enumerate(lengths):
        engine.add(Request(index, random_tokens(length, index), 1))
    batch, memory, lowering = engine.scheduler.schedule({}).batch(), engine.backend.memory, engine.backend.lowering
    spoil_cache(memory)
    bucket = 16 if len(batch.tokens) <= 16 else 128

    def compare():
        outputs = reference.backend.forward(reference.backend.program.ops, batch)
        for op, expected in zip(memory.program.ops, outputs, strict=True):
            for launch in lowering.launches_of(op, bucket):
                launch()
            if op.out not in lowering.products.gathered:
                found = memory.rows_of(op.out)[: len(expected)]
                torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)

    next(engine.backend.pinned_steps).run(batch, bucket, lowering.attention.planner, compare)


def test_steps_overlap_and_tokens_stay_on_the_card():
    requests = [Request(index, random_tokens(3 + 6 * index, index), 6 - index, Sampling(index)) for index in range(3)]
    engine, batches = load(tiny("mistral"), "cuda", False, dtype="float32"), []
    launch = engine.backend.launch
    engine.backend.launch = lambda batch: batches.append(batch) or launch(batch)
    expected = run(load(tiny("mistral"), "reference"), requests)
    assert list(map(tokens_of, run(engine, requests))) == list(map(tokens_of, expected))
    assert batches[1].tokens.tolist() == [-1, -2, -3]
    assert len(engine.backend.lowering.launches(1)) == 6 * 2 + 3  # and the embedding, the head and the sampler


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama3", "gemma2", "olmo3"])
def test_chunks_and_buckets_change_no_bit(ordered_products, name):
    request = Request(0, random_tokens(135), 2, Sampling(top_logprobs=3))
    whole, chunked = (load(tiny(name), "cuda", step_tokens=rows) for rows in (256, 44))
    first, second = ([update[:3] for update in run(engine, [request])[0]] for engine in (whole, chunked))
    assert first == second


@pytest.mark.slow
@pytest.mark.parametrize(("name", "quantize"), [("gpt2", "none"), ("mixtral", "none"), ("qwen3", "int8")])
def test_the_safe_tiles_give_the_same_bits_and_those_of_a_t4_nearly(ordered_products, name, quantize):
    backend = load(tiny(name), "cuda", quantize=quantize, step_tokens=64).backend

    def top_logprobs(card, is_safe):
        backend.lowering = Lowering(backend.memory, Tiling(card, backend.memory.dtype, is_safe))
        backend.capture_graphs()
        batch = lone_batch(random_tokens(40), 0, 40, first_sampled=38, block_size=16)
        batch.sampling["num_top"] = 5
        return backend.launch(batch)().top_logprobs[:, :5].copy()

    usual = top_logprobs(backend.card, is_safe=False)
    assert np.array_equal(top_logprobs(backend.card, is_safe=True), usual)
    if backend.card == INTERPRETER:  # fewer keys at a time round differently
        np.testing.assert_allclose(top_logprobs(Card(75, 64 << 10, 1), is_safe=False), usual, atol=0.02)


def test_one_token_launches_programs_only_for_its_own_experts():
    card = compile_for_card.CARDS[90]
    memory = compile_for_card.memory_for(card, compile_for_card.QWEN3_30B, BackendOptions())
    experts = next(op for op in memory.program.ops if isinstance(op, Experts))
    _, up, down, _ = Lowering(memory, Tiling(card, memory.dtype)).launches_of(experts, bucket=1)
    assert up.grid[0] == down.grid[0] == experts.top_k


@pytest.mark.parametrize("name", ["gemma2", "gemma3", "t5"])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_a_model_that_overflows_float16_never_gets_it(name, stored):
    program, options = build_program(Checkpoint(tiny(name, stored))), BackendOptions(max_context=64)
    for card in compile_for_card.CARDS.values():
        dtype = choose_dtype(program, options, card)
        memory = Memory(
            program, choose_capacity(program, options, dtype, 1 << 30), dtype, options, torch.device("meta")
        )
        assert torch.float16 not in {dtype, memory.cache_dtype, *(each.dtype for each in memory.buffers.values())}
        assert (dtype == torch.bfloat16) == (stored == torch.bfloat16 and card.capability >= 80)


def test_gemma_is_right_with_activations_past_float16(tmp_path):
    model, prompt = oracle(tiny("gemma3")), random_tokens(12)
    for layer in model.model.layers:
        layer.mlp.up_proj.weight.data *= 1e5
        layer.self_attn.v_proj.weight.data *= 1e5
    model.save_pretrained(tmp_path)
    assert np.abs(prompt_logprobs(load(tmp_path, "cuda"), prompt) - oracle_logprobs(model, prompt)).mean() < 0.01
