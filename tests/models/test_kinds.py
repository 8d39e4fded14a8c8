import json

import pytest

from router.config import Config
from router.config.schema import Entry, Settings
from router.models.locate import locate
from tests.support.hub import safetensors
from tests.support.models import MINILM, RERANKER, SMOLLM, SMOLVLM, WHISPER, snapshot
from workers.contract import backends


def declares(model_type, architecture, **more):
    return {"model_type": model_type, "architectures": [architecture], **more}


def located(source, listed=True, **entry):
    return locate(Config(Settings()).model("name", Entry(model=str(source), **entry), listed=listed))


def write(folder, config):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(safetensors(bytes(8)))
    (folder / "tokenizer.json").write_text("{}")
    return folder


LLAMA = declares("llama", "LlamaForCausalLM")
QWEN = declares("qwen3", "Qwen3ForCausalLM")
KOKORO = {"istftnet": {}, "plbert": {}, "n_token": 178}
GEMMA = declares("gemma3", "Gemma3ForConditionalGeneration", vision_config={}, text_config={})


@pytest.mark.parametrize(
    ("repo_id", "kind"),
    [(WHISPER, "stt"), (SMOLLM, "chat"), (MINILM, "embedding"), (RERANKER, "rerank"), (SMOLVLM, "vlm")],
)
def test_a_real_models_kind_is_told_from_its_files(repo_id, kind):
    folder = snapshot(repo_id)
    assert (located(repo_id).kind, located(repo_id).folder, located(repo_id).damage) == (kind, folder, None)


def test_clients_are_told_a_real_models_length_abilities_and_make():
    for repo_id in (SMOLLM, SMOLVLM, MINILM):
        snapshot(repo_id)
    chat, eyes, vectors = located(SMOLLM), located(SMOLVLM), located(MINILM)
    assert (chat.context_length, chat.capabilities) == (8192, ("completion", "tools"))
    assert (chat.details.parameter_size, chat.details.quantization, chat.details.family) == ("134.5M", "BF16", "llama")
    assert "vision" in eyes.capabilities and (vectors.context_length, vectors.capabilities) == (256, ("embedding",))
    assert {located(SMOLLM, options={"context_length": each}).context_length for each in (512, "512")} == {512}
    assert located(SMOLLM, kind="vlm").damage is None


@pytest.mark.parametrize(
    ("name", "config", "kind"),
    [
        ("Kokoro-82M-bf16", KOKORO, "tts"),
        ("parakeet-tdt-0.6b-v3", {"target": "nemo.collections.asr.models.EncDecRNNTBPEModel", "encoder": {}}, "stt"),
        ("whisper-large-v3-turbo", {"model_type": "whisper", "n_mels": 128}, "stt"),
        ("orpheus-3b-0.1-ft-4bit", LLAMA, "tts"),
        ("3b-de-ft-research_release", LLAMA | {"vocab_size": 156940}, "tts"),
        ("narrator-ft", QWEN | {"vocab_size": 180352}, "tts"),
        ("Soprano-1.1-80M-bf16", QWEN, "tts"),
        ("Spark-TTS-0.5B-bf16", declares("qwen2", "Qwen2ForCausalLM"), "tts"),
        ("tada-1b", LLAMA | {"acoustic_dim": 512}, "tts"),
        ("Qwen3-TTS-12Hz-0.6B-Base", declares("qwen3_tts", "Qwen3TTSForConditionalGeneration"), "tts"),
        ("Qwen3-ASR-0.6B", declares("qwen3_asr", "Qwen3ASRForConditionalGeneration"), "stt"),
        ("Voxtral-Mini-3B-2507", declares("voxtral", "VoxtralForConditionalGeneration", audio_config={}), "stt"),
        ("Voxtral-4B-TTS-2603", {"model_type": "voxtral_tts"}, "tts"),
        ("VibeVoice-ASR", declares("vibevoice", "VibeVoiceForASRTraining"), "stt"),
        ("GLM-ASR-Nano-2512", declares("glmasr", "GlmasrModel"), "stt"),
        ("glm-4-9b-chat", declares("glm", "GlmForCausalLM"), "chat"),
        ("Qwen3-4B-4bit", QWEN, "chat"),
        ("converted-without-classes", {"model_type": "llama"}, "chat"),
        ("whisper-of-the-heart-7b", LLAMA, "chat"),
        ("gemma-3-4b-it-4bit", GEMMA, "vlm"),
        ("gemma-3-1b-it-4bit", declares("gemma3_text", "Gemma3ForCausalLM"), "chat"),
        ("Qwen3-Embedding-0.6B-4bit-DWQ", QWEN, "embedding"),
        ("Qwen3-Reranker-0.6B", QWEN, "rerank"),
        ("sam-audio-large-fp16", {"audio_codec": {}, "transformer": {}, "text_encoder": {}}, "separation"),
        ("mystery", {"architectures": 7, "model_type": ["odd"]}, None),
    ],
)
def test_a_popular_models_kind_is_told_from_its_config_and_name(tmp_path, name, config, kind):
    assert located(write(tmp_path / name, config)).kind == kind


