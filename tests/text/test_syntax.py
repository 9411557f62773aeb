"""The syntax that is found in a template: the grammar, the parser and the template must all agree on it."""

import json
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from redpoll.model.tokenizer.tokenizer import Tokenizer
from redpoll.server.engine.budget import BudgetConstraint
from redpoll.server.engine.grammar import GrammarCompiler
from redpoll.server.engine.protocol import ReasoningBudget, Request, Update
from redpoll.server.text.choice import Choice, joined
from redpoll.server.text.form import ReplyForm
from redpoll.server.text.grammar import write_grammar
from redpoll.server.text.profile import TextProfile
from redpoll.server.text.schema.keywords import InvalidSchema
from redpoll.server.text.syntax.calls import GRANITE, HERMES, LFM2, MAX_CALLS
from support.syntaxes import SYNTAXES, template, write_text_files

END = 2
IDS = tuple(f"id{index:07}" for index in range(MAX_CALLS))
QUESTION = {"role": "user", "content": "Go"}


def of(type_name, **keywords):
    return {"type": type_name, **keywords}


def closed(required=(), **properties):
    return of("object", properties=properties, required=list(required), additionalProperties=False)


POINT = closed(["x"], x=of("integer", minimum=0, maximum=9), label=of("string", maxLength=3))
TOOLS = {
    "note": closed(["text"], text=of("string"), urgent=of("boolean")),
    "note_all": closed(),
    "plot": closed(
        ["points"],
        points=of("array", items={"$ref": "#/$defs/point"}, maxItems=2),
        origin={"anyOf": [{"$ref": "#/$defs/point"}, of("null")]},
        scale=of("number"),
        tags=of("array", items=of("string"), maxItems=2),
    )
    | {"$defs": {"point": POINT}},
    "mixed": closed(
        maybe={"type": ["string", "null"]},
        either={"type": ["string", "integer", "array"]},
        choice={"enum": ["1", 2, "a b", None, [1, "b"], {"c": True}]},
        anything={},
    ),
    "exact": closed(
        code=of("string", pattern=r"^[A-C]{2}\d$|^none$"),
        day=of("string", format="date"),
        word=of("string", minLength=2, maxLength=4),
    ),
    "free": of("object", properties={"size": of("integer")}, additionalProperties=of("boolean")),
}
AWKWARD = 'a "b" \\n\n{[,]}: <tool 橶'
ARGUMENTS = [
    ("note", {"text": "Hi", "urgent": True}),
    ("note", {"text": ""}),
    ("note", {"text": AWKWARD, "urgent": False}),
    ("note", {"text": "123"}),
    ("note_all", {}),
    ("plot", {"origin": None, "points": [{"label": "a,b", "x": 1}, {"x": 9}], "scale": -2.5, "tags": ["", AWKWARD]}),
    ("plot", {"origin": {"x": 0}, "points": []}),
    ("mixed", {"anything": {"a": [None, True, "x", {}]}, "choice": "1", "either": 12, "maybe": None}),
    ("mixed", {"anything": "None of it", "choice": 2, "either": "12 apples", "maybe": "7"}),
    ("mixed", {"anything": False, "choice": [1, "b"], "either": [1.5]}),
    ("exact", {"code": "AB7", "day": "2024-02-29", "word": "añb"}),
    ("free", {"other one": True, "size": 3}),
]


class Model:
    """All of one, but for its weights."""

    def __init__(self, folder):
        profile = TextProfile(folder)
        self.tokenizer = profile.tokenizer
        self.template = profile.template
        self.compiler = GrammarCompiler(Tokenizer(folder), len(self.tokenizer.token_bytes))

    def form(self, **changes):
        template = self.template
        usual = ReplyForm("no", None, TOOLS, template.tool_format, template.channels, call_ids=IDS)
        return replace(usual, **changes)

    def start(self, form):
        return self.compiler.start(write_grammar(form, self.tokenizer))

    def accepts(self, text, form):
        matcher = self.start(form).matcher
        return matcher.consume_tokens(self.tokenizer.encode(text)) and matcher.is_accepting()

    def read(self, tokens, form):
        choice = Choice(0, Request(0, [], 0, end_tokens=frozenset([END])), self.tokenizer, [], form)
        updates = [Update(0, token) for token in tokens if token != END] + [Update(0, END, finish="stop")]
        return joined([piece for update in updates for piece in choice.add([update]).pieces])

    def parse(self, text, form):
        assert self.accepts(text, form), text
        return self.read(self.tokenizer.encode(text), form)


@pytest.fixture(scope="module", params=["control", "added", "text"])
def markers(request):
    return request.param


@pytest.fixture(scope="module", params=SYNTAXES)
def syntax(request):
    return SYNTAXES[request.param]


@pytest.fixture(scope="module")
def model(syntax, markers, tmp_path_factory):
    return Model(write_text_files(tmp_path_factory.mktemp("syntax"), syntax.template, markers))


def as_calls(pairs):
    return [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, (name, arguments) in zip(IDS, pairs, strict=False)
    ]


