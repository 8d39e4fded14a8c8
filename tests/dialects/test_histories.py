"""No past turn blocks a later one: every item, block and part that the official SDKs have a type for is taken."""

import collections.abc
import json
import types
import typing

import pytest
import typing_extensions
from anthropic.types.beta import BetaContentBlockParam
from openai.types.beta import BetaResponseInputItemParam
from openai.types.responses import ResponseInputItemParam

from router.dialects.chat_request import Destination
from router.dialects.conversation import for_another_server, note_past_attachments
from router.dialects.messages.request import translate as from_messages
from router.dialects.ollama.request import translate_chat as from_ollama
from router.dialects.responses.request import translate as from_responses
from router.errors import ApiError
from tests.dialects.protocols import nothing_stored, user
from workers.text.chat.request import read_chat

REPLY = {"role": "assistant", "content": "Yes"}
PDF = "data:application/pdf;base64,JVBERi0x"
MOST_EXAMPLES = 40  # of one field


def examples(kind, depth=0):
    """Values of a type, among which each member of each union occurs, with and without the optional fields."""
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing_extensions.Required, typing.Annotated):
        return examples(members[0], depth)
    if origin in (typing.Union, types.UnionType):
        return [value for member in members for value in examples(member, depth)]
    if origin is typing.Literal:
        return list(members)
    if typing_extensions.is_typeddict(kind):
        hints = typing_extensions.get_type_hints(kind, include_extras=True)
        needed = [name for name, hint in hints.items() if typing.get_origin(hint) is typing_extensions.Required]
        values = {name: examples(hints[name], depth + 1)[:MOST_EXAMPLES] for name in (hints if depth < 3 else needed)}
        least = {name: values[name][0] for name in needed}
        return [least, *(least | {name: value} for name in values for value in values[name])]
    if origin is dict or kind is object:
        return [{}]
    if isinstance(origin, type) and issubclass(origin, collections.abc.Iterable) and origin is not typing.IO:
        return [[value] for value in examples(members[0], depth)]
    return {int: [1], float: [1.5], bool: [True], type(None): [None]}.get(kind, ["a"])


def responses(*items):
    return json.loads(from_responses({"input": list(items)}, Destination("m"), nothing_stored)[0])


def messages(*turns):
    return json.loads(from_messages({"messages": list(turns)}, Destination("m"))[0])


def check_served(request):
    assert request["messages"][-1]["content"].endswith("next") and read_chat(request)
    assert all(isinstance(each["content"], str) for each in for_another_server(request["messages"], False))


def test_every_item_of_openais_sdk_is_taken():
    items = examples(ResponseInputItemParam) + examples(BetaResponseInputItemParam)
    items = [item for item in items if item.get("type") != "item_reference" and (item.get("type") or "role" in item)]
    assert len({item.get("type") for item in items}) > 40
    for item in items:
        check_served(responses(*user("a"), item, *user("next")))


@pytest.mark.parametrize("role", ["user", "assistant", "system"])
def test_every_block_of_anthropics_sdk_is_taken(role):
    blocks = [block for block in examples(BetaContentBlockParam) if isinstance(block, dict)]
    assert len({block["type"] for block in blocks}) > 20
    for block in blocks:
        check_served(messages(*user("a"), {"role": role, "content": [block]}, *user("next")))


def test_every_role_and_image_that_ollama_takes_is_taken():
    history = [{"role": role, "content": role, "images": ["iVBO"]} for role in ("Developer", "model", "control", "")]
    request = json.loads(from_ollama({"messages": [*history, *user("next")]}, Destination("m"))[0])
    assert [each["role"] for each in request["messages"]] == ["system", "assistant", "user", "user", "user"]
    assert request["messages"][1]["content"] == "[Left out, because it can't be read here: an image.]\nmodel"


def test_an_agents_message_is_part_of_the_conversation():
    content = [{"type": "input_text", "text": "Done."}, {"type": "encrypted_content", "encrypted_content": "gAAA"}]
    request = responses({"type": "agent_message", "author": "tester", "recipient": "root", "content": content})
    note = "[Left out, because it can't be read here: encrypted content.]"
    assert request["messages"] == user(f"Message from tester to root:\nDone.\n{note}")


