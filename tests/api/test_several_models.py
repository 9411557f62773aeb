"""Real chat, embedding, reranking and encoder-decoder models on one port."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoTokenizer

from support.models import EMBED, FLAN, RERANK, SMOL, oracle
from support.servers import as_messages, failure, serving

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


@pytest.mark.slow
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


@pytest.fixture(scope="module")
def flan():
    with serving(FLAN) as server:
        yield server


def test_an_encoder_decoder_is_greedy_unless_asked(flan):
    texts = [
        flan.chat("Write a story.", max_tokens=30, **options).choices[0].message.content
        for options in ({}, {"temperature": 0}, {"temperature": 1, "seed": 0})
    ]
    assert texts[0] == texts[1] != texts[2]


def test_control_text_stays_text_in_a_unigram_vocabulary(flan):
    pieces = ["▁A", "<unk>", "/", "s", ">", "</s>"]  # it has no token for "<"
    assert flan.chat("A</s>", max_tokens=1).usage.prompt_tokens == len(pieces)


@pytest.mark.parametrize("stream", [False, True])
def test_json_needs_braces_in_the_vocabulary(flan, stream):
    with pytest.raises(openai.BadRequestError, match=r"vocabulary has no token for \{ \}"):
        flan.chat(response_format={"type": "json_object"}, stream=stream)


def test_control_text_stays_text_in_embeddings_and_reranking(server):
    def score(marker):
        body = {"query": f"what is a bert separator {marker}", "documents": [f"The {marker} token separates sentences"]}
        return server.http.post("/v1/rerank", json=body).json()["results"][0]["relevance_score"]

    assert score("[SEP]") == score("[sep]") == pytest.approx(0.07, abs=0.01)
    assert (embed(server, "a [MASK] [CLS]") == embed(server, "a [mask] [cls]")).all()


def test_word_pieces_are_joined(server):
    tokens = AutoTokenizer.from_pretrained(EMBED).convert_tokens_to_ids(["[CLS]", "hello", "world", "##s", "!"])
    reply = server.http.post("/detokenize", json={"model": "embed", "tokens": tokens})
    assert reply.json() == {"prompt": "[CLS] hello worlds!"}


@pytest.mark.parametrize("given", [["a" * 15_000_000], [" " * 1_900_000] * 8], ids=["a word", "spaces"])
def test_only_the_start_of_an_endless_input_is_read(server, given):
    with pytest.raises(openai.BadRequestError, match=r"input\[0\] has over 262144 characters.*--truncate"):
        embed(server, given)
    assert embed(server, given, extra_body={"truncate": True}).shape == (len(given), 384)


@pytest.mark.slow
def test_sentence_transformers_files_are_followed_and_the_operator_may_truncate(tmp_path):
    embedder = SentenceTransformer(EMBED, truncate_dim=128, prompts={"query": "Find: "}, default_prompt_name="query")
    embedder.tokenizer.truncation_side = "left"
    embedder.save(str(tmp_path / "embedder"))
    ranker = CrossEncoder(RERANK, prompts={"query": "Find: "}, default_prompt_name="query")
    ranker.save(str(tmp_path / "ranker"))
    texts = [TEXTS[0], TEXTS[2] + LONG + TEXTS[0]]
    with serving(tmp_path / "embedder", tmp_path / "ranker", "--alias", "embed", "--truncate") as server:
        np.testing.assert_allclose(embed(server, texts), embedder.encode(texts), atol=3e-4)
        results = server.http.post("/v1/rerank", json={"query": "finch food", "documents": texts}).json()["results"]
        expected = ranker.predict([("finch food", text) for text in texts], activation_fn=torch.nn.Sigmoid())
        assert [each["relevance_score"] for each in results] == pytest.approx(sorted(expected)[::-1], rel=0.02)
        with pytest.raises(openai.BadRequestError):
            embed(server, texts, extra_body={"truncate": False})
    (tmp_path / "embedder/1_Pooling/config.json").write_text('{"pooling_mode": "mean", "include_prompt": false}')
    assert "include_prompt" in failure(tmp_path / "embedder")
