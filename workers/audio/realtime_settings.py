"""A realtime session's settings, and the `session.update` events that change them."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from workers.audio.decoding import MAX_RATE
from workers.audio.fields import Fields, present
from workers.audio.transcript import Ask
from workers.audio.turns import TurnRules
from workers.errors import ApiError

# Clients written for OpenAI send these out of habit. They can't be meant as another model of this server's.
_OPENAI_MODELS = ("whisper-1", "gpt-")


@dataclass(frozen=True)
class Settings:
    ask: Ask
    rate: int = 24_000
    rules: TurnRules | None = None  # None leaves it to the client to commit

    @classmethod
    def from_query(cls, query: Fields) -> "Settings":
        delay = present(transcription_delay_ms=query.integer("transcription_delay_ms", 0, 60_000))
        return cls(_with_hints(Ask(stream=True, extras=delay), query))

    def updated(self, session: Fields, own_names: Collection[str]) -> "Settings":
        """Takes OpenAI's present form, with settings under `audio.input`, and the flat form of its beta."""
        audio = session.nested("audio").nested("input")
        transcription = audio.nested("transcription") if audio.get("transcription") else None
        transcription = transcription or session.nested("input_audio_transcription")
        for model in (session.text("model"), transcription.text("model")):
            if model and not model.startswith(_OPENAI_MODELS) and model.lower() not in map(str.lower, own_names):
                message = f"A session keeps its model. To use {model[:200]!r}, connect again with it in `?model=`."
                raise ApiError(message, "model_not_switchable")
        session.choice("input_audio_format", ["pcm16"])
        audio.nested("format").choice("type", ["audio/pcm"])
        holder = audio if "turn_detection" in audio else session
        return Settings(
            ask=_with_hints(self.ask, transcription),
            rate=audio.nested("format").integer("rate", 8000, MAX_RATE) or self.rate,
            rules=_rules(holder) if "turn_detection" in holder else self.rules,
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


def _with_hints(ask: Ask, fields: Fields) -> Ask:
    hints: dict[str, Any] = {name: fields.text(name) for name in ("language", "prompt") if name in fields}
    return replace(ask, **hints)


def _rules(holder: Fields) -> TurnRules | None:
    if not holder.get("turn_detection"):
        return None
    detection = holder.nested("turn_detection")
    detection.choice("type", ["server_vad"])
    return TurnRules(
        **present(
            threshold=detection.number("threshold", 0, 1),
            prefix_padding_ms=detection.integer("prefix_padding_ms", 0, 10_000),
            silence_duration_ms=detection.integer("silence_duration_ms", 0, 30_000),
        )
    )
