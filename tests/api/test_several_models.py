"""Real chat, embedding, reranking and encoder-decoder models on one port."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
from transformers import AutoTokenizer

from support.models import SMOL, oracle
from support.servers import as_messages, serving

EMBED, RERANK = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
FLAN = "google/flan-t5-small"
TEXTS = ["Redpolls eat birch seeds.", "", "Der Zug ist spät 🐦", "The finch is a small bird of the north. " * 20]
LONG = "seeds and more " * 400


@pytest.fixture(scope="module")
def server():
    with serving("--config", "retrieval") as server:
        yield server


def embed(server, given, **options):
    return np.array(
        [each.embedding for each in server.lax_sdk.embeddings.create(model="embed", input=given, **options).data]
    )


@torch.no_grad()
def test_embeddings_match_the_reference_in_every_form(server):
    tokenizer, model = AutoTokenizer.from_pretrained(EMBED), oracle(EMBED, "AutoModel")
    ids = [tokenizer.encode(text, truncation=True, max_length=256) for text in [*TEXTS, LONG]]
    expected = torch.nn.functional.normalize(torch.stack([model(torch.tensor([each]))[0][0].mean(0) for each in ids]))
    found = embed(server, [*TEXTS, LONG], extra_body={"truncate": True})
    print("least cosine", (found * expected.numpy()).sum(1).min())
    assert (found * expected.numpy()).sum(1).min() > 0.9999
    assert np.linalg.norm(found, axis=1) == pytest.approx(1)
    for given, options in [(TEXTS[0], {}), (ids[0], {"encoding_format": "float"}), ((ids[:1] + ids[:3]) * 512, {})]:
        assert (embed(server, given, **options)[0] == found[0]).all()


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (["a", LONG], r"length is 256.*input\[1\]"),
        ([[90_000]], "check_embedding_ctx_length=False"),
        (["a"] * 2049, "input"),
    ],
    ids=["long", "foreign ids", "many"],
)
def test_bad_inputs_are_named(server, given, words):
    with pytest.raises(openai.BadRequestError, match=words):
        embed(server, given)


@torch.no_grad()
def test_reranking_matches_the_reference(server):
    query, documents = "What do redpolls eat?", [TEXTS[2], TEXTS[3], TEXTS[0], LONG]
    pairs = AutoTokenizer.from_pretrained(RERANK)(
        [query] * 4, documents, padding=True, truncation=True, return_tensors="pt"
    )
    expected = oracle(RERANK, "AutoModelForSequenceClassification")(**pairs).logits[:, 0]
    body = {"query": query, "documents": [{"text": documents[0]}, *documents[1:]]}
    assert "documents[3]" in server.http.post("/v1/rerank", json=body).json()["error"]["message"]
    results = server.http.post("/v1/rerank", json=body | {"truncate_prompt_tokens": -1}).json()["results"]
    assert [each["index"] for each in results] == expected.argsort(descending=True).tolist()
    scores = expected.sigmoid().sort(descending=True).values
    assert [each["relevance_score"] for each in results] == pytest.approx(scores, rel=0.02)
    [best] = server.http.post("/v2/rerank", json=body | {"max_tokens_per_doc": 4096, "top_n": 1}).json()["results"]
    assert best == results[0]
    assert best["document"] == {"text": TEXTS[0]}


def test_each_model_answers_its_own_routes_side_by_side(server):
    assert [model.id for model in server.sdk.models.list()] == [SMOL, "chat", EMBED, "embed", RERANK, "rerank"]
    with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
        server.sdk.chat.completions.create(model="embed", messages=as_messages("Hi"))
    with pytest.raises(openai.BadRequestError, match="/v1/chat/completions"):
        server.sdk.embeddings.create(model="chat", input="Hi")
    jobs = [
        lambda: server.chat("Tell a story.", seed=1, max_tokens=40).choices,
        lambda: embed(server, TEXTS * 20).tolist(),
    ]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda job: job(), jobs)) == [job() for job in jobs]


def test_flan_t5_gives_the_same_greedy_text():
    tokenizer, model = AutoTokenizer.from_pretrained(FLAN), oracle(FLAN, "AutoModelForSeq2SeqLM")
    with serving(FLAN, "--dtype", "float32") as server:
        for prompt in ["Translate to German: The small bird eats seeds in winter.", "Write a story about a finch."]:
            ids = tokenizer(prompt, return_tensors="pt").input_ids
            expected = tokenizer.decode(model.generate(ids, max_new_tokens=64)[0], skip_special_tokens=True)
            reply = server.complete(prompt, max_tokens=64, temperature=0)
            assert (reply.choices[0].text, reply.usage.prompt_tokens) == (expected, ids.numel())
            assert server.chat(prompt, max_tokens=64, temperature=0).choices[0].message.content == expected
        with pytest.raises(openai.BadRequestError, match="echo"):
            server.complete(echo=True, logprobs=1)
