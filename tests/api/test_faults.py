"""Nothing that one client does may harm another. Each fault runs beside a bystander, on real sockets."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from support.models import DISTIL
from support.servers import as_messages, eventually, serving

QUEUE = 8
LONG = {"prompt": "Hi", "max_tokens": 1000, "ignore_eos": True}
BYSTANDER = {"prompt": "Once", "max_tokens": 150, "seed": 1, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def strict():
    limits = ["--max-requests", QUEUE, "--client-timeout", 2, "--cache-tokens", 16_384, "--log-format", "json"]
    with serving(DISTIL, *limits) as server:
        server.expected = server.complete(**BYSTANDER).choices[0].text
        yield server


@pytest.fixture
def server(strict):
    stream = strict.complete(**BYSTANDER, stream=True)
    with ThreadPoolExecutor(1) as pool:
        bystander = pool.submit(lambda: "".join(chunk.choices[0].text for chunk in stream))
        yield strict
        assert bystander.result() == strict.expected
    assert strict.http.get("/health").status_code == 200
    assert strict.complete(max_tokens=1, logit_bias={"3290": 100}).choices[0].text == " dog"
    eventually(lambda: strict.metric("kv_blocks_used") == strict.metric("requests_waiting") == 0)
    assert not re.search(r'status="5', strict.http.get("/metrics").text)
    assert "Traceback" not in strict.stderr()


def logged(server, **fields):
    lines = [json.loads(line) for line in server.stderr().splitlines() if line.startswith("{")]
    return [line for line in lines if fields.items() <= line.items()]


def test_bad_ids_numbers_and_schemas(server):
    loop = {"type": "json_schema", "json_schema": {"schema": {"$ref": "#"}}}
    for path, body in [
        ("/v1/completions", {"prompt": [2**31]}),
        ("/v1/completions", {"prompt": "a", "temperature": float("nan")}),
        ("/v1/completions", {"prompt": [[0.5] * 1000] * 128}),
        ("/v1/completions", {"prompt": ["word " * 20_000] * 128}),
        ("/v1/chat/completions", {"messages": as_messages("a"), "response_format": loop}),
        ("/v1/chat/completions", {"messages": as_messages("x" * 15_000_000)}),
    ]:
        response = server.http.post(path, content=json.dumps(body))
        assert (response.status_code, len(response.content) < 500) == (400, True)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts_the_work(server, stream):
    before = len(logged(server, outcome="client_left"))
    with server.connect(LONG | {"n": 8, "stream": stream}):
        eventually(lambda: server.metric("requests_running") >= 8)
    eventually(lambda: len(logged(server, outcome="client_left")) > before)
    assert logged(server, outcome="client_left")[-1]["output_tokens"] < 8000


def test_a_body_is_refused_by_its_length_or_as_it_arrives(server):
    with server.connect({}, length=17 << 20) as connection:
        assert b" 413 " in connection.recv(100)
    response = server.http.post("/v1/completions", content=(b" " * (1 << 20) for _ in range(17)))
    assert response.status_code == 413


def test_a_body_that_stalls_loses_its_place(server):
    with server.connect({}, length=100) as connection:
        assert b" 408 " in connection.recv(100)


def test_endless_headers_are_cut_off(server):
    with server.connect() as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET /health HTTP/1.1\r\nX-Long: ")
        for _ in range(1000):
            connection.sendall(b"a" * 65_536)


def test_a_client_that_stops_reading_is_dropped(server):
    before = len(logged(server, outcome="client_left"))
    with server.connect(LONG | {"n": 12, "stream": True, "logprobs": 20}) as connection:
        eventually(lambda: len(logged(server, outcome="client_left")) > before, seconds=60)
        with pytest.raises(ConnectionResetError):
            while connection.recv(1 << 20):
                pass


def test_four_times_the_queue_gives_whole_answers_and_429s(server):
    def ask(_):
        body = LONG | {"max_tokens": 100, "logit_bias": {"3290": 100}}
        return httpx.post(f"{server.url}/v1/completions", json=body, timeout=120)

    with ThreadPoolExecutor(4 * QUEUE) as pool:
        responses = list(pool.map(ask, range(4 * QUEUE)))
    assert {response.status_code for response in responses} == {200, 429}
    for response in responses:
        if response.status_code == 200:
            assert response.json()["choices"][0]["text"] == " dog" * 100
        else:
            assert (response.headers["retry-after"], response.json()["error"]["code"]) == ("1", "queue_full")


def test_many_choices_that_fill_the_cache_do_not_shut_others_out(server):
    with server.connect(LONG | {"n": 128}):
        eventually(lambda: server.metric("requests_running") >= 128)
        assert server.complete(max_tokens=5, extra_body={"ignore_eos": True}).usage.completion_tokens == 5
        assert server.metric("requests_running") > 100


def test_prompt_logprobs_do_not_take_prompt_times_vocabulary_of_memory(server):
    before = server.engine.memory_info().rss
    server.complete([13] * 1000, echo=True, logprobs=20, max_tokens=0)
    assert server.engine.memory_info().rss - before < 1000 * 50257 * 4 / 2


def test_unknown_paths_make_no_series_and_no_log_text(server):
    for index in range(20):
        server.http.get(f"/private-{index}")
        server.http.get(f"/v1/models/private-{index}")
    server.complete("A private prompt", max_tokens=1)
    assert "private" not in server.http.get("/metrics").text + server.stderr()


def test_a_request_has_one_log_line_with_its_id_and_moves_the_metrics(strict):
    names = ["prompt_tokens_total", "output_tokens_total", "cached_tokens_total", "queue_seconds_count"]
    names += ["first_token_seconds_count"]
    body = LONG | {"prompt": list(range(500, 540)), "max_tokens": 60, "logit_bias": {"3290": 100}}
    before = list(map(strict.metric, names))
    ids = [
        strict.http.post("/v1/completions", json=body, headers={"x-request-id": given}) for given in ("my-id", "a b")
    ]
    assert [strict.metric(name) - old for name, old in zip(names, before, strict=True)] == [80, 120, 39, 2, 2]
    assert strict.metric("draft_tokens_total") >= strict.metric("draft_tokens_accepted_total") > 0
    assert strict.metric("gap_seconds_count") > 0
    first, second = (response.headers["x-request-id"] for response in ids)
    assert (first, len(second)) == ("my-id", 24)
    [line] = logged(strict, id=second)
    assert (line["route"], line["status"], line["output_tokens"]) == ("/v1/completions", 200, 60)


def test_an_idle_server_uses_no_cpu(strict):
    def seconds():
        return sum(sum(each.cpu_times()[:2]) for each in (psutil.Process(strict.process.pid), strict.engine))

    def is_idle():
        before = seconds()
        time.sleep(2)
        return seconds() == before

    eventually(is_idle)


@pytest.mark.parametrize("is_strict", [False, True])
def test_a_forced_run_costs_only_the_tokens_that_are_asked_for(server, is_strict):
    schema = {"type": "array", "minItems": 10_000, "items": {"const": "word " * 240}}
    shape = {"type": "json_schema", "json_schema": {"name": "long", "schema": schema, "strict": is_strict}}
    before = server.engine.memory_info().rss
    choice = server.chat(response_format=shape, max_tokens=12).choices[0]
    assert json.dumps(["word " * 240]).startswith(choice.message.content)
    assert (choice.finish_reason, server.engine.memory_info().rss - before < 100 << 20) == ("length", True)


def test_a_large_reply_is_sent_as_it_is_written(server):
    body = {"prompt": list(range(500)), "echo": True, "logprobs": 20, "n": 128, "max_tokens": 1}
    process = psutil.Process(server.process.pid)
    before = process.memory_info().rss
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        grown, data = process.memory_info().rss - before, response.read()
    assert "content-length" not in response.headers
    assert grown < len(data) / 2
    assert [len(choice["logprobs"]["top_logprobs"]) for choice in json.loads(data)["choices"]] == [501] * 128


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"ignored": [[]] * 1_000_000}, "over 200,000 arrays and objects"),
        ({"ignored": [0] * 3_000_000}, "over 1,200,000 values"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "a"}}] * 10_001}]}, "at most 10000"),
        ({"messages": [{"role": "tool", "content": "word " * 300}] * 9999}, "over 262144 characters"),
        ({"chat_template_kwargs": {"a": ["word"] * 100_000}}, "over 64 KiB"),
    ],
    ids=["lists", "numbers", "calls", "results", "variables"],
)
def test_every_list_is_bounded(server, fields, words):
    response = server.http.post("/v1/chat/completions", json={"messages": as_messages("Hi"), "max_tokens": 1} | fields)
    assert words in response.json()["error"]["message"]


def test_brackets_and_escapes_in_a_string_are_not_counted(server):
    body = {"prompt": "Hi", "max_tokens": 1, "ignored": ['[{,\\"\\' * 700_001, "\\" * 300_001, "[" * 300_000]}
    assert server.http.post("/v1/completions", json=body).status_code == 200


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"max_tokens": 5000}, (DISTIL, "context_length_exceeded", "prompt")),
        ({"temperature": 9}, (DISTIL, "none", "temperature")),
        ({"model": "gpt-4o"}, ("gpt-4o", "model_not_found", "model")),
        ({"model": "two\nlines"}, ("other", "model_not_found", "model")),
    ],
)
def test_a_refusal_is_logged_with_its_cause(strict, fields, expected):
    request_id = strict.http.post("/v1/completions", json={"prompt": "Hi"} | fields).headers["x-request-id"]
    eventually(lambda: logged(strict, id=request_id))
    [line] = logged(strict, id=request_id)
    assert (line["model"], line["code"], line["param"]) == expected
