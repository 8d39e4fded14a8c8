"""From a worker's stream to each dialect's events, with no I/O."""

import itertools
import json
import random
from functools import partial

import pytest
from openai.types.responses import Response

from router.dialects.chat_request import Destination
from router.dialects.chat_stream import ChatReader, worker_error
from router.dialects.documents import dump, load
from router.dialects.messages import request as messages
from router.dialects.messages.answer import MessagesWriter
from router.dialects.ollama import embeddings
from router.dialects.ollama import request as ollama
from router.dialects.ollama.answer import OllamaWriter
from router.dialects.responses import request as responses
from router.dialects.responses.answer import ResponsesWriter
from router.dialects.writer import Stamp
from router.errors import ApiError
from tests.dialects.protocols import (
    MESSAGES,
    OLLAMA,
    RESPONSES,
    Said,
    check_open_responses,
    events_in,
    nothing_stored,
    user,
)

from_responses = partial(responses.translate, find_item=nothing_stored)
HALVES = {
    RESPONSES: (from_responses, ResponsesWriter),
    MESSAGES: (messages.translate, MessagesWriter),
    OLLAMA: (ollama.translate_chat, OllamaWriter),
}
STAMP = Stamp("id", 1_700_000_000.0, lambda: 0)
WORDS = ["a", " ", "\n\n", "é", "日本", "🙂", '"', "\\", "data: [DONE]", "\r", "\u2028", "}"]
USAGE = {"prompt_tokens": 30, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 20}}


