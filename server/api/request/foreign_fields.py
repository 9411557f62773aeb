"""Other servers' fields that would change an answer. Each is another name for one of ours, or is refused."""

from collections.abc import Sequence
from typing import Any

from .fields import Json, Unsupported


def refuse(*names: str, unless: Sequence[Any] = ()) -> Unsupported:
    """Refuse these fields, `unless` they have one of the values at which they do nothing."""
    return {name: list(unless) for name in names}


EMPTY: list[Any] = [[], {}, ""]

UNSUPPORTED_IN_GENERATION: Unsupported = {
    # Grammars and formats
    **refuse("guided_json", "guided_regex", "guided_choice", "guided_grammar", unless=EMPTY),
    **refuse("grammar", "regex", "ebnf", "stop_regex", unless=EMPTY),
    **refuse("json_schema", "format", "structured_outputs", "structural_tag", unless=EMPTY),
    # Lists and objects
    **refuse("allowed_token_ids", "bad_words", "logits_processors", unless=EMPTY),
    **refuse("lora", "lora_path", "documents", "options", unless=EMPTY),
    # Switches
    **refuse("use_beam_search", "include_stop_str_in_output", "no_stop_trim", "watermark", "raw", unless=[False]),
    # Samplers, penalties and cutoffs
    **refuse("mirostat", "mirostat_mode", "dynatemp_range", "smoothing_factor", unless=[0]),
    **refuse("xtc_probability", "top_a", "n_probs", unless=[0]),
    **refuse("no_repeat_ngram_size", "dry_multiplier", "penalty_alpha", unless=[0]),
    **refuse("epsilon_cutoff", "eta_cutoff", unless=[0]),
    **refuse("typical_p", "typical", "tfs_z", "tfs", "guidance_scale", "num_beams", unless=[1]),
    # The rest
    **refuse("prompt_logprobs", "prompt_embeds", "truncate_prompt_tokens"),
    **refuse("skip_special_tokens", unless=[True]),
    **refuse("top_n_sigma", unless=[-1, 0]),
    **refuse("repeat_last_n", unless=[-1]),
}
UNSUPPORTED_IN_ENCODING: Unsupported = {
    **refuse("prompt_name", "instruction", unless=[""]),
    **refuse("add_special_tokens", "use_activation", unless=[True]),
    **refuse("raw_scores", unless=[False]),
    **refuse("rank_fields", unless=[[], ["text"]]),
    **refuse("truncation_direction", unless=["right", "Right"]),
    **refuse("embed_dtype", unless=["float32"]),
}

OUR_NAMES = {"repeat_penalty": "repetition_penalty", "min_new_tokens": "min_tokens"}
FOREIGN_LIMIT_NAMES = ["n_predict", "num_predict", "max_new_tokens"]
# By what a route calls its limit on tokens, the other names for it. Of several, the last wins.
LIMIT_ALIASES = {
    "max_tokens": [*FOREIGN_LIMIT_NAMES, "max_output_tokens"],
    "max_output_tokens": [*FOREIGN_LIMIT_NAMES, "max_tokens", "max_completion_tokens"],
}
NO_LIMIT = (-1, -2)  # as llama.cpp writes it


def in_our_names(fields: Json, max_tokens_name: str) -> Json:
    """Add our own name for each field that came under another. If it came under both, ours wins."""
    renamed = {ours: fields[alias] for alias, ours in OUR_NAMES.items() if alias in fields}
    for alias in LIMIT_ALIASES[max_tokens_name]:
        if alias in fields and fields[alias] not in NO_LIMIT:
            renamed[max_tokens_name] = fields[alias]
    renamed.update(fields)
    if fields.get("do_sample") is False:
        renamed["temperature"] = 0
    return renamed
