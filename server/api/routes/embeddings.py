"""POST /v1/embeddings and /v1/rerank: inputs that an encoder turns into one vector each."""

import asyncio
import base64
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import Field

from ...engine import protocol
from ..errors import ApiError
from ..generating.choice_reply import new_id
from ..generating.generation import failure
from ..limits import MAX_INPUTS
from ..middleware.request_log import Call, call_of
from ..reply.json_writer import LazyList
from ..reply.transport import WholeReply
from ..request import foreign_fields
from ..request.body import JsonRoute
from ..request.fields import Json, Schema, TokenIds
from ..served import ServedModel, find_served
from . import metrics

router = APIRouter(route_class=JsonRoute)
Many = Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True)
Cuttable = TypeVar("Cuttable", str, list[int])
FOREIGN_IDS = " LangChain sends ids from OpenAI's vocabulary unless it is given check_embedding_ctx_length=False."


class EncodingFields(Schema):
    unsupported: ClassVar[dict[str, list[Any]]] = foreign_fields.ENCODING
    model: str | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # vLLM's; -1 stands for the model's limit
    truncate: bool | None = None

    def cut_at(self, model: ServedModel) -> int | None:
        limit, asked = model.loaded.capacity.max_context, self.truncate_prompt_tokens
        if asked and asked > 0:
            return max(min(asked, limit), 4)
        return limit if asked or (model.truncates if self.truncate is None else self.truncate) else None


class EmbeddingRequest(EncodingFields):
    input: str | Annotated[list[str], Many] | Annotated[TokenIds, Field(min_length=1)] | Annotated[list[TokenIds], Many]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = None  # other servers'


class Document(Schema):
    text: str


class RerankRequest(EncodingFields):
    query: str
    documents: Annotated[list[str | Document], Many]
    top_n: int = Field(0, ge=0)
    return_documents: bool = True
    max_tokens_per_doc: int | None = Field(None, ge=1)  # Cohere's


class Text(NamedTuple):
    tokens: list[int]  # all of them, or those at the end that a cut would keep
    is_whole: bool


def read_text(model: ServedModel, text: str, prompt: str = "") -> Text:
    def encode(size: int) -> list[int]:
        part = cut(model, text, size)
        return model.text.tokenizer.encode_text(part.lower() if model.text.pooling.lowers_case else part)

    text = prompt + text
    return Text(*model.read_start(len(text), encode))


def cut(model: ServedModel, items: Cuttable, count: int | None) -> Cuttable:
    if count is not None and model.text.tokenizer.config.get("truncation_side") == "left":
        return items[max(len(items) - count, 0) :]
    return items[:count]


def checked(model: ServedModel, tokens: list[int], is_whole: bool, name: str) -> list[int]:
    fits = len(tokens) <= model.loaded.capacity.max_context
    if fits and is_whole:
        return tokens
    size = f"over {model.max_characters} characters" if fits else f"{len(tokens)} tokens or more"
    remedy = "set 'truncate', or start the server with --truncate, to cut it"
    raise model.too_long(f"{name} has {size}; {remedy}", name.split("[")[0])


def reply(
    model: ServedModel, call: Call, inputs: list[list[int]], write: Callable[[np.ndarray, Json], Json]
) -> Response:
    """Run the inputs, and answer with what `write` makes of their vectors."""
    model.check_room(len(inputs))

    async def produce() -> Json:
        engine, group, updates, done = model.engine, next(model.engine.ids), {}, asyncio.Event()
        shared = {"model": model.index, "group": group, "tenant": call.tenant}
        requests = [protocol.Request(next(engine.ids), each, 0, num_input=len(each), **shared) for each in inputs]  # type: ignore[arg-type]

        def listen(update: protocol.Update) -> None:
            updates[update.id] = update
            if len(updates) == len(requests) or not update.prompt:
                done.set()

        engine.submit(requests, listen)
        try:
            await done.wait()
        finally:
            engine.abort([request.id for request in requests])
        if failed := [update.finish for update in updates.values() if not update.prompt]:
            raise failure(failed[0])
        call.notes["prompt_tokens"] = count = sum(map(len, inputs))
        metrics.PROMPT_TOKENS.labels(model.names[0]).inc(count)
        data = b"".join(report.vector for request in requests if (report := updates[request.id].prompt))
        vectors = np.frombuffer(data, np.float32).reshape(len(inputs), -1)
        return write(vectors, {"model": model.names[0], "usage": {"prompt_tokens": count, "total_tokens": count}})

    return WholeReply(produce)


