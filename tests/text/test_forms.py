"""Reasoning and each tool format: the grammar and the parser must agree, wherever the tokens are cut."""

import json
import random
import shutil
from dataclasses import replace
from functools import partial

import jsonschema
import numpy as np
import pytest
import tokenizers

from redpoll.model.checkpoint.locate import find_model
from redpoll.model.tokenizer.tokenizer import Tokenizer
from redpoll.server.engine.grammar import GrammarCompiler, find_fault
from redpoll.server.engine.protocol import Request, Update
from redpoll.server.text.choice import Choice, joined
from redpoll.server.text.form import ReplyForm
from redpoll.server.text.grammar import write_grammar
from redpoll.server.text.parser import ReplyParser
from redpoll.server.text.syntax.calls import HERMES
from redpoll.server.text.syntax.channels import Channels
from support.models import SMOL

END = 2
MISTRAL = replace(
    HERMES, opener="[TOOL_CALLS][", before_name='{"name": "', after_arguments="}", separator=", ", closer="]"
)
LLAMA = replace(MISTRAL, opener="", after_name='", "parameters": ', separator=None, closer="")
THINK_TAGS = Channels("<think>", "</think>")
Form = partial(ReplyForm, channels=THINK_TAGS)
NOTE = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 40}}, "required": ["name"]}
TOOLS = {"note": NOTE, "note_all": {"type": "object", "additionalProperties": False}}
TRICKY = r'{"name": "}\"]</tool_call>橶\\"}'
CALLS = [("call", "note"), ("arguments", TRICKY), ("call", "note_all"), ("arguments", "{}")]
ONE, TWO = f'{{"name": "note", "arguments": {TRICKY}}}', '{"name": "note_all", "arguments": {}}'


@pytest.fixture(scope="module", params=["text", "control"])
def vocabulary(request, tmp_path_factory):
    """SmolLM2's, plus the markers: Qwen has them as ordinary tokens, and other models as control tokens."""
    folder = tmp_path_factory.mktemp("vocabulary")
    library = tokenizers.Tokenizer.from_file(str(find_model(SMOL) / "tokenizer.json"))
    library.add_special_tokens(["[TOOL_CALLS]"])
    library.add_tokens(["<tool_call>", "</tool_call>"])
    (library.add_tokens if request.param == "text" else library.add_special_tokens)(["<think>", "</think>"])
    library.save(str(folder / "tokenizer.json"))
    shutil.copy(find_model(SMOL) / "config.json", folder)
    return Tokenizer(folder), GrammarCompiler(Tokenizer(folder), library.get_vocab_size())


def read(tokens, form, tokenizer):
    choice = Choice(0, Request(0, [], 0, end_tokens=frozenset([END])), tokenizer, [], form)
    deltas = [choice.add([Update(0, token, None, "stop" if token == END else None, None)]) for token in [*tokens, END]]
    return joined([piece for delta in deltas for piece in delta.pieces]), deltas[-1].finish


SCRIPTS = [
    (
        Form("maybe", None, TOOLS, HERMES),
        f"<think>\nA <tool_call>?\n</think>\n\nOne <tool.\n"
        f"<tool_call>\n{ONE}\n</tool_call>\n<tool_call>\n{TWO}\n</tool_call>",
        [("reasoning", "A <tool_call>?\n"), ("content", "One <tool.\n"), *CALLS],
    ),
    (Form("no", None, TOOLS, HERMES), "Just prose <tool_", [("content", "Just prose <tool_")]),
    (Form("no", None, TOOLS, MISTRAL), f"So.[TOOL_CALLS][{ONE}, {TWO}]", [("content", "So."), *CALLS]),
    (Form("no", None, TOOLS, MISTRAL, must_call=True), f"[TOOL_CALLS][{ONE}]", CALLS[:2]),
    (Form("no", None, TOOLS, LLAMA), ONE.replace("arguments", "parameters"), CALLS[:2]),
    (Form("no", None, TOOLS, LLAMA), f"Say {ONE}", [("content", f"Say {ONE}")]),
    (Form("no", None, TOOLS, LLAMA), '{"nam": 1}', [("content", '{"nam": 1}')]),
    (Form("no", NOTE, TOOLS, LLAMA), '{"name": "note"}', [("content", '{"name": "note"}')]),
    (Form("no", NOTE, TOOLS, LLAMA), TWO.replace("arguments", "parameters"), CALLS[2:]),
    (Form("no", NOTE, TOOLS, HERMES), '{"name": "<tool_call>"}', [("content", '{"name": "<tool_call>"}')]),
    (Form("no", NOTE, TOOLS, HERMES), f"<tool_call>\n{TWO}\n</tool_call>", CALLS[2:]),
    (Form("begun", NOTE), f"Hm </t</think>\n{TRICKY}", [("reasoning", "Hm </t"), ("content", TRICKY)]),
    (Form("maybe", NOTE), TRICKY, [("content", TRICKY)]),
    (Form("maybe"), "<think>a</think>b <thin", [("reasoning", "a"), ("content", "b <thin")]),
    (Form("maybe"), "<thin", [("content", "<thin")]),
]


