import asyncio
from functools import partial
from types import SimpleNamespace

import pytest
from aiohttp import web
from pydantic import ValidationError

from workers.contract.kinds import KINDS, REQUEST_FIELDS
from workers.contract.protocol import HANDED_BACK_HEADER, MODEL_HEADER, PRIORITY_HEADER, LoadSpec
from workers.runtime import server
from workers.runtime.allowance import HandedBack, NeverFits
from workers.runtime.errors import WorkerError
from workers.runtime.fields import FormFields, JsonFields
from workers.runtime.payloads import event, line
from workers.runtime.server import EVENT_STREAM, NDJSON, Streamed


@pytest.fixture
def client_for(aiohttp_raw_server, aiohttp_client):
    host = SimpleNamespace(memory=None, post=lambda action: None)

    async def connect(handler):
        respond = partial(server.respond, {"POST /only": handler}, LoadSpec("own", "tts", "", ""), host)
        return await aiohttp_client(await aiohttp_raw_server(respond))

    return connect


def failing(error, chunks=(), content_type=EVENT_STREAM):
    async def stream():
        for chunk in chunks:
            yield chunk
        raise error

    async def handle(_request):
        return Streamed(stream(), content_type)

    return handle


async def test_a_handler_gets_the_name_the_priority_and_the_body_without_nulls(client_for):
    async def echo(request):
        return {"model": request.model, "rank": request.rank, **await request.json()}

    client = await client_for(echo)
    headers = {MODEL_HEADER: "caf%C3%A9", PRIORITY_HEADER: "high"}
    named = await client.post("/only", json={"a": 1, "b": None}, headers=headers)
    assert await named.json() == {"model": "café", "rank": 0, "a": 1}
    assert await (await client.post("/only", json={})).json() == {"model": "own", "rank": 1}


async def test_another_path_or_method_is_told_what_there_is(client_for):
    client = await client_for(None)
    for response, status in [(await client.post("/other"), 404), (await client.get("/only"), 405)]:
        assert response.status == status
        assert "/only" in (await response.json())["error"]["message"]


@pytest.mark.parametrize(
    ("error", "status", "expected"),
    [
        (WorkerError("Too long.", "long", fields={"prompt_tokens": 9}), 400, {"code": "long", "prompt_tokens": 9}),
        (HandedBack(), 503, {"code": "handed_back"}),
        (NeverFits(2e9, 1e9), 507, {"code": "insufficient_memory"}),
        (web.HTTPBadRequest(), 400, {"code": "bad_request"}),
        (KeyError("x"), 500, {"code": "inference_failed"}),
    ],
)
async def test_a_failure_before_the_first_chunk_has_its_own_status(client_for, error, status, expected):
    response = await (await client_for(failing(error))).post("/only")
    assert response.status == status
    assert expected.items() <= (await response.json())["error"].items()
    assert (HANDED_BACK_HEADER in response.headers) == isinstance(error, HandedBack)


@pytest.mark.parametrize(("content_type", "frame"), [(EVENT_STREAM, event), (NDJSON, line), ("audio/pcm", None)])
async def test_a_stream_that_fails_gives_the_error_where_it_can_and_never_ends_cleanly(client_for, content_type, frame):
    client = await client_for(failing(WorkerError("It broke."), [b"so far\n"], content_type))
    reader, writer = await asyncio.open_connection(client.host, client.port)
    writer.write(b"POST /only HTTP/1.1\r\nHost: worker\r\n\r\n")
    received = await reader.read()
    writer.close()
    last_chunk = frame(WorkerError("It broke.").body()) if frame else b"so far\n"
    assert received.endswith(last_chunk + b"\r\n")


async def test_what_a_request_keeps_lasts_until_its_stream_has_ended(client_for):
    order = []

    async def handle(request):
        async def chunks():
            yield b"first"
            order.append("sent")

        request.cleanup.callback(order.append, "cleaned")
        return Streamed(chunks())

    await (await (await client_for(handle)).post("/only")).read()
    assert order == ["sent", "cleaned"]


def test_json_keeps_its_types_while_a_form_may_spell_them_out():
    class Strict(JsonFields):
        count: int = 1

    class Lenient(FormFields):
        count: int = 1

    assert [Lenient.read({"count": value}).count for value in ("2", "", None)] == [2, 1, 1]
    assert Strict.read({"count": None}).count == 1
    with pytest.raises(WorkerError, match="`count`"):
        Strict.read({"count": "2"})


def test_only_the_first_wrong_item_of_a_list_is_looked_at():
    class Inner(JsonFields):
        words: list[str] | None = None

    class Outer(JsonFields):
        inner: list[Inner]
        biases: dict[str, int]

    with pytest.raises(ValidationError) as caught:
        Outer.model_validate({"inner": [{"words": [1] * 100}] * 100, "biases": dict.fromkeys("abc", "x")})
    assert [problem["loc"] for problem in caught.value.errors()] == [("inner", 0, "words", 0), ("biases", "a")]


def test_the_contract_lists_the_fields_that_the_audio_and_vector_routes_read():
    from workers.audio import separation
    from workers.audio.stt import captions, realtime, transcriptions
    from workers.audio.tts import speech
    from workers.vectors import api

    routes = {
        "stt": [transcriptions.TranscriptionFields, captions.CaptionFields, realtime.SessionQuery],
        "tts": [speech.SpeechFields],
        "separation": [separation.SeparationFields],
        "embedding": [api.EmbeddingRequest],
        "rerank": [api.RerankRequest],
    }
    for kind, schemas in routes.items():
        assert {name for schema in schemas for name in schema.model_fields} == REQUEST_FIELDS[kind] - {"file"}
    assert REQUEST_FIELDS.keys() == KINDS.keys()
