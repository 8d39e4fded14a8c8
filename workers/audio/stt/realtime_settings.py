"""A realtime session's settings, and the `session.update` events that change them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from workers.audio.fields import Name, Rate, Text
from workers.audio.stt.transcript import Ask
from workers.audio.stt.utterances import PauseRules
from workers.runtime.errors import WorkerError
from workers.runtime.fields import FormFields, present

# Clients written for OpenAI send these out of habit. They can't be meant as another model of this server's.
_OPENAI_MODELS = ("whisper-1", "gpt-")


class _Clearable(FormFields):
    """In an update, null clears a setting, and only a field that is left out stays as it was."""

    @classmethod
    def is_absent(cls, value: object) -> bool:
        return False

    @model_validator(mode="before")
    @classmethod
    def _off_is_null(cls, value: object) -> object:
        """Clients also switch a setting off with `false` or an empty string."""
        if not isinstance(value, Mapping):
            return value
        return {name: None if item is False or item == "" else item for name, item in value.items()}


class _Hints(_Clearable):
    model: Text | None = None
    language: Name | None = None
    prompt: Text | None = None

    def applied_to(self, ask: Ask) -> Ask:
        return replace(ask, **self.model_dump(include={"language", "prompt"}, exclude_unset=True))


class _SessionQuery(FormFields):
    transcription_delay_ms: Annotated[int, Field(ge=0, le=60_000)] | None = None


class _SpeechDetection(FormFields):
    type: Literal["server_vad"] | None = None
    threshold: Annotated[float, Field(ge=0, le=1)] | None = None
    prefix_padding_ms: Annotated[int, Field(ge=0, le=10_000)] | None = None
    silence_duration_ms: Annotated[int, Field(ge=0, le=30_000)] | None = None


class _SessionFormat(FormFields):
    type: Literal["audio/pcm"] | None = None
    rate: Rate | None = None


class _SessionInput(_Clearable):
    format: _SessionFormat | None = None
    transcription: _Hints | None = None
    turn_detection: _SpeechDetection | None = None


class _SessionAudio(FormFields):
    input: _SessionInput = Field(default_factory=_SessionInput)


class SessionFields(_Clearable):
    """OpenAI's present form, with settings under `audio.input`, and the flat form of its beta."""

    model: Text | None = None
    audio: _SessionAudio | None = None
    input_audio_format: Literal["pcm16"] | None = None
    input_audio_transcription: _Hints | None = None
    turn_detection: _SpeechDetection | None = None


@dataclass(frozen=True)
class SessionSettings:
    ask: Ask
    rate: int = 24_000
    rules: PauseRules | None = None  # None leaves it to the client to commit

    @classmethod
    def from_query(cls, query: Mapping[str, str]) -> "SessionSettings":
        ask = Ask(stream=True, extras=_SessionQuery.read(query).model_dump(exclude_none=True))
        return cls(_Hints.read(query).applied_to(ask))

    def updated(self, session: SessionFields, own_names: Collection[str]) -> "SessionSettings":
        audio = (session.audio or _SessionAudio()).input
        hints = audio.transcription or session.input_audio_transcription or _Hints()
        for model in (session.model, hints.model):
            if model and not model.startswith(_OPENAI_MODELS) and model.lower() not in map(str.lower, own_names):
                message = f"A session keeps its model. To use {model[:200]!r}, connect again with it in `?model=`."
                raise WorkerError(message, "model_not_switchable")
        holder = audio if "turn_detection" in audio.model_fields_set else session
        return SessionSettings(
            ask=hints.applied_to(self.ask),
            rate=(audio.format or _SessionFormat()).rate or self.rate,
            rules=_rules(holder.turn_detection) if "turn_detection" in holder.model_fields_set else self.rules,
        )

    def to_json(self, model: str) -> dict[str, Any]:
        detection = self.rules and {
            "type": "server_vad",
            "threshold": self.rules.threshold,
            "prefix_padding_ms": self.rules.prefix_padding_ms,
            "silence_duration_ms": self.rules.silence_duration_ms,
        }
        audio = {
            "format": {"type": "audio/pcm", "rate": self.rate},
            "transcription": present(model=model, language=self.ask.language, prompt=self.ask.prompt),
            "turn_detection": detection,
        }
        return {"object": "realtime.session", "type": "transcription", "model": model, "audio": {"input": audio}}


def _rules(detection: _SpeechDetection | None) -> PauseRules | None:
    if detection is None or not detection.model_fields_set:
        return None
    return PauseRules(**detection.model_dump(exclude={"type"}, exclude_none=True))
