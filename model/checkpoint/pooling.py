"""What sentence-transformers' files say about turning a text into a vector or a score."""

from dataclasses import dataclass
from typing import Any

from ..errors import StartupError
from .folder import Folder, read_json

# Keys of sentence_bert_config.json that pass arguments on, to the model or the tokenizer.
MODEL_ARGUMENTS = ["model_args", "model_kwargs", "config_args", "config_kwargs", "processing_kwargs"]
TOKENIZER_ARGUMENTS = ["tokenizer_args", "processor_kwargs"]
HARMLESS_ARGUMENTS = {"trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "add_pooling_layer"}
SUPPORTED_MODULES = {"Transformer", "Pooling", "Normalize"}
MEAN_MODES = ("mean", "mean_tokens")
FIRST_TOKEN_MODES = ("cls", "cls_token")
MODE_FLAG_PREFIX = "pooling_mode_"


@dataclass(frozen=True)
class Pooling:
    """How a text is prepared, and how its tokens' vectors become one."""

    is_mean: bool = True  # if not, the first token's vector is taken
    normalizes: bool = False  # to length 1
    max_tokens: int | None = None  # of a text
    lowers_case: bool = False
    prompt: str = ""  # goes before each text, or each query
    dimensions: int | None = None  # how many are kept, after normalizing


def module_paths(folder: Folder) -> dict[str, str]:
    """The folder of each module in the model's pipeline, by the last part of its class's name."""
    modules = read_json(folder / "modules.json", list)
    try:
        return {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    except (KeyError, TypeError, AttributeError):
        raise StartupError(f"each module in {folder / 'modules.json'} needs a type and a path") from None


def read_pooling(folder: Folder) -> Pooling:
    """With no modules.json, the library reads none of its other files, and takes the mean."""
    tokenizer_limit = read_json(folder / "tokenizer_config.json").get("model_max_length")
    modules = module_paths(folder)
    if not modules:
        return Pooling(max_tokens=tokenizer_limit)
    if unknown := modules.keys() - SUPPORTED_MODULES:
        raise unsupported(f"module {min(unknown)}")

    model_config = read_json(folder / "config_sentence_transformers.json")
    prompts = model_config.get("prompts") or {}
    prompt = prompts.get(model_config.get("default_prompt_name")) or ""
    activation = model_config.get("activation_fn")  # of a reranker's score
    if activation and not activation.endswith(("Sigmoid", "Identity")):
        raise unsupported(f"activation_fn {activation}")

    transformer_config = read_json(folder / "sentence_bert_config.json")
    mode = read_mode(folder, modules["Pooling"], has_prompt=bool(prompt)) if "Pooling" in modules else "mean"
    check_transformer(transformer_config)
    return Pooling(
        is_mean=mode in MEAN_MODES,
        normalizes="Normalize" in modules,
        max_tokens=read_limit(transformer_config) or tokenizer_limit,
        lowers_case=bool(transformer_config.get("do_lower_case")),
        prompt=prompt,
        dimensions=model_config.get("truncate_dim"),
    )


def read_mode(folder: Folder, path: str, has_prompt: bool) -> str:
    """How the Pooling module at `path` pools: one of MEAN_MODES or FIRST_TOKEN_MODES."""
    config = read_json(folder / f"{path}/config.json")
    if not config:
        raise StartupError(f"{folder} has no {path}/config.json, which its modules.json names")
    if has_prompt and not config.get("include_prompt", True):
        raise unsupported("include_prompt: false")
    # Newer files name a mode or a list of them. Older ones have a flag for each.
    flagged = [key.removeprefix(MODE_FLAG_PREFIX) for key, is_on in config.items() if MODE_FLAG_PREFIX in key and is_on]
    modes = config.get("pooling_mode") or flagged or "mean"
    mode = modes if isinstance(modes, str) else "+".join(modes)
    if mode not in MEAN_MODES + FIRST_TOKEN_MODES:
        raise unsupported(f"{mode} pooling")
    return mode


def check_transformer(config: dict[str, Any]) -> None:
    """Refuse the Transformer module's settings that would change a vector, but for its limit on tokens."""
    tokenizer_arguments = arguments_under(TOKENIZER_ARGUMENTS, config).keys() - {"model_max_length"}
    model_arguments = arguments_under(MODEL_ARGUMENTS, config).keys()
    if unknown := (tokenizer_arguments | model_arguments) - HARMLESS_ARGUMENTS:
        raise unsupported(f"argument {min(unknown)}, in sentence_bert_config.json,")
    if config.get("tokenizer_name_or_path"):
        raise unsupported("tokenizer_name_or_path")
    for modality, call in (config.get("modality_config") or {}).items():
        if modality != "text" or call.get("method_output_name") not in ("last_hidden_state", "logits"):
            raise unsupported(f"modality_config for {modality}")


def read_limit(config: dict[str, Any]) -> int | None:
    """The Transformer module's limit on tokens."""
    return arguments_under(TOKENIZER_ARGUMENTS, config).get("model_max_length") or config.get("max_seq_length")


def arguments_under(keys: list[str], config: dict[str, Any]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for key in keys:
        arguments |= config.get(key) or {}
    return arguments


def unsupported(setting: str) -> StartupError:
    return StartupError(f"sentence-transformers' {setting} is not supported")
