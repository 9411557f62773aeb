"""Small tokenizers and templates in the manner of well-known families, on tiny random weights."""

import json
import shutil
from pathlib import Path

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from support.models import edited, scratch, tiny

# Turns must alternate, not counting calls and their results, and only the first message may be the system's.
ALTERNATING = """{%- set ns = namespace(turn=0) %}{{ bos_token }}
{%- if tools %}[AVAILABLE_TOOLS] {{ tools | tojson }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'system' and loop.first %}{{ m.content }}
  {%- elif m.role == 'tool' %}[TOOL_RESULTS] {{ m.content }}
  {%- elif m.tool_calls %}[TOOL_CALLS] [{{ m.tool_calls[0].function | tojson }}]{{ eos_token }}
  {%- elif m.role != ['user', 'assistant'][ns.turn % 2] %}{{ raise_exception('Roles must alternate') }}
  {%- else %}{% set ns.turn = ns.turn + 1 %}
    {%- if m.role == 'user' %}[INST] {{ m.content }}[/INST]{% else %} {{ m.content }}{{ eos_token }}{% endif %}
  {%- endif %}
{%- endfor %}"""
# Its turn markers are added tokens that are not special. It keeps only the last system message, and drops thoughts.
REASONING = """{{ bos_token }}{{ (messages | selectattr('role', 'eq', 'system') | list | last or {}).content }}
{%- for m in messages if m.role != 'system' %}
  {%- if m.role == 'user' %}<｜User｜>{{ m.content }}
  {%- else %}<｜Assistant｜>{{ m.reasoning_content }}{{ m.content.split('</think>')[-1] }}{{ eos_token }}{% endif %}
{%- endfor %}<｜Assistant｜>{{ note | tojson if note is defined }}"""
# It opens the thoughts for the model, and leaves them out of past turns.
OPENS_THOUGHTS = """{%- for m in messages %}
  {%- if m.role == 'assistant' %}<｜Assistant｜>{{ m.content }}{{ eos_token }}
  {%- else %}<｜User｜>{{ m.content }}{% endif %}
{%- endfor %}{% if add_generation_prompt %}<｜Assistant｜><think>{{ '\\n' }}{% endif %}"""
NO_SYSTEM = """{%- for m in messages %}
  {%- if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('No such role here') }}{% endif %}
  {{- m.role }}: {{ m.content }}{{ eos_token }}
{%- endfor %}"""
# It needs each tool's description and parameters.
TOOL_USE = """{%- for tool in tools %}<tool_call> {{ tool.function.name + ' - ' + tool.function.description }}
  {{- tool.function.parameters.properties | length }}{% endfor %}
{%- for m in messages %}{{ m.content }}{% endfor %}"""


def sentencepiece(normalized=False):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "[", "▁["]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    library = tokenizers.Tokenizer(models.BPE(vocab, [("▁", "[")], unk_token="<unk>", byte_fallback=True))
    library.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    library.decoder = decoders.Sequence(steps)
    controls = [*pieces[:3], "[INST]", "[/INST]", "[TOOL_CALLS]", "[AVAILABLE_TOOLS]", "[TOOL_RESULTS]"]
    library.add_special_tokens([AddedToken(text, normalized=normalized) for text in controls])
    return library


def byte_level():
    """As Qwen's, it normalizes to NFC."""
    pieces = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    library = tokenizers.Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    library.normalizer = normalizers.NFC()
    library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    library.decoder = decoders.ByteLevel()
    library.add_special_tokens(pieces[:3])
    library.add_tokens(["<｜User｜>", "<｜Assistant｜>", "<think>", "</think>", "<tool_call>", "redpoll"])
    return library


def chat_model(name, library, template, files=(), family="llama2"):
    """The folder of a tiny model with this tokenizer. `files` maps more names to their text or JSON."""
    folder = Path(scratch().name) / name
    shutil.rmtree(folder, ignore_errors=True)
    edited(tiny(family), folder, max_position_embeddings=2048)
    library.save(str(folder / "tokenizer.json"))
    usual = {"tokenizer_config.json": {"bos_token": "<s>", "eos_token": "</s>"}, "chat_template.jinja": template}
    for path, content in (usual | dict(files)).items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder
