"""/v1/chat/completions behaves alike on the two kinds that serve it."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.models import SMOLLM, snapshot
from tests.workers.chat import scripted
from tests.workers.chat.clients import NAME, connect, error_of, events_of, user
from tests.workers.chat.scripted import DICE, HELLO, IDS, TOOLS
from workers.contract.protocol import MODEL_HEADER


@pytest.fixture(scope="module", params=["chat", "vlm"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def api(kind, tmp_path_factory):
    with connect(kind, scripted.build(tmp_path_factory.mktemp("model")), options={"context_length": 300}) as clients:
        yield clients


@pytest.fixture(scope="module")
def smollm(kind):
    with connect(kind, snapshot(SMOLLM), float32=True) as clients:
        yield clients


def streamed(api, content, **fields):
    """The answer as the official client puts it together from a stream."""
    with api.openai.chat.completions.stream(model=NAME, messages=user(content), **fields) as stream:
        return stream.until_done().current_completion_snapshot.choices[0]


def whole(api, content, **fields):
    return api.openai.chat.completions.create(model=NAME, messages=user(content), **fields).choices[0]


both_ways = pytest.mark.parametrize("ask", [whole, streamed])


def test_a_message_cut_short_in_the_middle_of_an_emoji_is_answered(api):
    body = json.dumps({"messages": user("Hi \ud83d"), "max_tokens": 1})
    assert api.http.post("/v1/chat/completions", content=body).json()["choices"]


def test_a_real_model_names_the_capital_of_france_and_reuses_the_prompt(smollm):
    first, second = (smollm.chat("What is the capital of France?", max_tokens=10).json() for _ in range(2))
    assert "Paris" in first["choices"][0]["message"]["content"]
    assert second["choices"] == first["choices"]
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] > first["usage"]["prompt_tokens"] / 2


def test_tools_are_refused_by_a_model_that_has_no_format_for_them(smollm):
    assert "tool-call format" in error_of(smollm.chat("Hi", tools=TOOLS), 400)["message"]


def test_an_answer_has_the_official_type(api):
    answer = ChatCompletion.model_validate(api.chat("[hello]").json())
    assert (answer.model, answer.choices[0].message.content, answer.choices[0].finish_reason) == (NAME, HELLO, "stop")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (1, 5)


def test_a_stream_has_the_official_type_and_ends_with_usage(api):
    response = api.chat("[hello]", stream=True, stream_options={"include_usage": True})
    chunks = [ChatCompletionChunk.model_validate(event) for event in events_of(response)]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == HELLO
    assert [chunk.choices[0].delta.role for chunk in chunks[:-1] if chunk.choices[0].delta.role] == ["assistant"]
    assert {chunk.model for chunk in chunks} == {NAME}
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], 6)
    assert response.headers["Transfer-Encoding"] == "chunked"


@pytest.mark.parametrize("options", [{}, None, {"include_usage": None}])
def test_a_stream_ends_with_done_whatever_its_options(api, options):
    assert api.chat("[hello]", stream=True, stream_options=options).text.endswith("data: [DONE]\n\n")


def test_null_means_absent(api):
    names = "temperature top_p max_tokens stop n tools tool_choice seed logit_bias response_format stream logprobs"
    assert api.say("[hello]", **dict.fromkeys(names.split())) == HELLO


def test_a_query_string_a_foreign_content_type_and_keep_alive_are_ignored(api):
    body = b'{"messages": [{"role": "user", "content": "[hello]"}], "keep_alive": "5m"}'
    response = api.http.post("/v1/chat/completions?api-version=1", content=body, headers={"Content-Type": "text/plain"})
    assert response.json()["choices"][0]["message"]["content"] == HELLO


@pytest.mark.parametrize("named", ["/nowhere/model", 7, None])
def test_the_answer_carries_the_name_in_the_header_whatever_the_body_names(api, named):
    body = {"model": named, "messages": user("[hello]")}
    answer = api.http.post("/v1/chat/completions", json=body, headers={MODEL_HEADER: "org%2Fcaf%C3%A9"}).json()
    assert (answer["model"], answer["choices"][0]["message"]["content"]) == ("org/café", HELLO)


def test_content_may_come_in_parts_and_from_a_developer(api):
    messages = [{"role": "developer", "content": "Be kind."}, *user([{"type": "text", "text": "[hello]"}])]
    answer = api.post("/v1/chat/completions", messages=messages).json()
    assert (answer["choices"][0]["message"]["content"], answer["usage"]["prompt_tokens"]) == (HELLO, 9)


@both_ways
@pytest.mark.parametrize(("stop", "text"), [("re, fr", "Hello the"), (["zzz", "", "llo"], "He"), ("!!?", HELLO)])
def test_a_stop_sequence_ends_the_answer_wherever_tokens_split_it(api, ask, stop, text):
    choice = ask(api, "[hello]", stop=stop)
    assert (choice.message.content, choice.finish_reason) == (text, "stop")


@both_ways
def test_reasoning_comes_apart_from_the_answer_and_is_not_cut_by_a_stop_sequence(api, ask):
    message = ask(api, "[think]", stop=" there").message
    assert (message.reasoning_content, message.content) == ("Hmm, there", "Done")


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_an_answer_ends_at_its_limit(api, field):
    choice = whole(api, "[forever]", **{field: 3})
    assert (choice.message.content.strip(), choice.finish_reason) == ("la la la", "length")


def test_an_answer_ends_when_the_context_is_full(api):
    assert api.chat("x" * 290 + "[forever]", max_tokens=1000).json()["usage"]["total_tokens"] == 300


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_longer_than_the_context_is_refused_before_any_stream(api, stream):
    assert error_of(api.chat("x" * 300, stream=stream), 400)["code"] == "context_length_exceeded"


@both_ways
def test_tool_calls_are_parsed(api, ask):
    choice = ask(api, "[call]", tools=TOOLS)
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]
    assert calls == [("weather", '{"city": "Paris"}'), ("weather", '{"city": "Rome"}')]
    assert choice.finish_reason == "tool_calls"


@both_ways
def test_without_parallel_tool_calls_the_answer_ends_at_the_first(api, ask):
    choice = ask(api, "[call]", tools=TOOLS, parallel_tool_calls=False)
    assert (len(choice.message.tool_calls), choice.finish_reason) == (1, "tool_calls")


def test_a_tool_result_can_be_sent_back(api):
    called = api.chat("[call]", tools=TOOLS).json()["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": called["tool_calls"][0]["id"], "content": "[hello]"}
    answer = api.post("/v1/chat/completions", messages=[*user("[call]"), called, result], tools=TOOLS).json()
    assert answer["choices"][0]["message"]["content"] == HELLO


def test_tool_choice_none_hides_the_tools(api):
    answer = api.chat("[call]", tools=TOOLS, tool_choice="none").json()
    assert answer["usage"]["prompt_tokens"] == 1
    assert "tool_calls" not in answer["choices"][0]["message"]


@both_ways
def test_log_probabilities_list_the_likeliest_tokens_in_order(api, ask):
    first = ask(api, "[dice]", max_tokens=2, logprobs=True, top_logprobs=4).logprobs.content[0]
    assert (first.token, first.bytes) == (DICE[0], list(DICE[0].encode()))
    assert [top.token for top in first.top_logprobs][:1] == DICE[:1]
    assert {top.token for top in first.top_logprobs} == set(DICE)


def test_sampling_repeats_with_a_seed_and_varies_without(api):
    def roll(**fields):
        return api.say("[dice]", temperature=1, max_tokens=30, **fields)

    assert roll(seed=-5) == roll(seed=-5) != roll(seed=6)
    assert roll() != roll()


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"min_p": 0.9}, {"top_p": 0}, {"temperature": 1e-45}], ids=str)
def test_sampling_can_be_narrowed_to_the_likeliest_token(api, narrow):
    assert api.say("[dice]", **{"temperature": 1, "max_tokens": 20, **narrow}).split() == ["d0"] * 20


def test_logit_bias_steers_the_answer(api):
    assert api.say("[dice]", max_tokens=2, logit_bias={IDS[DICE[3]]: 5}).split() == ["d3", "d3"]


def test_requests_that_share_a_batch_get_their_own_answers(api):
    prompts = ["x" * length + cue for length in range(6) for cue in ("[hello]", "[think]")]
    with ThreadPoolExecutor(len(prompts)) as threads:
        assert list(threads.map(api.say, prompts)) == [HELLO, "Done there too"] * 6


@pytest.mark.parametrize(
    "field",
    [
        {"n": 2},
        {"functions": [{"name": "f"}]},
        {"modalities": ["text", "audio"]},
        {"guided_regex": "a+"},
        {"adapters": "/nowhere"},
        {"adapter_path": "/nowhere"},
        {"draft_model": "/nowhere"},
    ],
    ids=str,
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(api, field):
    error = error_of(api.chat("[hello]", **field), 400)
    assert error["code"] == "unsupported_parameter"
    assert f"`{next(iter(field))}`" in error["message"]


@pytest.mark.parametrize(
    "field",
    [
        {"stop": [1]},
        {"stop": {"a": 1}},
        {"max_tokens": 0},
        {"max_tokens": "many"},
        {"temperature": -1},
        {"top_logprobs": 500},
        {"logit_bias": {"99999999": 1}},
        {"logit_bias": {"-1": 1}},
        {"logit_bias": {"a": 1}},
        {"logit_bias": {"1": 1e300}},
        {"repetition_penalty": -1},
        {"repetition_context_size": 2**63},
        {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
        {"chat_template_kwargs": {"return_tensors": "np"}},
        {"tools": [1]},
        {"stream_options": 3},
        {"messages": []},
        {"messages": None},
        {"messages": "hello"},
        {"messages": [3]},
        {"messages": [{"content": "a"}]},
        {"messages": user("")},
        {"messages": user("reject")},
        {"messages": user([{"type": "file", "file": {}}])},
        {"messages": user([{"type": ["text"]}])},
    ],
    ids=str,
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_field_gets_400_and_the_worker_serves_on(api, field, stream):
    error_of(api.post("/v1/chat/completions", **{"messages": user("[hello]"), "stream": stream, **field}), 400)
    assert api.say("[hello]") == HELLO


@pytest.mark.parametrize("field", [{"top_k": 10**9}, {"top_k": -1}, {"seed": 2**63}, {"min_p": 1e-300}], ids=str)
def test_an_extreme_but_meaningful_value_is_served(api, field):
    assert api.say("[hello]", temperature=0.5, **field) == HELLO


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"a": "\xff"}', b'{"a": NaN}', b"[" * 5000], ids=range(6))
def test_a_body_that_is_not_a_json_object_gets_400(api, body):
    assert error_of(api.http.post("/v1/chat/completions", content=body), 400)["code"] == "invalid_json"


@pytest.mark.parametrize("path", ["/unload", "/v1/settings", "/v1/cluster/jobs", "/v1/embeddings", "/v1/models"])
def test_only_the_kinds_own_routes_exist(api, path):
    assert "/v1/chat/completions" in error_of(api.post(path), 404)["message"]
