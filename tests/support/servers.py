"""Real server processes, on loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
import psutil

REDPOLL = os.environ.get("TESTED_COMMAND") or str(Path(sys.executable).parent / "redpoll")


class Server:
    def __init__(self, process, log):
        self.process, self.log, self.banner = process, log, ""
        for line in process.stdout:
            self.banner += line
            if line.startswith("curl"):
                break
        else:
            raise RuntimeError(f"the server did not start: {self.stderr()}")
        self.url = re.search(r"Serving +(\S+)/v1", self.banner)[1]
        self.http = httpx.Client(base_url=self.url, timeout=120)
        self.sdk = self.client(_strict_response_validation=True)
        self.lax_sdk = self.client()  # strict mode wrongly rejects streamed completions and echoed logprobs
        self.model = re.search(r"Model +([^,\n]+)", self.banner)[1]

    def client(self, api_key="none", **options):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, **options)

    def complete(self, prompt="Hello", **options):
        lax = options.get("stream") or options.get("echo")
        return (self.lax_sdk if lax else self.sdk).completions.create(model=self.model, prompt=prompt, **options)

    def chat(self, messages="Hello", **options):
        return self.sdk.chat.completions.create(model=self.model, messages=as_messages(messages), **options)

    def events(self, path, body):
        lines = self.http.post(path, json=body | {"stream": True}).text.splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]

    def metric(self, name):
        """Summed over its labels."""
        return sum(map(float, re.findall(rf"^redpoll_{name}(?:{{.*}})? (\S+)$", self.http.get("/metrics").text, re.M)))

    def connect(self, body=None, length=None):
        """A raw socket, on which a completion has been asked for if there is a body."""
        connection = socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), timeout=60)
        if body is not None:
            data = json.dumps(body).encode()
            head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(data)}\r\n\r\n"
            connection.sendall(head.encode() + data)
        return connection

    def stderr(self):
        return Path(self.log.name).read_text()

    @property
    def engine(self):
        return psutil.Process(self.process.pid).children()[0]


def as_messages(messages):
    return [{"role": "user", "content": messages}] if isinstance(messages, str) else messages


@contextmanager
def serving(*arguments, command=REDPOLL, **options):
    with tempfile.NamedTemporaryFile("w") as log:
        line = [command, "serve", "--port", "0", *map(str, arguments)]
        with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=log, text=True, **options) as process:
            try:
                yield Server(process, log)
            finally:
                process.terminate()


def failure(*arguments, **variables):
    command = [REDPOLL, "serve", "--port", "0", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=os.environ | variables)
    assert done.returncode != 0
    [line] = done.stderr.splitlines()
    return line


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
