"""The speech-to-text worker."""

from collections.abc import Iterator
from functools import partial

from aiohttp import web

from workers import payloads
from workers.audio import decoding, realtime, server, transcript, upstream, utterances, whisper
from workers.audio.fields import Fields, present
from workers.audio.inference import Inference
from workers.audio.recognizer import Recognizer
from workers.audio.sockets import Transcriber
from workers.audio.transcript import Ask, Transcript
from workers.audio.uploads import read_form
from workers.contract.protocol import LoadSpec
from workers.errors import ApiError
from workers.host import Host

MAX_AUDIO_SECONDS = 8 * 3600
FORMATS = ("json", "text", "srt", "vtt", "verbose_json", "ndjson")


def warm(architecture: str | None) -> Iterator[None]:
    yield from upstream.warm("stt", architecture)
    if architecture == "whisper":
        yield from upstream.import_each(whisper.IMPORTS)


def serve(spec: LoadSpec, host: Host) -> None:
    inference = Inference(host)
    whisper.overlap_loading(spec)
    model = upstream.load("stt", spec, lazy=True)
    recognizer = (whisper.Whisper if upstream.family(model) == "whisper" else Recognizer)(model, spec)
    max_seconds = upstream.max_audio_seconds(spec, MAX_AUDIO_SECONDS)
    transcriber = Transcriber(spec, inference, recognizer, max_seconds)
    routes = [
        web.post("/v1/audio/transcriptions", partial(_transcribe, transcriber, host, False)),
        web.post("/v1/audio/translations", partial(_transcribe, transcriber, host, True)),
        web.get("/v1/audio/transcriptions/realtime", partial(utterances.handle, transcriber)),
        web.get("/v1/realtime", partial(realtime.handle, transcriber)),
    ]
    server.run(routes, spec, host, inference)


async def _transcribe(
    transcriber: Transcriber, host: Host, translate: bool, request: web.Request
) -> web.StreamResponse:
    recognizer, inference = transcriber.recognizer, transcriber.inference
    folder = server.scratch_folder(transcriber.spec)
    with decoding.scratch_wav(folder) as path:
        async with read_form(request, folder) as (fields, upload):
            shape = fields.choice("response_format", FORMATS) or "json"
            ask = recognizer.check(_read_ask(fields, shape, translate))
            recording = await decoding.decode(upload, path, recognizer.rate, transcriber.max_seconds, host.progress)
        pieces = partial(recognizer.transcribe, recording, ask)
        if ask.stream and shape == "ndjson":
            return await server.stream_response(request, inference.stream(lambda: _lines(pieces())), server.NDJSON)
        if ask.stream:
            events = inference.stream(lambda: _events(pieces()))
            return await server.stream_response(request, events, server.EVENT_STREAM)
        whole = await inference.call(lambda: transcript.join(pieces()))
        return _respond(transcript.timed(whole, recording.seconds), shape, ask, recording.seconds)


def _read_ask(fields: Fields, shape: str, translate: bool) -> Ask:
    granularities = fields.texts("timestamp_granularities")
    if not set(granularities) <= {"word", "segment"}:
        raise ApiError("`timestamp_granularities` may hold only `word` and `segment`.")
    return Ask(
        language=fields.text("language", 100),
        prompt=fields.text("prompt"),
        temperature=fields.number("temperature", 0, 2),
        translate=translate,
        words="word" in granularities or bool(fields.flag("word_timestamps")),
        # Subtitles and verbose_json have no streamed form.
        stream=bool(fields.flag("stream")) and shape in ("json", "text", "ndjson"),
        extras=present(
            hotwords=fields.texts("keywords") or None,
            max_tokens=fields.integer("max_tokens", 1, 1_000_000),
            chunk_duration=fields.number("chunk_duration", 0.1, 3600),
            frame_threshold=fields.integer("frame_threshold", 0, 10_000),
            prefill_step_size=fields.integer("prefill_step_size", 1, 1_000_000),
            context=fields.text("context"),
            text=fields.text("text"),
            verbose=fields.flag("verbose") or None,
        ),
    )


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
            return web.Response(body=payloads.line(transcript.native_json(whole)), content_type=server.NDJSON)
        case _:
            return payloads.json_response({"text": whole.text})


def _events(pieces: Iterator[Transcript]) -> Iterator[bytes]:
    text = ""
    for piece in pieces:
        if delta := piece.text if text else piece.text.lstrip():
            text += delta
            yield payloads.event({"type": "transcript.text.delta", "delta": delta})
    yield payloads.event({"type": "transcript.text.done", "text": text})


def _lines(pieces: Iterator[Transcript]) -> Iterator[bytes]:
    text = ""
    for piece in pieces:
        text += piece.text
        times = {"start": piece.native.get("start_time"), "end": piece.native.get("end_time")}
        final = piece.native.get("is_final")
        yield payloads.line(
            {"text": piece.text, "accumulated": text, **times, "is_final": final, "language": piece.language}
        )
