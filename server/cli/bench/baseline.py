"""transformers' `generate` at its best, with a static cache and compiled, for the engine benchmark to stand beside."""

import time
from typing import Any

import torch


def time_transformers(shape: dict[str, Any], device: torch.device, batch: int, num_in: int, num_out: int) -> float:
    """Output tokens a second, prompts included."""
    import transformers

    transformers.logging.set_verbosity_error()
    torch.compiler.reset()
    with device:
        config = transformers.AutoConfig.for_model(**shape)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompts = torch.randint(config.vocab_size, (batch, num_in))
    lengths = {"min_new_tokens": num_out, "max_new_tokens": num_out}
    for _ in range(2):  # on a GPU, a static cache makes the first run compile the model
        start = time.perf_counter()
        model.generate(prompts, do_sample=False, cache_implementation="static", pad_token_id=0, **lengths).cpu()
    return batch * num_out / (time.perf_counter() - start)
