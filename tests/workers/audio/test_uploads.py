import random
import struct

import psutil
import pytest

from tests.support.audio import CLIP
from tests.workers.audio.clients import clip_pcm, error_of, silence, transcoded, wait_until, wav

pytestmark = pytest.mark.slow

MP3 = ("mp3", "libmp3lame")


def duration(served, audio):
    return served.upload("transcriptions", audio, response_format="verbose_json").json()["duration"]


def test_a_tag_that_is_not_utf_8_is_no_obstacle(nemotron):
    plain = wav(silence(1))
    tag = b"LIST" + struct.pack("<I", 18) + b"INFOINAM" + struct.pack("<I", 6) + "Cafés\0".encode("latin-1")
    tagged = b"RIFF" + struct.pack("<I", len(plain) + len(tag) - 8) + plain[8:36] + tag + plain[36:]
    assert duration(nemotron, tagged) == duration(nemotron, plain)


@pytest.mark.parametrize("audio", [b"", b"not audio at all" * 100, wav(b""), wav(silence(1), rate=2)], ids=len)
def test_a_file_without_usable_audio_is_refused_before_a_stream_starts(nemotron, audio):
    assert error_of(nemotron.upload("transcriptions", audio, stream="true"), 400)
    wait_until(lambda: not nemotron.leftovers())


@pytest.mark.parametrize(
    "field",
    [
        {"response_format": "diarized_json"},
        {"temperature": "nan"},
        {"stream": "maybe"},
        {"max_tokens": "1.5"},
        {"timestamp_granularities[]": "letter"},
    ],
    ids=str,
)
def test_a_bad_field_is_named(nemotron, field):
    assert next(iter(field)).removesuffix("[]") in error_of(nemotron.upload("transcriptions", **field), 400)


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        ("application/json", b"{}"),
        ("multipart/form-data", b"no boundary"),
        ("multipart/form-data; boundary=b", b"no parts"),
        ("multipart/form-data; boundary=b", b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\ncut off'),
        ("multipart/form-data; boundary=b", b"--b\r\n\r\nnameless\r\n--b--\r\n"),
    ],
)
def test_a_body_that_is_not_a_whole_form_is_refused(nemotron, content_type, body):
    response = nemotron.http.post("/v1/audio/transcriptions", content=body, headers={"Content-Type": content_type})
    assert "multipart" in error_of(response, 400)


def test_a_form_has_a_limit_on_parts_and_on_text(nemotron):
    assert "parts" in error_of(nemotron.upload("transcriptions", extra=["x"] * 1001), 400)
    assert "MiB" in error_of(nemotron.upload("transcriptions", prompt="x" * 5_000_000), 413)


@pytest.mark.parametrize(
    "playlist",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{path}\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile '{path}'\n",
        "ffconcat version 1.0\nfile '{relative}'\n",
    ],
)
def test_a_playlist_posing_as_audio_reads_no_other_file(nemotron, playlist, request):
    text = playlist.format(path=CLIP, relative=CLIP.relative_to(request.config.rootpath))
    response = nemotron.http.post("/v1/audio/transcriptions", files={"file": ("list.m3u8", text.encode())})
    assert "could not be decoded" in error_of(response, 400)


def test_a_small_file_that_decodes_to_too_much_audio_is_refused(nemotron):
    audio = transcoded(wav(silence(61)), "flac", "flac", 16_000, "mono")
    assert "60 seconds" in error_of(nemotron.upload("transcriptions", audio), 413)


def test_a_recording_that_was_cut_off_is_read_as_far_as_it_goes(nemotron):
    audio = transcoded(CLIP.read_bytes(), *MP3, 44_100, "stereo")
    assert 1 < duration(nemotron, audio[: len(audio) // 2]) < 2


def test_a_recording_may_change_its_rate_midway(nemotron):
    halves = [transcoded(wav(clip_pcm()[:64_000]), "adts", "aac", rate, "mono") for rate in (48_000, 16_000)]
    assert duration(nemotron, b"".join(halves)) == pytest.approx(4, abs=0.3)


@pytest.mark.parametrize("encoding", [("wav", "pcm_s16le"), MP3, ("mp4", "aac"), ("webm", "libopus"), ("flac", "flac")])
def test_damaged_files_are_read_or_refused_and_never_fail_the_worker(nemotron, encoding):
    intact, chance = transcoded(wav(clip_pcm()[:8000]), *encoding, 48_000, "mono"), random.Random(0)
    for _ in range(20):
        audio = bytearray(intact)
        for _ in range(4):
            audio[chance.randrange(chance.choice([64, len(audio)]))] = chance.randrange(256)
        assert nemotron.upload("transcriptions", bytes(audio)).status_code in (200, 400, 413)


def test_a_large_upload_is_not_held_in_memory(nemotron):
    process, peak_bytes = psutil.Process(nemotron.worker.process.pid), 0
    before_bytes = process.memory_info().rss

    def body():
        nonlocal peak_bytes
        yield b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\n' + wav(silence(0.5))
        for _ in range(300):
            yield bytes(2**20)
            peak_bytes = max(peak_bytes, process.memory_info().rss)
        yield b"\r\n--b--\r\n"

    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    assert nemotron.http.post("/v1/audio/transcriptions", content=body(), headers=headers).status_code == 200
    assert peak_bytes - before_bytes < 32 * 2**20
    wait_until(lambda: not nemotron.leftovers())
