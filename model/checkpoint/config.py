"""config.json, and the settings in it that rule a model out whatever its family."""

from typing import Any

from ..architectures import model_type_of
from ..errors import StartupError
from .folder import Folder, read_json
from .pooling import module_paths, read_pooling
from .quantized.settings import read_quantization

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
    model_type = model_type_of(config)
    check_settings(config, model_type)
    if isinstance(config.get("text_config"), dict):
        check_settings(config["text_config"], model_type)
    check_head(folder, config, model_type)
    return config


def check_settings(config: dict[str, Any], model_type: str) -> None:
    read_quantization(config)  # it refuses the methods and settings that are not supported
    if config.get("per_layer_config") and not model_type.startswith("gemma4"):
        raise StartupError("per_layer_config in config.json is not supported")
    is_causal = config.get("is_causal")
    is_bidirectional = model_type == "bert"
    # T5 has a stack of each kind, so neither value suits it.
    if is_causal is not None and (model_type == "t5" or is_causal == is_bidirectional):
        raise StartupError(f"is_causal: {str(is_causal).lower()} in config.json is not supported")


def check_head(folder: Folder, config: dict[str, Any], model_type: str) -> None:
    if model_type == "bert":
        read_pooling(folder)  # it refuses the settings that are not supported
    if "Pooling" in module_paths(folder):  # sentence-transformers then leaves any head off
        if model_type != "bert":
            raise StartupError("modules.json makes this an embedding model, and only BERT is served as one")
        return
    class_names = config.get("architectures") or [""]
    head = str(class_names[0])
    if model_type == "bert" and head.endswith("ForSequenceClassification"):
        num_labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)
        if num_labels != 1:
            raise StartupError(f"{head} with {num_labels} labels is not supported: only a reranker, which has one")
    elif head.endswith(OTHER_HEADS):
        raise StartupError(f"{head} is not supported: serve a model that generates text, embeds or reranks")
