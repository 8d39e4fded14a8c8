"""Each dialect in front of real weights, built in and under llama-server."""

import json
import math
import os
from pathlib import Path

import ollama
import pytest

from tests.dialects.protocols import MESSAGES, OLLAMA, RESPONSES, Clients, post, said, user
from tests.support.gguf import smollm_gguf
from tests.support.models import MINILM, SMOLLM, snapshot
from tests.support.router import CHAT, Router
from tests.workers.vlm import samples

pytestmark = pytest.mark.slow

GRANITE = "ibm-granite/granite-4.0-350m"
QUESTION, REPORT = "What is the weather in Paris?", '{"temperature_celsius": 23}'
CAPITAL = "What is the capital of France?"
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
CITY |= {"additionalProperties": False}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    repos = {"granite": GRANITE, "smol": SMOLLM, "minilm": MINILM}
    models = {name: {"model": str(snapshot(repo)), "defaults": {"temperature": 0}} for name, repo in repos.items()}
    with Router(tmp_path_factory.mktemp("real")) as router:
        yield router.start(models=models, max_resident_models=1, prefetch="off")


def test_a_real_call_and_its_result_through_responses(served):
    responses, tools = Clients(served).openai.responses, RESPONSES.tools
    first = responses.create(model="granite", input=QUESTION, tools=tools)
    (call,) = first.output
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris"})
    result = [{"type": "function_call_output", "call_id": call.call_id, "output": REPORT}]
    with responses.stream(model="granite", input=result, previous_response_id=first.id, tools=tools) as stream:
        assert "23" in stream.get_final_response().output_text


def test_a_real_call_and_its_result_through_messages(served):
    messages, fields = (
        Clients(served).anthropic.messages,
        {"model": "granite", "max_tokens": 60, "tools": MESSAGES.tools},
    )
    with messages.stream(messages=user(QUESTION), **fields) as stream:
        (call,) = stream.get_final_message().content
    assert (call.name, call.input) == ("weather", {"city": "Paris"})
    result = user([{"type": "tool_result", "tool_use_id": call.id, "content": REPORT}])
    answer = messages.create(messages=[*user(QUESTION), {"role": "assistant", "content": [call]}, *result], **fields)
    assert "23" in answer.content[0].text and answer.usage.cache_read_input_tokens > answer.usage.input_tokens


def test_a_real_call_and_its_result_through_ollama(served):
    client = Clients(served).ollama
    reply = client.chat("granite", user(QUESTION), tools=OLLAMA.tools).message
    assert [(call.function.name, call.function.arguments) for call in reply.tool_calls] == [
        ("weather", {"city": "Paris"})
    ]
    history = [*user(QUESTION), reply, {"role": "tool", "content": REPORT}]
    assert "23" in "".join(
        line.message.content for line in client.chat("granite", history, tools=OLLAMA.tools, stream=True)
    )


SCHEMA_FIELDS = {
    RESPONSES: {"text": {"format": {"type": "json_schema", "name": "city", "schema": CITY}}},
    MESSAGES: {"output_config": {"format": {"type": "json_schema", "schema": CITY}}},
    OLLAMA: {"format": CITY},
}


def test_a_schema_is_enforced(served, protocol):
    assert json.loads(said(served, protocol, "smol", CAPITAL, 30, **SCHEMA_FIELDS[protocol]).text).keys() == {"city"}


def test_a_call_is_forced_on_a_model_with_no_tool_format(served):
    function, named = {"type": "function", "name": "weather", "parameters": CITY}, {"type": "tool", "name": "weather"}
    demands = {
        RESPONSES: {"tools": [function], "tool_choice": "required", "parallel_tool_calls": False},
        MESSAGES: {
            "tools": [{"name": "weather", "input_schema": CITY}],
            "tool_choice": named | {"disable_parallel_tool_use": True},
        },
    }
    for protocol, fields in demands.items():
        ((name, arguments),) = said(served, protocol, "smol", QUESTION, 60, **fields).calls
        assert (name, list(arguments)) == ("weather", ["city"])


def test_a_conversation_is_still_cached_after_an_eviction(served, protocol):
    text = f"{protocol.name}: " + "The quick brown fox jumps over the lazy dog. " * 20 + CAPITAL
    first = post(served, protocol, "smol", text, 8).json()
    served.load("minilm")
    assert served.model("smol")["state"] == "unloaded"
    second = post(served, protocol, "smol", text, 8).json()
    assert protocol.cached_tokens(first) < 40 and protocol.cached_tokens(second) > 200
    assert protocol.whole(first) == protocol.whole(second)


