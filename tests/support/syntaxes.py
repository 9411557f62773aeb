"""A small template for each way of writing calls and thoughts, and a tokenizer that has its markers."""

import json
from typing import NamedTuple

from redpoll.server.text.syntax.calls import TAG
from support.families import byte_level

END = "</s>"
# A template is this, with its own way to write a reply and to ask for one.
FRAME = """{%- if tools %}Tools: {{ tools | tojson }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'assistant' %}{{ '<|assistant|>' }}REPLY{{ eos_token }}
  {%- else %}<|{{ m.role }}|>{{ m.content }}{{ eos_token }}{% endif %}
{%- endfor %}{% if add_generation_prompt %}<|assistant|>PROMPT{% endif %}"""
EACH_CALL = "{% for call in m.tool_calls or [] %}{% set f = call.function %}"
PYTHON_OR_JSON = "{{ value | tojson if value is mapping or (value is sequence and value is not string) else value }}"
QUOTED = """{%- macro spell(value) %}
  {%- if value is string %}<|"|>{{ value }}<|"|>
  {%- elif value is boolean %}{{ value | tojson }}
  {%- elif value is mapping %}{{ '{' }}
    {%- for key in value %}{{ key }}:{{ spell(value[key]) }}{{ '' if loop.last else ',' }}{% endfor %}}
  {%- elif value is sequence %}[
    {%- for item in value %}{{ spell(item) }}{{ '' if loop.last else ',' }}{% endfor %}]
  {%- else %}{{ value }}{% endif %}
{%- endmacro %}"""


class Syntax(NamedTuple):
    template: str
    call: str  # of `note`, with the arguments {"text": "Hi", "urgent": true}
    thinking: str = ""  # a reply that thinks "Hm" and answers "Yes"


def template(reply, prompt="", macros=""):
    return macros + FRAME.replace("REPLY", reply).replace("PROMPT", prompt)


ARGUMENTS = '{"text": "Hi", "urgent": true}'
SYNTAXES = {
    "json": Syntax(
        template(
            "{{ m.content.split('</think>')[-1] }}" + EACH_CALL + "{{ '' if loop.first else '\\n' }}"
            "{{ '<tool_call>\\n' }}{{ f | tojson }}{{ '\\n</tool_call>' }}{% endfor %}"
        ),
        f'<tool_call>\n{{"name": "note", "arguments": {ARGUMENTS}}}\n</tool_call>',
        "<think>Hm</think>Yes",
    ),
    "xml": Syntax(
        template(
            "<think>{{ m.reasoning_content }}</think>{{ m.content }}" + EACH_CALL + "{{ '' if loop.first else '\\n' }}"
            "{{ '<tool_call>\\n<function=' + f.name + '>\\n' }}{% for key, value in f.arguments.items() %}"
            "{{ '<parameter=' + key + '>\\n' }}" + PYTHON_OR_JSON + "{{ '\\n</parameter>\\n' }}{% endfor %}"
            "{{ '</function>\\n</tool_call>' }}{% endfor %}",
            prompt="<think>",
        ),
        "<tool_call>\n<function=note>\n<parameter=text>\nHi\n</parameter>\n<parameter=urgent>\nTrue\n</parameter>\n"
        "</function>\n</tool_call>",
        "Hm</think>Yes",
    ),
    "pairs": Syntax(
        template(
            "{{ m.content }}" + EACH_CALL + "<call>{{ f.name }}{% for key, value in f.arguments.items() %}"
            "<key>{{ key }}</key><value>{{ value if value is string else value | tojson }}</value>{% endfor %}"
            "</call>{% endfor %}"
        ),
        "<call>note<key>text</key><value>Hi</value><key>urgent</key><value>true</value></call>",
    ),
    "args": Syntax(
        template(
            "{{ m.content.split('[/THINK]')[-1] }}" + EACH_CALL + "[TOOL_CALLS]{{ f.name }}"
            "[ARGS]{{ f.arguments | tojson }}{% endfor %}"
        ),
        f"[TOOL_CALLS]note[ARGS]{ARGUMENTS}",
        "[THINK]Hm[/THINK]Yes",
    ),
    "ids": Syntax(
        template(
            "{{ m.content }}" + EACH_CALL + "{{ raise_exception('A bad id') if call.id | length != 9 }}"
            "{{ '[TOOL_CALLS][' if loop.first else ', ' }}{{ dict(f, id=call.id) | tojson }}"
            "{{ ']' if loop.last }}{% endfor %}"
        ),
        f'[TOOL_CALLS][{{"name": "note", "arguments": {ARGUMENTS}, "id": "id0000000"}}]',
    ),
    "python": Syntax(
        template(
            "{{ m.content }}" + EACH_CALL + "{{ '[' if loop.first else ', ' }}{{ f.name }}("
            "{% for key, value in f.arguments.items() %}{{ key }}="
            "{{ value | tojson if value is string or value is mapping else value }}{{ '' if loop.last else ', ' }}"
            "{% endfor %}){{ ']' if loop.last }}{% endfor %}"
        ),
        '[note(text="Hi", urgent=True)]',
    ),
    "quoted": Syntax(
        template(
            "{% if m.reasoning and m.tool_calls %}{{ '<|aside>thought\\n' + m.reasoning }}<aside|>{% endif %}"
            "{{ m.content }}" + EACH_CALL + "<|call>call:{{ f.name }}{{ spell(f.arguments) }}<call|>{% endfor %}",
            macros=QUOTED,
        ),
        '<|call>call:note{text:<|"|>Hi<|"|>,urgent:true}<call|>',
        "<|aside>thought\nHm<aside|>Yes",
    ),
    "channels": Syntax(
        template(
            "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|assistant|>{% endif %}"
            "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
            "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}"
            "{% else %}<|channel|>final<|message|>{{ m.content }}{% endif %}"
        ),
        f" to=functions.note<|channel|>commentary json<|message|>{ARGUMENTS}",
        "<|channel|>analysis<|message|>Hm<|end|><|assistant|><|channel|>final<|message|>Yes",
    ),
    "bare": Syntax(
        template(
            "{{ raise_exception('One call only') if (m.tool_calls or []) | length > 1 }}{{ m.content }}"
            + EACH_CALL
            + "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}{% endfor %}"
        ),
        f'{{"name": "note", "parameters": {ARGUMENTS}}}',
    ),
}


def library_for(source, markers):
    """Its `markers` are "control" tokens, other "added" ones, or only "text"."""
    library = byte_level()
    tags = sorted({*TAG.findall(source), "<|python_tag|>", "<|constrain|>", "[THINK]"} - {END})
    if markers != "text":
        (library.add_special_tokens if markers == "control" else library.add_tokens)(tags)
    return library


def write_text_files(folder, source, markers):
    library_for(source, markers).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": END}))
    (folder / "chat_template.jinja").write_text(source)
    (folder / "config.json").write_text("{}")
    return folder
