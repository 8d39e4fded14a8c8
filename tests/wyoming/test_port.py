"""The Wyoming port, in front of a `command` that stands in for a speech server."""

import asyncio
import json
import socket

import psutil
import pytest
from wyoming.audio import AudioChunk
from wyoming.tts import SynthesizeChunk, SynthesizeStart, SynthesizeVoice
from zeroconf.asyncio import AsyncZeroconf

from router.wyoming import announcement, connection
from router.wyoming.server import MOST_CONNECTIONS
from router.wyoming.speech import Speech
from tests.support.router import Router, wait_for
from tests.wyoming import assistant
from tests.wyoming.assistant import FORMAT, connect, read_until, samples_in, send


def start(router, **settings):
    voice = {"command": assistant.SERVER, "defaults": {"voice": "ann"}, "aliases": {"narrator": {"voice": "bob"}}}
    models = {"ears": {"command": assistant.SERVER, "max_concurrency": 1}, "voice": voice, "a": router.standin("a")}
    return router.start(models=models, default_models={"stt": "ears", "tts": "voice"}, wyoming_port=0, **settings)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Router(tmp_path_factory.mktemp("router")) as router:
        yield start(router)
    assert "ERROR" not in router.log


def said(events):
    return [json.loads(line) for line in samples_in(events).splitlines()]


def test_it_is_off_by_default(router):
    router.start(spare_workers=0)
    listening = [each for each in psutil.Process(router.process.pid).net_connections() if each.status == "LISTEN"]
    assert [each.laddr.port for each in listening] == [router.port]


async def test_describing_loads_nothing_and_listening_starts_the_load_at_high_priority(router):
    start(router, max_resident_models=1, fair_wait=60)
    assert "serving Wyoming on 127.0.0.1" in router.log
    info = await assistant.describe(router)
    assert {"en", "de"} <= set(info.asr[0].models[0].languages)
    assert [voice.name for voice in info.tts[0].voices] == ["voice", "narrator"]
    assert info.tts[0].supports_synthesize_streaming
    assert {model["state"] for model in router.status()["models"]} == {"unloaded"}

    async with connect(router) as client:
        with router.stream("a", chunks=2, hang_after=1):
            await assistant.begin_listening(client, "de-CH")
            assert router.wait_until("ears", queued=1)["queued_by_priority"]["high"] == 1
        pid = router.wait_until("ears", state="ready")["pid"]
        await send(client, *assistant.utterance(bytes(32_000)))
        assert (await client.read_event()).data["text"] == "16000 frames at 16000 in de"
    assert router.wait_until("ears", in_flight=0)["pid"] == pid
    assert router.metric("requests_total", model="ears", route="wyoming", status="200") == 1


async def test_streamed_text_is_spoken_sentence_by_sentence_and_only_once(shared):
    events = assistant.stream_of("The light", " is on. Any", "thing else?")
    async with connect(shared) as client:
        await send(client, *events[:3])
        first = await read_until(client, "audio-chunk")
        assert said(first) == [["ann", "The light is on."]]
        assert first[0].type == "audio-start" and first[0].data["rate"] == 22_050
        await send(client, *events[3:])
        rest = await read_until(client, "synthesize-stopped")
    assert [event.type for event in rest] == ["audio-chunk", "audio-stop", "synthesize-stopped"]
    assert said(rest) == [["ann", "Anything else?"]]


@pytest.mark.parametrize(("chosen", "used"), [("voice", "ann"), ("narrator", "bob"), ("cat", "cat")])
async def test_a_voice_is_the_default_an_alias_or_the_servers_own(shared, chosen, used):
    assert said(await assistant.synthesize(shared, "Hi.", SynthesizeVoice(chosen))) == [[used, "Hi."]]


async def test_no_audio_and_no_words_get_empty_answers(shared):
    assert (await assistant.transcribe(shared, b"")).data["text"] == ""
    assert [event.type for event in await assistant.synthesize(shared, " ... ")] == ["audio-start", "audio-stop"]


async def test_a_models_refusal_is_an_error_event(shared):
    (event,) = await assistant.synthesize(shared, "Hi.", SynthesizeVoice("nobody"))
    assert (event.type, event.data["code"]) == ("error", "bad_voice")
    assert event.data["text"].startswith("There is no such voice. (request ")


