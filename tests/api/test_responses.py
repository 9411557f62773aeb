"""/v1/responses, through the SDK."""

from itertools import groupby

import openai
import pytest
from pydantic import BaseModel, Field

from redpoll.server.api.errors import ApiError
from redpoll.server.api.routes.responses import store
from support.models import SMOL

QUESTION = "What is the capital of France?"


class City(BaseModel):
    city: str = Field(max_length=12)


WEATHER = {"type": "function", "name": "weather", "parameters": City.model_json_schema(), "strict": True}


def create(server, **options):
    return server.sdk.responses.create(**{"model": SMOL, "input": QUESTION, "temperature": 0} | options)


def stream(server, **options):
    with server.sdk.responses.stream(**{"model": SMOL, "input": QUESTION, "temperature": 0} | options) as events:
        seen = list(events)
        assert [event.sequence_number for event in seen] == list(range(len(seen)))
        return seen, [kind.removeprefix("response.") for kind, _ in groupby(event.type for event in seen)]


def test_text_equals_chat_whole_and_streamed(smol):
    chat = smol.chat([{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}], temperature=0)
    response = create(smol, instructions="Be brief.", top_logprobs=1)
    assert (response.output_text, response.status) == (chat.choices[0].message.content, "completed")
    assert (response.usage.input_tokens, response.usage.total_tokens) == (
        chat.usage.prompt_tokens,
        chat.usage.total_tokens,
    )
    assert "".join(entry.token for entry in response.output[0].content[0].logprobs) == response.output_text

    events, kinds = stream(smol, instructions="Be brief.")
    assert " ".join(kinds) == (
        "created in_progress output_item.added content_part.added output_text.delta output_text.done"
        " content_part.done output_item.done completed"
    )
    assert "".join(event.delta for event in events if event.type.endswith("delta")) == response.output_text


def test_a_cut_off_answer_is_incomplete(smol):
    response = create(smol, max_output_tokens=2)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert stream(smol, max_output_tokens=2)[1][-1] == "incomplete"


def test_text_format(smol):
    assert isinstance(smol.sdk.responses.parse(model=SMOL, input=QUESTION, text_format=City).output_parsed, City)


def test_a_call_and_its_result_by_any_route_make_the_same_prompt(smol):
    events, kinds = stream(smol, tools=[WEATHER], tool_choice={"type": "function", "name": "weather"})
    assert " ".join(kinds) == (
        "created in_progress output_item.added function_call_arguments.delta function_call_arguments.done"
        " output_item.done completed"
    )
    first = events[-1].response
    [call] = first.output
    City.model_validate_json(call.arguments)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Hail"}
    question = {"role": "user", "content": [{"type": "input_text", "text": QUESTION}]}
    answers = [
        create(smol, tools=[WEATHER], max_output_tokens=8, **options)
        for options in [
            {"input": [result], "previous_response_id": first.id},
            {"input": [question, call.model_dump(exclude={"parsed_arguments"}), result]},
            {"input": [question, {"type": "item_reference", "id": call.id}, result]},
        ]
    ]
    assert len({(answer.usage.input_tokens, answer.output_text) for answer in answers}) == 1
    assert answers[0].usage.input_tokens > first.usage.total_tokens


def test_get_delete_and_unknown_ids(smol):
    response, unstored = create(smol, max_output_tokens=2), create(smol, max_output_tokens=2, store=False)
    assert smol.sdk.responses.retrieve(response.id) == response
    smol.sdk.responses.delete(response.id)
    for gone in (response.id, unstored.id):
        with pytest.raises(openai.NotFoundError):
            smol.sdk.responses.retrieve(gone)
        with pytest.raises(openai.BadRequestError) as caught:
            create(smol, previous_response_id=gone)
        assert caught.value.code == "previous_response_not_found"


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"background": True}, "background"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]}, "input"),
        ({"input": []}, "input"),
    ],
)
def test_what_is_not_implemented_is_refused(smol, options, param):
    with pytest.raises(openai.BadRequestError) as caught:
        create(smol, **options)
    assert caught.value.param.startswith(param)


def test_the_store_is_bounded_and_private(monkeypatch):
    now = [0]
    responses, entry = store.ResponseStore(lambda: now[0]), store.Stored(b"{}", b"[]", b"[]")
    monkeypatch.setattr(store, "MAX_STORED_BYTES", 3 * entry.size)
    for index in range(5):
        responses.put(0, str(index), entry)
    assert [key[1] for key in responses.entries] == ["2", "3", "4"]
    with pytest.raises(ApiError):
        responses.get(1, "4")
    now[0] = store.STORED_SECONDS + 1
    with pytest.raises(ApiError):
        responses.get(0, "4")
    assert responses.size == 0


def test_deleting_a_response_while_another_expires_frees_both():
    now = [0]
    responses = store.ResponseStore(lambda: now[0])
    entry = store.Stored(b"{}", b"[]", b"[]")
    responses.put(0, "old", entry)
    now[0] = store.STORED_SECONDS
    responses.put(0, "new", entry)
    now[0] += 1
    responses.delete(0, "new")
    assert responses.size == 0
