"""One short file for each family of models. Each turns a checkpoint into a Program, from the parts in shared/."""

from typing import Any, NamedTuple

from ..errors import StartupError

# From config.json's model_type to "module.Class". They are named, so that a config can be checked without torch.
ARCHITECTURES = {
    "bert": "bert.Bert",
    "cohere": "cohere.Cohere",
    "gemma2": "gemma2.Gemma2",
    "gemma3_text": "gemma3.Gemma3",
    "gemma4_text": "gemma4.Gemma4",
    "gemma4_unified_text": "gemma4.Gemma4Unified",
    "gpt2": "gpt2.Gpt2",
    "gpt_bigcode": "bigcode.BigCode",
    "gpt_neox": "gpt_neox.GptNeox",
    "gpt_oss": "gpt_oss.GptOss",
    "granite": "granite.Granite",
    "lfm2": "lfm2.Lfm2",
    "lfm2_moe": "lfm2.Lfm2Moe",
    "llama": "llama.Llama",
    "ministral": "mistral.Mistral",
    "ministral3": "mistral.Ministral3",
    "mistral": "mistral.Mistral",
    "mixtral": "mixtral.Mixtral",
    "olmo2": "olmo.Olmo2",
    "olmo3": "olmo.Olmo3",
    "phi3": "phi3.Phi3",
    "qwen2": "qwen.Qwen2",
    "qwen2_moe": "qwen_moe.Qwen2Moe",
    "qwen3": "qwen.Qwen3",
    "qwen3_5_moe_text": "qwen3_5.Qwen35Moe",
    "qwen3_5_text": "qwen3_5.Qwen35",
    "qwen3_moe": "qwen_moe.Qwen3Moe",
    "qwen3_next": "qwen3_5.Qwen3Next",
    "qwen3_vl_moe_text": "qwen_vl.Qwen3VlMoe",
    "qwen3_vl_text": "qwen_vl.Qwen3Vl",
    "smollm3": "smollm3.SmolLm3",
    "t5": "t5.T5",
}


class Wrapper(NamedTuple):
    """A model that also sees images. Only its language model is read, which `text_config` describes."""

    text_types: tuple[str, ...]  # that it may hold, the default first
    ties_embeddings: bool  # by default


WRAPPERS = {
    "gemma3": Wrapper(("gemma3_text",), ties_embeddings=True),
    "gemma4": Wrapper(("gemma4_text",), ties_embeddings=True),
    "gemma4_unified": Wrapper(("gemma4_unified_text",), ties_embeddings=True),
    "lfm2_vl": Wrapper(("lfm2",), ties_embeddings=True),
    "mistral3": Wrapper(("mistral", "ministral3"), ties_embeddings=True),
    "qwen3_5": Wrapper(("qwen3_5_text",), ties_embeddings=False),
    "qwen3_5_moe": Wrapper(("qwen3_5_moe_text",), ties_embeddings=False),
    "qwen3_vl": Wrapper(("qwen3_vl_text",), ties_embeddings=False),
    "qwen3_vl_moe": Wrapper(("qwen3_vl_moe_text",), ties_embeddings=False),
}


def model_type_of(config: dict[str, Any]) -> str:
    """That of a wrapper's language model. It refuses one that is not served."""
    model_type = str(config.get("model_type"))
    if wrapper := WRAPPERS.get(model_type):
        text_config = config.get("text_config")
        text_type = text_config.get("model_type") if isinstance(text_config, dict) else None
        if text_type and text_type not in wrapper.text_types:
            raise StartupError(f"the architecture {text_type!r} is not supported inside {model_type!r}")
        return text_type or wrapper.text_types[0]
    if model_type not in ARCHITECTURES:
        supported = ", ".join(sorted([*ARCHITECTURES, *WRAPPERS]))
        raise StartupError(f"the architecture {model_type!r} is not supported; these are: {supported}")
    return model_type
