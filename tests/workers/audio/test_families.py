"""Models whose real weights the tests can't have, on generated checkpoints under mlx-audio's own code."""

import itertools
import json
import re
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import mlx.core as mx
import pytest

from tests.support.audio import CLIP, CLIP_WORDS, words
from tests.support.models import WHISPER, snapshot
from tests.workers.audio import checkpoints
from tests.workers.audio.clients import RATE, clip_pcm, error_of, serving, silence, wav
from workers.audio.tts.kokoro import Kokoro
from workers.audio.tts.speaker import Script, Sesame, Speaker
from workers.contract.speech import Processor, SpeechOptions
from workers.runtime.errors import WorkerError

pytestmark = pytest.mark.slow

SENTENCE = "The weather is nice today, so we will walk to the park and then come home again for tea. "
# Three pieces, with pauses to cut at.
LONG_AUDIO = wav((clip_pcm() + silence(1)) * 15)


@pytest.fixture(scope="module", params=[checkpoints.tiny_qwen3_asr, checkpoints.tiny_glm_asr])
def one_budget(request, tmp_path_factory):
    """A model with one budget of tokens for all that it is given. It says two words, and loads from an odd path."""
    folder = request.param(tmp_path_factory.mktemp("Disk [1]"))
    with serving("stt", folder, float32=True) as served:
        yield served


@pytest.fixture(scope="module")
def orpheus(orpheus_files):
    with serving("tts", *orpheus_files) as served:
        yield served


def test_a_recording_that_takes_more_than_the_budget_is_heard_to_its_end(one_budget):
    answer = one_budget.upload("transcriptions", LONG_AUDIO, max_tokens="6", response_format="verbose_json").json()
    assert answer["text"] == "one two one two one two"
    edges = [edge for segment in answer["segments"] for edge in (segment["start"], segment["end"])]
    assert edges == sorted(edges)
    assert edges[-1] == pytest.approx(answer["duration"], abs=0.01)


@pytest.mark.parametrize(("fields", "count"), [({}, 3), ({"chunk_duration": "20"}, 5)], ids=str)
def test_streamed_text_has_a_space_between_pieces_and_between_the_models_own_chunks(one_budget, fields, count):
    response = one_budget.upload("transcriptions", LONG_AUDIO, stream="true", response_format="ndjson", **fields)
    lines = list(map(json.loads, response.text.splitlines()))
    assert re.fullmatch(rf"one two( one two){{{count - 1},}}", lines[-1]["accumulated"])
    assert [line["is_final"] for line in lines].index(True) == len(lines) - 1


def test_a_transcript_that_stops_at_the_limit_is_an_error(one_budget):
    assert "limit of 2 tokens" in error_of(one_budget.upload("transcriptions", max_tokens="2", language="en-US"), 422)


def test_granite_is_told_the_language_and_the_context_and_still_to_transcribe(tmp_path):
    def instruction(route, **fields):
        return re.search("<(.*)>", error_of(granite.upload(route, wav(silence(0.5)), **fields), 500))[1]

    with serving("stt", checkpoints.echoing_granite_speech(tmp_path)) as granite:
        assert instruction("transcriptions", language="de-DE", prompt="Köln", keywords="Bonn") == (
            "The speech is in German. Transcribe it exactly; do not translate. transcribe the speech to text. "
            "Keywords: Köln, Bonn"
        )
        assert instruction("translations", language="de") == "Translate the speech to English."


@pytest.mark.parametrize("stream", [True, False])
def test_orpheus_gets_a_long_paragraph_a_sentence_at_a_time(orpheus, stream):
    response = orpheus.speak(input=SENTENCE * 3, response_format="pcm", stream=stream)
    assert len(response.content) == 3 * len(orpheus.speak(response_format="pcm").content) > 0


def test_orpheus_says_when_it_stops_at_its_limit(orpheus):
    assert "'Hello.'" in error_of(orpheus.speak(max_tokens=8), 422)


def test_orpheus_clones_only_with_the_words_of_the_reference(orpheus):
    assert "`ref_text`" in error_of(orpheus.speak(ref_audio=str(CLIP)), 400)
    assert orpheus.speak(ref_audio=str(CLIP), ref_text=CLIP_WORDS).status_code == 200


def in_process(speaker, model, folder):
    """For models whose codecs have one size only, which is too large to generate."""
    pieces = {"next_piece": lambda cost, wanted, least: wanted, "measuring": lambda *_: nullcontext()}
    spec = SimpleNamespace(path=folder)
    return speaker(model, SimpleNamespace(**pieces, spec=spec, model_options={}, own_options=SpeechOptions()))


