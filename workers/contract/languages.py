"""The languages that a speech model hears or speaks, as far as its files say. It reads the disk."""

import re
from pathlib import Path
from typing import Any

import yaml

from workers.contract import backends, speech
from workers.contract.voices import list_voices

# A Kokoro voice's name starts with the letter of its language.
KOKORO_LANGUAGES = {
    "a": "en-US",
    "b": "en-GB",
    "e": "es",
    "f": "fr",
    "h": "hi",
    "i": "it",
    "p": "pt-BR",
    "j": "ja",
    "z": "zh",
}
_WHISPER_ENGLISH_ONLY_TOKENS = 51864
_WHISPER_TOKENS_BESIDE_LANGUAGES = 51766
_TAG = re.compile(r"[a-z]{2,3}(-[A-Za-z]{2,4})?")


def language_names() -> dict[str, str]:
    """Whisper's codes in the order of its tokens, each with the language's name in lower-case English."""
    return backends.ask(backends.WHISPER_LANGUAGES)


def language_code(tag: str) -> str:
    """`en` for `en-US`, `en_GB` or `EN`."""
    return tag.lower().replace("_", "-").partition("-")[0]


def languages(kind: str, folder: Path, config: dict[str, Any], name: str) -> list[str]:
    """Tags such as `de` or `en-GB`. Empty if neither the config, the voices nor the model card names any."""
    family = speech.family(kind, config, name)
    if family == "whisper" and isinstance(size := speech.whisper_vocabulary_size(config), int):
        return whisper_languages(size)
    if family == "kokoro":
        return sorted(set(filter(None, map(voice_language, list_voices(folder)))))
    return _tags(_configured(config)) or _tags(_in_model_card(folder / "README.md"))


def whisper_languages(vocabulary_size: int) -> list[str]:
    if vocabulary_size <= _WHISPER_ENGLISH_ONLY_TOKENS:
        return ["en"]
    return list(language_names())[: vocabulary_size - _WHISPER_TOKENS_BESIDE_LANGUAGES]


def voice_language(voice: str) -> str | None:
    """The language of a voice that is named as Kokoro's are."""
    return KOKORO_LANGUAGES.get(voice[0]) if voice[1:3] in ("f_", "m_") else None


def _configured(config: dict[str, Any]) -> object:
    keys = ("support_languages", "supported_languages", "languages", "prompt_dictionary", "codec_language_id")
    parts = [config, *(part for part in config.values() if isinstance(part, dict))]
    return next((part[key] for part in parts for key in keys if part.get(key)), None)


def _in_model_card(path: Path) -> object:
    try:
        head = re.match(r"---\n(.*?)\n---", path.read_text(encoding="utf-8-sig"), re.DOTALL)
        # This loader keeps every value as text, where the usual one would read Norwegian's `no` as false.
        return yaml.load(head[1], yaml.BaseLoader).get("language") if head else None
    except (OSError, ValueError, AttributeError, yaml.YAMLError):
        return None


def _tags(listed: object) -> list[str]:
    codes = {name: code for code, name in language_names().items()}
    names = map(str, listed if isinstance(listed, list | dict) else [listed] if listed else [])
    return sorted({tag for name in names if _TAG.fullmatch(tag := codes.get(name.lower(), name))})
