import json
import subprocess

import pytest

from redpoll.server.cli.bench.prompts import built_in_documents, built_in_questions, read_prompts
from redpoll.server.cli.bench.workloads import CONVERSATION, DOCUMENT, SOLO, WORKLOADS, is_ticket, read_texts
from redpoll.server.cli.http_client import Refused
from support.servers import REDPOLL

TICKET = {"subject": "Tides", "department": "science", "is_urgent": False, "tags": ["moon"]}


def bench(*arguments):
    return subprocess.run([REDPOLL, "bench", *arguments], capture_output=True, text=True, timeout=300)


def run_workloads(tmp_path, *arguments):
    """The table's lines, and the results by workload."""
    done = bench(*arguments, "--rounds", "1", "--json", tmp_path / "out.json")
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "out.json").read_text())
    return done.stdout.splitlines(), {result["workload"]: result["servers"] for result in results}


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
        ("spec.jsonl", '{"turns": ["One", "And?"]}\n{"turns": ["{two}\u2028é"]}'),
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


def test_every_workload_runs_and_json_that_is_cut_off_counts_for_nothing(smol, tmp_path):
    table, results = run_workloads(tmp_path, f"a={smol.url}", "--workloads", "all", "--extra", '{"max_tokens": 2}')
    assert [line.split()[0] for line in table] == ["workload", *WORKLOADS]
    rates = {name: server["tokens_per_second"] for name, [server] in results.items()}
    assert rates.pop("structured") == 0
    assert list(rates) == ["solo", "crowd", "document", "conversation"]
    assert min(rates.values()) > 0


def test_valid_json_is_counted(smol, tmp_path):
    _, results = run_workloads(tmp_path, smol.url, "--workloads", "structured")
    assert results["structured"][0]["tokens_per_second"] > 0


def test_raw_workloads_compare_servers_and_skip_structured(gpt2, smol, tmp_path):
    flags = ["--raw", "--workloads", "conversation,structured", "--extra", '{"max_tokens": 2}']
    (header, row), results = run_workloads(tmp_path, f"a={gpt2.url}", f"b={smol.url}", *flags)
    a, b = results.pop("conversation")
    assert not results
    ratio = a["tokens_per_second"] / b["tokens_per_second"]
    assert b["first_server_ratio"] == pytest.approx(ratio)
    assert header.split() == ["workload", "a", "b", "a/b", "unit"]
    assert row.split()[1:4] == [f"{a['tokens_per_second']:.1f}", f"{b['tokens_per_second']:.1f}", f"{ratio:.2f}x"]


def test_only_json_that_matches_the_schema_is_valid():
    assert is_ticket(json.dumps(TICKET))
    assert not is_ticket(json.dumps(TICKET)[:-1])
    for change in [{"subject": "a" * 61}, {"department": "x"}, {"is_urgent": "no"}, {"tags": ["a"] * 4}, {"more": 1}]:
        assert not is_ticket(json.dumps(TICKET | change))


def test_three_rounds_repeat_no_built_in_text():
    texts = read_texts(None, list(WORKLOADS.values()))
    sent = []
    for workload in list(WORKLOADS.values()) * 3:
        jobs = workload.draw_jobs(texts)
        sent += [job.text for job in jobs]
        sent += {job.system_message for job in jobs if job.system_message}
    untagged = [text.partition(". ")[2][:100] for text in sent]
    assert len(set(untagged)) == len(sent) == 3 * (6 + 32 + 4 + 4 + 1 + 8)
    assert max(map(len, built_in_questions())) < 600
    assert set(map(len, built_in_documents())) == {3000}


def test_a_file_gives_questions_and_documents_by_length(tmp_path):
    path = tmp_path / "p.txt"
    path.write_text("\n".join(["Why?", "m" * 1000, "d" * 4000]))
    texts = read_texts(path, [CONVERSATION])
    assert {next(texts.questions) for _ in range(3)} == {"Why?"}
    assert {next(texts.documents) for _ in range(3)} == {"d" * 3000}
    path.write_text("Why?")
    assert next(read_texts(path, [SOLO]).questions) == "Why?"
    with pytest.raises(Refused, match="document needs a prompt over 2000"):
        read_texts(path, [SOLO, DOCUMENT])


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--workloads", "solo", "--clients", "1"], "--clients cannot be used with --workloads"),
        (["--workloads", "solo,sprint"], "no workload 'sprint'"),
        (["--workloads", "structured", "--raw"], "--raw cannot be used with structured"),
        (["host"], "host must come first"),
    ],
)
def test_contradictory_flags_are_refused(smol, flags, problem):
    done = bench(smol.url, *flags)
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert problem in line


@pytest.mark.parametrize("mode", ["engine", "host"])
def test_the_other_modes_have_help(mode):
    assert f"redpoll bench {mode}" in bench("--help").stdout
    assert bench(mode, "--help").stdout.startswith(f"usage: redpoll bench {mode}")


@pytest.mark.slow
def test_the_engine_benchmark_gives_each_case_its_shares_of_the_ceiling():
    flags = "--backend cpu --shapes gpt2 --batches 2 --tokens 8 4 --long-prompt 300 --baseline-seconds 0"
    rows = [line.split() for line in bench("engine", *flags.split()).stdout.splitlines()[2:]]
    assert [row[:3] for row in rows] == [["gpt2", "2", "8"], ["gpt2", "1", "300"]]
    assert all(row[-3].endswith("%") and row[-1].endswith("%") for row in rows)
