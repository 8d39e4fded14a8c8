"""Any of mlx-audio's speech-to-text models behind one interface. `transcribe` runs on the inference thread."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import mlx.core as mx

from workers.audio import upstream
from workers.audio.decoding import Recording
from workers.audio.fields import present
from workers.audio.transcript import Ask, Segment, Transcript
from workers.contract.protocol import LoadSpec
from workers.errors import ApiError

# Without chunks, attention over a long recording takes more memory than any machine has.
CHUNK_SECONDS = 30.0
# Several models default to a budget that cuts off half a minute of speech.
MIN_DEFAULT_TOKENS = 1024

_PROMPT_NAMES = ("prompt", "context", "system_prompt")


class Recognizer:
    def __init__(self, model: Any, spec: LoadSpec) -> None:
        self.model = model
        self.options = upstream.model_options(spec)
        self.rate = int(getattr(model, "sample_rate", 16_000))
        self._parameters = upstream.parameters(model.generate)
        self._float32 = spec.float32
        self.streams = "stream" in self._parameters

    def check(self, ask: Ask) -> Ask:
        """Refuse what the model can't do, before any audio is decoded, and put the language in its terms."""
        from mlx_audio.stt.models.whisper.tokenizer import LANGUAGES

        if ask.translate and "target_lang" not in self._parameters:
            message = "This model can't translate. Use a Whisper or Canary model, or /v1/audio/transcriptions."
            raise ApiError(message, "unsupported_by_model")
        # Qwen3-ASR puts the language's name in its prompt, and would take a code for one.
        if getattr(getattr(self.model, "config", None), "support_languages", None) and ask.language in LANGUAGES:
            return dataclasses.replace(ask, language=LANGUAGES[ask.language])
        return ask

    def transcribe(self, recording: Recording, ask: Ask) -> Iterator[Transcript]:
        # A path is the one form of audio that every model takes.
        results = upstream.generate(self.model, str(recording.path), self._arguments(ask), ask.stream and self.streams)
        return map(read_result, results)

    def _arguments(self, ask: Ask) -> dict[str, Any]:
        defaults: dict[str, Any] = {"chunk_duration": CHUNK_SECONDS}
        if "max_tokens" in self._parameters:
            own = self._parameters["max_tokens"].default
            defaults["max_tokens"] = max(own if isinstance(own, int) else 0, MIN_DEFAULT_TOKENS)
        if self._float32:
            defaults["dtype"] = mx.float32
        asked = present(
            language=ask.language,
            source_lang=ask.language,
            target_lang="en" if ask.translate else ask.language,
            temperature=ask.temperature,
            word_timestamps=ask.words or None,
            **{next((name for name in _PROMPT_NAMES if name in self._parameters), "prompt"): ask.prompt},
        )
        generate = self.model.generate
        return (
            upstream.accepted(generate, defaults) | self.options | upstream.accepted(generate, {**asked, **ask.extras})
        )


def read_result(result: Any, offset_seconds: float = 0.0) -> Transcript:
    if isinstance(result, str):
        return Transcript(result)
    native = dataclasses.asdict(result) if dataclasses.is_dataclass(type(result)) else {}
    # Parakeet and its relatives give sentences of tokens where the others give segments.
    segments = [{**sentence, "tokens": [], "words": _words(sentence)} for sentence in native.get("sentences") or []]
    segments = segments or getattr(result, "segments", None) or []
    language = getattr(result, "language", None)
    return Transcript(
        text=result.text,
        language=next(iter(language), None) if isinstance(language, list) else language,
        segments=[_segment(segment, offset_seconds) for segment in segments if isinstance(segment, Mapping)],
        native=native,
    )


def _segment(segment: Mapping[str, Any], offset_seconds: float) -> Segment:
    def times(span: Mapping[str, Any]) -> dict[str, Any]:
        return {edge: round(float(span.get(edge) or 0) + offset_seconds, 3) for edge in ("start", "end")}

    words = [
        {**word, "word": word.get("word", word.get("text", "")), **times(word)} for word in segment.get("words") or []
    ]
    details = {name: value for name, value in segment.items() if name != "words"}
    return Segment(**times(segment), text=segment.get("text") or "", words=words, details=details)


def _words(sentence: Mapping[str, Any]) -> list[dict[str, Any]]:
    words: list[dict[str, Any]] = []
    for token in sentence["tokens"]:
        if words and not token["text"].startswith(" "):
            words[-1].update(word=words[-1]["word"] + token["text"], end=token["end"])
        else:
            words.append({"word": token["text"], "start": token["start"], "end": token["end"]})
    return words
