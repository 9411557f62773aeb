"""Drive an engine in this process."""

import numpy as np
import pytest
import torch

from redpoll.model.architectures.build import build_program
from redpoll.model.backends import create_backend
from redpoll.model.checkpoint.locate import find_model
from redpoll.model.checkpoint.opener import open_checkpoint
from redpoll.model.options import BackendOptions
from redpoll.server.engine.engine import Engine
from redpoll.server.engine.protocol import Request, Sampling

TUNED = ["cpu", "cuda"]
BACKENDS = ["reference", *TUNED]
# For a test that takes seconds a case in Triton's interpreter.
TUNED_SLOW_CUDA = ["cpu", pytest.param("cuda", marks=pytest.mark.slow)]
BACKENDS_SLOW_CUDA = ["reference", *TUNED_SLOW_CUDA]


def load(model, backend="cpu", speculate=True, draft=None, **options):
    if backend == "cuda":  # a card would otherwise be filled, and a graph captured for every bucket
        options = {"gpu_memory_fraction": 0.2, "step_tokens": 128} | options
    chosen = BackendOptions(backend, **options)
    program = build_program(open_checkpoint(find_model(str(model))), chosen.max_context, chosen.quantize)
    return Engine(create_backend(program, chosen), program.vocab_size, speculate, draft)


def spoil_cache(backend):
    """Fill it with NaN, so that a read of what no step wrote shows. In integers, -1 is one where a scale is read."""
    for part in (backend.cache.blocks, backend.cache.window_blocks, backend.cache.states):
        part.fill_(torch.nan if part.is_floating_point() else -1)


def always_drafting(engine, with_model=True):
    """Make rows look nearly free, so that whether there are drafts does not depend on the clock."""
    cost, model = engine.cost, engine.speculator.drafter if with_model else None
    engine.speculator.drafter = model
    if model:
        model.cost.observe = lambda rows, seconds: None
    cost.floor, cost.per_row, cost.observe = 1.0, 0.02, lambda rows, seconds: None
    return engine


def run(engine, requests):
    """Each request's updates, in the order of the requests."""
    updates = {request.id: [] for request in requests}
    for request in requests:
        engine.add(request)
    while engine.busy:
        for update in engine.step():
            updates.setdefault(update.id, []).append(update)
    assert_nothing_is_held(engine)
    return [updates[request.id] for request in requests]


def assert_nothing_is_held(engine):
    drafter = engine.speculator and engine.speculator.drafter
    for pool in [engine.scheduler.pool, *([drafter.pool] if drafter else [])]:
        assert pool.num_held == 0
        assert not pool.windows or pool.windows.num_held == 0
        assert not pool.states or pool.states.num_held == pool.states.num_guesses == 0


def tokens_of(updates):
    return [update.token for update in updates]


def prompt_logprobs(engine, tokens):
    [[update]] = run(engine, [Request(0, tokens, 0, Sampling(top_logprobs=0), score_prompt=True)])
    return np.array([score.logprob for score in update.prompt.scores])
