"""Time heavy requests beside a bystander: python tests/stalls.py [WORD...] runs those whose names have a WORD.

For each it prints the longest wait for /health, which is the event loop's; the longest gap in another client's stream,
which is the engine's too; and how far the two processes' memory rose. The model is tiny, so a step is short.
"""

import json
import multiprocessing
import sys
import threading
import time

import httpx
import psutil

from support.families import ALTERNATING, chat_model, sentencepiece
from support.models import EMBED, RERANK, edited
from support.servers import as_messages, serving

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
CONTEXT = 32_768
CALL = {"id": "a", "type": "function", "function": {"name": "a", "arguments": "{}"}}
WORDS = "the quick brown fox "


def chat(**fields):
    return CHAT, {"messages": as_messages("Hi"), "max_tokens": 12} | fields


def shaped(schema, strict=False, **fields):
    shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": strict}}
    return chat(response_format=shape, **fields)


def keyed(count, schema):
    return {"type": "object", "properties": {f"key{index}": schema(index) for index in range(count)}}


def tools(count, schema):
    return [{"type": "function", "function": {"name": f"t{at}", "parameters": schema}} for at in range(count)]


def cases():
    long_run = {"type": "array", "minItems": 10_000, "items": {"const": WORDS * 600}}
    patterns = keyed(1500, lambda at: {"type": "string", "pattern": f"^[a-z]{{1,{at + 50}}}(?=x)\\w+$"})
    layers = {f"{at}": {"anyOf": [{"$ref": f"#/$defs/{at + 1}", "minimum": n} for n in (1, 2)]} for at in range(40)}
    logprobs = {"logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    yield "nothing", *chat()
    for strict in (False, True):
        yield f"forced run, {strict=}", *shaped(long_run, strict)
        yield f"short forced run, n=128, {strict=}", *shaped({"const": WORDS * 400}, strict, n=128)
        yield f"1,900 keys, n=128, {strict=}", *shaped(keyed(1900, lambda _: {"type": "string"}), strict, n=128)
        yield f"1,500 patterns, {strict=}", *shaped(patterns, strict)
        yield f"hard pattern, n=128, {strict=}", *shaped({"type": "string", "pattern": "a.{30}b$"}, strict, n=128)
        yield f"long enum, {strict=}", *shaped({"enum": [f"w{at}" for at in range(12_000)]}, strict)
        yield f"doubling references, {strict=}", *shaped({"$ref": "#/$defs/0", "$defs": layers | {"40": {}}}, strict)
        yield f"large bounds, {strict=}", *shaped({"type": "array", "minItems": 10**8, "maxItems": 10**9}, strict)
    yield "128 tools", *chat(tools=tools(128, keyed(3, lambda _: {"type": "string"})), tool_choice="required")
    yield "echo, n=128", COMPLETIONS, {"prompt": [5] * 1000, "echo": True, "logprobs": 20, "n": 128, "max_tokens": 1}
    yield "logprobs, n=128", *chat(n=128, max_tokens=300, **logprobs)
    yield "logprobs, n=128, streamed", *chat(n=128, max_tokens=300, stream=True, **logprobs)
    long_response = {"input": "Hi", "max_output_tokens": 8000, "top_logprobs": 20, "ignore_eos": True}
    yield "a response with logprobs", RESPONSES, long_response | {"stream": True}
    yield "stops", *chat(n=128, max_tokens=1100, logit_bias={"100": 100}, stop=["a" * 999 + "b"] * 32)
    yield (
        "500,000 calls",
        *chat(messages=[{"role": "assistant", "tool_calls": [{"function": {"name": "a"}}] * 500_000}]),
    )
    yield "10,000 calls", *chat(messages=[*as_messages("Hi"), {"role": "assistant", "tool_calls": [CALL] * 10_000}])
    nested = CALL | {"function": {"name": "a", "arguments": json.dumps([[]] * 100_000)}}
    yield "large arguments", *chat(messages=[{"role": "assistant", "tool_calls": [nested] * 35}])
    yield "10,000 messages", *chat(messages=[{"role": role, "content": "a"} for role in ("user", "assistant")] * 5000)
    parts = [{"type": "text", "text": "a"}] * 10_000
    yield "parts", *chat(messages=[{"role": "user", "content": parts}] * 12)
    yield "tool results", *chat(messages=[{"role": "tool", "content": WORDS * 75}] * 9999)
    yield "markers", *chat(messages=as_messages("<s>" * 300_000))
    yield "near markers", *chat(messages=as_messages("[" * 1_000_000))
    yield "a 15 MB prompt", COMPLETIONS, {"prompt": WORDS * 750_000}
    yield "a 15 MB prediction", *chat(prediction={"type": "content", "content": WORDS * 750_000}, n=16)
    yield "128 prompts of ids", COMPLETIONS, {"prompt": [[5] * 9_000] * 128, "max_tokens": 1}
    yield "ignored lists, over the limit", *chat(ignored=[[]] * 4_000_000)
    yield "ignored lists", *chat(ignored=[[]] * 199_000)
    yield "ignored keys", *chat(**{f"k{at}": 0 for at in range(249_000)})
    yield "ignored floats", *chat(ignored=[0.5] * 1_190_000)
    yield "ignored long numbers", *chat(ignored=[10**4000] * 4000)
    yield "ignored escapes", *chat(ignored="\\" * 8_000_000)
    yield "10,000 items", RESPONSES, {"input": as_messages("a") * 10_000, "max_output_tokens": 1}
    yield "tokenize", "/tokenize", {"prompt": WORDS * 26_000}
    yield "detokenize", "/detokenize", {"tokens": [70] * 524_288}
    yield "embed one word", "/v1/embeddings", {"input": "a" * 16_000_000, "truncate": True}
    yield "embed 64 words", "/v1/embeddings", {"input": ["a" * 250_000] * 64}
    yield "embed 2,048 texts", "/v1/embeddings", {"input": ["A redpoll"] * 2048}
    yield "rank 2,048 texts", "/v1/rerank", {"query": "birds", "documents": ["A redpoll"] * 2048}


def bystander(url, waits):
    """In a process of its own, so that the heavy client does not hold it up."""

    def stream():
        body = {"prompt": [5], "max_tokens": 1500, "ignore_eos": True, "stream": True, "logit_bias": {"100": 100}}
        with httpx.Client(timeout=600) as http:
            while True:
                last = time.perf_counter()
                with http.stream("POST", url + COMPLETIONS, json=body) as response:
                    for _ in response.iter_raw():
                        waits[1], last = max(waits[1], time.perf_counter() - last), time.perf_counter()

    threading.Thread(target=stream, daemon=True).start()
    with httpx.Client(timeout=600) as http:
        while True:
            started = time.perf_counter()
            http.get(f"{url}/health")
            waits[0] = max(waits[0], time.perf_counter() - started)
            time.sleep(0.005)


def measure(server, path, body, waits):
    processes, data = [psutil.Process(server.process.pid), server.engine], json.dumps(body).encode()
    sizes, done = [], threading.Event()

    def watch():
        while not sizes or not done.wait(0.02):
            sizes.append(sum(each.memory_info().rss for each in processes))

    threading.Thread(target=watch).start()
    time.sleep(0.1)
    waits[:], started = [0, 0], time.perf_counter()
    with server.http.stream("POST", path, content=data) as response:
        size = sum(map(len, response.iter_raw()))
    seconds = time.perf_counter() - started
    time.sleep(0.3)
    done.set()
    figures = f"{seconds:8.2f}{1e3 * waits[0]:9.0f}{1e3 * waits[1]:9.0f}{(max(sizes) - sizes[0]) >> 20:8}{size >> 20:9}"
    return f"{response.status_code:6}{figures}"


if __name__ == "__main__":
    folder = chat_model("stalls", sentencepiece(), ALTERNATING)
    edited(folder, folder.with_name("long"), max_position_embeddings=CONTEXT)
    with serving(folder.with_name("long"), EMBED, RERANK) as server:
        waits = multiprocessing.Array("d", 2)
        (other := multiprocessing.Process(target=bystander, args=(server.url, waits), daemon=True)).start()
        print(f"{'':40}status seconds  loop ms   gap ms      MB reply MB")
        for name, path, body in cases():
            if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
                print(f"{name:40}{measure(server, path, body, waits)}", flush=True)
        other.terminate()
