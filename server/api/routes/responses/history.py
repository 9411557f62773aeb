"""Continue a conversation from stored responses, and pack a finished response so that it can be continued."""

from pydantic_core import from_json, to_json

from ...errors import ApiError
from ...reply.json_writer import json_pieces
from ...request.fields import Json
from ...served import ServedModel
from .items import Item, ItemReference, read_item, to_messages
from .request import ResponsesRequest
from .store import ResponseStore, Stored
from .writer import response_id_of


def gather_messages(fields: ResponsesRequest, model: ServedModel, store: ResponseStore, tenant: int) -> list[Json]:
    """The whole conversation: that of the previous response, if one is named, then the request's own items."""
    earlier = []
    if fields.previous_response_id:
        previous = store.get(tenant, fields.previous_response_id, param="previous_response_id")
        earlier = from_json(previous.messages)
    return earlier + to_messages(resolve_references(fields.items, model, store, tenant))


def resolve_references(items: list[Item], model: ServedModel, store: ResponseStore, tenant: int) -> list[Item]:
    """Replace each reference with the stored item that it names."""
    outputs: dict[str, dict[str, Json]] = {}  # by response id and item id, so that each response is parsed once
    num_characters = 0
    resolved: list[Item] = []
    for item in items:
        if not isinstance(item, ItemReference):
            resolved.append(item)
            continue
        response_id = response_id_of(item.id)
        if response_id not in outputs:
            stored = store.get(tenant, response_id, param="input")
            outputs[response_id] = {output["id"]: output for output in from_json(stored.items)}
        found = outputs[response_id].get(item.id)
        if not found:
            raise ApiError("'input' refers to an item that is not stored.", "input")
        # A small request could name one large item thousands of times.
        num_characters += len(to_json(found).decode())
        model.check_characters(num_characters, "input")
        resolved.append(read_item(found))
    return resolved


def pack_response(response: Json, messages: list[Json]) -> Stored:
    """`messages` are those that the response answers."""
    # The only values that need the fallback are the LazyLists of logprobs, which a later turn has no use for.
    items = to_json(response["output"], fallback=lambda logprobs: [])
    reply = to_messages([read_item(item) for item in from_json(items)])
    return Stored(response=b"".join(json_pieces(response)), items=items, messages=to_json(messages + reply))
