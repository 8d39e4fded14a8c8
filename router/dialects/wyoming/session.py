"""One connection's events in, and the steps that they call for out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from wyoming.event import Event
from wyoming.ping import Pong

from router.dialects.wyoming.audio import Format, to_wav
from router.dialects.wyoming.framing import BadEvent
from router.dialects.wyoming.sentences import Sentences

LARGEST_UTTERANCE_BYTES = 10 * 10**6  # five minutes, as Home Assistant sends it
LONGEST_TEXT = 100_000


@dataclass(frozen=True)
class TellModels:
    pass


@dataclass(frozen=True)
class Prepare:
    """A model of this kind is about to be needed."""

    kind: str


@dataclass(frozen=True)
class Hear:
    wav: bytes | None  # None if no audio came
    language: str | None


@dataclass(frozen=True)
class Speak:
    text: str
    voice: str | None


@dataclass(frozen=True)
class EndSpeech:
    streamed: bool


Step = TellModels | Prepare | Hear | Speak | EndSpeech | Event  # an Event is sent as it is


class Session:
    def __init__(self) -> None:
        self._language: str | None = None
        self._format: Format | None = None
        self._samples = bytearray()
        self._sentences: Sentences | None = None  # while text is being streamed
        self._voice: str | None = None
        self._text_length = 0
        self._handlers: dict[str, Callable[[Event], list[Step]]] = {
            "describe": lambda _: [TellModels()],
            "ping": lambda event: [Pong(_text(event.data, "text")).event()],
            "transcribe": self._transcribe,
            "audio-start": self._audio_start,
            "audio-chunk": self._audio_chunk,
            "audio-stop": self._audio_stop,
            "synthesize": self._synthesize,
            "synthesize-start": self._synthesize_start,
            "synthesize-chunk": self._synthesize_chunk,
            "synthesize-stop": lambda _: self._end_speech(streamed=True),
        }

    def receive(self, event: Event) -> list[Step]:
        """Raises BadEvent. The protocol has servers drop the types of event that they don't know."""
        handler = self._handlers.get(event.type)
        return handler(event) if handler else []

    def _transcribe(self, event: Event) -> list[Step]:
        self._language = _text(event.data, "language")
        return [Prepare("stt")]

    def _audio_start(self, event: Event) -> list[Step]:
        if self._samples:
            raise BadEvent("`audio-start` came in the middle of an utterance. Send `audio-stop` first.")
        Format.of(event.data)
        return [Prepare("stt")]

    def _audio_chunk(self, event: Event) -> list[Step]:
        form = Format.of(event.data)
        if self._samples and form != self._format:
            raise BadEvent("The audio's rate, width or channels changed in the middle of an utterance.")
        self._format = form
        self._samples += event.payload or b""
        if len(self._samples) > LARGEST_UTTERANCE_BYTES:
            raise BadEvent(f"An utterance may be {LARGEST_UTTERANCE_BYTES // 10**6} MB at most.")
        return []

    def _audio_stop(self, event: Event) -> list[Step]:
        form, samples = self._format, self._samples
        step = Hear(to_wav(form, samples) if form and len(samples) >= form.frame_bytes else None, self._language)
        self._samples, self._language = bytearray(), None
        return [step]

    def _synthesize(self, event: Event) -> list[Step]:
        if self._sentences:
            return []  # a stream's whole text is sent again, for servers that can't stream
        self._synthesize_start(event)
        return self._synthesize_chunk(event) + self._end_speech(streamed=False)

    def _synthesize_start(self, event: Event) -> list[Step]:
        voice = event.data.get("voice") or {}
        if self._sentences or not isinstance(voice, dict):
            raise BadEvent("A text may begin only once the last has ended, and its `voice` must be an object.")
        if event.data.get("text_format") not in (None, "text"):
            raise BadEvent("Only plain text can be spoken. Leave out `text_format`.")
        self._sentences, self._voice, self._text_length = Sentences(), _text(voice, "name"), 0
        return [Prepare("tts")]

    def _synthesize_chunk(self, event: Event) -> list[Step]:
        if (text := _text(event.data, "text")) is None:
            raise BadEvent(f"`{event.type}` needs a `text`.")
        self._text_length += len(text)
        if self._text_length > LONGEST_TEXT:
            raise BadEvent(f"A text may have {LONGEST_TEXT:,} characters at most.")
        return [Speak(sentence, self._voice) for sentence in self._open_text().feed(text)]

    def _end_speech(self, streamed: bool) -> list[Step]:
        rest, self._sentences = self._open_text().finish(), None
        return [*(Speak(sentence, self._voice) for sentence in rest), EndSpeech(streamed)]

    def _open_text(self) -> Sentences:
        if self._sentences is None:
            raise BadEvent("Streamed text must begin with `synthesize-start`.")
        return self._sentences


def _text(data: dict[str, Any], name: str) -> str | None:
    value = data.get(name)
    if value is not None and not isinstance(value, str):
        raise BadEvent(f"`{name}` must be a string.")
    return value
