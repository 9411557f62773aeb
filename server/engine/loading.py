"""Load each served model into an engine, sharing out the memory."""

from dataclasses import replace

import torch

from ...model.architectures import build_program
from ...model.backends import choose_backend, create_backend
from ...model.backends.resources import available_cores, bytes_of_weights, check_weights_fit, free_memory, has_gpu
from ...model.batch import Backend
from ...model.checkpoint.config import read_config
from ...model.checkpoint.locate import Source
from ...model.checkpoint.reader import Checkpoint, RandomCheckpoint
from ...model.errors import StartupError
from ...model.options import BackendOptions
from ...model.program.builder import Program
from ..ipc.messages import Load, Loaded
from .engine import Engine

DRAFT_CONTEXT = 8192


def load_engines(load: Load) -> list[tuple[Engine, Loaded]]:
    torch.set_num_threads(load.options.threads or available_cores())
    sources = [*load.sources, load.draft] if load.draft else load.sources
    if any(source.downloads for source in sources):
        rehearse(sources, load.options)
    checkpoints = [Checkpoint(source.complete()) for source in sources]
    programs, engines = list(map(build_program, checkpoints)), []
    draft_program = programs.pop() if load.draft else None
    for index, program in enumerate(programs):
        options, later = load.options, programs[index + 1 :]
        draft = load_draft(draft_program, programs, options) if draft_program and index == 0 else None
        if options.max_context and len(programs) > 1:  # one setting for unlike models is a cap
            options = replace(options, max_context=min(options.max_context, program.max_positions))
        backend = create_backend(
            program, replace(options, num_later_models=len(later), later_bytes=weight_bytes(later, options))
        )
        loaded = Loaded(
            backend=choose_backend(options.backend),
            vocab_size=program.vocab_size,
            capacity=backend.capacity,
            wanted_context=options.max_context or program.max_positions,
            task=program.task,
            output_width=program.logits.width,
            start_token=program.start_token,
            num_layers=program.num_layers,
            num_heads=program.num_heads,
            quantize=options.quantize,
        )
        engines.append((Engine(backend, program.vocab_size, load.speculate, draft), loaded))
    for checkpoint in checkpoints:
        checkpoint.close()
    return engines


def weight_bytes(programs: list[Program], options: BackendOptions) -> int:
    return sum(bytes_of_weights(each, options, 4 if options.dtype == "float32" else 2) for each in programs)


def rehearse(sources: list[Source], options: BackendOptions) -> None:
    """Build each model from its config alone, to refuse what cannot be served before its weights are downloaded."""
    cpu = torch.device("cpu")
    programs = [build_program(RandomCheckpoint(read_config(each.folder), cpu, each.folder)) for each in sources]
    device = torch.device("cuda") if options.backend != "cpu" and has_gpu() else cpu
    check_weights_fit(weight_bytes(programs, options), free_memory(device, options), options)


def load_draft(program: Program, later: list[Program], options: BackendOptions) -> Backend:
    """It is loaded first, with a small cache, so that the served models can take the rest of the memory."""
    served = later[0]
    if program.num_encoder_ops or served.num_encoder_ops:
        raise StartupError("--draft-model works only between decoder-only models")
    if program.vocab_size != served.vocab_size:
        raise StartupError(f"the draft model has {program.vocab_size} tokens, but the served one {served.vocab_size}")
    context = min(options.max_context or served.max_positions, DRAFT_CONTEXT)
    small = replace(options, max_context=None, cache_tokens=None, context_cap=context, cache_cap=4 * context)
    return create_backend(
        program, replace(small, num_later_models=len(later), later_bytes=weight_bytes(later, options))
    )
