"""`/v1/realtime`: the transcription sessions of OpenAI's Realtime API."""

import uuid
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from aiohttp import web
from pydantic import Field

from workers import media
from workers.audio.fields import Name
from workers.audio.stt import sockets
from workers.audio.stt.listeners import Listener, listener
from workers.audio.stt.realtime_settings import SessionFields, SessionSettings
from workers.audio.stt.recognizer import Recognizer
from workers.audio.stt.sockets import ClientSocket
from workers.audio.stt.utterances import BYTES_PER_MS, Microphone, SpeechStarted, SpeechStopped, UtteranceDetector
from workers.runtime.errors import WorkerError
from workers.runtime.fields import FormFields
from workers.runtime.payloads import parse_object
from workers.runtime.server import WorkerRequest

# Uncommitted audio is held in memory.
MAX_UTTERANCE_SECONDS = 1800

_TRANSCRIPTION = "conversation.item.input_audio_transcription"


class _ClientEvent(FormFields):
    type: Name | None = None
    session: SessionFields = Field(default_factory=SessionFields)
    audio: str = ""


async def handle(recognizer: Recognizer, request: WorkerRequest) -> web.StreamResponse:
    settings = SessionSettings.from_query(dict(request.http.query))
    settings = replace(settings, ask=recognizer.check(settings.ask))
    async with sockets.accept(request) as socket:
        await _RealtimeSession(recognizer, socket, request.model, settings).run()
    return socket.response


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:20]}"


@dataclass
class _Utterance:
    item_id: str
    listener: Listener
    text: str = ""
    heard_bytes: int = 0
    failure: WorkerError | None = None


class _RealtimeSession:
    def __init__(self, recognizer: Recognizer, socket: ClientSocket, name: str, settings: SessionSettings) -> None:
        self._recognizer = recognizer
        self._socket = socket
        self._name = name
        self._settings = settings
        self._id = _new_id("sess")
        self._microphone = Microphone(settings.rate)
        self._detector: UtteranceDetector | None = None
        self._utterance: _Utterance | None = None
        self._previous_item_id: str | None = None
        self._received_bytes = 0

    async def run(self) -> None:
        await self._describe("session.created")
        while True:
            message = await self._socket.receive(self._patience_seconds())
            event: dict[str, Any] = {}
            try:
                if message is None:
                    await self._commit()
                else:
                    await self._act(_ClientEvent.read(event := parse_object(message)))
            except WorkerError as error:
                cause = event.get("event_id")
                await self._send("error", error={**error.body()["error"], "event_id": cause and str(cause)[:512]})

    def _patience_seconds(self) -> float | None:
        if self._detector is None or self._utterance is None:
            return None
        return sockets.QUIET_CLIENT_SECONDS + self._detector.rules.silence_duration_ms / 1000

    async def _act(self, event: _ClientEvent) -> None:
        match kind := event.type:
            case "session.update" | "transcription_session.update":
                self._update(event.session)
                await self._describe(f"{kind}d")
            case "input_audio_buffer.append":
                await self._append(event.audio)
            case "input_audio_buffer.commit":
                await self._commit()
            case "input_audio_buffer.clear":
                await self._send("input_audio_buffer.cleared")
                await self._end_utterance()
            case _:
                message = f"This server only transcribes, and has no {kind!r} event. Send input_audio_buffer events."
                raise WorkerError(message, "unknown_event")

    def _update(self, session: SessionFields) -> None:
        spec = self._recognizer.runner.spec
        settings = self._settings.updated(session, [self._name, spec.name, spec.repo_id or spec.path])
        settings = replace(settings, ask=self._recognizer.check(settings.ask))
        if settings.rate != self._settings.rate:
            self._microphone = Microphone(settings.rate)
        if settings.rules != self._settings.rules:
            position_ms = self._received_bytes // BYTES_PER_MS
            self._detector = UtteranceDetector(settings.rules, position_ms) if settings.rules else None
        self._settings = settings

    async def _append(self, encoded: str) -> None:
        pcm = self._microphone.convert(media.from_base64(encoded, "`audio`"))
        self._received_bytes += len(pcm)
        speech = bytearray()
        for item in self._detector.push(pcm) if self._detector else [pcm]:
            if isinstance(item, SpeechStarted):
                utterance = await self._open_utterance()
                await self._send(
                    "input_audio_buffer.speech_started", audio_start_ms=item.at_ms, item_id=utterance.item_id
                )
            elif isinstance(item, SpeechStopped):
                await self._commit(bytes(speech))
                speech.clear()
            else:
                speech += item
        if speech:
            utterance = await self._open_utterance()
            max_seconds = min(MAX_UTTERANCE_SECONDS, self._recognizer.max_seconds)
            if utterance.heard_bytes + len(speech) > max_seconds * 1000 * BYTES_PER_MS:
                message = (
                    f"An utterance may hold {max_seconds:g} seconds of audio. Commit it or clear it, then send more."
                )
                raise WorkerError(message, "audio_too_long")
            await self._hear(utterance, bytes(speech), last=False)

    async def _open_utterance(self) -> _Utterance:
        if self._utterance is None:
            await self._socket.set_busy(True)
            self._utterance = _Utterance(
                _new_id("item"), listener(self._recognizer, self._settings.ask, self._socket.rank)
            )
            # Announced now, not at the commit, because a live model's deltas refer to it before then.
            item = {"id": self._utterance.item_id, "object": "realtime.item", "type": "message", "role": "user"}
            item_with_content = {**item, "content": [{"type": "input_audio"}]}
            await self._send("conversation.item.added", item=item_with_content, previous_item_id=self._previous_item_id)
        return self._utterance

    async def _hear(self, utterance: _Utterance, pcm: bytes, last: bool) -> None:
        utterance.heard_bytes += len(pcm)
        if utterance.failure:
            return
        place = {"item_id": utterance.item_id, "content_index": 0}
        try:
            async with aclosing(utterance.listener.hear(pcm, last)) as texts:
                async for text in texts:
                    if delta := text if utterance.text else text.lstrip():
                        utterance.text += delta
                        await self._send(f"{_TRANSCRIPTION}.delta", **place, delta=delta)
        except WorkerError as error:
            utterance.failure = error
            await self._send(f"{_TRANSCRIPTION}.failed", **place, **error.body())
            await self._socket.set_busy(False)  # the rest of it is dropped, so it must not hold up another model
        if last and not utterance.failure:
            usage = {"type": "duration", "seconds": utterance.heard_bytes / BYTES_PER_MS / 1000}
            await self._send(f"{_TRANSCRIPTION}.completed", **place, transcript=utterance.text, usage=usage)

    async def _commit(self, pcm: bytes = b"") -> None:
        if self._detector and self._utterance:
            end_ms = self._detector.position_ms
            await self._send("input_audio_buffer.speech_stopped", audio_end_ms=end_ms, item_id=self._utterance.item_id)
        utterance = await self._open_utterance()
        await self._send(
            "input_audio_buffer.committed", item_id=utterance.item_id, previous_item_id=self._previous_item_id
        )
        self._previous_item_id = utterance.item_id
        await self._hear(utterance, pcm, last=True)
        await self._end_utterance()

    async def _end_utterance(self) -> None:
        self._utterance = None
        if self._detector:
            self._detector.end_utterance()
        await self._socket.set_busy(False)

    async def _describe(self, kind: str) -> None:
        await self._send(kind, session={"id": self._id, **self._settings.to_json(self._name)})

    async def _send(self, kind: str, **fields: Any) -> None:
        await self._socket.send({"event_id": _new_id("event"), "type": kind, **fields})
