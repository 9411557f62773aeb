"""Open a model's weights, whichever kind of files it has."""

from .gguf.checkpoint import GgufCheckpoint
from .gguf.model import GgufModel
from .locate import ModelFiles
from .reader import Checkpoint


def open_checkpoint(files: ModelFiles) -> Checkpoint:
    return GgufCheckpoint(files) if isinstance(files, GgufModel) else Checkpoint(files)
