"""What Home Assistant is told of the default speech models. It loads nothing, but reads files."""

import contextlib
from dataclasses import dataclass
from typing import Any

from wyoming.info import AsrModel, AsrProgram, Attribution, Info, TtsProgram, TtsVoice

from router.api.snapshots import VERSION
from router.models.locate import Located
from router.models.names import Target
from router.models.weights import read_json
from workers.contract.languages import language_names, languages, voice_language
from workers.contract.speech import own_name
from workers.contract.voices import list_voices

PROGRAM = "mlx-swap"


@dataclass(frozen=True)
class Offer:
    target: Target
    files: Located | None


def describe(stt: Offer | None, tts: Offer | None) -> Info:
    info = Info()
    if stt:
        model = AsrModel(**_about(stt.target.name), languages=_languages("stt", stt))
        info.asr.append(AsrProgram(**_about(PROGRAM), models=[model]))
    if tts:
        info.tts.append(TtsProgram(**_about(PROGRAM), voices=_voices(tts), supports_synthesize_streaming=True))
    return info


def _voices(offer: Offer) -> list[TtsVoice]:
    """The name in `default_models` stands for the default voice, and so does each alias for a voice that it sets."""
    target, spoken = offer.target, _languages("tts", offer)
    aliases = {name: defaults["voice"] for name, defaults in target.model.entry.aliases.items() if "voice" in defaults}
    own = list_voices(offer.files.folder) if offer.files and offer.files.folder else []
    voices = {target.name: target.defaults.get("voice")} | aliases | {voice: voice for voice in own}
    told = {name: voice_language(str(voice)) for name, voice in voices.items()}
    return [TtsVoice(**_about(name), languages=[language] if language else spoken) for name, language in told.items()]


def _languages(kind: str, offer: Offer) -> list[str]:
    """Where nothing tells, as for a `command`, all are offered: Home Assistant hides a model that lacks the user's."""
    found: list[str] = []
    if offer.files and (folder := offer.files.folder):
        with contextlib.suppress(OSError, ValueError):
            config = read_json(folder / "config.json")
            found = languages(kind, folder, config, own_name(offer.target.model.entry.model, folder))
    return found or list(language_names())


def _about(name: str) -> dict[str, Any]:
    attribution = Attribution(name=PROGRAM, url="")
    return {"name": name, "description": name, "attribution": attribution, "installed": True, "version": VERSION}
