"""Time the engine alone, on random weights. It needs no network, and on a GPU only torch, triton and numpy."""

import argparse
import gc
import json
import time
from importlib.resources import files
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from ....model.architectures import build_program
from ....model.backends import choose_backend, create_backend
from ....model.checkpoint.reader import RandomCheckpoint
from ....model.errors import StartupError
from ....model.options import BackendOptions
from ....model.program.builder import Linear, Program
from ...engine.engine import Engine
from ...engine.protocol import Request, Sampling
from .baseline import time_transformers


def shapes() -> dict[str, dict[str, Any]]:
    entries = [entry for entry in files("redpoll.configs.shapes").iterdir() if entry.name.endswith(".json")]
    configs = {entry.name.removesuffix(".json"): json.loads(entry.read_text()) for entry in entries}
    return dict(sorted(configs.items(), key=lambda item: item[1].get("hidden_size", 0)))


def measure_bandwidth(device: torch.device) -> float:
    """Bytes read a second, from an array far larger than any cache."""
    data, times = torch.ones(1 << 28 if device.type == "cpu" else 1 << 30, device=device), []
    for _ in range(5):
        start = time.perf_counter()
        data.sum().item()
        times.append(time.perf_counter() - start)
    return data.nbytes / min(times)


def ceiling(program: Program, batch: int, mean_context: float, bandwidth: float) -> float:
    """Tokens a second if a step only had to read the weights and each sequence's cache."""
    weights = sum(op.weight.width * op.weight.depth for op in program.ops if isinstance(op, Linear))
    cache = 2 * program.num_layers * program.num_kv_heads * program.head_size * mean_context
    return batch * bandwidth / (2 * (weights + batch * cache))


def time_engine(engine: Engine, prompts: np.ndarray, num_out: int) -> tuple[float, float]:
    """Output tokens a second, prompts included, and the median seconds to a first token."""
    firsts, start = [], time.perf_counter()
    for index, prompt in enumerate(prompts.tolist()):
        engine.add(Request(index, prompt, num_out, Sampling(temperature=0)))
    count = 0
    while engine.busy:
        updates = engine.step()
        if any(update.finish == "error" for update in updates):
            raise RuntimeError("the model's logits were not finite")
        count += len(updates)
        firsts += [time.perf_counter() - start for update in updates if update.prompt]
    return count / (time.perf_counter() - start), float(np.median(firsts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=shapes(), default=list(shapes()))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32, 256])
    parser.add_argument("--tokens", nargs=2, type=int, default=[128, 256], metavar=("IN", "OUT"))
    parser.add_argument("--backend", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--baseline-seconds", type=float, default=600, help="start no transformers run after this long")
    flags = parser.parse_args()
    backend, (num_in, num_out), generator = choose_backend(flags.backend), flags.tokens, np.random.default_rng(0)
    device = torch.device("cuda" if backend == "cuda" else "cpu")
    bandwidth = measure_bandwidth(device)
    print(f"{torch.cuda.get_device_name() if backend == 'cuda' else 'CPU'}: reads {bandwidth / 1e9:.0f} GB/s")
    print(f"{'shape':14}{'batch':>6}{'tok/s':>10}{'ceiling':>10}{'first token':>14}")
    rates = {}
    for name in flags.shapes:
        program = build_program(RandomCheckpoint(shapes()[name], device))
        try:
            # Random weights loop at once, which would flatter speculation.
            options = BackendOptions(backend, max_context=num_in + num_out)
            engine = Engine(create_backend(program, options), program.vocab_size, speculate=False)
        except StartupError as error:
            print(f"{name:14}{error}")
            continue
        time_engine(engine, generator.integers(program.vocab_size, size=(1, num_in)), 4)
        for batch in flags.batches:
            rate, first = time_engine(engine, generator.integers(program.vocab_size, size=(batch, num_in)), num_out)
            limit = ceiling(program, batch, num_in + num_out / 2, bandwidth)
            print(f"{name:14}{batch:6}{rate:10.0f}{limit:10.0f}{1e3 * first:11.1f} ms", flush=True)
            rates[name, batch] = rate
        del engine
        gc.collect()

    # Last, because compiling it takes far longer than all the above.
    deadline = time.monotonic() + flags.baseline_seconds
    for name, batch in sorted(rates, key=lambda case: case[1]):
        if find_spec("transformers") and time.monotonic() < deadline:
            rate = time_transformers(shapes()[name], device, batch, num_in, num_out)
            print(
                f"{name:14}{batch:6}{rate:10.0f} in transformers; we are {rates[name, batch] / rate:.1f}x", flush=True
            )


if __name__ == "__main__":
    main()
