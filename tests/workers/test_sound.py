"""All the audio in a file is heard, whatever its container, its header and its channels."""

import io
import struct
import wave

import numpy as np
import pytest

from tests.workers.audio.clients import RATE, clip_pcm, transcoded, wav
from workers.media import containers, sound
from workers.runtime.errors import WorkerError

SPEECH = np.frombuffer(clip_pcm(), "<i2")
PLAIN = wav(SPEECH.tobytes())
ENCODINGS = [
    ("wav", "pcm_f32le", 96_000, "5.1"),
    ("mp3", "libmp3lame", 44_100, "stereo"),
    ("flac", "flac", 16_000, "mono"),
    ("ogg", "libopus", 48_000, "stereo"),
    ("ipod", "aac", 22_050, "mono"),
    ("mp4", "aac", 48_000, "stereo"),
    ("adts", "aac", 48_000, "mono"),
    ("webm", "libopus", 48_000, "mono"),
    ("aiff", "pcm_s16be", 16_000, "mono"),
    ("caf", "pcm_s16le", 16_000, "mono"),
    ("au", "pcm_s16be", 16_000, "mono"),
]


def heard(audio):
    target = io.BytesIO()
    sound.convert(io.BytesIO(audio), target, RATE, max_seconds=60)
    target.seek(0)
    with wave.open(target) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2")


def likeness(samples):
    """To the speech, at whatever delay a codec has added."""
    spectra = [np.fft.rfft(each, 2**18) for each in (samples, SPEECH)]
    best = np.abs(np.fft.irfft(spectra[0] * spectra[1].conj())).max()
    return best / np.linalg.norm(samples) / np.linalg.norm(SPEECH)


def with_data_size(size):
    return PLAIN[:40] + struct.pack("<I", size) + PLAIN[44:]


def test_mono_samples_at_the_models_rate_come_through_unchanged():
    assert np.array_equal(heard(PLAIN), SPEECH)


@pytest.mark.parametrize("encoding", ENCODINGS, ids=lambda encoding: encoding[0])
def test_any_container_is_heard_alone_and_joined_to_another(encoding):
    audio = transcoded(PLAIN, *encoding)
    assert likeness(heard(audio)) > 0.95
    both = heard(audio + audio)
    assert len(both) == pytest.approx(2 * len(SPEECH), rel=0.04)
    assert likeness(both[len(both) // 2 :]) > 0.95


def test_joined_wav_files_may_differ_in_format_have_no_length_or_be_empty():
    parts = [with_data_size(0xFFFFFFFF), transcoded(PLAIN, "wav", "pcm_s24le", 48_000, "stereo"), wav(b""), PLAIN]
    samples = heard(b"".join(parts))
    assert len(samples) == 3 * len(SPEECH)
    assert min(map(likeness, np.split(samples, 3))) > 0.99


@pytest.mark.parametrize("size", [0, 3200, 2**31 - 1])
def test_a_wav_whose_header_has_the_wrong_length_is_heard_to_its_end(size):
    assert np.array_equal(heard(with_data_size(size)), SPEECH)


@pytest.mark.parametrize("after", [b"LIST\x04\0\0\0INFO", b"id3 \x02\0\0\0ab", b"TAG" + b"a" * 125, bytes(99)], ids=len)
def test_tags_and_padding_after_a_wav_are_not_heard(after):
    assert np.array_equal(heard(PLAIN + after), SPEECH)


def test_there_is_a_limit_to_the_files_that_may_be_joined():
    with pytest.raises(WorkerError, match="Join at most"):
        heard(wav(b"") * (containers.MAX_JOINED_FILES + 1))


@pytest.mark.parametrize(
    "gains",
    [[1, -1], [-1, 0.9], [0, 1], [1, 1], [0, 0, 1], [1, -1, 1, -1], [0, 0, 0, 1, 0, 0], [0] * 9 + [1], [0] * 31 + [1]],
    ids=lambda gains: ",".join(map(str, gains[:6])) + f" of {len(gains)}",
)
def test_speech_on_any_channels_in_any_polarity_is_heard(gains):
    noise = np.random.default_rng(0).normal(0, 10, (len(SPEECH), len(gains)))
    samples = heard(wav((np.outer(SPEECH, gains) * 0.9 + noise).astype("<i2").tobytes(), channels=len(gains)))
    assert likeness(samples) > 0.99
    assert 0.4 < np.linalg.norm(samples) / np.linalg.norm(SPEECH) < 1


def test_two_speakers_on_a_channel_each_are_both_heard():
    quiet = np.zeros_like(SPEECH)
    call = np.stack([np.concatenate([SPEECH, quiet]), np.concatenate([quiet, SPEECH // 4])], axis=1)
    assert min(map(likeness, np.split(heard(wav(call.tobytes(), channels=2)), 2))) > 0.99
