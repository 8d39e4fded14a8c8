"""A transcript, and the response formats that show one."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

# OpenAI's clients require these of every segment, though only Whisper has them.
_SEGMENT_DEFAULTS = {
    "seek": 0,
    "tokens": [],
    "temperature": 0.0,
    "avg_logprob": 0.0,
    "compression_ratio": 0.0,
    "no_speech_prob": 0.0,
}


@dataclass(frozen=True)
class Ask:
    """What a client wants of a speech-to-text model."""

    language: str | None = None
    prompt: str | None = None
    temperature: float | None = None
    translate: bool = False
    words: bool = False
    stream: bool = False
    extras: Mapping[str, Any] = field(default_factory=dict)  # for the models that take them, by their own names


@dataclass(frozen=True)
class Segment:
    start: float
    end: float
    text: str
    words: Sequence[Mapping[str, Any]] = ()  # each with `word`, `start` and `end`
    details: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Transcript:
    """A whole transcript or a piece of one. The pieces' texts carry their own spaces."""

    text: str
    language: str | None = None
    segments: Sequence[Segment] = ()
    native: Mapping[str, Any] = field(default_factory=dict)  # the model's own result, which ndjson passes on


def join(pieces: Iterable[Transcript]) -> Transcript:
    pieces = list(pieces)
    return Transcript(
        text="".join(piece.text for piece in pieces).strip(),
        language=next((piece.language for piece in pieces if piece.language), None),
        segments=[segment for piece in pieces for segment in piece.segments],
        native=_joined([piece.native for piece in pieces]),
    )


def _joined(results: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    """Of several results, only the lists and the counts of tokens can be put together."""
    if len(results) == 1:
        return results[0]
    joined: dict[str, Any] = {}
    for result in results:
        for name, value in result.items():
            if isinstance(value, list):
                joined.setdefault(name, []).extend(value)
            elif isinstance(value, int) and name.endswith("_tokens"):
                joined[name] = joined.get(name, 0) + value
    return joined


def timed(transcript: Transcript, seconds: float) -> Transcript:
    """With one segment for the whole recording, if the model gave no times."""
    if any(segment.end for segment in transcript.segments) or not transcript.text:
        return transcript
    return dataclasses.replace(transcript, segments=[Segment(0.0, seconds, transcript.text)])


def segments_json(transcript: Transcript) -> list[dict[str, Any]]:
    return [
        {**_SEGMENT_DEFAULTS, **segment.details, "id": index}
        | {"start": segment.start, "end": segment.end, "text": segment.text}
        | ({"words": segment.words} if segment.words else {})
        for index, segment in enumerate(transcript.segments)
    ]


def native_json(transcript: Transcript) -> dict[str, Any]:
    usual = {"text": transcript.text, "segments": segments_json(transcript), "language": transcript.language}
    return {**transcript.native, **usual}


def verbose_json(transcript: Transcript, ask: Ask, seconds: float) -> dict[str, Any]:
    words = [
        {"word": word["word"].strip(), "start": word["start"], "end": word["end"]}
        for segment in transcript.segments
        for word in segment.words
    ]
    return native_json(transcript) | {
        "task": "translate" if ask.translate else "transcribe",
        "language": transcript.language or ask.language or "unknown",
        "duration": seconds,
        **({"words": words} if ask.words else {}),
    }


def srt(transcript: Transcript) -> str:
    return "".join(f"{number}\n{cue}" for number, cue in enumerate(_cues(transcript, ",", {}), 1))


def vtt(transcript: Transcript) -> str:
    return "WEBVTT\n\n" + "".join(_cues(transcript, ".", str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})))


def _cues(transcript: Transcript, point: str, escapes: Mapping[int, str]) -> list[str]:
    # A blank line would end a cue early, so each text goes on one line.
    return [
        f"{_clock(segment.start, point)} --> {_clock(segment.end, point)}\n{text.translate(escapes)}\n\n"
        for segment in transcript.segments
        if (text := " ".join(segment.text.split()))
    ]


def _clock(seconds: float, point: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"