def test_the_model_reads_what_a_providers_own_tools_did_without_the_opaque_parts():
    found = {"type": "web_search_result", "title": "Paris", "encrypted_content": "secret"}
    block = {"type": "web_search_tool_result", "tool_use_id": "s", "content": [found]}
    said = messages(*user("a"), {"role": "assistant", "content": [block]}, *user("b"))["messages"][1]["content"]
    assert "Paris" in said and "secret" not in said
    drawn = {"type": "image_generation_call", "id": "i", "revised_prompt": "A cat", "result": "iVBO" * 100}
    said = responses(drawn, *user("b"))["messages"][0]["content"]
    assert said == '[image_generation_call: {"revised_prompt":"A cat","result":"(left out)"}]'


def test_a_call_of_a_tool_that_the_model_is_not_shown_stays_a_call_with_its_result():
    call = {"type": "local_shell_call", "id": "i", "call_id": "c", "action": {"command": ["ls"]}}
    reply, result = responses(call, {"type": "local_shell_call_output", "id": "c", "output": "a.txt"})["messages"]
    assert reply["tool_calls"][0]["function"] == {"name": "local_shell", "arguments": '{"action":{"command":["ls"]}}'}
    assert result == {"role": "tool", "tool_call_id": "c", "content": "a.txt"}


def test_anthropics_summary_stands_for_what_came_before_it():
    blocks = [{"type": "compaction", "content": "So far."}, {"type": "text", "text": "Yes"}]
    request = messages(*user("old"), {"role": "assistant", "content": blocks}, *user("b"))
    assert request["messages"] == [*user("So far."), REPLY, *user("b")]


DOCUMENT = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0x"}}
FILE = {"type": "file", "file": {"file_data": PDF}}


def test_a_document_reaches_the_worker_as_a_file_in_the_users_or_the_tools_message():
    result = {"type": "tool_result", "tool_use_id": "c"}
    for data in PDF, "JVBERi0x":
        part = {"type": "input_file", "file_data": data}
        assert responses(*user([part]))["messages"] == user([FILE])
        output = {"type": "function_call_output", "call_id": "c", "output": [part]}
        assert responses(output)["messages"] == [{"role": "tool", "tool_call_id": "c", "content": [FILE]}]
    assert messages(*user([DOCUMENT]))["messages"] == user([FILE])
    for blocks in [result | {"content": [DOCUMENT]}], [result, DOCUMENT]:
        assert messages(*user(blocks))["messages"] == responses(output)["messages"]


@pytest.mark.parametrize(
    ("translate", "part"),
    [
        (responses, {"type": "input_file", "file_id": "file-7"}),
        (responses, {"type": "input_file", "file_url": "https://a.example/file-7"}),
        (responses, {"type": "input_image", "file_id": "file-7"}),
        (responses, {"type": "input_video_reference", "video_id": "file-7"}),
        (messages, {"type": "document", "source": {"type": "file", "file_id": "file-7"}}),
        (messages, {"type": "image", "source": {"type": "file", "file_id": "file-7"}}),
        (messages, {"type": "container_upload", "file_id": "file-7"}),
    ],
)
def test_a_file_that_is_stored_elsewhere_is_refused_only_in_the_newest_message(translate, part):
    for after in [], [{"role": "system", "content": "Late."}]:
        with pytest.raises(ApiError, match=r"\[0\].content\[0\].* is not supported"):
            translate(*user([part]), *after)
    for between in [REPLY], []:
        assert "file-7" in translate(*user([part]), *between, *user("b"))["messages"][0]["content"]


def test_a_chat_requests_past_parts_become_notes_and_all_else_stays():
    image, note = {"type": "image_url"}, {"type": "text", "text": "[Left out, because it can't be read here: a file.]"}
    late = {"role": "developer", "content": "Late."}

    def noted(*history):
        text = note_past_attachments({"seed": 1, "messages": json.loads(json.dumps(history))}, ("file",))
        return text and json.loads(text)

    result = {"role": "tool", "content": [FILE]}
    assert noted(*user([image, FILE]), result) == {
        "seed": 1,
        "messages": [*user([image, note]), result | {"content": [note]}],
    }
    assert noted(REPLY, *user([FILE]), late) is None
    assert noted(3, {"content": [4, {"type": []}]}, {"role": []}) is None
