"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Annotated, Literal

from aiohttp import web
from pydantic import Field

from workers.audio.forms import Count, Name, Text
from workers.audio.stt import transcript
from workers.audio.stt.recognizer import Recognizer
from workers.audio.stt.transcript import Ask, Transcript
from workers.runtime import payloads
from workers.runtime.fields import FormFields, present
from workers.runtime.server import NDJSON, Answer, Streamed, WorkerRequest

# mlx_audio.server's fields, which go as they are to the models that take them.
_PASSED_ON = {"max_tokens", "chunk_duration", "frame_threshold", "prefill_step_size", "context", "text"}


class TranscriptionFields(FormFields):
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json", "ndjson"] = "json"
    stream: bool = False
    language: Name | None = None
    prompt: Text | None = None
    keywords: list[Text] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    timestamp_granularities: tuple[Literal["word", "segment"], ...] = ()
    word_timestamps: bool = False
    max_tokens: Count | None = None
    chunk_duration: Annotated[float, Field(ge=0.1, le=3600)] | None = None
    frame_threshold: Annotated[int, Field(ge=0, le=10_000)] | None = None
    prefill_step_size: Count | None = None
    context: Text | None = None
    text: Text | None = None
    verbose: bool = False

    def ask(self, translate: bool) -> Ask:
        return Ask(
            language=self.language,
            prompt=self.prompt,
            temperature=self.temperature,
            translate=translate,
            words="word" in self.timestamp_granularities or self.word_timestamps,
            # Subtitles and verbose_json have no streamed form.
            stream=self.stream and self.response_format in ("json", "text", "ndjson"),
            extras=present(
                hotwords=self.keywords or None, verbose=self.verbose or None, **self.model_dump(include=_PASSED_ON)
            ),
        )


async def handle(recognizer: Recognizer, translate: bool, request: WorkerRequest) -> Answer:
    runner = recognizer.runner
    fields, recording = await runner.read_upload(request, TranscriptionFields, recognizer.rate, recognizer.max_seconds)
    ask = recognizer.check(fields.ask(translate))
    pieces = partial(recognizer.transcribe, recording, ask)
    if ask.stream and fields.response_format == "ndjson":
        return Streamed(_lines(runner.tasks.stream(pieces, request.rank)), NDJSON)
    if ask.stream:
        return Streamed(_events(runner.tasks.stream(pieces, request.rank)))
    whole = await runner.tasks.call(lambda: transcript.join(pieces()), request.rank)
    return _respond(transcript.timed(whole, recording.seconds), fields.response_format, ask, recording.seconds)


def _respond(whole: Transcript, shape: str, ask: Ask, seconds: float) -> web.Response:
    match shape:
        case "text":
            return web.Response(text=whole.text)
        case "srt":
            return web.Response(text=transcript.srt(whole))
        case "vtt":
            return web.Response(text=transcript.vtt(whole), content_type="text/vtt")
        case "verbose_json":
            return payloads.json_response(transcript.verbose_json(whole, ask, seconds))
        case "ndjson":
            return web.Response(body=payloads.line(transcript.native_json(whole)), content_type=NDJSON)
        case _:
            return payloads.json_response({"text": whole.text})


async def _events(pieces: AsyncGenerator[Transcript, None]) -> AsyncGenerator[bytes, None]:
    text = ""
    async with aclosing(pieces):
        async for piece in pieces:
            if delta := piece.text if text else piece.text.lstrip():
                text += delta
                yield payloads.event({"type": "transcript.text.delta", "delta": delta})
    yield payloads.event({"type": "transcript.text.done", "text": text})


async def _lines(pieces: AsyncGenerator[Transcript, None]) -> AsyncGenerator[bytes, None]:
    """Each line repeats all the text before it, so it is made only when the client is ready for it."""
    text = ""
    async with aclosing(pieces):
        async for piece in pieces:
            text += piece.text
            times = {"start": piece.native.get("start_time"), "end": piece.native.get("end_time")}
            final = piece.native.get("is_final")
            yield payloads.line(
                {"text": piece.text, "accumulated": text, **times, "is_final": final, "language": piece.language}
            )
