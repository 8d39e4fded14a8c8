"""The text-to-speech worker."""

import base64
import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from aiohttp import web

from workers import payloads
from workers.audio import decoding, encoding, phonemes, references, server, upstream
from workers.audio.decoding import Recording
from workers.audio.fields import Fields, present
from workers.audio.inference import Inference
from workers.audio.kokoro import Kokoro
from workers.audio.speaker import Script, Speaker
from workers.contract.protocol import LoadSpec
from workers.errors import ApiError
from workers.host import Host


def warm(architecture: str | None) -> Iterator[None]:
    yield from upstream.warm("tts", architecture)
    if architecture == "kokoro":
        yield from upstream.import_each(phonemes.imports())


def serve(spec: LoadSpec, host: Host) -> None:
    inference = Inference(host)
    model = upstream.load("tts", spec)
    speaker = (Kokoro if upstream.family(model) == "kokoro" else Speaker)(model, spec)
    server.run([web.post("/v1/audio/speech", _Speech(spec, inference, speaker).handle)], spec, host, inference)


@dataclass(frozen=True)
class _Speech:
    spec: LoadSpec
    inference: Inference
    speaker: Speaker

    async def handle(self, request: web.Request) -> web.StreamResponse:
        fields = Fields.from_json(await request.read())
        shape = fields.choice("response_format", encoding.FORMATS) or "mp3"
        as_events = fields.choice("stream_format", ("audio", "sse")) == "sse"
        script = _read_script(fields, as_events)
        with ExitStack() as files:
            location = fields.text("ref_audio", server.MAX_JSON_BYTES)
            reference = await self._fetch(location, files) if location else None
            script = replace(script, voice=await self._voice(fields, files), reference=reference)
            if as_events:
                events = self.inference.stream(lambda: _events(self._audio(script, shape)))
                return await server.stream_response(request, events, server.EVENT_STREAM)
            audio = self.inference.stream(lambda: self._audio(script, shape))
            return await server.stream_response(request, audio, encoding.FORMATS[shape].content_type, f"speech.{shape}")

    async def _voice(self, fields: Fields, files: ExitStack) -> str | None:
        # OpenAI's custom voices come as {"id": name}.
        voice = fields.nested("voice").text("id", 4096) if isinstance(fields.get("voice"), dict) else None
        voice = voice or fields.text("voice", 4096)
        if voice is None:
            return None
        # Kokoro blends a list of voices, and any of them may be a file.
        names = [name.strip() for name in voice.split(",")] if isinstance(self.speaker, Kokoro) else [voice]
        return ",".join(filter(None, [await self._one_voice(name, files) for name in names])) or None

    async def _one_voice(self, name: str, files: ExitStack) -> str | None:
        if name in self.speaker.voices or not references.is_location(name):
            return self.speaker.own_voice(name)
        if name.endswith(references.VOICE_SUFFIXES) and "://" not in name:
            # Models go by the name, which a file in the hub's cache loses once its link is followed.
            target = references.local_file(name, self.spec)
            link = Path(files.enter_context(TemporaryDirectory(dir=server.scratch_folder(self.spec)))) / Path(name).name
            link.symlink_to(target)
            return str(link)
        return str((await self._fetch(name, files)).path)

    async def _fetch(self, location: str, files: ExitStack) -> Recording:
        target = files.enter_context(decoding.scratch_wav(server.scratch_folder(self.spec)))
        return await references.fetch_audio(location, target, self.speaker.rate, self.spec)

    def _audio(self, script: Script, shape: str) -> Iterator[bytes]:
        pieces = (piece for piece in self.speaker.speak(script) if piece[0].size)
        first = next(pieces, None)
        if first is None:
            raise ApiError("The model made no audio from `input`. Send text that can be spoken.", "no_audio")
        samples = (samples for samples, _ in itertools.chain([first], pieces))
        speed = 1.0 if self.speaker.paces_itself else script.speed
        return encoding.encode(samples, first[1], shape, speed, whole=not script.stream)


def _read_script(fields: Fields, as_events: bool) -> Script:
    text = fields.text("input")
    if text is None or not text.strip():
        raise ApiError("`input` is missing or empty. Send the text to speak.", "missing_input")
    return Script(
        text=text,
        speed=fields.number("speed", 0.25, 4) or 1.0,
        stream=fields.flag("stream") is not False or as_events,
        extras=present(
            instruct=fields.text("instructions") or fields.text("instruct"),
            gender=fields.text("gender", 100),
            pitch=fields.number("pitch", 0, 10),
            lang_code=fields.text("lang_code", 100),
            ref_text=fields.text("ref_text"),
            temperature=fields.number("temperature", 0, 10),
            top_p=fields.number("top_p", 0, 1),
            top_k=fields.integer("top_k", -1, 1_000_000),
            repetition_penalty=fields.number("repetition_penalty", 0, 100),
            streaming_interval=fields.number("streaming_interval", 0.01, 600),
            max_tokens=fields.integer("max_tokens", 1, 1_000_000),
            verbose=fields.flag("verbose"),
        ),
    )


def _events(chunks: Iterator[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        yield payloads.event({"type": "speech.audio.delta", "audio": base64.b64encode(chunk).decode()})
    yield payloads.event({"type": "speech.audio.done"})