def test_a_parent_folders_name_is_no_hint_but_a_snapshots_repo_is(tmp_path):
    assert located(write(tmp_path / "tts/kokoro/writer", LLAMA)).kind == "chat"
    assert located(write(tmp_path / "models--owner--Kokoro-82M/snapshots/0123abc", KOKORO)).kind == "tts"


def test_a_given_kind_wins_and_no_route_may_change_one_that_the_files_tell(tmp_path):
    folder = write(tmp_path / "my-voice", LLAMA)
    assert located(folder, kind="tts").kind == "tts"
    assert not located(folder).other_kinds and not located(folder, listed=False).other_kinds


def test_where_the_files_tell_no_kind_a_route_may_choose_among_those_that_can_run_it(tmp_path):
    found = located(write(tmp_path / "plain", declares("bert", "BertModel")))
    assert (found.kind, found.damage) == (None, None) and "embedding" in found.other_kinds
    assert not {"chat", "stt", "tts", "rerank", "separation"} & set(found.other_kinds)


def test_without_all_of_its_extra_kokoro_is_refused_with_the_install_step_before_any_load(tmp_path, monkeypatch):
    monkeypatch.setitem(backends.EXTRA_MODULES, "kokoro", ("phonemizer", "not_an_installed_package"))
    assert "phonemizer-fork" in located(write(tmp_path / "Kokoro-82M-bf16", {"istftnet": {}})).damage


def test_without_the_vlm_extra_gemma_runs_as_chat_and_an_embedder_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(backends.EXTRA_MODULES, "vlm", ("not_an_installed_package",))
    gemma = located(write(tmp_path / "gemma-3", GEMMA))
    assert gemma.kind == "chat" and "only until the vlm extra is installed" in gemma.warnings[0]
    assert not located(gemma.folder, kind="chat").warnings
    assert "need the vlm extra" in located(write(tmp_path / "an-embedding", QWEN)).damage


def write_chat(folder, config, added_tokens=20):
    write(folder, config)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    tokenizer = {"added_tokens": [{"id": n, "content": f"<{n}>"} for n in range(added_tokens)], "normalizer": None}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


@pytest.mark.parametrize("name", ["embed", "my-embedding-tests", "reranker", "tts-helper", "orpheus", "asr-cleanup"])
@pytest.mark.parametrize(
    ("config", "kind"),
    [(LLAMA | {"vocab_size": 49152}, "chat"), (QWEN | {"vocab_size": 151936}, "chat"), (GEMMA, "vlm")],
    ids=["llama", "qwen3", "gemma3"],
)
def test_a_chat_model_is_one_whatever_its_folder_is_called(tmp_path, name, config, kind):
    assert located(write_chat(tmp_path / name, config)).kind == kind


@pytest.mark.parametrize(
    ("name", "config", "added_tokens", "kind"),
    [
        ("Qwen3-Embedding-0.6B-8bit", QWEN | {"vocab_size": 151669}, 26, "embedding"),
        ("Qwen3-Reranker-0.6B", QWEN | {"vocab_size": 151669}, 26, "rerank"),
        (
            "Qwen3-VL-Reranker-2B",
            declares("qwen3_vl", "Qwen3VLForConditionalGeneration", vision_config={}),
            26,
            "rerank",
        ),
        ("Llama-OuteTTS-1.0-1B", LLAMA | {"vocab_size": 134400}, 6000, "tts"),
        ("Soprano-80M", QWEN | {"vocab_size": 8192}, 4, "tts"),
    ],
)
def test_the_name_decides_where_a_chat_template_is_only_inherited(tmp_path, name, config, added_tokens, kind):
    assert located(write_chat(tmp_path / name, config, added_tokens)).kind == kind


@pytest.mark.parametrize(
    ("name", "config", "module", "kind"),
    [
        ("reranker-baseline", declares("bert", "BertModel"), "Pooling", "embedding"),
        ("embed", declares("bert", "BertForSequenceClassification"), None, "rerank"),
        ("renamed", QWEN, "LogitScore", "rerank"),
        ("renamed", declares("gemma3_text", "Gemma3TextModel", use_bidirectional_attention=True), None, "embedding"),
        ("embed", {"model_type": "whisper"}, None, "stt"),
        ("embed", LLAMA | {"vocab_size": 156940}, None, "tts"),
    ],
)
def test_no_name_overrules_the_files_of_another_kind(tmp_path, name, config, module, kind):
    folder = write(tmp_path / name, config)
    if module:
        (folder / "modules.json").write_text(
            json.dumps([{"type": f"sentence_transformers.models.{module}", "path": ""}])
        )
    assert located(folder).kind == kind


@pytest.mark.parametrize("has_extra", [True, False])
@pytest.mark.parametrize("config", [GEMMA, LLAMA | {"vision_config": None}], ids=["converted for text", "null"])
def test_a_model_without_weights_for_images_is_chat_with_or_without_the_vlm_extra(
    tmp_path, monkeypatch, has_extra, config
):
    monkeypatch.setitem(backends.EXTRA_MODULES, "vlm", ("json" if has_extra else "not_an_installed_package",))
    tensor = {"dtype": "F16", "shape": [4], "data_offsets": [0, 8]}
    header = json.dumps({"language_model.model.embed_tokens.weight": tensor}).encode()
    folder = write(tmp_path / "gemma-3-text", config)
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    assert (located(folder).kind, located(folder).warnings) == ("chat", ())
