"""What sentence-transformers' files say about turning a text into a vector or a score."""

from dataclasses import dataclass
from typing import Any

from ..errors import StartupError
from .folder import Folder, read_json

# Keys of sentence_bert_config.json that pass arguments on, to the model or the tokenizer.
ARGUMENTS = ["model_args", "model_kwargs", "config_args", "config_kwargs", "processing_kwargs"]
TOKENIZER_ARGUMENTS = ["tokenizer_args", "processor_kwargs"]
HARMLESS_ARGUMENTS = {"trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "add_pooling_layer"}


@dataclass(frozen=True)
class Pooling:
    is_mean: bool = True  # else the first token's
    normalizes: bool = False
    max_tokens: int | None = None
    lowers_case: bool = False
    prompt: str = ""  # goes before each text, or each query
    dimensions: int | None = None  # how many are kept, after normalizing


def module_paths(folder: Folder) -> dict[str, str]:
    """The folder of each module, by its class."""
    modules = read_json(folder / "modules.json", list)
    try:
        return {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    except (KeyError, TypeError, AttributeError):
        raise StartupError(f"each module in {folder / 'modules.json'} needs a type and a path") from None


def read_pooling(folder: Folder) -> Pooling:
    """With no modules.json, the library reads none of its other files, and takes the mean."""
    max_tokens = read_json(folder / "tokenizer_config.json").get("model_max_length")
    if not (modules := module_paths(folder)):
        return Pooling(max_tokens=max_tokens)
    if unknown := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise unsupported(f"module {min(unknown)}")
    model = read_json(folder / "config_sentence_transformers.json")
    prompt = (model.get("prompts") or {}).get(model.get("default_prompt_name")) or ""
    if not (model.get("activation_fn") or "Sigmoid").endswith(("Sigmoid", "Identity")):
        raise unsupported(f"activation_fn {model['activation_fn']}")
    transformer = read_json(folder / "sentence_bert_config.json")
    return Pooling(
        is_mean="Pooling" not in modules or read_mode(folder, modules["Pooling"], bool(prompt)) == "mean",
        normalizes="Normalize" in modules,
        max_tokens=read_limit(transformer) or max_tokens,
        lowers_case=bool(transformer.get("do_lower_case")),
        prompt=prompt,
        dimensions=model.get("truncate_dim"),
    )


def read_mode(folder: Folder, path: str, has_prompt: bool) -> str:
    if not (config := read_json(folder / f"{path}/config.json")):
        raise StartupError(f"{folder} has no {path}/config.json, which its modules.json names")
    if has_prompt and not config.get("include_prompt", True):
        raise unsupported("include_prompt: false")
    flagged = [key.removeprefix("pooling_mode_") for key, on in config.items() if "pooling_mode_" in key and on]
    modes = config.get("pooling_mode") or flagged or "mean"
    mode = modes if isinstance(modes, str) else "+".join(modes)
    if mode not in ("mean", "mean_tokens", "cls", "cls_token"):
        raise unsupported(f"{mode} pooling")
    return mode.partition("_")[0]


def read_limit(transformer: dict[str, Any]) -> int | None:
    """The Transformer module's limit on tokens. Its other settings that would change a vector are refused."""
    arguments = {name: value for key in TOKENIZER_ARGUMENTS for name, value in (transformer.get(key) or {}).items()}
    limit = arguments.pop("model_max_length", None) or transformer.get("max_seq_length")
    arguments |= {name: value for key in ARGUMENTS for name, value in (transformer.get(key) or {}).items()}
    if unknown := arguments.keys() - HARMLESS_ARGUMENTS:
        raise unsupported(f"argument {min(unknown)}, in sentence_bert_config.json,")
    if transformer.get("tokenizer_name_or_path"):
        raise unsupported("tokenizer_name_or_path")
    for modality, call in (transformer.get("modality_config") or {}).items():
        if modality != "text" or call.get("method_output_name") not in ("last_hidden_state", "logits"):
            raise unsupported(f"modality_config for {modality}")
    return limit


def unsupported(setting: str) -> StartupError:
    return StartupError(f"sentence-transformers' {setting} is not supported")
