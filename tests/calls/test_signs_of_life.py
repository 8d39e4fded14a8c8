"""A stream that passes as bytes shows life while it waits, and its client notices nothing of that."""

import json

import anthropic
import ollama
import openai
import pytest

from router.api.client import SILENCE_SECONDS
from tests.calls.support import SCRIPTED_ENTRY, error_of, impatient_program, script, shared_router
from tests.support.router import CHAT

HI = [{"role": "user", "content": "Hi"}]
EVENTS = "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Type: text/event-stream\r\n\r\n"
CHUNK = 'data: {"choices": [{"delta": {"content": "Hello"}}]}\n\n'
DONE = "data: [DONE]\n\n"
REFUSAL = 'HTTP/1.1 400 Bad\r\nConnection: close\r\nContent-Length: 30\r\n\r\n{"error":{"message":"No way"}}'
COMMENT = b": waiting\n\n"


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    with shared_router(tmp_path_factory) as router:
        models = {
            "raw": SCRIPTED_ENTRY | {"apis": ["chat", "responses", "messages", "ollama"]},
            "slow": router.standin("slow", "--start-seconds", 2),
            "silent": router.standin("silent", stall_timeout=2),
        }
        router.start(program=impatient_program(router.folder, 0.5), models=models).load("raw")
        yield router


def test_no_stream_is_silent_for_30_seconds():
    assert SILENCE_SECONDS < 30


def test_a_stream_shows_life_while_its_model_loads(router):
    body = router.ask("slow", stream=True, chunks=1).content
    assert body.startswith(COMMENT * 2) and body.endswith(DONE.encode())


@pytest.mark.parametrize("before", [[], [EVENTS], [EVENTS, CHUNK]], ids=["head", "first event", "next event"])
def test_a_stream_shows_life_while_it_waits_for_the_workers(router, tmp_path, before):
    steps = script(*before, {"wait": str(gate := tmp_path / "gate")}, *[EVENTS, CHUNK][len(before) :], DONE)
    received = b""
    with router.client.stream("POST", CHAT, json={"model": "raw", "stream": True}, headers=steps) as response:
        for data in response.iter_bytes():
            if (received := received + data).count(COMMENT) >= 2:
                gate.touch()
    assert received.replace(COMMENT, b"").decode() == CHUNK + DONE


def test_nothing_is_written_into_the_middle_of_an_event(router):
    steps = script(EVENTS, CHUNK[:20], {"sleep": 1.2}, CHUNK[20:] + DONE)
    assert CHUNK + DONE in router.client.post(CHAT, json={"model": "raw", "stream": True}, headers=steps).text


def test_the_official_clients_ignore_the_signs(router):
    def late(*steps):
        return script({"sleep": 1.2}, *steps)

    client = openai.OpenAI(base_url=f"{router.url}/v1", api_key="none", max_retries=0)
    steps = late(EVENTS, CHUNK, DONE)
    (chunk,) = client.chat.completions.create(model="raw", messages=HI, stream=True, extra_headers=steps)
    assert chunk.choices[0].delta.content == "Hello"

    client = anthropic.Anthropic(base_url=router.url, api_key="none", max_retries=0)
    steps = late(EVENTS, 'event: message_stop\ndata: {"type": "message_stop"}\n\n')
    (event,) = client.messages.create(model="raw", messages=HI, max_tokens=9, stream=True, extra_headers=steps)
    assert event.type == "message_stop"

    line = json.dumps({"message": {"role": "assistant", "content": "Hello"}, "done": True})
    steps = late(EVENTS.replace("text/event-stream", "application/x-ndjson"), f"{line}\n")
    *signs, last = ollama.Client(router.url, headers=steps).chat("raw", HI, stream=True)
    assert ({(sign.message.content, sign.done) for sign in signs}, last.message.content) == ({("", False)}, "Hello")


def test_a_quick_error_keeps_its_status_and_a_late_one_raises_in_the_client(router):
    create = openai.OpenAI(base_url=f"{router.url}/v1", api_key="none", max_retries=0).chat.completions.create
    with pytest.raises(openai.BadRequestError, match="No way"):
        create(model="raw", messages=HI, stream=True, extra_headers=script(REFUSAL))
    assert error_of(router.ask("nobody", stream=True)) == (404, "model_not_found")
    stream = create(model="raw", messages=HI, stream=True, extra_headers=script({"sleep": 1.2}, REFUSAL))
    with pytest.raises(openai.APIError, match="No way"):
        list(stream)


def test_an_answer_that_is_no_stream_keeps_its_status_however_late(router):
    response = router.client.post(CHAT, json={"model": "raw"}, headers=script({"sleep": 1.2}, REFUSAL))
    assert (response.status_code, response.json()["error"]["message"]) == (400, "No way")


def test_the_routers_signs_do_not_hide_a_stall(router):
    client = openai.OpenAI(base_url=f"{router.url}/v1", api_key="none", max_retries=0)
    orders = {"chunks": 2, "hang_after": 1}
    with pytest.raises(openai.APIError, match="stall_timeout"):
        list(client.chat.completions.create(model="silent", messages=HI, stream=True, extra_body=orders))
