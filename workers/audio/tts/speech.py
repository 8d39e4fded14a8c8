"""`/v1/audio/speech`. A model is never given the client's own audio file, but a copy that the worker decoded."""

import asyncio
import base64
import itertools
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Annotated, Literal

from aiohttp import web
from pydantic import Field, field_validator

from workers import media
from workers.audio import recordings
from workers.audio.forms import Count, Name, Text
from workers.audio.recordings import Recording
from workers.audio.tts import encoding
from workers.audio.tts.speaker import Script, Speaker
from workers.media.sound import Samples
from workers.runtime import payloads
from workers.runtime.errors import WorkerError
from workers.runtime.fields import FormFields, present
from workers.runtime.server import Answer, Streamed, WorkerRequest

# Models don't agree on what a token is, and some have none. `usage` counts characters in, and frames of audio out.
FRAMES_PER_SECOND = 50

# mlx_audio.server's fields, which go as they are to the models that take them.
_PASSED_ON = {"gender", "pitch", "lang_code", "ref_text", "streaming_interval", "max_tokens", "verbose"}
_PASSED_ON |= {"temperature", "top_p", "top_k", "repetition_penalty"}

MAX_REFERENCE_SECONDS = 600

# Saved voices, which a model reads itself. Any other file is audio.
_VOICE_SUFFIXES = (".safetensors", ".npz", ".json")
_AUDIO_SUFFIXES = (".wav", ".mp3", ".flac", ".ogg", ".m4a")


class SpeechFields(FormFields):
    input: Text = ""
    voice: Annotated[str, Field(max_length=4096)] | None = None
    response_format: Literal["mp3", "opus", "ogg", "webm", "aac", "flac", "wav", "pcm"] = "mp3"
    stream_format: Literal["audio", "sse"] = "audio"
    stream: bool = True
    speed: Annotated[float, Field(ge=0.25, le=4)] = 1.0
    instructions: Text | None = None
    instruct: Text | None = None
    ref_audio: str | None = None
    ref_text: Text | None = None
    gender: Name | None = None
    lang_code: Name | None = None
    pitch: Annotated[float, Field(ge=0, le=10)] | None = None
    temperature: Annotated[float, Field(ge=0, le=10)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, le=1_000_000)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0, le=100)] | None = None
    streaming_interval: Annotated[float, Field(ge=0.01, le=600)] | None = None
    max_tokens: Count | None = None
    verbose: bool | None = None

    @field_validator("voice", mode="before")
    @classmethod
    def _name_alone(cls, voice: object) -> object:
        """OpenAI's custom voices come as {"id": name}."""
        return voice.get("id", voice) if isinstance(voice, dict) else voice

    def script(self) -> Script:
        if not self.input.strip():
            raise WorkerError("`input` is missing or empty. Send the text to speak.", "missing_input")
        extras = present(instruct=self.instructions or self.instruct, **self.model_dump(include=_PASSED_ON))
        return Script(self.input, speed=self.speed, stream=self.stream or self.stream_format == "sse", extras=extras)


async def handle(speaker: Speaker, request: WorkerRequest) -> Answer:
    fields = SpeechFields.read(await request.json())
    script = replace(
        fields.script(),
        reference=await _reference(fields.ref_audio, speaker, request) if fields.ref_audio else None,
        voice=await _voice(fields.voice, speaker, request) if fields.voice else None,
    )
    speaker.check(script)
    speech, runner = _Speech(speaker, script, fields.response_format, request), speaker.runner
    if fields.stream_format == "sse":
        return Streamed(runner.tasks.spool(speech.events, request.rank, runner.scratch))
    content_type, filename = encoding.FORMATS[fields.response_format].content_type, f"speech.{fields.response_format}"
    if script.stream:
        return Streamed(runner.tasks.spool(speech.chunks, request.rank, runner.scratch), content_type, filename)
    file = await runner.tasks.call(lambda: speech.file(runner.scratch), request.rank)
    # aiohttp sends the file in parts, and closes it.
    headers = {"Content-Type": content_type, "Content-Disposition": f"attachment; filename={filename}"}
    return web.Response(body=file, headers=headers)


class _Speech:
    """One request's audio, in each of the forms that it can be sent in. Its methods run on the inference thread."""

    def __init__(self, speaker: Speaker, script: Script, format_name: str, request: WorkerRequest) -> None:
        self._speaker, self._request = speaker, request
        self._script = script
        self._format_name = format_name
        self._stretch = 1.0 if speaker.paces_itself else script.speed
        self._seconds = 0.0

    def chunks(self) -> Iterator[bytes]:
        return encoding.encode(*self._begin(), self._format_name, self._stretch)

    def events(self) -> Iterator[bytes]:
        for chunk in self.chunks():
            yield payloads.event({"type": "speech.audio.delta", "audio": base64.b64encode(chunk).decode()})
        characters, frames = len(self._script.text), round(self._seconds * FRAMES_PER_SECOND)
        usage = {"input_tokens": characters, "output_tokens": frames, "total_tokens": characters + frames}
        yield payloads.event({"type": "speech.audio.done", "usage": usage})

    def file(self, folder: Path) -> IO[bytes]:
        """On disk, since hours of speech would take more memory than the model does."""
        file = TemporaryFile(dir=folder)  # noqa: SIM115
        encoding.encode_file(*self._begin(), self._format_name, self._stretch, file)
        file.seek(0)
        return file

    def _begin(self) -> tuple[Iterator[Samples], int]:
        """The audio in pieces, and its rate, which only the first piece tells."""
        pieces = (piece for piece in self._speaker.speak(self._script) if piece[0].size)
        first = next(pieces, None)
        if first is None:
            raise WorkerError("The model made no audio from `input`. Send text that can be spoken.", "no_audio")
        return itertools.starmap(self._counted, itertools.chain([first], pieces)), first[1]

    def _counted(self, samples: Samples, rate: int) -> Samples:
        self._seconds += (seconds := len(samples) / rate / self._stretch)
        self._request.report_usage(audio_seconds=seconds)
        return samples


async def _reference(source: str, speaker: Speaker, request: WorkerRequest) -> Recording:
    runner = speaker.runner
    with await asyncio.to_thread(media.open_source, source, runner.spec) as file:
        target = runner.scratch_wav(request)
        return await recordings.decode(file, target, speaker.rate, MAX_REFERENCE_SECONDS, runner.host.progress)


async def _voice(asked: str, speaker: Speaker, request: WorkerRequest) -> str | None:
    """What to give the model as its `voice`. None leaves the choice to it."""
    names = speaker.blended(asked)
    return ",".join(filter(None, [await _one_voice(name, speaker, request) for name in names])) or None


async def _one_voice(name: str, speaker: Speaker, request: WorkerRequest) -> str | None:
    if name in speaker.voices or not _is_source(name):
        return speaker.own_voice(name)
    if name.endswith(_VOICE_SUFFIXES) and "://" not in name:
        target = media.local_file(name, speaker.runner.spec)
        # Models go by the name, which a file in the hub's cache loses once its link is followed.
        link = Path(request.cleanup.enter_context(media.scratch(speaker.runner.spec)), Path(name).name)
        link.symlink_to(target)
        return str(link)
    return str((await _reference(name, speaker, request)).path)


def _is_source(name: str) -> bool:
    """Whether a model might take a voice's name for a file or a URL. Some try any string as a path."""
    return (
        any(mark in name for mark in "/\\")
        or name.startswith(("~", "data:"))
        or name.lower().endswith(_VOICE_SUFFIXES + _AUDIO_SUFFIXES)
        or os.path.isfile(name)
    )
