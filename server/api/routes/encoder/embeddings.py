"""POST /v1/embeddings"""

import asyncio
import base64
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import Field

from ...errors import ApiError
from ...record import record_of
from ...reply.json_writer import LazyList
from ...request.body import JsonRoute
from ...request.fields import Json, TokenIds
from ...served import ServedModel, find_served
from .inputs import INPUT_LIST, EncoderFields, check_length, encode_text, truncate
from .vectors import reply_from_vectors

router = APIRouter(route_class=JsonRoute)

NUM_SPECIAL_TOKENS = 2  # [CLS] text [SEP]
SHORT_TEXT = 2000  # tokenizing fewer characters takes less time than the hop to a thread
MIN_NORM = 1e-12  # as in torch.nn.functional.normalize
FOREIGN_IDS_HINT = " LangChain sends ids from OpenAI's vocabulary unless it is given check_embedding_ctx_length=False."

SomeTokenIds = Annotated[TokenIds, Field(min_length=1)]


class EmbeddingRequest(EncoderFields):
    input: str | Annotated[list[str], INPUT_LIST] | SomeTokenIds | Annotated[list[TokenIds], INPUT_LIST]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = None  # other servers'

    @property
    def inputs(self) -> list[Any]:
        """Each is a text or a list of token ids."""
        is_single = isinstance(self.input, str) or isinstance(self.input[0], int)
        return [self.input] if is_single else list(self.input)


@router.post("/v1/embeddings")
async def create_embeddings(fields: EmbeddingRequest, request: Request) -> Response:
    model = find_served(request, fields.model, "embed")
    width = embedding_width(model)
    if fields.dimensions not in (None, width):
        raise ApiError(f"This model's embeddings have {width} dimensions.", "dimensions")

    if isinstance(fields.input, str) and len(fields.input) < SHORT_TEXT:
        inputs = encode_inputs(model, fields)
    else:
        inputs = await asyncio.to_thread(encode_inputs, model, fields)
    return reply_from_vectors(
        model, record_of(request), inputs, describe=lambda vectors: describe_embeddings(model, fields, vectors)
    )


def embedding_width(model: ServedModel) -> int:
    """A model may keep only the first dimensions of its output."""
    full_width = model.loaded.output_width
    return min(full_width, model.text.pooling.dimensions or full_width)


def encode_inputs(model: ServedModel, fields: EmbeddingRequest) -> list[list[int]]:
    max_length = fields.truncation_length(model)
    return [encode_input(model, given, max_length, f"input[{index}]") for index, given in enumerate(fields.inputs)]


def encode_input(model: ServedModel, given: str | list[int], max_length: int | None, subject: str) -> list[int]:
    was_cut_unasked = False
    if isinstance(given, str):
        text_tokens, is_whole = encode_text(model, model.text.pooling.prompt + given)
        if max_length is None:
            was_cut_unasked = not is_whole
        else:
            text_tokens = truncate(model, text_tokens, max_length - NUM_SPECIAL_TOKENS)
        opener, closer = model.text.bounds
        tokens = [opener, *text_tokens, closer]
    elif given:
        tokens = given[:max_length]
        model.check_ids(tokens, "input", hint=FOREIGN_IDS_HINT)
    else:
        raise ApiError(f"{subject} is empty.", "input")
    check_length(model, tokens, was_cut_unasked, subject, param="input")
    return tokens


def describe_embeddings(model: ServedModel, fields: EmbeddingRequest, vectors: np.ndarray) -> Json:
    normalizes = model.text.pooling.normalizes if fields.normalize is None else fields.normalize
    if normalizes:
        norms = np.linalg.norm(vectors, axis=1, keepdims=True)
        vectors = vectors / np.maximum(norms, MIN_NORM)
    vectors = vectors[:, : embedding_width(model)]

    def entry(index: int) -> Json:
        vector = vectors[index]
        embedding = as_base64(vector) if fields.encoding_format == "base64" else vector.tolist()
        return {"object": "embedding", "index": index, "embedding": embedding}

    return {"object": "list", "data": LazyList(range(len(vectors)), entry)}


def as_base64(vector: np.ndarray) -> str:
    little_endian_floats = vector.astype("<f4").tobytes()
    return base64.b64encode(little_endian_floats).decode()
