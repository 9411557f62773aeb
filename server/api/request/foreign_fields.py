"""Other servers' fields that would change an answer. Each is another name for one of ours, or is refused."""

from typing import Any

# Each refused field comes with the values at which it does nothing.
Unsupported = dict[str, list[Any]]

GRAMMARS = ["guided_json", "guided_regex", "guided_choice", "guided_grammar", "grammar", "regex", "ebnf", "stop_regex"]
FORMATS = ["json_schema", "format", "structured_outputs", "structural_tag"]
LISTS = ["allowed_token_ids", "bad_words", "logits_processors", "lora", "lora_path", "documents", "options"]
SWITCHES = ["use_beam_search", "include_stop_str_in_output", "no_stop_trim", "watermark", "raw"]
SAMPLERS = ["mirostat", "mirostat_mode", "dynatemp_range", "smoothing_factor", "xtc_probability", "top_a", "n_probs"]
PENALTIES = ["no_repeat_ngram_size", "dry_multiplier", "penalty_alpha"]
CUTOFFS = ["epsilon_cutoff", "eta_cutoff"]

GENERATING: Unsupported = {
    **{name: [[], {}, ""] for name in [*GRAMMARS, *FORMATS, *LISTS]},
    **{name: [False] for name in SWITCHES},
    **{name: [0] for name in [*SAMPLERS, *PENALTIES, *CUTOFFS]},
    **{name: [1] for name in ("typical_p", "typical", "tfs_z", "tfs", "guidance_scale", "num_beams")},
    **{name: [] for name in ("prompt_logprobs", "prompt_embeds", "truncate_prompt_tokens")},
    "skip_special_tokens": [True],
    "top_n_sigma": [-1, 0],
    "repeat_last_n": [-1],
}
ENCODING: Unsupported = {
    **{name: [""] for name in ("prompt_name", "instruction")},
    **{name: [True] for name in ("add_special_tokens", "use_activation")},
    "raw_scores": [False],
    "rank_fields": [[], ["text"]],
    "truncation_direction": ["right", "Right"],
    "embed_dtype": ["float32"],
}

# For each route's limit on tokens, the other names that it has.
OTHER_LIMITS = ["n_predict", "num_predict", "max_new_tokens"]
LIMITS = {
    "max_tokens": [*OTHER_LIMITS, "max_output_tokens"],
    "max_output_tokens": [*OTHER_LIMITS, "max_tokens", "max_completion_tokens"],
}
NO_LIMIT = (-1, -2)  # to llama.cpp


def in_our_names(fields: dict[str, Any], limit: str) -> dict[str, Any]:
    """`limit` is what the route calls its limit on tokens. Our own name for a field wins."""
    names = {"repeat_penalty": "repetition_penalty", "min_new_tokens": "min_tokens"}
    names |= {name: limit for name in LIMITS[limit] if fields.get(name) not in NO_LIMIT}
    greedy = {"temperature": 0} if fields.get("do_sample") is False else {}
    return {ours: fields[name] for name, ours in names.items() if name in fields} | fields | greedy
