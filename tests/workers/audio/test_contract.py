"""What the router knows of speech models without importing mlx-audio, held against mlx-audio itself."""

import importlib
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import mlx_audio
import pytest

from workers.audio import upstream
from workers.contract import backends, languages, speech

WHISPER = {"model_type": "whisper", "n_vocab": 51866, "n_mels": 128}


def why_not(kind, config, name="model", **options):
    return speech.why_not(kind, Path("/absent"), config, name, options)


@pytest.mark.parametrize(
    ("kind", "config", "name"),
    [
        ("stt", {"model_type": "whisper"}, "whisper-large-v3-turbo"),
        ("stt", {}, "parakeet-tdt-0.6b-v3"),
        ("stt", {"model_type": "custom"}, "Qwen3-ASR-0.6B"),
        ("stt", {"model_type": "glm"}, "whisper"),
        ("stt", {"model_type": "nemotron_asr_streaming"}, "model"),
        ("stt", {"model_type": "qwen2", "architectures": ["MiMoAudioModel"]}, "MiMo-V2.5-ASR"),
        ("tts", {}, "Kokoro-82M-bf16"),
        ("tts", {"model_type": "llama"}, "orpheus-3b-0.1-ft"),
        ("tts", {"model_type": "llama"}, "Llama-OuteTTS-1.0-1B"),
        ("tts", {"model_type": "llama", "acoustic_dim": 512}, "model"),
        ("tts", {"model_type": "qwen2"}, "Spark-TTS-0.5B"),
        ("tts", {"flow_lm": {}, "mimi": {}}, "model"),
    ],
)
def test_the_family_is_the_one_that_mlx_audio_would_import(kind, config, name, tmp_path, monkeypatch):
    def stop_at_the_import(module):
        raise LookupError(module.rpartition(".")[2])

    utils = importlib.import_module(f"mlx_audio.{kind}.utils")
    importlib.import_module("mlx_audio.stt.models.phonon.transport")
    monkeypatch.setattr(mlx_audio.utils, "importlib", SimpleNamespace(import_module=stop_at_the_import))
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(LookupError, match=f"^{speech.family(kind, config, name)}$"):
        utils.load_model(tmp_path, model_name_parts=mlx_audio.utils.get_model_name_parts(name))


def test_an_architecture_that_no_family_has_is_named():
    assert "'bert'" in why_not("tts", {"model_type": "bert"})
    assert "SAM-Audio" in why_not("separation", WHISPER)


def test_a_phonon_checkpoint_is_known_by_its_schema():
    from mlx_audio.stt.models.phonon.transport import PHONON_CONFIG_SCHEMA

    assert speech.family("stt", {"config_schema": PHONON_CONFIG_SCHEMA}, "model") == "phonon"


def test_an_option_that_the_family_does_not_know_is_a_warning_and_a_bad_one_of_the_workers_own_a_refusal():
    options = {"beam_size": 2, "condition_on_previous_text": False, "max_audio_seconds": 60, "temprature": 0}
    assert why_not("stt", WHISPER, **options) is None
    (warning,) = speech.warnings("stt", WHISPER, "model", options)
    assert "'temprature'" in warning
    assert not speech.warnings("stt", {"model_type": "mega_asr"}, "model", {"system_prompt": "of the wrapped family"})
    assert "`max_audio_seconds`" in why_not("stt", WHISPER, max_audio_seconds="long")


@pytest.mark.parametrize(
    ("kind", "model_type", "module", "requirement"),
    [
        ("tts", "pocket_tts", "requests", "requests"),
        ("tts", "spark", "soxr", "soxr"),
        ("tts", "voxtral_tts", "mistral_common", "'mistral-common[audio]'"),
        ("stt", "voxtral", "torch", "torch"),
    ],
)
def test_a_missing_package_is_named_with_its_install_step(kind, model_type, module, requirement, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    assert requirement in why_not(kind, {"model_type": model_type}).partition(" install ")[2].split()


def test_every_package_that_a_family_imports_at_once_is_installed_with_mlx_audio_or_listed():
    # transformers brings the first three, and CSM works without its watermark.
    provided = {"tokenizers", "yaml", "safetensors", "silentcipher", "mlx_audio", *sys.stdlib_module_names}
    provided |= {"huggingface_hub", "miniaudio", "mlx", "numpy", "scipy", "sentencepiece", "tqdm", "transformers"}
    unlisted = set()
    for kind in ("stt", "tts"):
        for family in backends.families(kind):
            for path in Path(mlx_audio.__path__[0], kind, "models", family).rglob("*.py"):
                if not {"scripts", "tests"} & set(path.parts) and not path.name.startswith("convert"):
                    modules = set(re.findall(r"^(?:import (\w+)|from (\w+)[\w.]* import)", path.read_text(), re.M))
                    wanted = {"".join(names) for names in modules} - provided
                    unlisted |= {(family, name) for name in wanted.difference(speech.PACKAGES.get((kind, family), ()))}
    assert unlisted == set()


@pytest.mark.parametrize(
    ("vocabulary", "bands", "repo_id", "language_count"),
    [(51864, 80, "whisper-tiny.en", 1), (51865, 80, "whisper-tiny", 99), (51866, 128, "whisper-large-v3", 100)],
)
def test_a_whisper_conversion_borrows_the_processor_of_its_shape(vocabulary, bands, repo_id, language_count, tmp_path):
    config = {**WHISPER, "n_vocab": vocabulary, "n_mels": bands}
    assert speech.missing_processor("stt", tmp_path, config, "model").repo_id == f"openai/{repo_id}"
    tags = languages.languages("stt", tmp_path, config, "model")
    assert (tags[0], len(tags)) == ("en", language_count)
    for name in ("tokenizer.json", "preprocessor_config.json"):
        (tmp_path / name).touch()
    assert speech.missing_processor("stt", tmp_path, config, "model") is None


def test_a_whisper_with_a_vocabulary_of_its_own_needs_its_own_processor():
    assert "no tokenizer" in why_not("stt", {**WHISPER, "n_vocab": 50_000})


def test_languages_come_from_the_voices_the_config_or_the_model_card(tmp_path):
    def of(kind, **config):
        return languages.languages(kind, tmp_path, config, "model")

    assert of("tts", model_type="soprano") == []
    (tmp_path / "README.md").write_bytes(b"\xef\xbb\xbf---\r\nlanguage:\r\n- no\r\n- en\r\n- multilingual\r\n---\r\n")
    assert of("tts", model_type="soprano") == ["en", "no"]
    assert of("stt", model_type="qwen3_asr", support_languages=["German", "Chinese"]) == ["de", "zh"]
    (tmp_path / "voices").mkdir()
    for voice in ("bm_george", "ef_dora", "mine"):
        (tmp_path / "voices" / f"{voice}.safetensors").touch()
    assert of("tts", model_type="kokoro") == ["en-GB", "es"]


def test_a_patch_whose_target_is_gone_fails():
    with pytest.raises(LookupError, match="mlx_audio has no `gone`"):
        upstream.patch(mlx_audio, "gone", lambda _: None)
