"""Time the engine alone, on random weights. It needs no network, and on a GPU only torch, triton and numpy."""

import argparse
import gc
import json
import time
from collections.abc import Iterator
from importlib.resources import files
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch

from ....model.architectures.build import build_program
from ....model.backends import create_backend
from ....model.backends.driver import require_cuda
from ....model.backends.resources import choose_backend
from ....model.checkpoint.reader import RandomCheckpoint
from ....model.errors import StartupError
from ....model.options import BackendOptions
from ....model.program.program import Program
from ...engine.engine import Engine
from ...engine.protocol import Request, Sampling
from .baseline import time_transformers
from .ceilings import Ceilings

LONG_PROMPT = 32_768
WARM_UP_TOKENS = 4
HEADINGS = "shape          batch  prompt     tok/s   first token  prompt tok/s  of ceiling  decoding tok/s  of ceiling"


class Case(NamedTuple):
    shape_name: str
    batch_size: int
    prompt_tokens: int
    output_tokens: int

    @property
    def row_heading(self) -> str:
        return f"{self.shape_name:14}{self.batch_size:6}{self.prompt_tokens:8}"


class Timing(NamedTuple):
    tokens_per_second: float  # of output, counting the time that the prompts take
    first_token_seconds: float  # the median
    prompt_rate: float  # tokens a second, until every sequence has its first token
    decoding_rate: float  # from then on


def main(arguments: list[str] | None = None) -> None:
    flags = parse_flags(arguments)
    backend = choose_backend(flags.backend)
    if backend == "cuda":
        require_cuda()
    device = torch.device("cuda" if backend == "cuda" else "cpu")
    device_name = torch.cuda.get_device_name() if backend == "cuda" else "CPU"
    ceilings = Ceilings.measure(device)
    print(f"{device_name}: {ceilings.bandwidth / 1e9:.0f} GB/s, {ceilings.arithmetic / 1e12:.3g} TFLOPS")
    print(HEADINGS)

    prompt_tokens, output_tokens = flags.tokens
    long_prompt = LONG_PROMPT if flags.long_prompt is None and backend == "cuda" else flags.long_prompt
    rates: dict[Case, float] = {}
    for name in flags.shapes:
        program = build_program(RandomCheckpoint(shapes()[name], device))
        cases = [Case(name, batch_size, prompt_tokens, output_tokens) for batch_size in flags.batches]
        if long_prompt and long_prompt + output_tokens <= program.max_positions:
            cases.append(Case(name, 1, long_prompt, output_tokens))
        options = BackendOptions(backend, max_context=max(case.prompt_tokens for case in cases) + output_tokens)
        try:
            for case, timing in time_cases(program, options, cases):
                print_row(case, timing, program, ceilings)
                if case.prompt_tokens == prompt_tokens:
                    rates[case] = timing.tokens_per_second
        except StartupError as error:
            print(f"{name:14}{error}")
        gc.collect()  # the next shape needs this engine's memory

    # Last, because compiling it takes far longer than all the above.
    if find_spec("transformers"):
        compare_with_transformers(rates, device, flags.baseline_seconds)


def parse_flags(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="redpoll bench engine", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=shapes(), default=list(shapes()), help="default: all")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32, 256], help="default: 1 32 256")
    parser.add_argument(
        "--tokens", nargs=2, type=int, default=[128, 256], metavar=("IN", "OUT"), help="default: 128 256"
    )
    parser.add_argument(
        "--long-prompt",
        type=int,
        metavar="TOKENS",
        help=f"also time one such prompt, in the shapes that allow it (default: {LONG_PROMPT} on a GPU, else none)",
    )
    parser.add_argument("--backend", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--baseline-seconds", type=float, default=600, help="start no transformers run after this long")
    return parser.parse_args(arguments)


def shapes() -> dict[str, dict[str, Any]]:
    """The configs of some well-known models, by name, the narrowest first."""
    configs = {}
    for entry in files("redpoll.configs.shapes").iterdir():
        if entry.name.endswith(".json"):
            configs[entry.name.removesuffix(".json")] = json.loads(entry.read_text())
    names = sorted(configs, key=lambda name: configs[name].get("hidden_size", 0))
    return {name: configs[name] for name in names}


def time_cases(program: Program, options: BackendOptions, cases: list[Case]) -> Iterator[tuple[Case, Timing]]:
    # Random weights loop at once, which would flatter speculation.
    engine = Engine(create_backend(program, options), program.vocab_size, speculate=False)
    generator = np.random.default_rng(0)

    def run(case: Case) -> Timing:
        prompts = generator.integers(program.vocab_size, size=(case.batch_size, case.prompt_tokens))
        return time_engine(engine, prompts, case.output_tokens)

    run(cases[0]._replace(batch_size=1, output_tokens=WARM_UP_TOKENS))
    for case in cases:
        yield case, run(case)


def time_engine(engine: Engine, prompts: np.ndarray, output_tokens: int) -> Timing:
    start = time.perf_counter()
    for index, prompt in enumerate(prompts.tolist()):
        engine.add(Request(index, prompt, output_tokens, Sampling(temperature=0)))
    num_tokens = 0
    num_decoded = 0
    first_token_seconds: list[float] = []
    while engine.busy:
        updates = engine.step()
        if any(update.finish == "error" for update in updates):
            raise RuntimeError("the model's logits were not finite")
        num_tokens += len(updates)
        if len(first_token_seconds) == len(prompts):
            num_decoded += len(updates)
        # Only a sequence's first update reports on its prompt.
        first_token_seconds += [time.perf_counter() - start for update in updates if update.prompt]
    seconds = time.perf_counter() - start
    prompt_seconds = first_token_seconds[-1]
    return Timing(
        tokens_per_second=num_tokens / seconds,
        first_token_seconds=float(np.median(first_token_seconds)),
        prompt_rate=prompts.size / prompt_seconds,
        decoding_rate=num_decoded / (seconds - prompt_seconds),
    )


def print_row(case: Case, timing: Timing, program: Program, ceilings: Ceilings) -> None:
    mean_context = case.prompt_tokens + case.output_tokens / 2
    prompt_share = timing.prompt_rate / ceilings.prompt_rate(program, case.batch_size, case.prompt_tokens)
    decoding_share = timing.decoding_rate / ceilings.decoding_rate(program, case.batch_size, mean_context)
    print(
        f"{case.row_heading}{timing.tokens_per_second:10.0f}{1000 * timing.first_token_seconds:11.1f} ms"
        f"{timing.prompt_rate:14.0f}{prompt_share:12.0%}{timing.decoding_rate:16.0f}{decoding_share:12.0%}",
        flush=True,
    )


def compare_with_transformers(our_rates: dict[Case, float], device: torch.device, seconds_allowed: float) -> None:
    """The small batches go first, so that every shape has a figure before the time runs out."""
    deadline = time.monotonic() + seconds_allowed
    for case in sorted(our_rates, key=lambda case: case.batch_size):
        if time.monotonic() >= deadline:
            return
        rate = time_transformers(
            shapes()[case.shape_name],
            device,
            batch_size=case.batch_size,
            prompt_tokens=case.prompt_tokens,
            output_tokens=case.output_tokens,
        )
        print(f"{case.row_heading}{rate:10.0f} in transformers; we are {our_rates[case] / rate:.1f}x", flush=True)


if __name__ == "__main__":  # for a GPU host that lacks the packages that the `redpoll` command needs
    main()
