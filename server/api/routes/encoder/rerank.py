"""POST /v1/rerank: a cross-encoder scores each document together with the query."""

import asyncio
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import Field

from ...record import record_of
from ...reply.ids import new_id
from ...reply.json_writer import LazyList
from ...request.body import JsonRoute
from ...request.fields import Json, Schema
from ...served import ServedModel, find_served
from .inputs import INPUT_LIST, EncoderFields, check_length, encode_text, truncate
from .vectors import reply_from_vectors

router = APIRouter(route_class=JsonRoute)

NUM_SPECIAL_TOKENS = 3  # [CLS] query [SEP] document [SEP]


class Document(Schema):
    text: str


class RerankRequest(EncoderFields):
    query: str
    documents: Annotated[list[str | Document], INPUT_LIST]
    top_n: int = Field(0, ge=0)  # 0 returns all
    return_documents: bool = True
    max_tokens_per_doc: int | None = Field(None, ge=1)  # Cohere's

    def document_text(self, index: int) -> str:
        document = self.documents[index]
        return document if isinstance(document, str) else document.text


@router.post("/rerank")
@router.post("/v1/rerank")
@router.post("/v2/rerank")
async def rerank(fields: RerankRequest, request: Request) -> Response:
    model = find_served(request, fields.model, "rerank")
    pairs = await asyncio.to_thread(encode_pairs, model, fields)
    return reply_from_vectors(
        model, record_of(request), pairs, describe=lambda vectors: describe_ranking(fields, logits=vectors[:, 0])
    )


def encode_pairs(model: ServedModel, fields: RerankRequest) -> list[list[int]]:
    """One input for each document, with the query in front of it."""
    max_length = fields.truncation_length(model)
    if max_length is None and fields.max_tokens_per_doc:  # that too asks for truncation
        max_length = model.max_context
    query = encode_text(model, model.text.pooling.prompt + fields.query)

    pairs = []
    for index in range(len(fields.documents)):
        document = encode_text(model, fields.document_text(index))
        document_tokens = truncate(model, document.tokens, fields.max_tokens_per_doc)
        tokens = join_pair(model, query.tokens, document_tokens, max_length)
        was_cut_unasked = max_length is None and not (query.is_whole and document.is_whole)
        check_length(model, tokens, was_cut_unasked, subject=f"documents[{index}], with the query,", param="documents")
        pairs.append(tokens)
    return pairs


def join_pair(model: ServedModel, query: list[int], document: list[int], max_length: int | None) -> list[int]:
    if max_length is not None:
        # The longer of the two gives way first, down to half of the room.
        room = max_length - NUM_SPECIAL_TOKENS
        query = truncate(model, query, max(room // 2, room - len(document)))
        document = truncate(model, document, room - len(query))
    opener, closer = model.text.bounds
    # The model's table of embeddings holds each token twice: as segment 0, then as segment 1.
    segment_offset = model.loaded.vocab_size // 2
    second_segment = [segment_offset + token for token in [*document, closer]]
    return [opener, *query, closer, *second_segment]


def describe_ranking(fields: RerankRequest, logits: np.ndarray) -> Json:
    scores = sigmoid(logits.astype(float)).tolist()
    ranking = np.argsort(-logits, kind="stable").tolist()
    if fields.top_n:
        ranking = ranking[: fields.top_n]

    def entry(index: int) -> Json:
        result = {"index": index, "relevance_score": scores[index]}
        if fields.return_documents:
            result["document"] = {"text": fields.document_text(index)}
        return result

    return {"id": new_id("rerank-"), "results": LazyList(ranking, entry)}


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """By way of tanh, which cannot overflow."""
    return 0.5 + 0.5 * np.tanh(logits / 2)