def test_ollamas_embeddings_are_those_of_openais_route(served):
    clients, texts = Clients(served), ["a cat", "the stock market"]
    expected = clients.openai.embeddings.create(model="minilm", input=texts, encoding_format="float").data
    vectors = clients.ollama.embed("minilm", texts).embeddings
    assert [pytest.approx(each.embedding, abs=1e-5) for each in expected] == vectors
    assert clients.ollama.embeddings("minilm", texts[0]).embedding == pytest.approx(vectors[0], abs=1e-3)
    (short,) = clients.ollama.embed("minilm", texts[0], dimensions=8).embeddings
    assert (len(short), math.hypot(*short)) == (8, pytest.approx(1, abs=1e-3))
    with pytest.raises(ollama.ResponseError, match="longer than the 256 tokens"):
        clients.ollama.embed("minilm", "cat " * 600, truncate=False)


def test_an_image_gives_the_same_answer_in_every_dialect_as_in_chat(router, tmp_path_factory):
    folder = samples.tiny_smolvlm(tmp_path_factory.mktemp("vision"))
    router.start(models={"eye": {"model": str(folder), "defaults": {"temperature": 0}}}, spare_workers=0)
    answers = set()
    for color in "white", "black":
        url, text = samples.data_url(samples.png(color)), {"type": "text", "text": "What?"}
        data = url.partition(",")[2]
        block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
        body = {
            "model": "eye",
            "max_tokens": 6,
            "messages": user([{"type": "image_url", "image_url": {"url": url}}, text]),
        }
        expected = router.client.post(CHAT, json=body).json()["choices"][0]["message"]["content"]
        answers.add(expected)
        for protocol, fields in {
            RESPONSES: {"input": user([{"type": "input_image", "image_url": url}, text | {"type": "input_text"}])},
            MESSAGES: {"messages": user([block, text])},
            OLLAMA: {"messages": [{"role": "user", "content": "What?", "images": [data]}]},
        }.items():
            assert said(router, protocol, "eye", "", 6, **fields).text == expected
    assert len(answers) == 2


def test_llama_server_serves_every_dialect_through_its_chat_route(router, program):
    command = [
        program("llama-server"),
        "-m",
        str(smollm_gguf()),
        "--port",
        "${PORT}",
        "-c",
        "512",
        "-np",
        "1",
        "-t",
        "1",
    ]
    router.start(
        models={"gguf": {"command": command, "apis": ["chat"], "defaults": {"temperature": 0}}}, spare_workers=0
    )
    for protocol in RESPONSES, MESSAGES, OLLAMA:
        whole = said(router, protocol, "gguf", CAPITAL, 10)
        assert "Paris" in whole.text and said(router, protocol, "gguf", CAPITAL, 10, stream=True) == whole
        assert json.loads(said(router, protocol, "gguf", CAPITAL, 30, **SCHEMA_FIELDS[protocol]).text).keys() == {
            "city"
        }
        assert " tokens > 512 maximum" in protocol.error(post(router, protocol, "gguf", "cat " * 600).json())
    clients = Clients(router)
    used = clients.openai.responses.create(model="gguf", input=CAPITAL, max_output_tokens=1).usage.input_tokens
    assert clients.anthropic.messages.count_tokens(model="gguf", messages=user(CAPITAL)).input_tokens == used


def test_a_past_attachment_blocks_no_conversation_with_a_gguf_model(router, program):
    path = f"{os.environ['PATH']}{os.pathsep}{Path(program('llama-server')).parent}"
    model = {"model": str(smollm_gguf()), "defaults": {"temperature": 0, "max_tokens": 10}}
    router.start(env={"PATH": path}, models={"gguf": model}, spare_workers=0)
    image = {"type": "image_url", "image_url": {"url": samples.data_url(samples.png("white"))}}
    file = {"type": "file", "file": {"file_data": "data:application/pdf;base64,JVBERi0x", "filename": "a.pdf"}}
    history = [*user([image, file]), {"role": "assistant", "content": "I see."}, *user(CAPITAL)]
    assert "Paris" in router.ask("gguf", messages=history).json()["choices"][0]["message"]["content"]
    assert "Paris" in said(router, RESPONSES, "gguf", history).text
    assert "image input is not supported" in router.ask("gguf", messages=user([image])).text
