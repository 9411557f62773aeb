"""Real clients, with nothing changed but the base URL. .ci/clients installs and runs them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import BaseModel, Field

from support.servers import serving

os.environ |= {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "HF_DATASETS_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
}
BIN = Path(sys.executable).parent
QUESTION = "What is the capital of France?"


class City(BaseModel):
    """Look up a city."""

    city: str = Field(max_length=12)


def test_langchain(smol):
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(base_url=f"{smol.url}/v1", api_key="none", model=smol.model, temperature=0)
    assert "Paris" in "".join(chunk.content for chunk in chat.stream(QUESTION))
    assert isinstance(chat.with_structured_output(City).invoke(QUESTION), City)
    [call] = chat.bind_tools([City], tool_choice="City").invoke(QUESTION).tool_calls
    assert City(**call["args"])


def test_openai_agents(smol):
    import agents
    import openai

    agents.set_default_openai_client(openai.AsyncOpenAI(base_url=f"{smol.url}/v1", api_key="none"), False)
    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool
    def weather(city: str) -> str:
        """Today's weather."""
        asked.append(city)
        return "Hail"

    settings = agents.ModelSettings(tool_choice="weather", temperature=0, max_tokens=200)
    agent = agents.Agent("Forecaster", model=f"openai/{smol.model}", tools=[weather], model_settings=settings)
    result = agents.Runner.run_sync(agent, "What is the weather in Oslo?")
    assert asked
    assert result.final_output
    assert "tool_call_output_item" in [item.type for item in result.new_items]


def test_litellm(smol):
    import litellm

    litellm.telemetry = False
    options = {"model": f"openai/{smol.model}", "api_base": f"{smol.url}/v1", "api_key": "none", "temperature": 0}
    chunks = litellm.completion(messages=[{"role": "user", "content": QUESTION}], stream=True, **options)
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(messages=[{"role": "user", "content": "long " * 9000}], **options)


def test_npm_openai(smol):
    script = f"""
        import OpenAI from "openai";
        const client = new OpenAI({{ baseURL: "{smol.url}/v1", apiKey: "none" }});
        const shared = {{ model: "{smol.model}", temperature: 0 }};
        const messages = [{{ role: "user", content: "{QUESTION}" }}];
        const chat = client.chat.completions.stream({{ ...shared, messages }});
        console.log(await chat.finalContent());
        const response = await client.responses.stream({{ ...shared, input: "{QUESTION}" }}).finalResponse();
        console.log(response.output[0].content[0].text);
    """
    first, second = subprocess.check_output(["node", "--input-type=module", "-e", script], cwd=BIN.parent).splitlines()
    assert b"Paris" in first
    assert first == second


def test_guidellm(smol, tmp_path):
    command = (
        f"run --backend kind=openai_http,target={smol.url} --profile kind=concurrent,streams=2"
        " --data kind=synthetic_text,prompt_tokens=32,output_tokens=16 --constraint kind=max_requests,count=4"
        " --output kind=json,path=out.json --disable-console"
    ).split()
    subprocess.run([BIN / "guidellm", *command], cwd=tmp_path, check=True, timeout=300)
    totals = json.loads((tmp_path / "out.json").read_text())["benchmarks"][0]["metrics"]["request_totals"]
    assert (totals["successful"], totals["errored"]) == (4, 0)


def test_lm_eval_scores_as_its_hf_back_end_does(tmp_path):
    pairs = [("France", "Paris"), ("Italy", "Rome"), ("Japan", "Tokyo"), ("Peru", "Lima"), ("Kenya", "Nairobi")]
    rows = [{"country": country, "gold": index} for index, (country, _) in enumerate(pairs)]
    (tmp_path / "data.json").write_text(json.dumps(rows))
    task = {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "data.json")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "The capital of {{country}} is",
        "doc_to_choice": [city for _, city in pairs],
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "capitals.yaml").write_text(json.dumps(task))

    def evaluate(model, arguments):
        flags = ["--model", model, "--model_args", arguments, "--tasks", "capitals", "--include_path", tmp_path]
        out = ["--device", "cpu", "--log_samples", "--output_path", tmp_path / model]
        subprocess.run([BIN / "lm_eval", *flags, *out], check=True, timeout=300)
        samples = [json.loads(line) for line in next((tmp_path / model).rglob("samples_*")).read_text().splitlines()]
        return [each["acc"] for each in samples], [float(r[0]) for each in samples for r in each["filtered_resps"]]

    with serving("gpt2", "--config", "exact") as server:
        scores, logprobs = evaluate("local-completions", f"model=gpt2,base_url={server.url}/v1/completions")
    expected_scores, expected_logprobs = evaluate("hf", "pretrained=gpt2,dtype=float32")
    assert scores == expected_scores
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-3)
