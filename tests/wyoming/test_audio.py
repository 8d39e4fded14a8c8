import pytest
from wyoming.audio import AudioChunk, AudioStop

from router.dialects.wyoming.audio import Format, from_wav, to_wav
from router.dialects.wyoming.session import Session

MONO = Format(22_050, 2, 1)


def heard(form, samples, chunk_bytes):
    session = Session()
    for start in range(0, len(samples), chunk_bytes):
        session.receive(AudioChunk(**vars(form), audio=samples[start : start + chunk_bytes]).event())
    (step,) = session.receive(AudioStop().event())
    return step.wav and from_wav(step.wav)


@pytest.mark.parametrize("form", [Format(8000, 1, 1), Format(44_100, 3, 2), Format(48_000, 4, 2)], ids=str)
def test_chunks_that_end_in_mid_sample_give_the_same_recording(form):
    samples = bytes(range(240)) * 10
    assert heard(form, samples, 77) == (form, samples)


def test_less_than_one_sample_is_no_audio():
    assert heard(MONO, b"x", 1) is None


def test_a_servers_files_for_each_phrase_are_all_played():
    assert from_wav(to_wav(MONO, b"aabb") + to_wav(MONO, b"cc")) == (MONO, b"aabbcc")
    with pytest.raises(ValueError, match="changes"):
        from_wav(to_wav(MONO, b"aabb") + to_wav(Format(8000, 2, 1), b"cc"))


@pytest.mark.parametrize("length", [bytes(4), b"\xff" * 4])
def test_a_streamed_file_is_played_whatever_length_its_header_gives(length):
    whole = to_wav(MONO, b"aabb")
    riff_length = length if any(length) else (36).to_bytes(4, "little")
    assert from_wav(whole[:4] + riff_length + whole[8:40] + length + whole[44:]) == (MONO, b"aabb")
