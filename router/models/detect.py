"""A model's kind, from its files."""

import re
from pathlib import Path
from typing import Any

from workers.contract import backends
from workers.contract.speech import SEPARATION_KEYS

# Many speech models are built on a language model and declare themselves as one, so that only the name tells.
_NAMES = {
    "stt": frozenset({"asr", "stt"}),
    "tts": frozenset({"tts", "orpheus", "outetts", "soprano", "vyvotts", "maya1"}),
}
# The many fine-tunes of Orpheus and VyvoTTS have other names, but keep the 28,672 sound tokens that those add to
# Llama's and Qwen3's vocabularies, and may pad them.
_SOUND_VOCABULARIES = {"llama": range(156_938, 157_057), "qwen3": range(180_351, 180_481)}


def detect(folder: Path, config: dict[str, Any], name: str) -> str | None:
    """`name` is the last part of the hub id or folder. Parent folders say nothing about a model."""
    model_type = backends.architecture(config) or ""
    classes = str(config.get("architectures") or "")
    words = set(re.split(r"[^a-z0-9]+", name.lower()))
    runs_as_chat = model_type in backends.model_types("chat")
    is_language_model = "ForCausalLM" in classes or "LMHead" in classes or (runs_as_chat and not classes)
    if config.keys() >= SEPARATION_KEYS:
        return "separation"
    if "ForSequenceClassification" in classes or words & {"rerank", "reranker"}:
        return "rerank"
    if (folder / "modules.json").exists() or words & {"embed", "embedding", "embeddings"}:
        return "embedding"
    clues = {model_type} if model_type else words
    audio = [kind for kind in _NAMES if clues & backends.model_types(kind)]
    if named := [kind for kind in audio if words & _NAMES[kind]]:
        audio = named
    if len(audio) == 1 and (named or not runs_as_chat):
        return audio[0]
    if "vision_config" in config and not (audio and not runs_as_chat):
        return "chat" if runs_as_chat and not backends.has_extra("vlm") else "vlm"
    if config.get("vocab_size") in _SOUND_VOCABULARIES.get(model_type, ()):
        return "tts"
    if (is_language_model and words & _NAMES["tts"]) or (model_type == "llama" and "acoustic_dim" in config):
        return "tts"
    if (is_language_model and runs_as_chat) or (not audio and (is_language_model or runs_as_chat)):
        only_vlm_has_it = not runs_as_chat and model_type in backends.model_types("vlm")
        return "vlm" if only_vlm_has_it and "model_file" not in config else "chat"
    return None
