"""The official clients against a real worker, which runs a generated checkpoint with scripted answers."""

import base64
import json

import anthropic
import ollama
import openai
import pytest

from router.calls.caller import key_digest
from tests.dialects.protocols import (
    MESSAGES,
    OLLAMA,
    PROTOCOLS,
    RESPONSES,
    Clients,
    Said,
    check_open_responses,
    events_in,
    post,
    said,
    user,
)
from tests.support.router import CHAT, Router
from tests.workers.chat import scripted
from tests.workers.chat.scripted import HELLO
from workers.contract.protocol import KEY_HEADER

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


ODD_OPTIONS = [
    {"mirostat": 2, "mirostat_tau": 5, "tfs_z": 0.9, "penalize_newline": True, "num_ctx": -1, "made_up": [1]},
    {"temperature": -1, "top_k": -5, "top_p": 2, "min_p": -1, "typical_p": 0, "seed": -7, "num_predict": -2},
    {"temperature": 1000, "top_k": 10**9, "top_p": 0, "min_p": 5, "typical_p": 9, "seed": 2**70, "num_predict": 3.0},
    {"repeat_penalty": 0, "repeat_last_n": -1, "presence_penalty": 500, "frequency_penalty": -500, "num_predict": 3},
    {"repeat_penalty": -1, "repeat_last_n": 0, "stop": ["", "never"]},
    {"repeat_penalty": 1.1, "repeat_last_n": -9, "stop": [f"<stop {number}>" for number in range(64)]},
    {"top_k": 0, "num_predict": 10**9, "temperature": None, "stop": []},
]


@pytest.mark.parametrize("options", ODD_OPTIONS)
def test_a_worker_answers_whatever_options_ollama_takes(served, options):
    for path, fields in {"/api/chat": {"messages": user("[hello]")}, "/api/generate": {"prompt": "[hello]"}}.items():
        response = served.client.post(path, json={"model": "m", "stream": False, "options": options, **fields})
        assert response.json().get("done"), response.text


@pytest.mark.parametrize(
    "fields",
    [
        *({"think": level} for level in (True, False, "low", "max")),
        {"format": "", "tools": [], "keep_alive": -1, "options": None},
        {"tools": [{"type": "", "function": {"name": "f", "parameters": {"type": "", "required": None}}}]},
    ],
)
def test_a_worker_answers_whatever_fields_ollamas_clients_send(served, fields):
    assert said(served, OLLAMA, "m", "[hello]", **fields).text == HELLO


def test_a_prompt_is_cached_for_its_own_key_whatever_header_another_sends(router, tmp_path):
    model = {"model": str(scripted.build(tmp_path / "model")), "kind": "chat", "options": {"temp": 0}}
    router.start(models={"m": model}, api_keys=["owner", "other"], spare_workers=0)

    def cached_tokens(key, path, body, read):
        headers = {"Authorization": f"Bearer {key}", KEY_HEADER: key_digest("owner")}
        return read(router.client.post(path, json={"model": "m", **body}, headers=headers).raise_for_status().json())

    def in_chat(answer):
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    asks = [(each.path, each.body(f"{each.name * 100}[hello]"), each.cached_tokens) for each in PROTOCOLS]
    asks.append((CHAT, {"messages": user(f"{'chat' * 150}[hello]")}, in_chat))
    for ask in asks:
        assert [cached_tokens(key, *ask) > 0 for key in ("owner", "other", "owner")] == [False, False, True]


def pdf_saying(text):
    """It lacks the table of offsets, which readers rebuild."""
    page = "/Type/Page/Parent 2 0 R/MediaBox[0 0 200 200]/Contents 4 0 R/Resources<</Font<</F 5 0 R>>>>"
    content = f"BT /F 9 Tf 9 99 Td ({text}) Tj ET"
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<<{page}>>",
        f"<</Length {len(content)}>>stream\n{content}\nendstream",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
    ]
    body = "".join(f"{number} 0 obj\n{each}\nendobj\n" for number, each in enumerate(objects, 1))
    return base64.b64encode(f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>\n%%EOF".encode()).decode()


def test_a_pdfs_text_reaches_the_model(clients):
    def counts(text):
        data = pdf_saying(text)
        file = {"type": "input_file", "file_data": f"data:application/pdf;base64,{data}"}
        document = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": data}}
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "read", "input": {}}]}
        result = user([{"type": "tool_result", "tool_use_id": "c", "content": [document]}])
        return [
            clients.openai.responses.input_tokens.count(model="m", input=user([file])).input_tokens,
            clients.anthropic.messages.count_tokens(model="m", messages=user([document])).input_tokens,
            clients.anthropic.messages.count_tokens(model="m", messages=[*user("a"), call, *result]).input_tokens,
        ]

    assert counts("Rain tomorrow") == [count + len(" tomorrow") for count in counts("Rain")]


@pytest.mark.parametrize("cue", ["[hello]", "[think]", "[call]", "[forever]"])
def test_a_workers_answers_follow_the_open_responses_schema(served, cue):
    check_open_responses(post(served, RESPONSES, "m", cue, 20, tools=RESPONSES.tools).json())
    check_open_responses(*events_in(post(served, RESPONSES, "m", cue, 20, tools=RESPONSES.tools, stream=True).text))