def chunk(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def call(name, arguments, index=0):
    return chunk(tool_calls=[{"index": index, "id": f"c{index}", "function": {"name": name, "arguments": arguments}}])


def stream_of(*chunks, ending="\n\n"):
    return "".join(f"data: {json.dumps(each, ensure_ascii=False)}{ending}" for each in chunks).encode()


def writer_for(protocol, **fields):
    translate, make_writer = HALVES[protocol]
    return make_writer(translate(protocol.body("hi", **fields), Destination("m"))[1], STAMP)


def written(writer, pieces):
    reader = ChatReader("id")
    return [
        event for piece in itertools.chain(*map(reader.feed, pieces), reader.close()) for event in writer.add(piece)
    ]


def translated(protocol, pieces, read=json.loads, **fields):
    """The stream's bytes, and the whole answer."""
    writer = writer_for(protocol, **fields)
    return writer.encode(writer.begin() + written(writer, pieces)), read(dump(writer.whole()))


def random_answer(dice):
    """A stream as some server might send it, and what it says."""

    def words():
        return "".join(dice.choices(WORDS, k=dice.randint(1, 4)))

    deltas = [{dice.choice(["content", "reasoning_content"]): words()} for _ in range(dice.randrange(8))]
    calls = [(f"tool{index}", {"text": words(), "n": [index]}) for index in range(dice.randrange(3))]
    chunks = [chunk(role="assistant", content=dice.choice(["", None])), *(chunk(**delta) for delta in deltas)]
    chunks += [call(name, "", index) for index, (name, _) in enumerate(calls)]
    unsent = {index: json.dumps(arguments) for index, (_, arguments) in enumerate(calls)}
    while unsent:  # the calls' fragments are interleaved
        index, length = dice.choice(list(unsent)), dice.randint(1, 9)
        chunks.append(chunk(tool_calls=[{"index": index, "function": {"arguments": unsent[index][:length]}}]))
        unsent = {each: rest for each, text in unsent.items() if (rest := text[length:] if each == index else text)}
    chunks += [chunk(dice.choice(["stop", "length", "tool_calls"])), {"choices": [], "usage": USAGE}]
    stream = stream_of(*chunks, ending=dice.choice(["\n\n", "\r\n\r\n", "\n\n: still here\n\n"]))
    texts = ["".join(delta.get(name, "") for delta in deltas) for name in ("content", "reasoning_content")]
    return stream + dice.choice([b"", b"data: [DONE]\n\n"]), Said(*texts, tuple(calls))


def cut(data, dice):
    places = sorted(dice.sample(range(len(data)), dice.choice([1, 10, len(data) // 3, len(data)])))
    return [data[start:end] for start, end in itertools.pairwise([0, *places, len(data)])]


def test_however_a_stream_is_cut_it_gives_the_same_events_and_they_say_what_the_whole_answer_does(protocol):
    for seed in range(150):
        dice = random.Random(seed)
        stream, expected = random_answer(dice)
        events, whole = translated(protocol, [stream])
        assert translated(protocol, cut(stream, dice)) == (events, whole), seed
        assert protocol.streamed(events_in(events.decode())) == protocol.whole(whole) == expected, seed
        assert protocol.cached_tokens(whole) == 20


def test_a_stream_that_ends_early_is_an_error_wherever_it_ends():
    stream = stream_of(chunk(content="a"), call("f", "{}"), chunk("tool_calls"))
    for length in range(len(stream.rstrip())):
        with pytest.raises(ApiError) as caught:
            translated(MESSAGES, [stream[:length]])
        assert caught.value.status == 502


@pytest.mark.parametrize("event", [[], {"choices": 3}, chunk(content=["a"]), chunk(tool_calls=[7]), {"usage": [1]}])
def test_an_event_of_another_shape_is_the_servers_fault(event):
    with pytest.raises(ApiError, match="no chat completion"):
        translated(MESSAGES, [stream_of(event)])


@pytest.mark.parametrize(
    ("piece", "limit"), [(b"x" * 2**20, "16 MiB"), (b":" * 2**20 + b"\n", "256 MiB")], ids=["line", "all"]
)
def test_a_stream_without_an_end_is_given_up(piece, limit):
    reader = ChatReader("id")
    with pytest.raises(ApiError, match=limit):
        for _ in range(300):
            list(reader.feed(piece))


def test_a_call_that_is_no_json_object_is_text_and_one_cut_short_is_left_out(protocol):
    for reason, text in ("tool_calls", 'f({"a":)'), ("length", ""):
        _, whole = translated(protocol, [stream_of(call("f", '{"a":'), chunk(reason))])
        assert protocol.whole(whole) == Said(text)


def test_calls_that_share_an_index_stay_apart_and_keep_their_large_numbers(protocol):
    calls = [
        {"index": 0, "id": name, "function": {"name": name, "arguments": f'{{"n": {10**25 + 1}}}'}} for name in "fg"
    ]
    _, whole = translated(protocol, [stream_of(*(chunk(tool_calls=[each]) for each in calls), chunk("tool_calls"))])
    assert protocol.whole(whole).calls == (("f", {"n": 10**25 + 1}), ("g", {"n": 10**25 + 1}))


@pytest.mark.parametrize(
    ("event", "status"),
    [(chunk("abort"), 502), ({"error": {"type": "invalid_request_error"}}, 400), ({"error": "It broke."}, 500)],
)
def test_a_failure_in_a_stream_says_whose_fault_it_is(event, status):
    with pytest.raises(ApiError) as caught:
        translated(MESSAGES, [stream_of(chunk(content="a"), event)])
    assert caught.value.status == status


def test_an_answer_has_its_text_where_simple_programs_look_for_it():
    assert translated(RESPONSES, [stream_of(chunk(content="a"), chunk("stop"))])[1]["output_text"] == "a"
    assert translated(MESSAGES, [stream_of(chunk("stop"))])[1]["content"] == [{"type": "text", "text": ""}]


def test_each_dialect_says_why_the_answer_ended_and_counts_in_its_own_way():
    stream = [stream_of(chunk(content="a"), chunk("length"), {"choices": [], "usage": USAGE})]
    response, message, line = (translated(each, stream)[1] for each in (RESPONSES, MESSAGES, OLLAMA))
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert (response["usage"]["input_tokens"], response["usage"]["total_tokens"]) == (30, 37)
    assert (message["stop_reason"], message["usage"]["input_tokens"]) == ("max_tokens", 10)
    assert (line["done_reason"], line["prompt_eval_count"], line["eval_count"]) == ("length", 30, 7)


@pytest.mark.parametrize(("thinking", "kinds"), [(None, ["thinking", "text"]), ({"type": "disabled"}, ["text"])])
def test_a_message_shows_thinking_unless_it_was_turned_off(thinking, kinds):
    stream = [stream_of(chunk(reasoning_content="hmm"), chunk(content="a"), chunk("stop"))]
    events, whole = translated(MESSAGES, stream, thinking=thinking)
    assert [block["type"] for block in whole["content"]] == kinds
    signatures = [block["signature"] for block in whole["content"] if block["type"] == "thinking"]
    deltas = [event.get("delta", {}) for event in events_in(events.decode())]
    assert all(signatures) and signatures == [delta["signature"] for delta in deltas if "signature" in delta]


# Blanks at the ends of a string, text that looks like a number or a marker, and numbers that a float would change.
ARGUMENTS = (
    '{"z":"    return x\\n\\t","version":"3.10","end":"</tool_call> \\"é\u2028\\\\","price":3.10,'
    '"all":[1.0,1e999,-0,1E-7,123456789012345678901234567890,0.1000000000000000055511151231257827]}'
)
SENT_BACK = {
    RESPONSES: lambda whole: {"input": [*user("hi"), *whole["output"]]},
    MESSAGES: lambda whole: {"messages": [*user("hi"), {"role": "assistant", "content": whole["content"]}]},
    OLLAMA: lambda whole: {"messages": [*user("hi"), whole["message"]]},
}


def test_an_answer_reaches_the_client_and_comes_back_to_the_worker_exactly_as_it_was_written(protocol):
    said = {"content": " Let me see.\n", "reasoning_content": "\nHmm.\n\n"}
    chunks = chunk(reasoning_content=said["reasoning_content"]), chunk(content=said["content"]), call("f", ARGUMENTS)
    events, whole = translated(protocol, [stream_of(*chunks, chunk("tool_calls"))], read=load)
    forms = ARGUMENTS.encode(), dump(ARGUMENTS)
    assert any(form in events for form in forms) and any(form in dump(whole) for form in forms)
    request = HALVES[protocol][0](load(dump(SENT_BACK[protocol](whole))), Destination("m"))[0]
    made = {"id": "c0", "type": "function", "function": {"name": "f", "arguments": ARGUMENTS}}
    assert json.loads(request)["messages"][1] == {"role": "assistant", **said, "tool_calls": [made]}


def test_arguments_on_several_lines_or_deeply_nested_stay_within_one_event(protocol):
    arguments = '{\r\n  "a": "b\\nc",\n  "deep": ' + "[" * 300 + "]" * 300 + "\n}"
    events, _ = translated(protocol, [stream_of(call("f", arguments), chunk("tool_calls"))])
    assert protocol.streamed(events_in(events.decode())).calls == (("f", json.loads(arguments)),)


def test_reasoning_comes_back_from_its_encrypted_content_alone():
    stream = [stream_of(chunk(reasoning_content="Hmm, é"), chunk("stop"))]
    (item,) = translated(RESPONSES, stream, include=["reasoning.encrypted_content"])[1]["output"]
    request = from_responses({"input": [item | {"summary": []}]}, Destination("m"))[0]
    assert json.loads(request)["messages"][0]["reasoning_content"] == "Hmm, é"


def test_signs_of_life_before_the_workers_answer_leave_room_for_that_answer_or_for_an_error(protocol):
    for fails in False, True:
        writer = writer_for(protocol)
        events = writer.begin() + writer.sign_of_life() + writer.sign_of_life()
        assert all(map(protocol.is_sign_of_life, events[-2:]))
        if fails:
            assert protocol.error((events + writer.fail(ApiError(503, "queue_timeout", "No room.")))[-1]) == "No room."
        else:
            events += written(writer, [stream_of(chunk(content="a"), chunk("stop"))])
            assert protocol.streamed(events_in(writer.encode(events).decode())) == Said("a")


@pytest.mark.parametrize("waits", [False, True])
def test_message_start_has_the_prompts_tokens_even_after_a_wait(waits):
    writer = writer_for(MESSAGES)
    events = writer.begin() + writer.sign_of_life() if waits else []
    writer.prompt_tokens = 30
    events += ([] if waits else writer.begin()) + written(writer, [stream_of(chunk("stop"), {"usage": USAGE})])
    assert [each["message"]["usage"]["input_tokens"] for each in events if each["type"] == "message_start"] == [30]


FUNCTION = {"type": "function", "name": "f"}


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"tools": [FUNCTION, {"type": "web_search"}, {"type": "custom", "name": "g"}], "tool_choice": FUNCTION},
        {"tools": OLLAMA.tools, "tool_choice": {"type": "allowed_tools", "tools": [FUNCTION]}, "store": False},
        {"tools": [{"type": "shell"}], "tool_choice": {"type": "shell"}, "reasoning": "low", "text": {}},
        {"reasoning": {"effort": "minimal"}, "text": {"verbosity": "low"}, "include": ["reasoning.encrypted_content"]},
        {"text": {"format": {"type": "json_schema", "schema": {}}}, "instructions": "a" * 300_000, "temperature": 0},
        {"text": {"format": {"type": "json_schema", "schema": {}}}, "metadata": {"a": "b"}, "prompt_cache_key": "k"},
    ],
)
def test_responses_and_their_events_follow_the_open_responses_schema(fields):
    said = chunk(reasoning_content="hmm"), chunk(content="a"), call("f", "{}")
    for reason in "stop", "length":
        events, whole = translated(RESPONSES, [stream_of(*said, chunk(reason))], **fields)
        check_open_responses(whole, *events_in(events.decode()))
        assert RESPONSES.whole(whole) == RESPONSES.streamed(events_in(events.decode()))
    writer = writer_for(RESPONSES, **fields)
    events = writer.begin() + writer.add_compaction(b"") + writer.fail(ApiError(500, "worker_failed", "It broke."))
    check_open_responses(*events_in(writer.encode(events).decode()))


TOOLS = [
    {"type": "custom", "name": "patch"},
    {"type": "namespace", "name": "fs", "description": "", "tools": [{"type": "function", "name": "read"}]},
    {"type": "shell"},
    {"type": "apply_patch"},
]
UPDATE = {"type": "update_file", "path": "a", "diff": "+b"}


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("patch", {"input": "*** Begin\n"}, {"type": "custom_tool_call", "name": "patch", "input": "*** Begin\n"}),
        ("fs__read", {"a": 1}, {"type": "function_call", "name": "read", "namespace": "fs"}),
        ("shell", {"commands": ["ls"]}, {"type": "shell_call", "action": {"commands": ["ls"]}}),
        ("apply_patch", UPDATE, {"type": "apply_patch_call", "operation": UPDATE}),
        ("shell", {"timeout_ms": 5, "commands": []}, {"type": "shell_call"}),
        ("shell", {"commands": 3}, {"type": "function_call", "name": "shell"}),
    ],
)
def test_a_call_takes_its_tools_type_and_goes_back_to_the_model_as_it_was_made(name, arguments, expected):
    stream = stream_of(call(name, json.dumps(arguments)), chunk("tool_calls"))
    events, whole = translated(RESPONSES, [stream], tools=TOOLS)
    RESPONSES.streamed(events_in(events.decode()))
    assert Response.model_validate(whole) and expected.items() <= whole["output"][0].items()
    (reply,) = json.loads(from_responses({"input": whole["output"]}, Destination("m"))[0])["messages"]
    function = reply["tool_calls"][0]["function"]
    assert (function["name"], function["arguments"].replace(" ", "")) == (name, json.dumps(arguments).replace(" ", ""))