def calls_in(pieces):
    names, arguments = ([text for kind, text in pieces if kind == wanted] for wanted in ("call", "arguments"))
    return list(zip(names, map(json.loads, arguments), strict=True))


def test_the_templates_own_syntax_is_found(syntax, model):
    assert model.template.tool_format.write(as_calls(ARGUMENTS[:1])) == syntax.call
    assert bool(model.template.channels.think) == bool(syntax.thinking)
    if syntax.thinking:
        form = model.form(reasoning=model.template.channels.reasoning_after(model.template.render([QUESTION])))
        assert model.parse(syntax.thinking, form) == [("reasoning", "Hm"), ("content", "Yes")]


@pytest.mark.parametrize("must_call", [False, True])
def test_a_call_comes_back_as_it_was_and_the_template_writes_the_same_text(model, must_call):
    tool_format = model.template.tool_format
    form = model.form(must_call=must_call)
    several = [ARGUMENTS] if tool_format.separator is not None else []
    for pairs in [*([pair] for pair in ARGUMENTS), *several]:
        text = tool_format.write(as_calls(pairs))
        pieces = model.parse(text, form)
        assert json.dumps(calls_in(pieces)) == json.dumps(pairs)
        assert {kind for kind, _ in pieces} == {"call", "arguments"}
        turn = {"role": "assistant", "content": "", "tool_calls": as_calls(pairs)}
        tools = [{"type": "function", "function": {"name": name}} for name in TOOLS]
        assert text in model.tokenizer.unquote(model.template.render([QUESTION, turn], tools))


@pytest.mark.parametrize(
    "pair",
    [
        ("note", {"urgent": True}),
        ("note", {"text": "a", "urgent": "yes"}),
        ("plot", {"points": [{"x": 10}]}),
        ("plot", {"points": [{"label": "long", "x": 1}]}),
        ("mixed", {"choice": 3}),
        ("exact", {"code": "AB77"}),
        ("exact", {"day": "2024-02-30"}),
        ("exact", {"word": "a"}),
        ("free", {"other": 1}),
    ],
    ids=str,
)
def test_arguments_that_break_their_schema_are_not_allowed(model, pair):
    assert not model.accepts(model.template.tool_format.write(as_calls([pair])), model.form(must_call=True))


def wander(model, constraint, generator, fragments):
    """A reply that the grammar allows. It prefers the tokens of the fragments, and so gets past free text."""
    favourites = [model.tokenizer.encode(fragment) for fragment in fragments if fragment] + [[END]]
    tokens = constraint.advance(None)
    planned = []
    while not constraint.is_complete:
        allowed = np.unpackbits(constraint.masks[0].view(np.uint8), bitorder="little")
        if not planned or not allowed[planned[0]]:
            liked = [each for each in favourites if allowed[each[0]]]
            is_liked = liked and generator.random() < 0.8
            planned = list(generator.choice(liked)) if is_liked else [int(generator.choice(allowed.nonzero()[0]))]
        token = planned.pop(0)
        tokens += [token, *constraint.advance(token)]
    return tokens


def test_whatever_the_grammar_allows_is_a_valid_call(model):
    generator = random.Random(0)
    tool_format = model.template.tool_format
    channels = model.template.channels
    fragments = [*tool_format.fixed_texts(), channels.think, channels.think_end, *"\"'\\]}1\n", "None", "true"]
    fragments += [tool_format.opener + tool_format.head("mixed", IDS[0])]
    for _ in range(25):
        form = model.form(
            reasoning=generator.choice(["no", "maybe", "begun"]) if channels.think else "no",
            schema=generator.choice([None, None, POINT]),
            must_call=generator.random() < 0.7,
            parallel=generator.random() < 0.5,
            strict_tools=frozenset(generator.sample(list(TOOLS), 3)),
        )
        tokens = wander(model, model.start(form), generator, fragments)
        pieces = model.read(tokens, form)
        calls = calls_in(pieces)
        for name, arguments in calls:
            jsonschema.validate(arguments, TOOLS[name], format_checker=jsonschema.FormatChecker())
        assert form.must_call <= len(calls) <= (MAX_CALLS if form.parallel else 1), model.tokenizer.decode(tokens)
        if form.schema and not calls:
            jsonschema.validate(json.loads(dict(pieces)["content"]), POINT)


def test_a_reply_may_be_cut_anywhere_and_its_arguments_stream(model):
    form = model.form()
    tokens = model.tokenizer.encode(model.template.tool_format.write(as_calls([("note", {"text": "abcdefgh"})])))
    seen = {dict(model.read(tokens[:cut], form)).get("arguments") for cut in range(len(tokens) + 1)}
    assert {'{"text": "abc', '{"text": "abcd', '{"text": "abcdefgh"}'} <= seen


def test_prose_stays_prose(model):
    answer = model.template.channels.answer
    for text in ["Just words", "[1] and {x}", "<tool"]:
        assert model.parse(answer + text, model.form()) == [("content", text)]


