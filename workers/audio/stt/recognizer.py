"""Any of mlx-audio's speech-to-text models behind one interface. `transcribe` runs on the inference thread.

Every model hears a recording in pieces that end at pauses. Left alone, many take memory by the length of the recording,
or have one budget of tokens for all of it and stop without a word when that is spent.
"""

import dataclasses
import unicodedata
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import mlx.core as mx

from workers.audio import recordings, upstream
from workers.audio.recordings import Recording
from workers.audio.runner import Cost, Runner
from workers.audio.stt.transcript import Ask, Segment, Transcript
from workers.contract.languages import language_code, language_names
from workers.media import sound
from workers.media.sound import Samples
from workers.runtime.errors import WorkerError
from workers.runtime.fields import present

MAX_AUDIO_SECONDS = 8 * 3600
PIECE_SECONDS, LEAST_PIECE_SECONDS = 30.0, 8.0
# These tell speakers apart, and their numbers for them hold only within a piece.
_LONGER_PIECES = {"vibevoice_asr": 600.0, "moss_transcribe_diarize": 600.0}
# These drop whatever is past their window, so `chunk_duration` can't lengthen their pieces.
_ONE_WINDOW = ("glmasr", "qwen2_audio")
# Several models default to a budget that cuts off half a minute of speech.
TOKENS_PER_SECOND = 34
# When it streams, Qwen3-ASR doesn't count the tokens that name the language.
_UNCOUNTED_TOKENS = 3
_LIMIT_ADVICE = "Raise `max_tokens`. If the model is repeating itself, as on music or noise, raise `temperature`."


class Recognizer:
    def __init__(self, model: Any, runner: Runner) -> None:
        self.model = model
        self.runner = runner
        self.options = runner.model_options
        self.rate = int(getattr(model, "sample_rate", 16_000))
        self.max_seconds = runner.own_options.max_audio_seconds or MAX_AUDIO_SECONDS
        self._parameters = upstream.parameters(model.generate)
        self._cost = Cost.from_weights(model)
        self.streams = "stream" in self._parameters

    def check(self, ask: Ask) -> Ask:
        """Refuse what the model can't do, and put the language in its terms."""
        if ask.translate and "target_lang" not in self._parameters:
            message = "This model can't translate. Use Whisper, Canary or Granite Speech, or /v1/audio/transcriptions."
            raise WorkerError(message, "unsupported_by_model")
        # Qwen3-ASR puts the language's name in its prompt, and would take a code for one.
        if getattr(getattr(self.model, "config", None), "support_languages", None) and ask.language:
            return dataclasses.replace(ask, language=language_names().get(language_code(ask.language), ask.language))
        return ask

    def cost(self, ask: Ask) -> Cost:
        return self._cost

    def transcribe(self, recording: Recording, ask: Ask) -> Iterator[Transcript]:
        family, chunk_seconds = upstream.family(self.model), {**self.options, **ask.extras}.get("chunk_duration") or 0
        seconds = max(_LONGER_PIECES.get(family, PIECE_SECONDS), 0 if family in _ONE_WINDOW else chunk_seconds)
        # An aligner is given the words of the whole recording, so it must hear all of it at once.
        lengths = (recording.seconds,) * 2 if "text" in self._parameters else (seconds, LEAST_PIECE_SECONDS)
        arguments, last_character, has_ended = self._arguments(ask, seconds), "", False
        for start, samples in self.pieces(recording, ask, *lengths):
            is_last = start + len(samples) == recording.length
            for result in self._hear(samples, arguments, ask.stream and self.streams):
                piece = read_result(result, start / recording.rate, is_last)
                if piece.text:
                    if has_ended and _needs_space(last_character, piece.text[0]):
                        piece = dataclasses.replace(piece, text=f" {piece.text}")
                    last_character, has_ended = piece.text[-1], False
                elif piece.native.get("end_time"):
                    has_ended = True  # a model that streams marks the end of each of its own chunks in this way
                yield piece
            has_ended = True

    def pieces(
        self, recording: Recording, ask: Ask, most_seconds: float, least_seconds: float
    ) -> Iterator[tuple[int, Samples]]:
        """Each piece's first sample and its audio. The memory to hear it is covered until the next is asked for."""
        runner, cost, start = self.runner, self.cost(ask), 0
        while start < recording.length:
            wanted_seconds = min(most_seconds, (recording.length - start) / recording.rate)
            samples = recording.piece(start, runner.next_piece(cost, wanted_seconds, least_seconds))
            with runner.measuring(cost, len(samples) / recording.rate):
                yield start, samples
            start += len(samples)

    def _hear(self, samples: Samples, arguments: Mapping[str, Any], stream: bool) -> Iterator[Any]:
        limit = arguments.get("max_tokens")
        # A path is the one form of audio that every model takes.
        with recordings.recorded(sound.to_pcm(samples), self.rate, self.runner.scratch) as piece:
            for result in upstream.generate(self.model, str(piece.path), arguments, stream):
                count = getattr(result, "generation_tokens", 0)
                if limit and count and count + (_UNCOUNTED_TOKENS if stream else 0) >= limit:
                    raise upstream.stopped_short(limit, f"{piece.seconds:.0f} s of the audio", _LIMIT_ADVICE)
                yield result

    def _arguments(self, ask: Ask, piece_seconds: float) -> dict[str, Any]:
        defaults: dict[str, Any] = {"chunk_duration": piece_seconds}
        if "max_tokens" in self._parameters:
            own = self._parameters["max_tokens"].default
            defaults["max_tokens"] = max(own if isinstance(own, int) else 0, int(TOKENS_PER_SECOND * piece_seconds))
        if self.runner.spec.float32:
            defaults["dtype"] = mx.float32
        generate = self.model.generate
        options = upstream.tolerated(generate, self.options)
        return upstream.accepted(generate, defaults) | options | upstream.accepted(generate, self.asked(ask))

    def asked(self, ask: Ask) -> dict[str, Any]:
        """What the client wants, under each name that some model has for it."""
        usual = present(
            language=ask.language,
            source_lang=ask.language,
            target_lang="en" if ask.translate else ask.language,
            temperature=ask.temperature,
            word_timestamps=ask.words or None,
        )
        return usual | dict(ask.extras) | (self._as_context(ask.prompt, ask) if ask.prompt else {})

    def _as_context(self, prompt: str, ask: Ask) -> dict[str, Any]:
        """OpenAI's `prompt` is context, where a model's own `prompt` would replace its instruction to transcribe."""
        if "context" in self._parameters:
            return {"context": ask.extras.get("context", prompt)}
        if "prompt" not in self._parameters:
            return {"system_prompt": prompt}
        if "hotwords" in self._parameters:
            return {"hotwords": [prompt, *ask.extras.get("hotwords", ())]}
        instruction = self._parameters["prompt"].default
        return {"prompt": f"{instruction} {prompt}" if isinstance(instruction, str) else prompt}


