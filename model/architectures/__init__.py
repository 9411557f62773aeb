"""One short file for each family of models. Each turns a checkpoint into a Program, from the parts in shared/."""

from typing import Any

from ..errors import StartupError

# From config.json's model_type to "module.Class". They are named, so that a config can be checked without torch.
ARCHITECTURES = {
    "bert": "bert.Bert",
    "cohere": "cohere.Cohere",
    "gemma2": "gemma2.Gemma2",
    "gemma3": "gemma3.Gemma3WithVision",
    "gemma3_text": "gemma3.Gemma3",
    "gpt2": "gpt2.Gpt2",
    "gpt_bigcode": "bigcode.BigCode",
    "gpt_neox": "gpt_neox.GptNeox",
    "granite": "granite.Granite",
    "llama": "llama.Llama",
    "ministral": "mistral.Mistral",
    "mistral": "mistral.Mistral",
    "mixtral": "mixtral.Mixtral",
    "olmo2": "olmo.Olmo2",
    "olmo3": "olmo.Olmo3",
    "phi3": "phi3.Phi3",
    "qwen2": "qwen.Qwen2",
    "qwen2_moe": "qwen_moe.Qwen2Moe",
    "qwen3": "qwen.Qwen3",
    "qwen3_moe": "qwen_moe.Qwen3Moe",
    "smollm3": "smollm3.SmolLm3",
    "t5": "t5.T5",
}


def model_type_of(config: dict[str, Any]) -> str:
    """It refuses one that is not served."""
    model_type = str(config.get("model_type"))
    if model_type not in ARCHITECTURES:
        raise StartupError(f"the architecture {model_type!r} is not supported; these are: {', '.join(ARCHITECTURES)}")
    return model_type
