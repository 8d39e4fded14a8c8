"""The voices that a model's folder offers. The router imports this, so it is standard library only."""

import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# For each of OpenAI's voices: whether it sounds female or male, and the nearest voice of Kokoro's.
_OPENAI = {
    "alloy": ("female", "af_alloy"),
    "ash": ("male", "am_adam"),
    "ballad": ("male", "bm_lewis"),
    "cedar": ("male", "am_michael"),
    "coral": ("female", "af_sarah"),
    "echo": ("male", "am_echo"),
    "fable": ("male", "bm_fable"),
    "marin": ("female", "af_heart"),
    "nova": ("female", "af_nova"),
    "onyx": ("male", "am_onyx"),
    "sage": ("female", "af_kore"),
    "shimmer": ("female", "af_bella"),
    "verse": ("male", "am_puck"),
}
OPENAI_VOICES: tuple[str, ...] = tuple(_OPENAI)

_MARKERS = {"female": {"af", "bf", "f", "female", "woman"}, "male": {"am", "bm", "m", "male", "man"}}
_VOICE_FILES = ("voices/*.safetensors", "voice_embedding/*.safetensors", "embeddings/*.safetensors", "prompts/*.wav")


def list_voices(folder: Path) -> list[str]:
    """The model's own voices, sorted. Empty if it has none, or names them only in its code."""
    names = {path.stem for pattern in _VOICE_FILES for path in folder.glob(pattern)}
    return sorted(names | _archived(folder / "voices.npz") | _configured(folder / "config.json"))


def nearest_voice(openai_voice: str, voices: Sequence[str]) -> str | None:
    """Which of `voices` stands in for one of OpenAI's. None, for the model's default, if it lists none."""
    sound, kokoro = _OPENAI[openai_voice]
    if kokoro in voices:
        return kokoro
    words = {voice: set(voice.lower().replace("-", "_").split("_")) for voice in voices}
    alike = [voice for voice in voices if words[voice] & _MARKERS[sound]] or list(voices)
    english = [voice for voice in alike if words[voice] & {"en", "casual", "cheerful", "neutral"}] or alike
    # By position, so that different names give different voices, and each name always the same one.
    peers = [name for name in _OPENAI if _OPENAI[name][0] == sound]
    return english[peers.index(openai_voice) % len(english)] if english else None


def _archived(path: Path) -> set[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {name.removesuffix(".npy") for name in archive.namelist()}
    except (OSError, zipfile.BadZipFile):
        return set()


def _configured(path: Path) -> set[str]:
    try:
        config: Any = json.loads(path.read_bytes())
        speakers = config.get("talker_config", {}).get("spk_id") or config.get("spk2id") or {}
        return {str(name) for name in speakers}
    except (OSError, ValueError, AttributeError, TypeError):
        return set()
