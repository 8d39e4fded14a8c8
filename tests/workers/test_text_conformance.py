"""The chat API behaves alike over the two engines."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.models import SMOLLM, snapshot
from tests.workers.chat import scripted
from tests.workers.chat.clients import NAME, connect, error_of, events_of, user
from tests.workers.chat.scripted import DICE, HELLO, IDS, TOOLS
from workers.contract.protocol import KEY_HEADER, MODEL_HEADER, PROMPT_TOKENS_HEADER

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["chat", "vlm"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def api(kind, tmp_path_factory):
    folder = scripted.build(
        tmp_path_factory.mktemp("model") / "Disk [1]/mödel *?",
        template="{{ reasoning_effort }}{{ extra }}" + scripted.TEMPLATE,
        added=["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    )
    with connect(kind, folder, options={"context_length": 300, "max_tokens": 200, "temp": 0}) as clients:
        yield clients


@pytest.fixture(scope="module")
def smollm(kind):
    with connect(kind, snapshot(SMOLLM), float32=True, options={"temp": 0}) as clients:
        yield clients


def streamed(api, content, **fields):
    """The answer as the official client puts it together from a stream."""
    with api.openai.chat.completions.stream(model=NAME, messages=user(content), **fields) as stream:
        return stream.until_done().current_completion_snapshot.choices[0]


def whole(api, content, **fields):
    return api.openai.chat.completions.create(model=NAME, messages=user(content), **fields).choices[0]


def complete(api, prompt, **fields):
    return Completion.model_validate(api.post(COMPLETIONS, prompt=prompt, **fields).json())


def count(api, **body):
    return api.post("/tokenize", **body).json()["count"]


def as_json(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def strict(parameters):
    return [{"type": "function", "function": {"name": "weather", "parameters": parameters, "strict": True}}]


COMPLETIONS = "/v1/completions"
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
NAMED = {"type": "function", "function": {"name": "weather"}}
both_ways = pytest.mark.parametrize("ask", [whole, streamed])


def test_a_message_cut_short_in_the_middle_of_an_emoji_is_answered(api):
    body = json.dumps({"messages": user("Hi \ud83d"), "max_tokens": 1})
    assert api.http.post("/v1/chat/completions", content=body).json()["choices"]


def test_a_real_model_names_the_capital_of_france_and_reuses_the_prompt(smollm):
    first, second = (smollm.chat("What is the capital of France?", max_tokens=10).json() for _ in range(2))
    assert "Paris" in first["choices"][0]["message"]["content"]
    assert second["choices"] == first["choices"]
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] > first["usage"]["prompt_tokens"] / 2


def test_a_real_model_with_no_tool_format_makes_a_forced_call_and_reads_its_result(smollm):
    asked = user("What is the weather in Paris?")
    tools = strict(scripted.WEATHER["parameters"] | {"required": ["city"]})
    choice = smollm.post("/v1/chat/completions", messages=asked, tools=tools, tool_choice=NAMED).json()["choices"][0]
    (call,) = choice["message"]["tool_calls"]
    assert (json.loads(call["function"]["arguments"]), choice["finish_reason"]) == ({"city": "Paris"}, "tool_calls")
    history = [*asked, choice["message"], {"role": "tool", "tool_call_id": call["id"], "content": "Sunny"}]
    assert count(smollm, messages=history, tools=tools) > count(smollm, messages=asked, tools=tools) + 30


def test_a_real_model_fills_a_schema(smollm):
    schema = CITY | {"properties": {"city": {"type": "string", "maxLength": 20}}}
    text = smollm.say("Which city is the capital of France? Answer in JSON.", response_format=as_json(schema))
    jsonschema.validate(json.loads(text), schema)
    assert "Paris" in text


def test_a_real_model_continues_a_message_and_a_completion_with_their_spaces(smollm):
    messages = [*user("What is the capital of France?"), {"role": "assistant", "content": "The capital of France is"}]
    answer = smollm.post("/v1/chat/completions", messages=messages, continue_final_message=True, max_tokens=1).json()
    assert answer["choices"][0]["message"]["content"] == " Paris"
    assert complete(smollm, "The capital of France is", max_tokens=1).choices[0].text == " Paris"
    assert "fill-in-the-middle" in error_of(smollm.post(COMPLETIONS, prompt="a", suffix="b"), 400)["message"]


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
    assert (response.headers["Transfer-Encoding"], response.headers[PROMPT_TOKENS_HEADER]) == ("chunked", "1")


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
    error = error_of(api.chat("x" * 300, stream=stream), 400)
    assert (error["code"], error["prompt_tokens"], error["context_length"]) == ("context_length_exceeded", 300, 300)


def test_a_limit_of_minus_one_is_no_limit(api):
    assert api.chat("[forever]").json()["usage"]["completion_tokens"] == 200
    assert api.chat("[forever]", max_tokens=-1).json()["usage"]["total_tokens"] == 300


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
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "[hello]"} for call in called["tool_calls"]]
    answer = api.post("/v1/chat/completions", messages=[*user("[call]"), called, *results], tools=TOOLS).json()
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
        {"best_of": 2},
        {"chat_template": "a"},
        {"truncate_prompt_tokens": 5},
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
        {"n": 9},
        {"tool_choice": "required"},
        {"response_format": {"type": "json_schema"}},
        {"continue_final_message": True},
        {"messages": user([{"type": "image_url", "image_url": "/nowhere.png"}])},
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


@pytest.mark.parametrize("path", ["/unload", "/v1/settings", "/v1/responses", "/v1/embeddings"])
def test_only_the_kinds_own_routes_exist(api, path):
    assert "/v1/chat/completions" in error_of(api.post(path), 404)["message"]


def test_the_stop_sequence_and_the_reasoning_tokens_are_reported(api):
    answer = api.chat("[think]", stop=["zzz", " there"]).json()
    assert answer["choices"][0]["stop_reason"] == " there"
    assert answer["usage"]["completion_tokens_details"]["reasoning_tokens"] == 3
    assert api.chat("[hello]").json()["choices"][0]["stop_reason"] is None


def test_each_of_several_choices_is_its_own_and_streams_as_it_comes_whole(api):
    fields = {"n": 8, "temperature": 1, "seed": 3, "max_tokens": 12}
    answer = api.chat("[dice]", **fields).json()
    texts = [choice["message"]["content"] for choice in answer["choices"]]
    assert (len(set(texts)), answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (8, 1, 96)
    with api.openai.chat.completions.stream(model=NAME, messages=user("[dice]"), **fields) as stream:
        assert [each.message.content for each in stream.until_done().current_completion_snapshot.choices] == texts


def test_each_token_of_an_emoji_has_its_own_bytes(api):
    choice = whole(api, "[emoji]", logprobs=True)
    assert choice.message.content == "🙂"
    assert [score.bytes for score in choice.logprobs.content] == [[byte] for byte in "🙂".encode()]


def test_text_parts_are_kept_apart(api):
    parts = [{"type": "text", "text": "12"}, {"type": "text", "text": "34"}]
    assert api.post("/tokenize", messages=user(parts)).json()["tokens"] == [IDS[piece] for piece in "12\n34"]


@pytest.mark.parametrize("arguments", ['{"a": ', "", "[1]", '{"a": "\\ud83d"}'])
def test_a_past_call_with_broken_arguments_does_not_end_the_conversation(api, arguments):
    call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    past = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c", "content": "[hello]"}]
    answer = api.post("/v1/chat/completions", messages=[*user("a"), *past], tools=TOOLS).json()
    assert answer["choices"][0]["message"]["content"] == HELLO


def test_a_malformed_tool_call_comes_back_as_text(api):
    choice = api.chat("[garble]", tools=TOOLS).json()["choices"][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("<tool_call>\n{not json</tool_call>\n", "stop")


def test_a_request_may_name_the_markers_of_reasoning_and_calls(api):
    message = whole(api, "[hello]", extra_body={"thinking_start_token": "Hello", "thinking_end_token": ","}).message
    assert (message.reasoning_content, message.content) == (" there", " friend!!")
    for name, calls in ("json_tools", 2), ("mistral", 0):
        assert (
            len(whole(api, "[call]", tools=TOOLS, extra_body={"tool_parser": name}).message.tool_calls or ()) == calls
        )
    assert "qwen3_coder" in error_of(api.chat("[call]", tool_parser="..utils"), 400)["message"]


def test_reasoning_effort_and_template_variables_reach_the_template(api):
    fields = {"messages": user("[hello]"), "reasoning_effort": "low", "chat_template_kwargs": {"extra": "12345"}}
    assert api.post("/v1/chat/completions", **fields).json()["usage"]["prompt_tokens"] == len("low12345") + 1
    assert count(api, **fields) == len("low12345") + 1


def test_tokens_are_counted_past_the_context_and_for_plain_text(api):
    assert (count(api, messages=user("x" * 400)), count(api, prompt="abc"), count(api, content="ab")) == (400, 3, 2)
    assert count(api, messages=user("x" * 4_000_000)) == 4_000_000


@both_ways
def test_a_schema_is_enforced_after_the_models_reasoning(api, ask):
    message = ask(api, "[think]", response_format=as_json(CITY), reasoning_effort="low").message
    assert (message.reasoning_content, json.loads(message.content)) == ("Hmm, there", {"city": "Lima"})


@both_ways
@pytest.mark.parametrize("choice", ["required", NAMED], ids=["required", "named"])
def test_a_call_is_forced_on_a_model_that_would_rather_talk(api, ask, choice):
    answer = ask(api, "[think]", tools=strict(CITY), tool_choice=choice, reasoning_effort="low")
    assert [json.loads(call.function.arguments) for call in answer.message.tool_calls] == [{"city": "Lima"}]
    assert (answer.message.reasoning_content, answer.finish_reason) == ("Hmm, there", "tool_calls")
    assert not answer.message.content


def test_a_strict_tool_binds_a_call_and_leaves_text_free(api):
    calls = whole(api, "[call]", tools=strict(CITY)).message.tool_calls
    assert {json.loads(call.function.arguments)["city"] for call in calls} == {"Lima"}
    assert api.say("[hello]", tools=strict(CITY)) == HELLO


def test_reasoning_ends_at_its_budget(api):
    choice = whole(api, "[ponder]", extra_body={"thinking_budget": 4})
    assert (choice.message.reasoning_content, choice.message.content) == (" so" * 4, "Done there too")


@pytest.mark.parametrize(
    "schema",
    [{"$ref": "#"}, {"$ref": "#/$defs/absent"}, {"type": "nonesuch"}, {"type": "string", "pattern": "("}, {"not": {}}],
    ids=str,
)
def test_a_schema_that_cannot_be_followed_gets_400(api, schema):
    for fields in ({"response_format": as_json(schema)}, {"tools": strict(schema | {"type": "object", "not": {}})}):
        assert error_of(api.chat("[hello]", stream=True, **fields), 400)["code"] == "invalid_schema"


def test_in_one_batch_schemas_bind_and_fail_only_their_own_requests(api):
    # This one compiles, and leaves no way on once its first key has been written.
    dead_end = CITY | {"properties": {"city": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"$ref": "#/$defs/a"}}}
    plain = {"content": "[forever]"}
    bodies = [plain, *({"content": "[hello]", "response_format": as_json(each)} for each in (CITY, dead_end)), plain]
    with ThreadPoolExecutor(len(bodies)) as threads:
        first, bound, failed, last = threads.map(lambda body: api.chat(**body, enable_thinking=False), bodies)
    assert [each.json()["choices"][0]["message"]["content"].split() for each in (first, last)] == [["la"] * 200] * 2
    assert json.loads(bound.json()["choices"][0]["message"]["content"]) == {"city": "Lima"}
    assert error_of(failed, 400)["code"] == "invalid_schema"
    assert " la " not in failed.text


def chain(links):
    steps = {str(at): {"properties": {"a": {"$ref": f"#/$defs/{at + 1}"}}, "required": ["a"]} for at in range(links)}
    return {"$defs": steps | {str(links): {"const": 1}}, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(
    ("schema", "status"),
    [
        (chain(290), 200),
        (chain(1000), 400),
        ({"type": "object", "required": [str(at) for at in range(9990)]}, 200),
        ({"type": "object", "required": [str(at) for at in range(30_000)]}, 400),
    ],
    ids=["long", "too long", "wide", "too wide"],
)
def test_a_huge_schema_is_served_or_refused_and_does_not_end_the_worker(api, schema, status):
    assert api.chat("[hello]", response_format=as_json(schema), max_tokens=3).status_code == status
    assert api.say("[hello]") == HELLO


@pytest.mark.parametrize("prompt", ["[hello]", ["[hello]"], [IDS["[hello]"]], [[IDS["[hello]"]]]], ids=str)
def test_a_prompt_may_be_text_or_tokens(api, prompt):
    answer = complete(api, prompt)
    assert (answer.model, answer.choices[0].text, answer.choices[0].finish_reason) == (NAME, HELLO, "stop")


def test_a_completion_streams_echoes_and_stops(api):
    events = events_of(api.post(COMPLETIONS, prompt="[hello]", stream=True, echo=True, stop=", f"))
    assert "".join(event["choices"][0]["text"] for event in events) == "[hello]Hello there"


def test_a_completion_keeps_the_models_markers_and_takes_a_schema(api):
    assert complete(api, "[think]").choices[0].text == "<think>Hmm, there</think>Done there too"
    assert json.loads(complete(api, "[think]", response_format=as_json(CITY)).choices[0].text) == {"city": "Lima"}


def test_a_completion_gives_log_probabilities_in_its_own_shape(api):
    scores = complete(api, "[hello]", logprobs=2, max_tokens=2).choices[0].logprobs
    assert (scores.tokens, scores.text_offset) == (["Hello", " there"], [0, 5])
    assert [len(top) for top in scores.top_logprobs] == [2, 2]


def test_a_suffix_has_the_middle_filled(api):
    assert complete(api, "a", suffix="b").choices[0].text == "return 1"
    pieces = ["<|fim_prefix|>", "a", "<|fim_suffix|>", "b", "<|fim_middle|>"]
    assert api.post("/tokenize", prompt="a", suffix="b").json()["tokens"] == [IDS[piece] for piece in pieces]


def test_an_output_that_is_no_token_is_no_text(api):
    assert api.say("[hello]", max_tokens=3, logit_bias={scripted.WIDTH - 1: 100}) == ""


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": ""},
        {"prompt": []},
        {"prompt": [10**6]},
        {"prompt": [-1]},
        {"prompt": ["a", ""]},
        {"prompt": ["a"] * 2049},
        {"prompt": ["a"] * 257, "n": 8},
        {"prompt": "x" * 3_000_000},
        {"prompt": [1], "suffix": "end"},
        {"echo": True, "logprobs": 1, "suffix": "end"},
        {"xtc_probability": 1, "xtc_threshold": 0.9, "temperature": 1},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_a_bad_completion_gets_400_and_the_worker_serves_on(api, fields):
    error_of(api.post(COMPLETIONS, **{"prompt": "[hello]", **fields}), 400)
    assert api.say("[hello]") == HELLO


def test_a_cached_prompt_is_lent_only_to_the_key_that_sent_it(api):
    def cached_tokens(key):
        body = {"messages": user("A secret. " * 20 + "[hello]")}
        usage = api.http.post("/v1/chat/completions", json=body, headers={KEY_HEADER: key}).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached_tokens(key) > 0 for key in ("ann", "bob", "ann")] == [False, False, True]


def test_without_options_an_answer_is_sampled_unless_the_checkpoint_says_greedy(kind, tmp_path):
    for name, declared, sides in ("silent", {}, 4), ("greedy", {"do_sample": False}, 1):
        (scripted.build(tmp_path / name) / "generation_config.json").write_text(json.dumps(declared))
        with connect(kind, tmp_path / name) as api:
            assert len(set(api.say("[dice]", max_tokens=100, seed=1).split())) == sides
