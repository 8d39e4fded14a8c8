"""Speech to text, chat and text to speech through the official client, on a router with one slot."""

import io
import re

import av
import openai
import pytest

from tests.support.audio import CLIP, CLIP_WORDS, tiny_soprano
from tests.support.models import SMOLLM, WHISPER, snapshot
from tests.support.router import is_running

SOPRANO_SECONDS = 16_384 / 32_000


def models(folder):
    snapshot(WHISPER)
    snapshot(SMOLLM)
    return {
        "whisper": {"model": WHISPER, "aliases": ["whisper-1"]},
        "chat": {"model": SMOLLM, "options": {"temp": 0}},
        "voice": {"model": str(tiny_soprano(folder / "soprano"))},
    }


def run(router):
    with openai.OpenAI(base_url=f"{router.url}/v1", api_key="unused", max_retries=0) as client:
        text = client.audio.transcriptions.create(model="whisper-1", file=CLIP).text
        assert re.sub(r"[^a-z ]", "", text.lower()).strip() == CLIP_WORDS
        pids = [router.model("whisper")["pid"]]

        question = [{"role": "user", "content": "What is the capital of France?"}]
        stream = client.chat.completions.create(
            model="chat", messages=question, max_tokens=12, temperature=0, stream=True
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices)
        assert not is_running(pids[0])
        pids.append(router.model("chat")["pid"])

        speech = client.audio.speech.create(model="voice", voice="alloy", input="Hello.", response_format="wav")
        with av.open(io.BytesIO(speech.content)) as container:
            seconds = sum(frame.samples / frame.sample_rate for frame in container.decode(audio=0))
        assert seconds == pytest.approx(SOPRANO_SECONDS, abs=0.01)
        assert not any(map(is_running, pids))
