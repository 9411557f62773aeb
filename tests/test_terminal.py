import socket
import subprocess

from support.servers import REDPOLL


def chat(*arguments, typed=""):
    return subprocess.run([REDPOLL, "chat", *arguments], input=typed, capture_output=True, text=True, timeout=120)


def test_a_conversation_keeps_its_turns_and_survives_a_refusal(smol):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    first = smol.chat(messages, temperature=0).choices[0].message.content
    messages += [{"role": "assistant", "content": first}, {"role": "user", "content": "And of Italy?"}]
    second = smol.chat(messages, temperature=0).choices[0].message.content
    lines = [messages[0]["content"], "long " * 9000, messages[2]["content"], "/clear", messages[0]["content"]]
    done = chat(f"{smol.url}/v1/", "--temperature", "0", typed="\n".join(lines))
    assert done.stdout == f"{first}\n{second}\n{first}\n"
    assert "maximum context length" in done.stderr


def test_no_server_is_one_clear_line():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        done = chat(f"127.0.0.1:{unused.getsockname()[1]}")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "no answer from" in done.stderr
