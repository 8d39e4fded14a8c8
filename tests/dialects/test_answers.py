"""From a worker's stream to each dialect's events, with no I/O."""

import itertools
import json
import random

import pytest
from openai.types.responses import Response

from router.dialects.chat_request import Destination
from router.dialects.chat_stream import ChatReader, worker_error
from router.dialects.messages import request as messages
from router.dialects.messages.answer import MessagesWriter
from router.dialects.ollama import embeddings
from router.dialects.ollama import request as ollama
from router.dialects.ollama.answer import OllamaWriter
from router.dialects.responses import request as responses
from router.dialects.responses.answer import ResponsesWriter
from router.dialects.writer import Stamp
from router.errors import ApiError
from tests.dialects.protocols import MESSAGES, OLLAMA, RESPONSES, Said, events_in

HALVES = {
    RESPONSES: (responses.translate, ResponsesWriter),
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


def translated(protocol, pieces, **fields):
    """The stream's bytes, and the whole answer."""
    translate, make_writer = HALVES[protocol]
    writer = make_writer(translate(protocol.body("hi", **fields), Destination("m"))[1], STAMP)
    reader, events = ChatReader("id"), writer.begin()
    for piece in itertools.chain(*map(reader.feed, pieces), reader.close()):
        events += writer.add(piece)
    return writer.encode(events), json.loads(json.dumps(writer.whole()))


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


def test_a_message_shows_thinking_only_when_it_was_asked_for():
    stream = [stream_of(chunk(reasoning_content="hmm"), chunk(content="a"), chunk("stop"))]
    assert translated(MESSAGES, stream, thinking=None)[1]["content"] == [{"type": "text", "text": "a"}]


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
        ("shell", {"commands": 3}, {"type": "function_call", "name": "shell"}),
    ],
)
def test_a_call_takes_its_tools_type_and_goes_back_to_the_model_as_it_was_made(name, arguments, expected):
    stream = stream_of(call(name, json.dumps(arguments)), chunk("tool_calls"))
    events, whole = translated(RESPONSES, [stream], tools=TOOLS)
    RESPONSES.streamed(events_in(events.decode()))
    assert Response.model_validate(whole) and expected.items() <= whole["output"][0].items()
    (reply,) = json.loads(responses.translate({"input": whole["output"]}, Destination("m"))[0])["messages"]
    function = reply["tool_calls"][0]["function"]
    assert (function["name"], json.loads(function["arguments"])) == (name, arguments)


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
