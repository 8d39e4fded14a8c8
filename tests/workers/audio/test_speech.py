import base64
import io
import json
import wave

import av
import numpy as np
import pytest

from tests.support.audio import CLIP, SOPRANO_RATE, SOPRANO_SAMPLES_PER_LINE
from tests.workers.audio.clients import decoded, error_of
from workers.audio.tts.encoding import FORMATS, encode

LINES = "One.\nTwo.\nThree."
SAMPLES = 3 * SOPRANO_SAMPLES_PER_LINE


def speak(served, **fields):
    return served.openai.audio.speech.create(**{"model": "any/name", "voice": "alloy", "input": LINES, **fields})


@pytest.mark.parametrize("stream", [None, False])
@pytest.mark.parametrize(
    ("shape", "content_type", "codec"),
    [
        (None, "audio/mpeg", "mp3"),
        ("wav", "audio/wav", "pcm_s16le"),
        ("flac", "audio/flac", "flac"),
        ("opus", "audio/ogg", "opus"),
        ("aac", "audio/aac", "aac"),
        ("webm", "audio/webm", "opus"),
    ],
)
def test_every_line_is_in_one_valid_container(soprano, shape, content_type, codec, stream):
    response = speak(soprano, response_format=shape, extra_body={"stream": stream})
    assert response.response.headers["Content-Type"] == content_type
    assert av.open(io.BytesIO(response.content)).streams.audio[0].codec_context.codec.canonical_name == codec
    samples = decoded(response.content, SOPRANO_RATE)
    padding = 0 if shape in ("wav", "flac") else 2500
    assert SAMPLES <= len(samples) <= SAMPLES + padding
    assert np.abs(samples).max() > 100


def test_pcm_is_at_24_khz_whatever_the_models_rate(soprano):
    assert len(speak(soprano, response_format="pcm").content) == 2 * SAMPLES * 24_000 // SOPRANO_RATE


def test_a_passage_with_nothing_to_say_is_not_given_to_the_model(soprano):
    response = soprano.speak(input=f"{'word ' * 49}last. 🙂 !", response_format="pcm")
    assert len(response.content) == len(soprano.speak(response_format="pcm").content)


def test_with_streaming_off_a_wav_header_has_the_true_length(soprano):
    with wave.open(io.BytesIO(soprano.speak(input=LINES, response_format="wav", stream=False).content)) as file:
        assert (file.getframerate(), file.getnframes()) == (SOPRANO_RATE, SAMPLES)


@pytest.mark.parametrize("speed", [0.25, 0.8, 4])
def test_speed_works_on_a_model_that_ignores_it(soprano, speed):
    samples = decoded(speak(soprano, response_format="wav", speed=speed).content, SOPRANO_RATE)
    assert len(samples) == pytest.approx(SAMPLES / speed, rel=0.08)


def test_speed_keeps_the_pitch():
    tone = np.sin(np.arange(48_000) * 2 * np.pi * 440 / 24_000).astype(np.float32)
    samples = np.frombuffer(b"".join(encode([tone], 24_000, "pcm", speed=2)), "<i2")
    assert np.abs(np.fft.rfft(samples)).argmax() * 24_000 / len(samples) == pytest.approx(440, abs=3)


@pytest.mark.parametrize("shape", FORMATS)
def test_most_of_a_piece_is_sent_before_the_next_is_made(shape):
    pieces = iter([np.random.default_rng(0).uniform(-0.5, 0.5, 25_000).astype(np.float32)] * 2)
    chunks = encode(pieces, 25_000, shape, speed=1)
    first = next(chunks)
    assert len(list(pieces)) == 1
    assert len(first) > 2 * sum(map(len, chunks))


def test_server_sent_events_carry_the_same_audio_and_end_with_the_usage(soprano):
    response = speak(soprano, response_format="wav", stream_format="sse")
    assert response.response.headers["Content-Type"] == "text/event-stream"
    *deltas, done = [json.loads(event.removeprefix("data: ")) for event in response.text.split("\n\n") if event]
    assert [event["type"] for event in [*deltas, done]] == ["speech.audio.delta"] * 3 + ["speech.audio.done"]
    frames = round(SAMPLES / SOPRANO_RATE * 50)
    assert done["usage"] == {"input_tokens": len(LINES), "output_tokens": frames, "total_tokens": len(LINES) + frames}
    assert (
        b"".join(base64.b64decode(event["audio"]) for event in deltas) == speak(soprano, response_format="wav").content
    )


def test_mlx_audios_own_fields_are_taken(soprano):
    fields = {"instruct": "calm", "gender": "male", "pitch": 1, "lang_code": "a", "top_k": 40, "verbose": False}
    response = soprano.speak(response_format="wav", max_tokens=20, temperature=0, streaming_interval=2.0, **fields)
    assert len(decoded(response.content, SOPRANO_RATE)) == SOPRANO_SAMPLES_PER_LINE


@pytest.mark.parametrize("stream", [True, False])
def test_a_model_that_stops_at_its_limit_says_so(soprano, stream):
    assert "limit of 4 tokens" in error_of(soprano.speak(max_tokens=4, stream=stream), 422)


def test_a_model_that_cannot_clone_a_voice_says_so(soprano):
    assert "can't clone" in error_of(soprano.speak(ref_audio=str(CLIP)), 400)


def test_null_and_empty_fields_count_as_absent(soprano):
    response = soprano.speak(voice=None, speed=None, response_format="", instructions="", ref_audio="", top_p=None)
    assert response.content == soprano.speak(voice={"id": "nova"}, instructions="Be cheerful.").content


@pytest.mark.parametrize(
    "field",
    [
        {"input": " \n"},
        {"input": None},
        {"input": ["a"]},
        {"input": "a" * 100_001},
        {"input": "\\n"},
        {"response_format": "midi"},
        {"stream_format": "morse"},
        {"speed": 0},
        {"speed": [1]},
        {"voice": 7},
        {"max_tokens": -1},
    ],
    ids=lambda field: str(field)[:30],
)
def test_a_bad_field_is_named_before_any_audio_is_sent(soprano, field):
    assert f"`{next(iter(field))}`" in error_of(soprano.speak(**field), 400)


def test_input_cut_short_in_the_middle_of_an_emoji_is_spoken(soprano):
    assert soprano.http.post("/v1/audio/speech", content=b'{"input": "Hi \\ud83d"}').status_code == 200


@pytest.mark.parametrize("body", [b"", b"[]", b'{"input": "\xff"}', b"[" * 100_000], ids=len)
def test_a_body_that_is_not_a_json_object_is_refused(soprano, body):
    assert "JSON" in error_of(soprano.http.post("/v1/audio/speech", content=body), 400)
