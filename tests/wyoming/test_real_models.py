"""Home Assistant's events against real Whisper and the generated TTS model, which share one slot."""

import asyncio
import re

import av
import pytest

from tests.support.audio import CLIP, CLIP_WORDS
from tests.support.main_job import SOPRANO_SECONDS, models
from tests.support.router import is_running
from tests.wyoming import assistant
from tests.wyoming.assistant import connect, read_until, samples_in, send

pytestmark = pytest.mark.slow


def clip_samples():
    with av.open(str(CLIP)) as container:
        resampler = av.AudioResampler("s16", "mono", 16_000)
        frames = [each for frame in [*container.decode(audio=0), None] for each in resampler.resample(frame)]
    return b"".join(frame.to_ndarray().tobytes() for frame in frames)


def words(event):
    return re.sub(r"[^a-z ]", "", event.data["text"].lower())


def seconds(events):
    form = events[0].data
    return len(samples_in(events)) / (form["rate"] * form["width"] * form["channels"])


async def test_a_conversation_goes_on_across_evictions_and_ends_cleanly_at_a_shutdown(router):
    defaults = {"stt": "whisper", "tts": "voice"}
    router.start(models=models(router.folder), default_models=defaults, wyoming_port=0, max_resident_models=1)
    languages = (await assistant.describe(router)).asr[0].models[0].languages
    assert len(languages) == 99 and "en" in languages

    assert words(await assistant.transcribe(router, clip_samples())) == CLIP_WORDS
    whisper = router.model("whisper")["pid"]
    assert seconds(await assistant.synthesize(router, "Hello.")) == pytest.approx(SOPRANO_SECONDS, abs=0.01)
    assert not is_running(whisper)

    async with connect(router) as client:
        events = assistant.stream_of("One thi", "ng. Anoth", "er.")
        await send(client, *events[:3])
        spoken = await read_until(client, "audio-chunk")
        assert (await asyncio.to_thread(router.unload, "voice")).status_code == 204
        await send(client, *events[3:])
        spoken += await read_until(client, "synthesize-stopped")
    assert seconds(spoken) == pytest.approx(2 * SOPRANO_SECONDS, abs=0.02)

    async with connect(router) as client, connect(router) as idle:
        await assistant.begin_listening(client)
        await send(client, *assistant.utterance(clip_samples()))
        router.wait_until("whisper", state="ready", in_flight=1)
        router.process.terminate()
        assert words(await client.read_event()) == CLIP_WORDS
        assert [event.data["code"] for event in await read_until(idle, None)] == ["shutting_down"]
    assert router.process.wait(60) == 0