@pytest.mark.parametrize("budget", [0, 1, 9, 500])
def test_thoughts_end_within_their_budget(model, budget):
    channels = model.template.channels
    if not channels.think:
        pytest.skip("this syntax has no thoughts")
    form = model.form(reasoning="maybe", tools={}, limits_reasoning=True)
    closing = model.tokenizer.encode(channels.think_end)
    limit = ReasoningBudget(budget, channels.think.encode(), channels.think_end.encode(), closing)

    def reply(thoughts):
        constraint = BudgetConstraint(model.start(form), limit, model.compiler.token_bytes)
        tokens = constraint.advance(None)

        def write(text, start):
            """For as long as nothing else is forced."""
            wanted = model.tokenizer.encode(text)
            while (done := len(tokens) - start) < len(wanted) and tokens[start:] == wanted[:done]:
                tokens.extend([wanted[done], *constraint.advance(wanted[done])])

        write(thoughts, start=0)
        ends = [end for end in range(len(tokens) + 1) if tokens[:end][-len(closing) :] == closing]
        write(channels.answer + "Yes, " * 9, start=min(ends, default=0))
        return tokens

    if not channels.answer:
        assert model.read(reply(""), form) == [("content", "Yes, " * 9)]
    pieces = dict(model.read(reply(channels.think + "橶" * 20 + channels.think_end), form))
    num_left = budget - len(model.tokenizer.encode(channels.think))
    assert pieces.get("reasoning", "") == "橶" * min(-(-num_left // 3), 20)  # a character is three tokens
    assert pieces["content"] == "Yes, " * 9


def model_of(folder, source):
    return Model(write_text_files(folder, source, "control"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("bare", '<|python_tag|>{"name": "note", "parameters": {"text": "a"}}'),
        ("channels", '<|channel|>commentary to=functions.note <|constrain|>json<|message|>{"text": "a"}'),
        ("xml", "<tool_call>\n<function=note>\n<parameter=text>\na</parameter>\n</function>\n</tool_call>"),
    ],
)
def test_ways_that_models_write_and_templates_do_not(tmp_path, name, text):
    model = model_of(tmp_path, SYNTAXES[name].template)
    assert calls_in(model.parse(text, model.form())) == [("note", {"text": "a"})]


@pytest.mark.parametrize(
    ("hint", "expected"), [("<tool_call>", HERMES), ("<|tool_call|>", GRANITE), ("<|tool_list_start|>", LFM2)]
)
def test_a_template_that_shows_no_calls_gets_its_familys_as_text(tmp_path, hint, expected):
    model = model_of(tmp_path, hint + template("{{ m.content }}"))
    assert replace(model.template.tool_format, variants=()) == expected
    turn = {"role": "assistant", "content": "", "tool_calls": as_calls(ARGUMENTS[:2])}
    assert expected.write(turn["tool_calls"]) in model.template.render([QUESTION, turn])
    assert calls_in(model.parse(expected.write(as_calls(ARGUMENTS)), model.form())) == ARGUMENTS


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1,)])
@pytest.mark.parametrize("name", ["bare", "channels"])
def test_a_template_that_takes_one_call_a_turn_loses_none(tmp_path, name, order):
    model = model_of(tmp_path, SYNTAXES[name].template)
    calls = as_calls([("note", {"text": f"call{index}"}) for index in range(3)])
    results = [{"role": "tool", "tool_call_id": IDS[index], "content": f"result{index}"} for index in order]
    text = model.template.render([QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results])
    places = [text.index(f"{kind}{index}") for index in order for kind in ("call", "result")]
    assert places == sorted(places)
    assert [text.count(f"call{index}") for index in range(3)] == [1, 1, 1]


def test_past_thoughts_go_under_the_key_that_the_template_reads(tmp_path):
    model = model_of(tmp_path, SYNTAXES["channels"].template)
    turn = {"role": "assistant", "content": "Yes", "reasoning_content": "Hm"}
    assert SYNTAXES["channels"].thinking in model.template.render([QUESTION, turn, QUESTION])


def test_a_clients_text_never_becomes_a_control_token_in_a_grammar(tmp_path):
    model = model_of(tmp_path, SYNTAXES["quoted"].template)
    form = model.form(tools={"note": closed(["text"], text={"const": "<call|>"})}, must_call=True, parallel=False)
    tokens = wander(model, model.start(form), random.Random(0), [])
    assert tokens.count(model.tokenizer.added["<call|>"]) == 1
    assert calls_in(model.read(tokens, form)) == [("note", {"text": "<call|>"})]


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        (closed(a=of("array", uniqueItems=True)), "uniqueItems"),
        (of("object", minProperties=1), "minProperties"),
        (closed(a={"type": ["string", "integer"], "minimum": 1}), "bounds"),
        (closed(**{"a>\nb": {}}), "no way to write"),
    ],
)
def test_what_a_strict_tool_cannot_have_in_xml(tmp_path, schema, reason):
    model = model_of(tmp_path, SYNTAXES["xml"].template)
    with pytest.raises(InvalidSchema, match=reason):
        write_grammar(model.form(tools={"a": schema}, strict_tools=frozenset("a")), model.tokenizer)