@pytest.mark.parametrize(("form", "text", "expected"), SCRIPTS)
def test_a_scripted_reply_split_at_every_border(vocabulary, form, text, expected):
    tokenizer, compiler = vocabulary
    assert read(tokenizer.encode(text), form, tokenizer) == (
        expected,
        "tool_calls" if "call" in dict(expected) else "stop",
    )
    if grammar := write_grammar(form, tokenizer):
        assert find_fault(grammar) == ""
        matcher = compiler.start(grammar).matcher
        assert matcher.consume_tokens(tokenizer.encode(text)), matcher.get_error()
        assert matcher.is_accepting()
    shown = tokenizer.quote(text)
    for parts in [list(shown), *([shown[:cut], shown[cut:]] for cut in range(len(shown)))]:
        parser = ReplyParser(form, tokenizer)
        assert joined([piece for part in parts for piece in parser.add(part)] + parser.add("", True)) == expected


@pytest.mark.parametrize("seed", range(150))
def test_whatever_the_grammar_allows_parses_to_valid_calls(vocabulary, seed):
    (tokenizer, compiler), generator = vocabulary, random.Random(seed)
    pick = generator.choice
    form = Form(
        pick(["no", "maybe", "begun"]),
        pick([None, None, NOTE]),
        TOOLS,
        pick([HERMES, LLAMA, MISTRAL]),
        must_call=pick([False, False, True]),
        parallel=pick([False, True]),
    )
    fragments = ["<think>", "</think>", "<tool_call>", "[TOOL_CALLS]", '{"name": "', '"}', "\n", " ", "\\", "note", "]"]
    favourites = [END] + [token for fragment in fragments for token in tokenizer.encode(fragment)]
    constraint = compiler.start(write_grammar(form, tokenizer))
    tokens = constraint.advance(None)
    while not constraint.is_complete:
        allowed = np.unpackbits(constraint.masks[0].view(np.uint8), bitorder="little")
        liked = [token for token in favourites if allowed[token]]
        token = pick(liked) if liked and generator.random() < 0.9 else int(pick(allowed.nonzero()[0]))
        tokens += [token, *constraint.advance(token)]
    pieces, _ = read([token for token in tokens if token != END], form, tokenizer)
    names, arguments = ([text for kind, text in pieces if kind == wanted] for wanted in ("call", "arguments"))
    for name, text in zip(names, arguments, strict=True):
        jsonschema.validate(json.loads(text), TOOLS[name])
    assert form.must_call <= len(names) <= (16 if form.parallel else 1)
    if form.schema and not names:
        jsonschema.validate(json.loads(dict(pieces)["content"]), NOTE)


def test_any_text_at_all_parses_without_a_crash(vocabulary):
    generator = random.Random(0)
    for _ in range(3000):
        form, text, _ = generator.choice(SCRIPTS)
        parser = ReplyParser(form, vocabulary[0])
        starts = [generator.randrange(len(text)) * (generator.random() < 0.7) for _ in range(6)]
        pieces = [piece for at in starts for piece in parser.add(text[at : at + generator.randrange(60)])]
        kinds = [kind for kind, _ in pieces]
        assert "arguments" not in kinds or kinds.index("call") < kinds.index("arguments")


def test_a_prompt_may_open_or_close_the_thoughts():
    prompts = ["assistant\n", "assistant\n<think>\n", "<think>\n\n</think>\n\n"]
    assert list(map(THINK_TAGS.reasoning_after, prompts)) == ["maybe", "begun", "no"]
