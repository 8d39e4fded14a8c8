import json
import re

import numpy as np
import pytest
from openai.types.audio import TranscriptionVerbose

from tests.support.audio import CLIP, CLIP_WORDS, words
from tests.workers.audio.clients import RATE, clip_pcm, error_of, silence, wav

slow = pytest.mark.slow

CLIP_SECONDS = len(clip_pcm()) / 2 / RATE


def transcribe(served, file=CLIP, **fields):
    return served.openai.audio.transcriptions.create(model="any/name", file=file, **fields)


def test_the_default_answer_is_json_with_only_the_text(whisper):
    answer = whisper.upload("transcriptions", model="other/model", language="", prompt="null").json()
    assert answer.keys() == {"text"}
    assert words(answer["text"]) == CLIP_WORDS


@slow
def test_text_is_the_bare_transcript(whisper):
    assert words(transcribe(whisper, response_format="text", language="en-US", temperature=0)) == CLIP_WORDS


@pytest.mark.parametrize(("shape", "head", "point"), [("srt", "1\n", ","), ("vtt", "WEBVTT\n\n", r"\.")])
@slow
def test_subtitles_have_a_timed_cue(whisper, shape, head, point):
    subtitles = transcribe(whisper, response_format=shape)
    cue = re.fullmatch(rf"{head}00:00:00{point}000 --> 00:00:0[234]{point}\d{{3}}\n(.+)\n\n", subtitles)
    assert words(cue[1]) == CLIP_WORDS


def test_verbose_json_has_the_duration_segments_and_timed_words(whisper):
    answer = transcribe(whisper, response_format="verbose_json", timestamp_granularities=["word", "segment"])
    TranscriptionVerbose.model_validate(answer.to_dict())
    assert (answer.language, answer.duration) == ("en", pytest.approx(CLIP_SECONDS))
    assert words(" ".join(segment.text for segment in answer.segments)) == CLIP_WORDS
    assert [words(word.word) for word in answer.words] == CLIP_WORDS.split()
    edges = [edge for word in answer.words for edge in (word.start, word.end)]
    assert edges == sorted(edges)
    assert 2 < edges[-1] <= CLIP_SECONDS


@slow
def test_a_prompt_sets_the_style(whisper):
    answer = transcribe(whisper, prompt="THE WEATHER IS BAD TODAY, SO WE WILL STAY AT HOME.")
    assert "WEATHER" in answer.text


@slow
def test_the_language_and_temperature_reach_the_model(whisper):
    answer = transcribe(whisper, response_format="verbose_json", language="English", temperature=0.1)
    assert (answer.language, answer.segments[0].temperature) == ("en", 0.1)


@pytest.mark.filterwarnings("ignore:deprecated")
@slow
def test_a_translation_is_in_english_whatever_language_is_named(whisper):
    answer = whisper.openai.audio.translations.create(
        model="any", file=CLIP, response_format="verbose_json", extra_body={"language": "de"}
    )
    assert answer.task == "translate"
    assert "weather" in answer.text


@slow
def test_long_audio_streams_a_delta_for_each_window(whisper):
    audio = wav(clip_pcm() + silence(24) + clip_pcm())
    *deltas, done = transcribe(whisper, ("audio.wav", audio), stream=True)
    assert [(event.type, words(event.delta)) for event in deltas] == [("transcript.text.delta", CLIP_WORDS)] * 2
    assert (done.type, done.text) == ("transcript.text.done", "".join(event.delta for event in deltas))


@slow
def test_ndjson_is_one_line_and_takes_mlx_audios_own_fields(whisper):
    fields = {"word_timestamps": "true", "max_tokens": "99", "chunk_duration": "30.0", "frame_threshold": "25"}
    response = whisper.upload("transcriptions", response_format="ndjson", context="weather", verbose="false", **fields)
    assert response.headers["Content-Type"] == "application/x-ndjson"
    (answer,) = map(json.loads, response.text.splitlines())
    assert (words(answer["text"]), answer["language"]) == (CLIP_WORDS, "en")
    assert words(answer["segments"][0]["words"][1]["word"]) == "weather"


@slow
def test_streamed_ndjson_ends_with_a_final_line(whisper):
    response = whisper.upload("transcriptions", response_format="ndjson", stream="true")
    last = json.loads(response.text.splitlines()[-1])
    assert (words(last["accumulated"]), last["is_final"]) == (CLIP_WORDS, True)
    assert (last["start"], last["end"]) == (0, pytest.approx(CLIP_SECONDS))


@slow
def test_speech_is_heard_in_joined_files_and_with_one_channel_inverted(whisper):
    samples = np.frombuffer(clip_pcm(), "<i2")
    inverted = wav(np.stack([samples, -samples], axis=1).tobytes(), channels=2)
    assert words(transcribe(whisper, ("misnamed.txt", inverted + CLIP.read_bytes())).text).count(CLIP_WORDS) == 2


@slow
def test_audio_too_short_to_hold_a_word_gives_no_text(whisper):
    assert transcribe(whisper, ("audio.wav", wav(bytes(2)))).text == ""


def test_an_unknown_language_is_refused(whisper):
    assert "klingon" in error_of(whisper.upload("transcriptions", language="klingon", stream="true"), 400)


@slow
def test_a_model_with_sentences_gives_segments_and_words_too(nemotron):
    answer = transcribe(nemotron, response_format="verbose_json", timestamp_granularities=["word"], prompt="ignored")
    TranscriptionVerbose.model_validate(answer.to_dict())
    assert {word.word for word in answer.words} == {"hello"}
    assert answer.segments[-1].end == pytest.approx(CLIP_SECONDS, abs=0.3)
    assert answer.sentences[0]["tokens"]


@slow
def test_a_model_that_cannot_stream_sends_its_text_as_one_delta(nemotron):
    delta, done = transcribe(nemotron, stream=True)
    assert delta.delta == done.text
    assert done.text.startswith("hello hello")


@slow
def test_a_model_that_cannot_translate_says_so(nemotron):
    assert "can't translate" in error_of(nemotron.upload("translations"), 400)


@slow
def test_what_a_model_rejects_is_a_400_with_its_reason(nemotron):
    assert "xx" in error_of(nemotron.upload("transcriptions", language="xx", stream="true"), 400)