@router.post("/v1/embeddings")
async def create_embeddings(fields: EmbeddingRequest, request: Request) -> Response:
    model = find_served(request, fields.model, "embed")
    pooling = model.text.pooling
    width = min(model.loaded.output_width, pooling.dimensions or model.loaded.output_width)
    if fields.dimensions not in (None, width):
        raise ApiError(f"This model's embeddings have {width} dimensions.", "dimensions")
    limit = fields.cut_at(model)
    first, last = model.text.bounds
    normalizes = pooling.normalizes if fields.normalize is None else fields.normalize
    given = fields.input
    items = [given] if isinstance(given, str) or isinstance(given[0], int) else given

    def tokens_of(item: object, index: int) -> list[int]:
        is_whole = True
        if isinstance(item, str):
            tokens, is_whole = read_text(model, item, pooling.prompt)
            tokens = [first, *cut(model, tokens, limit and limit - 2), last]
        elif isinstance(item, list) and item:
            model.check_ids(tokens := item[:limit], "input", FOREIGN_IDS)
        else:
            raise ApiError(f"input[{index}] is empty.", "input")
        return checked(model, tokens, is_whole or limit is not None, f"input[{index}]")

    def write(vectors: np.ndarray, common: Json) -> Json:
        if normalizes:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)

        def entry(index: int) -> Json:
            row = vectors[index, :width]
            as_text = fields.encoding_format == "base64"
            embedding = base64.b64encode(row.astype("<f4").tobytes()).decode() if as_text else row.tolist()
            return {"object": "embedding", "index": index, "embedding": embedding}

        return {"object": "list", "data": LazyList(range(len(vectors)), entry), **common}

    if isinstance(given, str) and len(given) < 2000:  # a lone query takes less time than the hop to a thread
        inputs = [tokens_of(given, 0)]
    else:
        inputs = await asyncio.to_thread(lambda: [tokens_of(item, index) for index, item in enumerate(items)])
    return reply(model, call_of(request), inputs, write)


@router.post("/rerank")
@router.post("/v1/rerank")
@router.post("/v2/rerank")
async def rerank(fields: RerankRequest, request: Request) -> Response:
    model = find_served(request, fields.model, "rerank")
    texts = [each if isinstance(each, str) else each.text for each in fields.documents]
    limit = fields.cut_at(model) or (fields.max_tokens_per_doc and model.loaded.capacity.max_context)
    (first, last), second_segment = model.text.bounds, model.loaded.vocab_size // 2

    def pairs() -> list[list[int]]:
        whole_query, inputs = read_text(model, fields.query, model.text.pooling.prompt), []
        for index, text in enumerate(texts):
            query = whole_query.tokens
            document, is_whole = read_text(model, text)
            document = cut(model, document, fields.max_tokens_per_doc)
            if limit:  # the longer gives way first
                query = cut(model, query, max((limit - 3) // 2, limit - 3 - len(document)))
                document = cut(model, document, limit - 3 - len(query))
            tokens = [first, *query, last, *(second_segment + token for token in [*document, last])]
            is_whole = bool(limit) or (is_whole and whole_query.is_whole)
            inputs.append(checked(model, tokens, is_whole, f"documents[{index}], with the query,"))
        return inputs

    def write(logits: np.ndarray, common: Json) -> Json:
        scores = (0.5 + 0.5 * np.tanh(logits[:, 0].astype(float) / 2)).tolist()  # the sigmoid
        best = np.argsort(-logits[:, 0], kind="stable")[: fields.top_n or None].tolist()
        shown = [{"document": {"text": texts[index]}} if fields.return_documents else {} for index in best]
        results = [{"index": at, "relevance_score": scores[at], **more} for at, more in zip(best, shown, strict=True)]
        return {"id": new_id("rerank-"), "results": LazyList(results, dict), **common}

    return reply(model, call_of(request), await asyncio.to_thread(pairs), write)
