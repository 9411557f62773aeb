"""Load each served model into an engine, sharing out the memory."""

from dataclasses import replace
from pathlib import Path

from redpoll.model.architectures import build_program
from redpoll.model.backends import choose_backend, create_backend
from redpoll.model.backends.resources import bytes_of_weights
from redpoll.model.batch import Backend
from redpoll.model.checkpoint import Checkpoint
from redpoll.model.errors import StartupError
from redpoll.model.options import BackendOptions
from redpoll.model.program import Program
from redpoll.server.channel import Load, Loaded
from redpoll.server.engine.engine import Engine


def load_engines(load: Load) -> list[tuple[Engine, Loaded]]:
    programs, engines = [build_program(Checkpoint(folder)) for folder in load.folders], []
    for index, program in enumerate(programs):
        options, later = load.options, programs[index + 1 :]
        draft = load_draft(load.draft_folder, program, options) if load.draft_folder and index == 0 else None
        if options.max_context and len(programs) > 1:  # one setting for unlike models is a cap
            options = replace(options, max_context=min(options.max_context, program.max_positions))
        later_bytes = sum(bytes_of_weights(each, options, 4 if options.dtype == "float32" else 2) for each in later)
        backend = create_backend(program, replace(options, num_later_models=len(later), later_bytes=later_bytes))
        loaded = Loaded(
            backend=choose_backend(options.backend),
            vocab_size=program.vocab_size,
            capacity=backend.capacity,
            task=program.task,
            output_width=program.logits.width,
            start_token=program.start_token,
            num_layers=program.num_layers,
            num_heads=program.num_heads,
            quantize=options.quantize,
        )
        engines.append((Engine(backend, program.vocab_size, load.speculate, draft), loaded))
    return engines


def load_draft(folder: Path, served: Program, options: BackendOptions) -> Backend:
    """It is loaded first, with a small cache, so that the served model can take the rest of the memory."""
    program = build_program(Checkpoint(folder))
    if program.num_encoder_ops or served.num_encoder_ops:
        raise StartupError("--draft-model works only between decoder-only models")
    if program.vocab_size != served.vocab_size:
        raise StartupError(f"the draft model has {program.vocab_size} tokens, but the served one {served.vocab_size}")
    context = min(program.max_positions, options.max_context or served.max_positions, 8192)
    return create_backend(program, replace(options, max_context=context, cache_tokens=4 * context))
