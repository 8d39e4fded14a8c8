"""Responses, Messages and enforced JSON, on text-only models."""

import json

import anthropic
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.models import SMOLLM, snapshot
from tests.workers.chat import scripted
from tests.workers.chat.clients import NAME, connect, error_of, events_of, user
from tests.workers.chat.scripted import HELLO, TOOLS, WEATHER

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
RESPONSES_TOOLS = [{"type": "function", "strict": False, **WEATHER}]
MESSAGES_TOOLS = [{"name": "weather", "input_schema": WEATHER["parameters"]}]


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with connect("vlm", scripted.build(tmp_path_factory.mktemp("model"), max_position_embeddings=300)) as clients:
        yield clients


def test_a_real_model_answers_on_every_route_and_keeps_to_a_schema():
    question = "What is the capital of France?"
    city = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": city | {"additionalProperties": False}}}
    with connect("vlm", snapshot(SMOLLM), float32=True) as api:
        assert "Paris" in api.openai.responses.create(model=NAME, input=question, max_output_tokens=10).output_text
        assert (
            "Paris" in api.anthropic.messages.create(model=NAME, messages=user(question), max_tokens=10).content[0].text
        )
        assert json.loads(api.say(question, response_format=schema, max_tokens=30)).keys() == {"city"}


@pytest.mark.parametrize("cue", ["[hello]", "[think]", "[call]"])
def test_a_response_and_its_events_have_the_official_types(api, cue):
    whole = Response.model_validate(api.post(RESPONSES, input=cue, tools=RESPONSES_TOOLS).json())
    raw = events_of(api.post(RESPONSES, input=cue, tools=RESPONSES_TOOLS, stream=True))
    events = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(raw)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [item.type for item in events[-1].response.output] == [item.type for item in whole.output]
    assert (whole.model, events[-1].response.model, events[-1].type) == (NAME, NAME, "response.completed")


def test_the_official_client_follows_a_response_stream_to_its_function_call(api):
    fields = {"tools": RESPONSES_TOOLS, "parallel_tool_calls": False}
    with api.openai.responses.stream(model=NAME, input="[call]", **fields) as stream:
        (call,) = stream.get_final_response().output
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris"})


def test_a_response_continues_from_the_previous_one(api):
    first = api.openai.responses.create(model=NAME, input="[hello]")
    second = api.openai.responses.create(model=NAME, input="[hello]", previous_response_id=first.id)
    assert (second.output_text, second.usage.input_tokens) == (HELLO, len(HELLO) + 2)


def test_stored_responses_are_dropped_to_stay_within_their_bytes(api):
    def store():
        return api.post(RESPONSES, input=[{"role": "user", "content": "[hello]", "id": "x" * 40_000_000}]).json()["id"]

    old, new = store(), store()
    assert "whole conversation" in error_of(api.post(RESPONSES, input="a", previous_response_id=old), 404)["message"]
    assert api.post(RESPONSES, input="[hello]", previous_response_id=new).status_code == 200


def test_tokens_can_be_counted(api):
    assert api.anthropic.beta.messages.count_tokens(model=NAME, messages=user("abcd")).input_tokens == 4
    assert api.openai.responses.input_tokens.count(model=NAME, input="abcd").input_tokens == 4


def test_a_message_and_its_events_have_the_official_types(api):
    fields = {"messages": user("[think]"), "max_tokens": 50, "thinking": {"type": "adaptive"}}
    whole = anthropic.types.Message.model_validate(api.post(f"{MESSAGES}?beta=true", **fields).json())
    raw = events_of(api.post(f"{MESSAGES}?beta=true", stream=True, **fields))
    events = pydantic.TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(raw)
    assert (whole.model, whole.content[0].thinking, whole.content[1].text) == (NAME, "Hmm, there", "Done there too")
    assert (events[0].message.model, events[-1].type) == (NAME, "message_stop")


def test_the_official_client_follows_a_message_stream_to_its_tool_use(api):
    fields = {"tools": MESSAGES_TOOLS, "tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}
    body = {"model": NAME, "messages": [*user("a"), {"role": "assistant", "content": "b"}, *user("[call]")]}
    with api.anthropic.beta.messages.stream(max_tokens=50, system="Be brief.", **body, **fields) as stream:
        message = stream.get_final_message()
    assert (message.stop_reason, [block.input for block in message.content]) == ("tool_use", [{"city": "Paris"}])


def test_a_stop_sequence_ends_a_message_and_is_named(api):
    message = api.anthropic.messages.create(
        model=NAME, messages=user("[forever]"), max_tokens=99, stop_sequences=["a l"]
    )
    assert (message.stop_reason, message.stop_sequence, message.usage.output_tokens) == ("stop_sequence", "a l", 2)


def test_a_plain_text_document_is_read(api):
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "[hello]"}}
    assert api.anthropic.messages.create(model=NAME, messages=user([document]), max_tokens=9).content[0].text == HELLO


def test_a_demanded_tool_call_that_is_not_made_is_an_error(api):
    assert error_of(api.chat("[hello]", tools=TOOLS, tool_choice="required"), 500)["code"] == "tool_choice_not_met"
    with pytest.raises(anthropic.APIStatusError, match="tool_choice"):
        fields = {"tools": MESSAGES_TOOLS, "tool_choice": {"type": "any"}, "max_tokens": 9, "stream": True}
        list(api.anthropic.messages.create(model=NAME, messages=user("[hello]"), **fields))


def test_a_long_conversation_is_not_summarised_unasked(api):
    messages = [*user("a" * 130), {"role": "assistant", "content": "b" * 130}, *user("[hello]")]
    assert api.post("/v1/chat/completions", messages=messages).json()["usage"]["prompt_tokens"] == 261


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (RESPONSES, {}),
        (RESPONSES, {"input": "x" * 300}),
        (RESPONSES, {"input": "reject"}),
        (RESPONSES, {"input": "a", "temperature": 3}),
        (RESPONSES, {"input": "a", "background": True}),
        (RESPONSES, {"input": "a", "adapter_path": "/nowhere"}),
        (RESPONSES, {"input": "a", "tools": RESPONSES_TOOLS, "tool_choice": "required"}),
        (RESPONSES, {"input": "a", "tools": RESPONSES_TOOLS, "tool_parser": "nonesuch"}),
        (RESPONSES, {"input": "a", "text": {"format": {"type": "yaml"}}}),
        (RESPONSES, {"input": user([{"type": "input_file", "file_url": "/nowhere"}])}),
        (MESSAGES, {}),
        (MESSAGES, {"messages": user("x" * 300)}),
        (MESSAGES, {"messages": user("reject")}),
        (MESSAGES, {"messages": user("")}),
        (MESSAGES, {"messages": user("a"), "adapter_path": "/nowhere"}),
        (MESSAGES, {"messages": [*user("a"), {"role": "assistant", "content": "{"}]}),
        (MESSAGES, {"messages": user([{"type": "document", "source": {"type": "base64", "data": "AA=="}}])}),
        (MESSAGES, {"messages": user([{"type": "image", "source": {"type": "file", "file_id": "f"}}])}),
    ],
    ids=lambda value: str(value)[-60:],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_gets_400_before_any_stream(api, path, fields, stream):
    response = api.post(path, stream=stream, **fields)
    assert error_of(response, 400)["type"] == "invalid_request_error"
    assert response.json().get("type") == ("error" if path == MESSAGES else None)
