"""Tensors that transformers saves under one name and holds under another. Architectures use the name that it holds."""

HEAD = "lm_head.weight"

RENAMED_PREFIXES = {
    "embed_out.": "lm_head.",
    "language_model.lm_head.": "lm_head.",
    "language_model.model.": "model.language_model.",
}


def current_name(name: str) -> str:
    for old, new in RENAMED_PREFIXES.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name
