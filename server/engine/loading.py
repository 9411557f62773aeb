"""Load each served model into an engine, sharing out the memory."""

from dataclasses import replace

import torch

from ...model.architectures.build import build_program
from ...model.backends import create_backend
from ...model.backends.resources import (
    available_cores,
    bytes_of_weights,
    check_weights_fit,
    choose_backend,
    free_memory,
    has_gpu,
)
from ...model.batch import Backend
from ...model.checkpoint.config import read_config
from ...model.checkpoint.gguf.model import GgufModel
from ...model.checkpoint.locate import ModelFiles, Source
from ...model.checkpoint.opener import open_checkpoint
from ...model.checkpoint.reader import Checkpoint, RandomCheckpoint
from ...model.errors import StartupError
from ...model.options import BackendOptions
from ...model.program.program import Program
from ..ipc.messages import Load, Loaded
from .engine import Engine

DRAFT_CONTEXT = 8192


def load_engines(load: Load) -> list[tuple[Engine, Loaded]]:
    options = load.options
    torch.set_num_threads(options.threads or available_cores())
    sources = [*load.sources, load.draft] if load.draft else load.sources
    if any(source.downloads for source in sources):
        rehearse(sources, options)
    checkpoints = [open_checkpoint(source.complete()) for source in sources]
    programs = [build_program(checkpoint, options.max_context, options.quantize) for checkpoint in checkpoints]
    draft = load_draft(programs.pop(), programs, options) if load.draft else None

    engines = []
    for index, program in enumerate(programs):
        own_options = leaving_room_for(programs[index + 1 :], options)
        if options.max_context and len(programs) > 1:  # one setting for unlike models is a cap
            own_options = replace(own_options, max_context=min(options.max_context, program.max_positions))
        backend = create_backend(program, own_options)
        engine = Engine(backend, program.vocab_size, load.speculate, draft if index == 0 else None)
        engines.append((engine, describe(program, backend, own_options)))
    for checkpoint in checkpoints:
        checkpoint.close()
    return engines


def describe(program: Program, backend: Backend, options: BackendOptions) -> Loaded:
    return Loaded(
        backend=choose_backend(options.backend),
        vocab_size=program.vocab_size,
        capacity=backend.capacity,
        wanted_context=options.max_context or program.max_positions,
        task=program.task,
        output_width=program.output.width,
        start_token=program.start_token,
        num_layers=len(program.attentions),
        num_heads=min((op.spec.num_heads for op in program.attentions), default=0),
        quantize=options.quantize,
    )


def leaving_room_for(later: list[Program], options: BackendOptions) -> BackendOptions:
    return replace(options, num_later_models=len(later), later_bytes=weight_bytes(later, options))


def weight_bytes(programs: list[Program], options: BackendOptions) -> int:
    item_size = 4 if options.dtype == "float32" else 2
    return sum(bytes_of_weights(program, options, item_size) for program in programs)


def rehearse(sources: list[Source], options: BackendOptions) -> None:
    """Build each model from its config alone, to refuse what cannot be served before its weights are downloaded."""
    cpu = torch.device("cpu")
    checkpoints = [stand_in_for(source.folder) for source in sources]
    programs = [build_program(checkpoint, options.max_context, options.quantize) for checkpoint in checkpoints]
    device = torch.device("cuda") if options.backend != "cpu" and has_gpu() else cpu
    check_weights_fit(weight_bytes(programs, options), free_memory(device, options), programs[0], options)


def stand_in_for(folder: ModelFiles) -> Checkpoint:
    if isinstance(folder, GgufModel):  # it is here already, and building a model reads none of its matrices
        return open_checkpoint(folder)
    return RandomCheckpoint(read_config(folder), torch.device("cpu"), folder)


def load_draft(program: Program, later: list[Program], options: BackendOptions) -> Backend:
    """It is loaded first, with a small cache, so that the served models can take the rest of the memory."""
    served = later[0]
    if program.encoder or served.encoder:
        raise StartupError("--draft-model works only between decoder-only models")
    if program.vocab_size != served.vocab_size:
        raise StartupError(f"the draft model has {program.vocab_size} tokens, but the served one {served.vocab_size}")
    context = min(options.max_context or served.max_positions, DRAFT_CONTEXT)
    small = replace(options, max_context=None, cache_tokens=None, context_cap=context, cache_cap=4 * context)
    return create_backend(program, leaving_room_for(later, small))
