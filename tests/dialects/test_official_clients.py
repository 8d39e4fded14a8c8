"""The official clients against a real worker, which runs a generated checkpoint with scripted answers."""

import json

import anthropic
import ollama
import openai
import pytest

from tests.dialects.protocols import MESSAGES, RESPONSES, Clients, Said, post, said, user
from tests.support.router import Router
from tests.workers.chat import scripted
from tests.workers.chat.scripted import HELLO

CALLS = (("weather", {"city": "Paris"}), ("weather", {"city": "Rome"}))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    checkpoint = str(scripted.build(folder / "model", max_position_embeddings=5000))
    tokens = {"additional_special_tokens": ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]}
    filler = str(scripted.build(folder / "filler", tokenizer_config=tokens))
    models = {
        name: {"model": path, "kind": "chat", "options": {"temp": 0}}
        for name, path in (("m", checkpoint), ("filler", filler))
    }
    with Router(folder) as router:
        yield router.start(models=models, spare_workers=0)


@pytest.fixture(scope="module")
def clients(served):
    return Clients(served)


def test_listing_and_showing_load_nothing(served, clients):
    state = served.model("m")["state"]
    listed, shown = max(clients.ollama.list().models, key=lambda each: each.model), clients.ollama.show("m:latest")
    assert (listed.model, len(listed.digest), listed.details.family) == ("m:latest", 64, "llama") and listed.size
    assert shown.modelinfo["llama.context_length"] == 5000 and "tools" in shown.capabilities
    assert served.model("m")["state"] == state


def test_only_a_model_that_fills_in_the_middle_has_the_suffix_that_editors_look_for(clients):
    assert ".Suffix" in clients.ollama.show("filler").template and ".Suffix" not in clients.ollama.show("m").template


@pytest.mark.parametrize("stream", [False, True])
def test_text_reasoning_and_calls_have_the_official_types(served, protocol, stream):
    def answer(cue):
        return said(served, protocol, "m", cue, stream=stream, tools=protocol.tools)

    assert answer("[hello]") == Said(HELLO)
    assert answer("[think]") == Said("Done there too", "Hmm, there")
    assert answer("[call]") == Said(calls=CALLS)


def test_openais_client_follows_a_stream_to_its_call(clients):
    fields = {"tools": RESPONSES.tools, "parallel_tool_calls": False}
    with clients.openai.responses.stream(model="m", input="[call]", **fields) as stream:
        (call,) = stream.get_final_response().output
    assert (call.name, json.loads(call.arguments)) == CALLS[0]


def test_anthropics_client_follows_a_stream_to_its_call(clients):
    fields = {"tools": MESSAGES.tools, "tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}
    with clients.anthropic.beta.messages.stream(model="m", messages=user("[call]"), max_tokens=50, **fields) as stream:
        message = stream.get_final_message()
    assert (message.stop_reason, [block.input for block in message.content]) == ("tool_use", [{"city": "Paris"}])


def test_ollamas_client_generates_with_and_without_the_template(clients):
    for raw in False, True:
        lines = list(clients.ollama.generate("m", "[hello]", raw=raw, stream=True))
        assert "".join(line.response for line in lines) == HELLO
        assert (lines[-1].done_reason, lines[-1].prompt_eval_count) == ("stop", 1)
        assert 0 < lines[-1].eval_duration < lines[-1].total_duration
    (running,) = clients.ollama.ps().models
    assert (running.name, running.context_length) == ("m:latest", 5000) and running.size > 10**7


def test_ollamas_client_gets_logprobs(clients):
    answer = clients.ollama.chat("m", user("[hello]"), logprobs=True, top_logprobs=2)
    assert "".join(each.token for each in answer.logprobs).startswith(HELLO)
    assert len(answer.logprobs[0].top_logprobs) == 2
    raw = clients.ollama.generate("m", "[hello]", raw=True, logprobs=True, top_logprobs=2)
    assert (raw.logprobs[0].token, raw.logprobs[0].top_logprobs[0].token) == ("Hello", "Hello")


def test_a_streamed_message_starts_with_the_prompts_tokens(clients):
    start = next(
        iter(clients.anthropic.messages.create(model="m", messages=user("abc[hello]"), max_tokens=9, stream=True))
    )
    assert start.message.usage.input_tokens == 4


def test_a_past_attachment_that_the_model_cannot_read_blocks_nothing(served):
    source = {"type": "base64", "data": "JVBERi0x"}  # of no whole PDF, and of no image
    blocks = [{"type": "document", "source": source}, {"type": "image", "source": source}]
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "read", "input": {}}]}
    result = user([{"type": "tool_result", "tool_use_id": "c", "content": blocks}])
    for history in user(blocks), [*user("a"), call, *result]:
        assert said(served, MESSAGES, "m", "", messages=[*history, *user("[hello]")]).text == HELLO
    assert post(served, MESSAGES, "m", "", 1, messages=[*user("a"), call, *result]).status_code == 200
    assert post(served, MESSAGES, "m", blocks, 1).status_code == 400


def test_a_response_carries_on_from_the_previous_one(clients):
    first = clients.openai.responses.create(model="m", input="[hello]")
    second = clients.openai.responses.create(model="m", input="[hello]", previous_response_id=first.id)
    assert (second.output_text, second.usage.input_tokens) == (HELLO, len(HELLO) + 2)


def test_tokens_are_counted_even_beyond_the_context(clients):
    assert clients.anthropic.beta.messages.count_tokens(model="m", messages=user("abcd")).input_tokens == 4
    assert clients.openai.responses.input_tokens.count(model="m", input="a" * 6000).input_tokens == 6000


@pytest.mark.slow
def test_a_prompt_whose_tokens_take_megabytes_to_list_is_counted(router, tmp_path):
    router.start(models={"m": {"model": str(scripted.build(tmp_path / "model")), "kind": "chat"}}, spare_workers=0)
    assert (
        Clients(router).anthropic.messages.count_tokens(model="m", messages=user("a b" * 130_000)).input_tokens
        == 390_000
    )


def test_a_stop_sequence_ends_a_message_and_is_named(clients):
    fields = {"max_tokens": 99, "stop_sequences": ["a l"]}
    message = clients.anthropic.messages.create(model="m", messages=user("[forever]"), **fields)
    assert (message.stop_reason, message.stop_sequence, message.usage.output_tokens) == ("stop_sequence", "a l", 2)


def test_each_client_raises_at_an_overflow_with_the_counts(clients):
    text, words = "a" * 6000, "prompt is too long: 6000 tokens > 5000 maximum"
    with pytest.raises(anthropic.BadRequestError, match=words):
        clients.anthropic.messages.create(model="m", messages=user(text), max_tokens=9, stream=True)
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        clients.openai.responses.create(model="m", input=text)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(ollama.ResponseError, match=words):
        list(clients.ollama.chat("m", user(text), stream=True))


@pytest.mark.parametrize("stream", [False, True])
def test_the_workers_refusal_comes_before_any_stream(served, protocol, stream):
    response = post(served, protocol, "m", "reject", stream=stream)
    assert response.status_code == 400 and "no robots" in protocol.error(response.json())


@pytest.mark.slow
def test_an_answer_with_no_limit_runs_to_the_end_of_the_context(clients):
    assert clients.openai.responses.create(model="m", input="[forever]").usage.output_tokens > 4900