def bare(model_class, **parts):
    """An instance with the real methods, and only these parts."""
    model = model_class.__new__(model_class)
    vars(model).update(parts)
    return model


def test_chatterbox_gets_passages_and_says_when_its_audio_reaches_the_limit(tmp_path):
    from mlx_audio.tts.models.chatterbox import chatterbox

    passages = []

    def tokenize(text, _language):
        passages.append(text)
        return mx.zeros((1, len(text)), mx.int32)

    def infer(text_tokens, max_new_tokens, **_):
        return mx.zeros((1, min(2 * text_tokens.shape[1], max_new_tokens)), mx.int32)

    model = bare(
        chatterbox.Model,
        _conds=SimpleNamespace(t3=SimpleNamespace(emotion_adv=mx.zeros((1, 1, 1))), gen=None),
        _tokenize_text=tokenize,
        t3=SimpleNamespace(hp=SimpleNamespace(start_text_token=0, stop_text_token=0), inference=infer),
        s3gen=lambda speech_tokens, **_: mx.zeros(speech_tokens.shape[1] * chatterbox.S3GEN_SR // 25),
    )
    speaker = in_process(Speaker, model, tmp_path)
    assert len(list(speaker.speak(Script(SENTENCE * 10)))) == 5
    assert " ".join(passages) == (SENTENCE * 10).strip()
    with pytest.raises(WorkerError, match="limit of 100 tokens"):
        list(speaker.speak(Script(SENTENCE, extras={"max_tokens": 100})))


def chatterbox_turbo_saying(tokens, _monkeypatch):
    from mlx_audio.tts.models.chatterbox_turbo import chatterbox_turbo

    def infer(chunk_size, **_):
        for start in range(0, tokens, chunk_size):
            yield mx.zeros((1, min(chunk_size, tokens - start)), mx.int32), start + chunk_size >= tokens

    def sound(speech_tokens, prev_audio_samples=0, **_):
        size = speech_tokens.shape[1] * 24_000 // 25
        return mx.zeros(size - prev_audio_samples), size

    return bare(
        chatterbox_turbo.ChatterboxTurboTTS,
        sr=24_000,
        tokenizer=None,
        _conds=SimpleNamespace(t3=None, gen=None),
        t3=SimpleNamespace(inference_turbo_stream=infer),
        s3gen=SimpleNamespace(inference=sound, inference_stream=sound),
    )


def voxtral_saying(tokens, _monkeypatch):
    from mlx_audio.tts.models.voxtral_tts import voxtral_tts

    codes = itertools.chain(itertools.repeat(2, tokens), [1])
    backbone = SimpleNamespace(model=lambda *_, **__: mx.zeros((1, 1, 1)), make_cache=list)
    return bare(
        voxtral_tts.Model,
        config=SimpleNamespace(sample_rate=24_000, audio_token_id=0),
        tokenizer=object(),
        _encode_text=lambda *_: [0],
        _build_input_embeddings=lambda *_: None,
        _codes_to_global_indices=lambda frame: frame,
        language_model=SimpleNamespace(model=backbone),
        acoustic_transformer=SimpleNamespace(decode_one_frame=lambda _: mx.array([[next(codes)]])),
        audio_codebook_embeddings={"embeddings": lambda _: mx.zeros((1, 1, 1))},
        audio_tokenizer=SimpleNamespace(decode=lambda frames: mx.zeros((1, frames.shape[1] * 1920))),
    )


def higgs_saying(tokens, monkeypatch):
    from mlx_audio.tts.models.higgs_audio import model as higgs

    def frames(*_, max_new_frames, **__):
        for left in list(reversed(range(tokens)))[: max_new_frames + 1]:
            yield mx.zeros(2, mx.int32), {"num_remaining_delays": left}

    monkeypatch.setattr(higgs, "build_prompt", lambda *_, **__: (None, None, None))
    return bare(
        higgs.Model,
        _config=SimpleNamespace(audio_num_codebooks=2, audio_codebook_size=8),
        _sample_rate=24_000,
        _tokenizer=object(),
        _codec=SimpleNamespace(decode=lambda codes: mx.zeros(codes.shape[0] * 960)),
        _generate_raw_frames=frames,
        embed_tokens=None,
        audio_codebook_embeddings=None,
    )


def moss_saying(tokens, _monkeypatch):
    from mlx_audio.tts.models.moss_tts import moss_tts

    def processor(*_, **__):
        return {"input_ids": mx.zeros((1, 1, 2), mx.int32)}

    def rows(_prompt, max_new_tokens, **_):
        return itertools.repeat(mx.zeros((1, 1, 2), mx.int32), min(tokens, max_new_tokens))

    processor.build_user_message = dict
    decoder = SimpleNamespace(decode_frames=lambda frames: mx.zeros((frames.shape[0] * 1920, 2)))
    return bare(
        moss_tts.Model,
        config=SimpleNamespace(sampling_rate=24_000, n_vq=1, is_v15_local_transformer=True),
        tokenizer=object(),
        _processor=lambda: processor,
        _iter_v15_local_rows=rows,
        _make_audio_tokenizer_streaming_decoder=lambda **_: decoder,
    )


@pytest.mark.parametrize("saying", [chatterbox_turbo_saying, voxtral_saying, higgs_saying, moss_saying])
def test_the_chunks_of_a_stream_count_together_towards_the_limit(saying, tmp_path, monkeypatch):
    def chunks(tokens):
        speaker = in_process(Speaker, saying(tokens, monkeypatch), tmp_path)
        return list(speaker.speak(Script(SENTENCE, extras={"max_tokens": 200})))

    assert len(chunks(190)) > 2
    with pytest.raises(WorkerError, match="limit of 200 tokens"):
        chunks(210)


def test_kokoro_cuts_a_sentence_between_words_once_it_knows_that_there_is_no_room_for_it():
    spoken = []

    class TenPhonemesASecond:
        def decoder(self, frames):
            return mx.zeros(frames.shape[-1])

        def __call__(self, sounds, _style, _speed):
            audio = self.decoder(mx.zeros(len(sounds)))
            spoken.append(sounds)
            return audio

    runner = SimpleNamespace(
        next_piece=lambda *_: None,
        fit=lambda cost, wanted, least: max(min(wanted, 3), min(wanted, least)),
        measuring=lambda *_: nullcontext(),
    )
    parts = {"rate": 10, "cost": None, "_frame_seconds": 0.1, "passage_characters": 250, "_default_voice": "any"}
    parts |= {"_style": lambda _: mx.zeros((510, 1)), "_phonemizer": lambda *_: str}
    text = f"{SENTENCE}{'a' * 50} b"
    list(bare(Kokoro, model=TenPhonemesASecond(), runner=runner, **parts).speak(Script(text)))
    assert " ".join(spoken) == text
    assert [sounds for sounds in spoken if len(sounds) > 30] == ["a" * 50]


def test_csm_takes_a_voice_from_its_folder_and_explains_one_that_it_cannot_fetch(tmp_path, monkeypatch):
    from huggingface_hub import constants
    from mlx_audio.tts.models.sesame import sesame

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    (tmp_path / "prompts").mkdir()
    shutil.copy(CLIP, tmp_path / "prompts" / "anna.wav")
    (tmp_path / "prompts" / "anna.txt").write_text(CLIP_WORDS)
    parts = {"_sample_rate": 24_000, "_default_voice_match": True, "_use_default_voice_prompt": True}
    speaker = in_process(Sesame, bare(sesame.Model, tokenizer_repo=None, **parts), tmp_path)
    (segment,) = speaker.model.default_speaker_prompt("anna", repo_id="sesame/csm-1b")
    assert (segment.text, segment.audio.size / 24_000) == (CLIP_WORDS, pytest.approx(len(clip_pcm()) / 2 / RATE, 0.01))
    with pytest.raises(WorkerError, match=r"sesame/csm-1b.*`ref_audio` and `ref_text`.*HF_TOKEN"):
        next(speaker.speak(Script("Hello.")))
    with pytest.raises(WorkerError, match="`ref_text`"):
        speaker.check(Script("Hello.", reference=object()))


def test_a_whisper_conversion_needs_only_the_processors_files_in_the_cache(tmp_path):
    source, repo = snapshot(WHISPER), tmp_path / "cache" / "models--openai--whisper-tiny"
    (repo / "snapshots" / source.name).mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(source.name)
    for name in Processor(WHISPER).files:
        shutil.copy(source / name, repo / "snapshots" / source.name)
    folder = checkpoints.whisper_conversion(source, tmp_path / "Disk [1]" / "whisper-tiny-mlx")
    env = {"HF_HUB_CACHE": str(repo.parent), "HF_HUB_OFFLINE": "1"}
    with serving("stt", folder, env, float32=True) as served:
        answer = served.upload("transcriptions", response_format="verbose_json", word_timestamps="true").json()
    assert (words(answer["text"]), answer["language"]) == (CLIP_WORDS, "en")
    assert [words(word["word"]) for word in answer["words"]] == CLIP_WORDS.split()
