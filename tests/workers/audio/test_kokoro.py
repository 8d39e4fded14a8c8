import os
import re
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.workers.audio.checkpoints import tiny_kokoro
from tests.workers.audio.clients import error_of, serving

pytestmark = pytest.mark.slow

needs_extra = pytest.mark.skipif(not find_spec("phonemizer"), reason="needs the kokoro extra")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_kokoro(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def kokoro(folder):
    with serving("tts", folder, env={"HF_HUB_OFFLINE": "1"}, allow_paths=[str(folder.resolve())]) as served:
        yield served


def without(module, tmp_path):
    """An environment in which `module` looks as if it weren't installed."""
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules[{module!r}] = None")
    return {"PYTHONPATH": os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])}


def length(served, **fields):
    """The audio's length, which for this checkpoint is in proportion to the number of phonemes."""
    response = served.speak(response_format="pcm", **fields)
    assert response.status_code == 200, response.text
    return len(response.content)


def test_without_the_extra_the_error_is_the_install_step(folder, tmp_path):
    step = "Kokoro needs a phonemizer. Install it with: .* install "
    with pytest.raises(RuntimeError, match=step), serving("tts", folder, env=without("phonemizer", tmp_path)):
        pass


@needs_extra
@pytest.mark.parametrize("voice", [None, "alloy", "shimmer", "af_heart,af_alloy", "{}/voices/af_heart.safetensors"])
def test_a_voice_may_be_openais_a_blend_or_an_allowed_file(kokoro, folder, voice):
    assert length(kokoro, voice=voice and voice.format(folder)) == length(kokoro, voice="af_heart") > 0


@needs_extra
def test_an_unknown_voice_gets_the_list_and_is_not_downloaded(kokoro):
    assert "af_alloy, af_heart, bm_george" in error_of(kokoro.speak(voice="nobody"), 400)


@needs_extra
def test_each_voice_of_a_blend_is_checked(kokoro, folder):
    assert "allow_paths" in error_of(kokoro.speak(voice=f"af_heart,{folder.parent}/other.safetensors"), 403)
    assert "not a Kokoro voice" in error_of(kokoro.speak(voice=f"af_heart,{folder}/model.safetensors"), 400)


@needs_extra
def test_the_language_follows_the_voice_unless_it_is_given(kokoro):
    spanish = length(kokoro, input="1999", voice="ef_dora")
    assert spanish == length(kokoro, input="1999", lang_code="es") != length(kokoro, input="1999")
    assert "lang_code" in error_of(kokoro.speak(lang_code="xx"), 400)


@needs_extra
def test_the_model_sets_the_speed_itself(kokoro):
    assert length(kokoro, speed=2) * 2 == length(kokoro)


@needs_extra
def test_each_sentence_is_sent_as_it_is_made(kokoro):
    sentence = "Dr. Smith will now walk all the way to the park. "
    response = kokoro.speak(input=sentence * 2, response_format="pcm", stream_format="sse", speed=2)
    assert response.text.count("speech.audio.delta") == 2


@needs_extra
def test_espeak_stands_in_where_misaki_cannot_be_installed(folder, tmp_path):
    with serving("tts", folder, env={**without("misaki", tmp_path), "TMPDIR": str(tmp_path)}) as served:
        assert length(served, input="Hello there.") > length(served, input="Hello.") > 0
    assert list(tmp_path.rglob("*espeak*")) == []


def phonemes_of(*texts, env=None):
    """Each text has its language's letter first. The process ends as a worker does, without exit hooks."""
    code = "import os, sys; from workers.audio.tts.phonemes import phonemizer_for\n"
    code += "for text in sys.argv[1:]: print(phonemizer_for(text[0])(text[2:]))\nos._exit(0)"
    command = [sys.executable, "-uXutf8", "-c", code, *texts]
    return subprocess.check_output(command, encoding="utf-8", env=os.environ | (env or {})).splitlines()


@pytest.mark.skipif(not find_spec("misaki"), reason="needs misaki, from the kokoro extra")
def test_misaki_gets_punctuation_numbers_and_words_with_two_readings_right():
    english, unit, spanish = phonemes_of('a I paid $5 to record a "record", twice.', "a 21.5°C", "e Son 1.200, no 2.")
    assert english == "ˌI pˈAd fˈIv dˈɑləɹz tə ɹəkˈɔɹd ɐ “ɹˈɛkəɹd”, twˈIs."  # noqa: RUF001
    assert "pYnt" in unit
    assert "mˈil" in spanish and (spanish.count(","), spanish.count(".")) == (1, 1)  # noqa: RUF001


@needs_extra
def test_espeak_alone_reads_a_number_with_marks_in_it_as_one(tmp_path):
    texts = ["a It is 21.5, or 1,234.", "a It is twenty-one point five, or one thousand two hundred thirty-four."]
    digits, spelt = (re.sub("[ ˈˌ]", "", each) for each in phonemes_of(*texts, env=without("misaki", tmp_path)))
    assert digits == spelt