class GraniteSpeech(Recognizer):
    """Its `language` is the one to translate into."""

    def check(self, ask: Ask) -> Ask:
        return dataclasses.replace(ask, language=ask.language and language_code(ask.language))

    def asked(self, ask: Ask) -> dict[str, Any]:
        asked = super().asked(dataclasses.replace(ask, language=None))
        if ask.translate:
            return {**asked, "language": "en", "word_timestamps": False}
        if (ask.words and self.model.is_plus) or self.options.get("task", "asr") != "asr":
            # Its instructions for times and speakers are fixed, and it refuses any hint beside them.
            return {name: value for name, value in asked.items() if name != "hotwords"}
        return asked | present(source_language=ask.language)


def _needs_space(before: str, after: str) -> bool:
    """Of the languages with wide characters, Chinese and Japanese are written without spaces, and Korean with them."""
    if not before or before.isspace() or after.isspace():
        return False
    return not all(
        unicodedata.east_asian_width(c) in "WF" and "HANGUL" not in unicodedata.name(c, "") for c in (before, after)
    )


def read_result(result: Any, offset_seconds: float, is_last: bool) -> Transcript:
    """What a model made of one piece, with the times of the whole recording."""
    if isinstance(result, str):
        return Transcript(result)
    native = _shifted(dataclasses.asdict(result), offset_seconds) if dataclasses.is_dataclass(type(result)) else {}
    if "is_final" in native:
        native["is_final"] = native["is_final"] and is_last
    # Parakeet and its relatives give sentences of tokens where the others give segments.
    segments = [{**sentence, "tokens": [], "words": _words(sentence)} for sentence in native.get("sentences") or []]
    segments = segments or _shifted(getattr(result, "segments", None) or [], offset_seconds)
    language = getattr(result, "language", None)
    return Transcript(
        text=result.text,
        language=next(iter(language), None) if isinstance(language, list) else language,
        segments=[_segment(segment) for segment in segments if isinstance(segment, Mapping)],
        native=native,
    )


def _shifted(value: Any, seconds: float) -> Any:
    if isinstance(value, list):
        return [_shifted(item, seconds) for item in value]
    if not isinstance(value, Mapping):
        return value
    return {
        name: round(float(item) + seconds, 3)
        if name in ("start", "end", "start_time", "end_time") and isinstance(item, Real)
        else _shifted(item, seconds)
        for name, item in value.items()
    }


def _segment(segment: Mapping[str, Any]) -> Segment:
    def times(span: Mapping[str, Any]) -> dict[str, Any]:
        return {edge: float(span.get(edge) or 0) for edge in ("start", "end")}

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