async def test_a_client_that_leaves_ends_its_request(shared):
    async with connect(shared) as client:
        await assistant.begin_listening(client, "xx")
        await send(client, *assistant.utterance(bytes(640)))
        shared.wait_until("ears", state="ready", in_flight=1)
    shared.wait_until("ears", in_flight=0)


def line(**fields):
    return json.dumps(fields).encode() + b"\n"


def chunk(size_bytes, **changes):
    return line(type="audio-chunk", data=FORMAT | changes, payload_length=size_bytes) + bytes(size_bytes)


BAD = {
    "http": (b"GET / HTTP/1.1\r\n\r\n", "speaks Wyoming"),
    "no type": (line(data={}), "`type`"),
    "a list": (b"[]\n", "objects"),
    "endless header": (b"x" * 10**6, "header may be"),
    "huge data": (line(type="describe", data_length=10**12), "`data_length`"),
    "huge payload": (line(type="audio-chunk", payload_length=10**12), "`payload_length`"),
    "negative length": (line(type="describe", data_length=-1), "`data_length`"),
    "no rate": (chunk(2, rate=0), "`rate`"),
    "changed rate": (chunk(2) + chunk(2, rate=8000), "changed"),
    "endless utterance": (chunk(10**6) * 11, "10 MB"),
    "no text": (line(type="synthesize", data={"text": 5}), "`text`"),
    "endless text": (line(type="synthesize", data={"text": "x" * 100_001}), "100,000"),
    "chunk without start": (line(type="synthesize-chunk", data={"text": "a"}), "`synthesize-start`"),
}


@pytest.mark.parametrize(("data", "cause"), BAD.values(), ids=BAD)
async def test_a_bad_event_gets_an_error_and_a_close_and_harms_no_other_client(shared, data, cause):
    async with connect(shared) as bystander, connect(shared) as client:
        await assistant.begin_listening(bystander)
        client._writer.write(data)
        (event,) = await read_until(client, None)
        assert event.type == "error" and cause in event.data["text"]
        await send(bystander, *assistant.utterance(bytes(640)))
        assert (await bystander.read_event()).data["text"] == "320 frames at 16000 in en"


async def test_connections_past_the_limit_are_told_so(router):
    start(router)
    held = [socket.create_connection(("127.0.0.1", assistant.port_of(router))) for _ in range(MOST_CONNECTIONS)]
    async with connect(router) as client:
        assert [event.data["code"] for event in await read_until(client, None)] == ["too_many_clients"]
    for each in held:
        each.close()
    files = psutil.Process(router.process.pid).net_connections
    wait_for(lambda: sum(each.status != "LISTEN" for each in files()) == 0)
    assert (await assistant.describe(router)).asr


async def test_a_silent_client_is_dropped_but_not_one_that_goes_on_sending(monkeypatch):
    class NoModels(Speech):
        def __init__(self):
            self.finish = lambda: None

        async def prepare(self, kind):
            pass

    monkeypatch.setattr(connection, "SILENCE_SECONDS", 1.0)
    server = await asyncio.start_server(lambda *ends: connection.Connection(*ends, NoModels()).serve(), "127.0.0.1", 0)
    async with server, assistant.AsyncTcpClient(*server.sockets[0].getsockname()) as client:
        reading = asyncio.create_task(read_until(client, None))
        await send(client, SynthesizeStart())
        for _ in range(30):
            await send(client, AudioChunk(**FORMAT, audio=b"00"), SynthesizeChunk("a"))
            await asyncio.sleep(0.05)
        assert not reading.done()
        assert [event.data["code"] for event in await reading] == ["timeout"]


async def test_the_announcement_is_found_on_loopback_under_a_name_that_lasts():
    announcing = asyncio.create_task(announcement.announce("127.0.0.1", 10_300))
    name = f"mlx-swap-{socket.gethostname().partition('.')[0][:30]}-10300.{announcement.SERVICE_TYPE}"
    async with AsyncZeroconf(interfaces=["127.0.0.1"]) as seeker:
        found = await seeker.async_get_service_info(announcement.SERVICE_TYPE, name, 30_000)
    announcing.cancel()
    await asyncio.wait([announcing])
    assert (found.parsed_addresses(), found.port) == (["127.0.0.1"], 10_300)