@pytest.mark.parametrize(
    "error",
    [
        {"code": "context_length_exceeded", "message": "m", "prompt_tokens": 900, "context_length": 512},
        {"code": 400, "type": "exceed_context_size_error", "message": "m", "n_prompt_tokens": 900, "n_ctx": 512},
    ],
)
def test_an_overflow_gets_the_words_and_the_code_at_which_agents_compact(error):
    overflow = worker_error(400, json.dumps({"error": error}).encode())
    assert overflow.message.startswith("prompt is too long: 900 tokens > 512 maximum")
    assert (overflow.status, overflow.code) == (400, "context_length_exceeded")


@pytest.mark.parametrize("body", [b'{"error": "no"}', b'{"detail": "no"}', b"<p>no\xff</p>", b'["no"]'])
def test_a_refusal_in_any_shape_keeps_its_status_and_its_words(body):
    error = worker_error(422, body)
    assert error.status == 422 and "no" in error.message


def embedded(answer, dice, inputs=2):
    writer = embeddings.EmbeddingsWriter(embeddings.translate({"input": ["a"] * inputs}, Destination("m"), False)[1])
    pieces = cut(json.dumps(answer, indent=dice.choice([None, 1])).encode(), dice)
    return json.loads(writer.begin() + b"".join(map(writer.feed, pieces)) + writer.end(5, 2))


def test_embeddings_come_out_whole_and_of_length_one_however_they_are_cut():
    data = [{"object": "embedding", "embedding": [3, 4], "index": 0}, {"index": 1, "embedding": [0.0, -1.0]}]
    answer = {"model": '"embedding": [1]', "data": data, "usage": {"prompt_tokens": 9}}
    for seed in range(50):
        result = embedded(answer, random.Random(seed))
        assert (result["embeddings"], result["prompt_eval_count"]) == ([[0.6, 0.8], [0, -1]], 9)


@pytest.mark.parametrize("data", [[(1, [1]), (0, [1])], [(0, [1])], [(0, [1]), (1, [None])], [(0, [1]), (1, "AA==")]])
def test_embeddings_that_are_missing_or_out_of_order_are_an_error(data):
    with pytest.raises(ApiError, match="one embedding for each input"):
        embedded({"data": [{"index": index, "embedding": vector} for index, vector in data]}, random.Random(0))
