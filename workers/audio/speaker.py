"""Any of mlx-audio's text-to-speech models behind one interface. `speak` runs on the inference thread."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from workers.audio import upstream
from workers.audio.decoding import Recording, Samples
from workers.audio.fields import present
from workers.contract import voices
from workers.contract.protocol import LoadSpec
from workers.errors import ApiError

# Others have a `speed` parameter too, but ignore it, refuse it, know only a few values or shift the pitch.
_PACE_THEMSELVES = ("kokoro", "kitten_tts", "melotts")
_SAMPLING = ("temperature", "top_p", "top_k", "repetition_penalty")


@dataclass(frozen=True)
class Script:
    """What a client wants said, and how."""

    text: str
    voice: str | None = None
    speed: float = 1.0
    reference: Recording | None = None
    stream: bool = True
    extras: Mapping[str, Any] = field(default_factory=dict)  # for the models that take them, by their own names


class Speaker:
    def __init__(self, model: Any, spec: LoadSpec) -> None:
        self.model = model
        self.options = upstream.model_options(spec)
        self.family = upstream.family(model)
        self.rate = int(getattr(model, "sample_rate", 24_000))
        self.voices = voices.list_voices(Path(spec.path))
        self.paces_itself = self.family in _PACE_THEMSELVES

    def own_voice(self, name: str) -> str | None:
        """The model's voice for a name that may be OpenAI's. None leaves the choice to the model."""
        if name in self.voices or name.lower() not in voices.OPENAI_VOICES:
            return name
        return voices.nearest_voice(name.lower(), self.voices)

    def speak(self, script: Script) -> Iterator[tuple[Samples, int]]:
        """Pieces of audio, each with its sample rate."""
        stream = script.stream and "stream" in upstream.parameters(self.model.generate)
        for result in upstream.generate(self.model, script.text, self._arguments(script), stream):
            yield to_samples(result.audio), int(result.sample_rate)

    def _arguments(self, script: Script) -> dict[str, Any]:
        generate = self.model.generate
        # Some models require a voice or a reference as an argument, yet work with None.
        _text, *others = upstream.parameters(generate).values()
        required = {
            parameter.name: None
            for parameter in others
            if parameter.default is inspect.Parameter.empty and parameter.name in ("voice", "ref_audio", "ref_text")
        }
        configured = getattr(self.model, "generate_config", None)
        sampling = present(**{name: configured.get(name) for name in _SAMPLING}) if isinstance(configured, dict) else {}
        asked = present(
            voice=script.voice,
            speed=script.speed if self.paces_itself else None,
            ref_audio=self._reference(script.reference) if script.reference else None,
            **script.extras,
        )
        # Unlike the speech-to-text models, many read these from **kwargs, and ignore the ones they don't know.
        takes_any = any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in others)
        return required | sampling | self.options | (asked if takes_any else upstream.accepted(generate, asked))

    def _reference(self, recording: Recording) -> Any:
        from mlx_audio.utils import load_audio

        if self.family == "outetts":
            message = "OuteTTS would load Whisper as a second model to clone a voice. Name a saved speaker in `voice`."
            raise ApiError(message, "unsupported_by_model")
        if self.family == "confucius4":
            return str(recording.path)  # it takes any array to be at 16 kHz
        return load_audio(str(recording.path), sample_rate=recording.rate, volume_normalize=self.family == "spark")


def to_samples(audio: Any) -> Samples:
    """Mono float32, from an array of any float type and layout."""
    # NumPy has no bfloat16.
    wide = mx.array(audio).astype(mx.float32)
    # Left to NumPy, the evaluation would hold the GIL.
    mx.eval(wide)
    samples = np.atleast_1d(np.array(wide).squeeze())
    if samples.ndim > 1 and samples.size:
        samples = samples.mean(axis=int(np.argmin(samples.shape)))
    return samples.reshape(-1)
