"""Compile the kernels of some models, for a card that need not be here, and look for faults in the code.

Usage: compile_for_card.py CAPABILITY|here [CASE...]
A case that is named has every variant compiled. With no names all cases run, and variants that differ only in their
matrices' sizes count as one. It is a script because Triton decides at import whether it interprets or compiles.
"""

import json
import re
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from redpoll.model.architectures.build import build_program
from redpoll.model.backends.cuda.backend import choose_capacity, choose_dtype
from redpoll.model.backends.cuda.graphs import bucket_sizes
from redpoll.model.backends.cuda.launch import Card
from redpoll.model.backends.cuda.lowering.step import Lowering
from redpoll.model.backends.cuda.memory import Memory
from redpoll.model.backends.cuda.tiles import Tiling
from redpoll.model.checkpoint.gguf.blocks import BLOCK_TYPES
from redpoll.model.checkpoint.reader import RandomCheckpoint
from redpoll.model.options import BackendOptions
from redpoll.model.program.quantized import QuantizedPart
from redpoll.server.cli.bench.engine import shapes

sys.path.append(str(Path(__file__).parents[1]))
from support.kernel_faults import faults_of, packings_of

CARDS = {
    75: Card(75, 64 << 10, 40),  # T4
    80: Card(80, 163 << 10, 108),  # A100
    89: Card(89, 99 << 10, 58),  # L4
    90: Card(90, 227 << 10, 132),  # H100
    120: Card(120, 99 << 10, 170),  # RTX 5090
}
SMOL = shapes()["smollm2-135m"]
QWEN3 = SMOL | {"model_type": "qwen3", "head_dim": 128, "num_attention_heads": 16, "num_key_value_heads": 8}
QWEN3_30B = QWEN3 | {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
GPT_OSS = SMOL | {"model_type": "gpt_oss", "num_attention_heads": 64, "num_key_value_heads": 8, "stored_as": "MXFP4"}
GPT_OSS |= {"hidden_size": 2880, "intermediate_size": 2880, "num_local_experts": 32}
QWEN35 = QWEN3 | {"model_type": "qwen3_5_text", "head_dim": 256, "num_key_value_heads": 4, "full_attention_interval": 2}
LFM2_MOE = QWEN3 | {"model_type": "lfm2_moe", "head_dim": 64, "full_attn_idxs": [1], "num_dense_layers": 1}
GEMMA4 = {"model_type": "gemma4_text", "num_hidden_layers": 4, "num_kv_shared_layers": 2, "num_key_value_heads": 1}
GEMMA4 |= {"layer_types": 2 * ["sliding_attention", "full_attention"]}
T5 = {
    "model_type": "t5",
    "d_model": 512,
    "d_ff": 1024,
    "d_kv": 64,
    "num_heads": 6,
    "num_layers": 2,
    "vocab_size": 32128,
}
EVERY_BUCKET = bucket_sizes(2048)
SOME_BUCKETS = [1, 64, 2048]
END_BUCKETS = [1, 2048]

# A config, the back end's options, and the buckets. The safe tiles are compiled too, for those that have every bucket.
CASES = {name: (config, {}, EVERY_BUCKET) for name, config in shapes().items()} | {
    "int8": (shapes()["llama-3.2-1b"], {"quantize": "int8"}, EVERY_BUCKET),
    "Q4_K": (shapes()["llama-3.2-1b"] | {"stored_as": "Q4_K"}, {}, SOME_BUCKETS),
    **{kind: (QWEN3 | {"stored_as": kind}, {}, END_BUCKETS) for kind in ("Q2_K", "Q5_0", "IQ4_NL")},
    "gptq": (
        SMOL | {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": True}},
        {},
        [1],
    ),
    "int4": (shapes()["llama-3.2-1b"], {"quantize": "int4"}, END_BUCKETS),
    "qwen3, float32": (QWEN3, {"dtype": "float32"}, END_BUCKETS),
    "qwen3-30b": (QWEN3_30B, {}, SOME_BUCKETS),
    "mixtral, int8": (SMOL | {"model_type": "mixtral"}, {"quantize": "int8"}, END_BUCKETS),
    "bert": (SMOL | {"model_type": "bert", "max_position_embeddings": 2048}, {}, END_BUCKETS),
    "t5": (T5, {}, END_BUCKETS),
    "gemma2": ({"model_type": "gemma2"}, {}, END_BUCKETS),  # heads of 256, and float32 on a T4
    "gemma3, float32": ({"model_type": "gemma3_text"}, {"dtype": "float32"}, [1]),
    "olmo2": (SMOL | {"model_type": "olmo2"}, {}, END_BUCKETS),
    "ministral3": (SMOL | {"model_type": "ministral3", "rope_parameters": None}, {}, [1]),
    "gpt_oss": (GPT_OSS, {}, END_BUCKETS),
    "gpt_neox": (SMOL | {"model_type": "gpt_neox"}, {}, [1]),
    "qwen2_moe": (SMOL | {"model_type": "qwen2_moe"}, {}, [1]),
    "qwen3_5": (QWEN35, {}, END_BUCKETS),
    "lfm2_moe": (LFM2_MOE, {}, [1]),
    "gemma4": (GEMMA4, {}, END_BUCKETS),  # heads of 512
}
SIZES = re.compile(r"WIDTH|DEPTH|VOCAB|KV_HEADS|MAX_ROWS|.*_STRIDE|num_rows|window")
MASKED_SIZES = [("WIDTH", "COLUMNS"), ("DEPTH", "STEP")]


def pretend_to_have(card):
    target = GPUTarget("cuda", card.capability, 32)
    answers = {"device": lambda: 0, "stream": lambda _: 0, "target": lambda: target}
    triton.runtime.driver.set_active(SimpleNamespace(**{f"get_current_{key}": answers[key] for key in answers}))


def compiled(launch):
    return launch.kernel.warmup(grid=launch.grid, **launch.arguments)


class StandIn(RandomCheckpoint):
    """Its matrices are said to be of the GGUF type that `stored_as` names, if any. MXFP4 is only for experts."""

    def matrix(self, name, width, depth, transposed=False):
        weight = super().matrix(name, width, depth, transposed)
        kind = self.config.get("stored_as")
        if kind and (kind != "MXFP4" or ".experts." in name):
            form = BLOCK_TYPES[kind].format
            return replace(weight, dtype=form.scale_dtype, parts=(QuantizedPart(form, width, None),))
        return weight


def memory_for(card, config, options):
    num_layers = len(config.get("layer_types") or range(2))
    checkpoint = StandIn(config | {"num_hidden_layers": num_layers, "n_layer": num_layers}, torch.device("cpu"))
    program = build_program(checkpoint, quantize=options.quantize)
    dtype = choose_dtype(program, options, card)
    capacity = choose_capacity(program, options, dtype, 80 << 30)
    return Memory(program, capacity, dtype, options, torch.device("meta"))


def form_of(launch):
    """All that is compiled into a variant, but for the sizes. Those count only by whether they need masks."""
    arguments = launch.arguments
    has_masks = [arguments[size] % arguments[tile] > 0 for size, tile in MASKED_SIZES if tile in arguments]
    constants = {
        name: value.dtype if isinstance(value, torch.Tensor) else value
        for name, value in arguments.items()
        if not isinstance(value, float) and not SIZES.fullmatch(name)
    }
    return str([launch.kernel.__name__, has_masks, constants])


def examine(card, config, options, buckets, kernel_for=compiled):
    """The variants, each with the first place that launches it, and the ops that are not packed alike in all."""
    memory = memory_for(card, config, BackendOptions(**options))
    program = memory.program
    usual = Lowering(memory, Tiling(card, memory.dtype))
    steps = [(usual, bucket) for bucket in buckets]
    if buckets == EVERY_BUCKET:
        steps.append((Lowering(memory, Tiling(card, memory.dtype, is_safe=True)), buckets[-1]))

    places = {}
    packings = defaultdict(set)
    for lowering, bucket in steps:
        for index, op in enumerate(program.ops):
            for launch in lowering.launches_of(op, bucket):
                kernel = kernel_for(launch)
                places.setdefault(kernel, f"op {index}, {kernel.name} for {bucket} rows")
                if kernel_packings := packings_of(kernel):
                    packings[index].add(kernel_packings)
        if program.decoder:
            places.setdefault(kernel_for(lowering.launches(bucket)[-1]), "the sampler")
    return places, {index: each for index, each in packings.items() if len(each) > 1}


def main(capability, *names):
    if capability == "here":
        card = Card.of(torch.device("cuda", 0))
    else:
        card = CARDS[int(capability)]
        pretend_to_have(card)
    by_form = {}

    def first_of_its_form(launch):
        form = form_of(launch)
        if form not in by_form:
            by_form[form] = compiled(launch)
        return by_form[form]

    num_faults = 0
    for name in names or CASES:
        places, unlike = examine(card, *CASES[name], kernel_for=compiled if names else first_of_its_form)
        faults = [f"{place}: {fault}" for kernel, place in places.items() for fault in faults_of(kernel, card)]
        faults += [f"op {index} is packed differently in some buckets: {each}" for index, each in unlike.items()]
        kernels = sorted({kernel.name for kernel in places})
        report = {"sm": card.capability, "case": name, "variants": len(places), "kernels": kernels, "faults": faults}
        print(json.dumps(report), flush=True)
        num_faults += len(faults)
    return num_faults > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
