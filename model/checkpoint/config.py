"""config.json, and the settings in it that rule a model out whatever its family."""

from typing import Any

from ..architectures import architecture_of
from ..errors import StartupError
from .folder import Folder, read_json
from .pooling import module_paths, read_pooling

# The ends of the class names of heads that are not served.
OTHER_HEADS = (
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForQuestionAnswering",
    "ForMultipleChoice",
    "EncoderModel",
)


def read_config(folder: Folder) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    if not config:
        raise StartupError(f"{folder} has no config.json")
    architecture = architecture_of(config)
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise StartupError(
            f"this checkpoint is quantized ({method or 'see quantization_config'}), which is not supported:"
            " serve the original weights, with --quantize int8 if memory is short"
        )
    if config.get("per_layer_config"):
        raise StartupError("per_layer_config in config.json is not supported")
    is_causal = config.get("is_causal")
    is_bidirectional = architecture == "bert"
    # T5 has a stack of each kind, so neither value suits it.
    if is_causal is not None and (architecture == "t5" or is_causal == is_bidirectional):
        raise StartupError(f"is_causal: {str(is_causal).lower()} in config.json is not supported")
    check_head(folder, config, architecture)
    return config


def check_head(folder: Folder, config: dict[str, Any], architecture: str) -> None:
    if architecture == "bert":
        read_pooling(folder)  # it refuses the settings that are not supported
    if "Pooling" in module_paths(folder):  # sentence-transformers then leaves any head off
        if architecture != "bert":
            raise StartupError("modules.json makes this an embedding model, and only BERT is served as one")
        return
    head = str((config.get("architectures") or [""])[0])
    if architecture == "bert" and head.endswith("ForSequenceClassification"):
        num_labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)
        if num_labels != 1:
            raise StartupError(f"{head} with {num_labels} labels is not supported: only a reranker, which has one")
    elif head.endswith(OTHER_HEADS):
        raise StartupError(f"{head} is not supported: serve a model that generates text, embeds or reranks")
