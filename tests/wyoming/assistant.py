"""The `wyoming` package's client, sending what Home Assistant sends."""

import re
import sys
from pathlib import Path

from wyoming.asr import Transcribe
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.client import AsyncTcpClient
from wyoming.info import Describe, Info
from wyoming.tts import Synthesize, SynthesizeChunk, SynthesizeStart, SynthesizeStop

FORMAT = {"rate": 16_000, "width": 2, "channels": 1}
SERVER = [sys.executable, str(Path(__file__).with_name("speech_server.py")), "${PORT}"]


def port_of(router):
    return int(re.search(r"serving Wyoming on \S+ port (\d+)", router.log)[1])


def connect(router):
    return AsyncTcpClient("127.0.0.1", port_of(router))


async def send(client, *events):
    for event in events:
        await client.write_event(event.event())


async def read_until(client, last):
    events = []
    while (event := await client.read_event()) is not None:
        events.append(event)
        if event.type == last:
            break
    return events


def utterance(samples):
    chunks = (AudioChunk(**FORMAT, audio=samples[start : start + 320]) for start in range(0, len(samples), 320))
    return [*chunks, AudioStop()]


async def begin_listening(client, language="en"):
    await send(client, Transcribe(language=language), AudioStart(**FORMAT))


async def describe(router):
    async with connect(router) as client:
        await send(client, Describe())
        return Info.from_event(await client.read_event())


async def transcribe(router, samples, language="en"):
    async with connect(router) as client:
        await begin_listening(client, language)
        await send(client, *utterance(samples))
        return await client.read_event()


async def synthesize(router, text, voice=None):
    async with connect(router) as client:
        await send(client, Synthesize(text, voice))
        return await read_until(client, "audio-stop")


def stream_of(*fragments):
    chunks = map(SynthesizeChunk, fragments)
    return [SynthesizeStart(), *chunks, Synthesize("".join(fragments)), SynthesizeStop()]


def samples_in(events):
    return b"".join(event.payload for event in events if event.type == "audio-chunk")
