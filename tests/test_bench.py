import json
import subprocess

import pytest

from redpoll.server.cli.bench.prompts import read_prompts
from redpoll.server.cli.http_client import Refused
from support.servers import REDPOLL


def test_two_servers_are_timed_and_compared(gpt2, smol, tmp_path):
    flags = ["--clients", "2", "--requests", "3", "--rounds", "1", "--max-tokens", "4", "--json", tmp_path / "out.json"]
    extra = ["--extra", '{"logit_bias": {"3290": 100}}']
    table = subprocess.check_output([REDPOLL, "bench", f"a={gpt2.url}", f"b={smol.url}/v1", *flags, *extra], text=True)
    assert [line.split()[0] for line in table.splitlines()] == ["out", "a", "b"]
    a, b = json.loads((tmp_path / "out.json").read_text())
    assert b["first_server_ratio"] == pytest.approx(a["output_tokens_per_second"] / b["output_tokens_per_second"])
    assert 0 < a["first_token_ms"]["median"] <= a["first_token_ms"]["p99"]
    assert a["gap_ms"]["p99"] > 0


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "One\r\n\r\n{two}\u2028é\r\n"),
        ("p.jsonl", '{"text": "One"}\n\n{"messages": [{"role": "user", "content": "{two}\u2028é"}]}'),
    ],
)
def test_prompt_files(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode("utf-8-sig"))
    assert [messages[0]["content"] for messages in read_prompts(tmp_path / name)] == ["One", "{two}\u2028é"]


def test_a_bad_line_is_named(tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": "One"}\n{"question": "Two"}')
    with pytest.raises(Refused, match="line 2"):
        read_prompts(tmp_path / "p.jsonl")
