"""transformers' `generate` at its best, with a static cache and compiled, for the engine benchmark to stand beside."""

import time
from typing import Any

import torch


def time_transformers(
    shape: dict[str, Any], device: torch.device, *, batch_size: int, prompt_tokens: int, output_tokens: int
) -> float:
    """Output tokens a second, counting the time that the prompts take."""
    import transformers  # not at the top: the engine benchmark runs without it

    transformers.logging.set_verbosity_error()
    torch.compiler.reset()
    with device:
        config = transformers.AutoConfig.for_model(**shape)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompts = torch.randint(config.vocab_size, (batch_size, prompt_tokens))

    def generate() -> None:
        tokens = model.generate(
            prompts,
            do_sample=False,
            cache_implementation="static",
            pad_token_id=0,
            min_new_tokens=output_tokens,
            max_new_tokens=output_tokens,
        )
        tokens.cpu()  # waits for the GPU

    generate()  # on a GPU, a static cache makes the first run compile the model
    start = time.perf_counter()
    generate()
    return batch_size * output_tokens / (time.perf_counter() - start)
