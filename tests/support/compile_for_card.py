"""Compile every kernel variant that the benchmark shapes need, for a card that need not be here.

Usage: compile_for_card.py CAPABILITY|here [SHAPE...]
It is a script because Triton decides at import whether it interprets or compiles.
"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from redpoll.model.architectures.build import build_program
from redpoll.model.backends.cuda.backend import choose_capacity, choose_dtype
from redpoll.model.backends.cuda.graphs import bucket_sizes
from redpoll.model.backends.cuda.launch import Card
from redpoll.model.backends.cuda.lowering import Lowering
from redpoll.model.backends.cuda.memory import Memory
from redpoll.model.checkpoint.reader import RandomCheckpoint
from redpoll.model.options import BackendOptions
from redpoll.server.cli.bench.engine import shapes

CARDS = {
    75: Card(75, 64 << 10, 40),
    80: Card(80, 163 << 10, 108),
    89: Card(89, 99 << 10, 58),
    90: Card(90, 227 << 10, 132),
}
QWEN3 = {"model_type": "qwen3", "head_dim": 128, "num_attention_heads": 16, "num_key_value_heads": 8}


def compile_all(card, config, options):
    """The most shared memory that a variant needs, and how many variants there are."""
    meta = torch.device("meta")
    program = build_program(RandomCheckpoint(config | {"num_hidden_layers": 2, "n_layer": 2}, torch.device("cpu")))
    dtype = choose_dtype(program, options, card)
    capacity = choose_capacity(program, options, dtype, 80 << 30)
    lowering = Lowering(Memory(program, capacity, dtype, options.quantize == "int8", meta), card)
    cases = [(rows, False) for rows in bucket_sizes(capacity.max_rows)] + [(capacity.max_rows, True)]
    stages = [encodes for encodes in (False, True) if program.stage(encodes)]
    launches = [launch for case in cases for encodes in stages for launch in lowering.launches(*case, encodes)]
    kernels = {launch.kernel.warmup(grid=launch.grid, **launch.arguments) for launch in launches}
    return max(kernel.metadata.shared for kernel in kernels), len(kernels)


if __name__ == "__main__":
    if sys.argv[1] == "here":
        card = Card.of(torch.device("cuda", 0))
    else:
        card = CARDS[int(sys.argv[1])]
        target = GPUTarget("cuda", card.capability, 32)
        answers = {"device": lambda: 0, "stream": lambda _: 0, "target": lambda: target}
        triton.runtime.driver.set_active(SimpleNamespace(**{f"get_current_{key}": answers[key] for key in answers}))
    cases = {name: (config, BackendOptions()) for name, config in shapes().items()}
    cases["qwen3, float32"] = shapes()["smollm2-135m"] | QWEN3, BackendOptions(dtype="float32", step_tokens=64)
    cases["int8"] = shapes()["llama-3.2-1b"], BackendOptions(quantize="int8", step_tokens=1024)
    small = BackendOptions(max_context=32, step_tokens=32)
    cases["mixtral"] = shapes()["smollm2-135m"] | {"model_type": "mixtral"}, small
    cases["bert"] = shapes()["smollm2-135m"] | {"model_type": "bert"}, small
    cases["gemma2"] = {"model_type": "gemma2"}, small  # heads of 256, and float32 on a T4
    cases["gemma3, float32"] = (
        {"model_type": "gemma3_text"},
        BackendOptions(dtype="float32", max_context=32, step_tokens=2),
    )
    for family in ("olmo2", "gpt_neox", "qwen2_moe"):
        cases[family] = shapes()["smollm2-135m"] | {"model_type": family}, BackendOptions(max_context=32, step_tokens=2)
    t5 = {"d_model": 512, "d_ff": 1024, "d_kv": 64, "num_heads": 6, "num_layers": 2, "vocab_size": 32128}
    cases["t5"] = t5 | {"model_type": "t5"}, small
    for name in sys.argv[2:] or cases:
        shared, count = compile_all(card, *cases[name])
        print(f"sm_{card.capability} {name}: {count} variants, up to {shared} bytes of shared memory", flush=True)
        assert shared <= card.shared_bytes
