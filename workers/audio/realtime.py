"""`/v1/realtime`: the transcription sessions of OpenAI's Realtime API."""

import base64
import uuid
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

from aiohttp import web

from workers.audio import sockets
from workers.audio.fields import Fields
from workers.audio.listeners import Listener, listener
from workers.audio.realtime_settings import Settings
from workers.audio.sockets import Socket, Transcriber
from workers.audio.turns import BYTES_PER_MS, Microphone, Started, Stopped, TurnDetector
from workers.contract.protocol import MODEL_HEADER
from workers.errors import ApiError

# Uncommitted audio is held in memory.
MAX_TURN_SECONDS = 1800

_TRANSCRIPTION = "conversation.item.input_audio_transcription"


async def handle(transcriber: Transcriber, request: web.Request) -> web.StreamResponse:
    name = unquote(request.headers.get(MODEL_HEADER, "")) or transcriber.spec.name
    settings = Settings.from_query(Fields(request.query))
    settings = replace(settings, ask=transcriber.recognizer.check(settings.ask))
    async with sockets.accept(request) as socket:
        await _Session(transcriber, socket, name, settings).run()
    return socket.response


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:20]}"


@dataclass
class _Turn:
    item_id: str
    listener: Listener
    text: str = ""
    heard_bytes: int = 0
    failure: ApiError | None = None


class _Session:
    def __init__(self, transcriber: Transcriber, socket: Socket, name: str, settings: Settings) -> None:
        self._transcriber = transcriber
        self._socket = socket
        self._name = name
        self._settings = settings
        self._id = _new_id("sess")
        self._microphone = Microphone(settings.rate)
        self._detector: TurnDetector | None = None
        self._turn: _Turn | None = None
        self._previous_item_id: str | None = None
        self._received_bytes = 0

    async def run(self) -> None:
        await self._describe("session.created")
        while True:
            message = await self._socket.receive(self._patience_seconds())
            event = Fields({})
            try:
                if message is None:
                    await self._commit()
                else:
                    await self._act(event := Fields.from_json(message))
            except ApiError as error:
                cause = event.get("event_id")
                await self._send("error", error={**error.body()["error"], "event_id": cause and str(cause)[:512]})

    def _patience_seconds(self) -> float | None:
        if self._detector is None or self._turn is None:
            return None
        return sockets.QUIET_CLIENT_SECONDS + self._detector.rules.silence_duration_ms / 1000

    async def _act(self, event: Fields) -> None:
        match kind := event.text("type", 200):
            case "session.update" | "transcription_session.update":
                self._update(event.nested("session"))
                await self._describe(f"{kind}d")
            case "input_audio_buffer.append":
                await self._append(event.text("audio", sockets.MAX_MESSAGE_BYTES) or "")
            case "input_audio_buffer.commit":
                await self._commit()
            case "input_audio_buffer.clear":
                await self._send("input_audio_buffer.cleared")
                await self._end_turn()
            case _:
                message = f"This server only transcribes, and has no {kind!r} event. Send input_audio_buffer events."
                raise ApiError(message, "unknown_event")

    def _update(self, session: Fields) -> None:
        spec = self._transcriber.spec
        settings = self._settings.updated(session, [self._name, spec.name, spec.repo_id or spec.path])
        settings = replace(settings, ask=self._transcriber.recognizer.check(settings.ask))
        if settings.rate != self._settings.rate:
            self._microphone = Microphone(settings.rate)
        if settings.rules != self._settings.rules:
            position_ms = self._received_bytes // BYTES_PER_MS
            self._detector = TurnDetector(settings.rules, position_ms) if settings.rules else None
        self._settings = settings

    async def _append(self, encoded: str) -> None:
        try:
            pcm = self._microphone.convert(base64.b64decode(encoded, validate=True))
        except ValueError:
            raise ApiError("`audio` must be 16-bit mono PCM in base64.") from None
        self._received_bytes += len(pcm)
        speech = bytearray()
        for item in self._detector.push(pcm) if self._detector else [pcm]:
            if isinstance(item, Started):
                turn = await self._open_turn()
                await self._send("input_audio_buffer.speech_started", audio_start_ms=item.at_ms, item_id=turn.item_id)
            elif isinstance(item, Stopped):
                await self._commit(bytes(speech))
                speech.clear()
            else:
                speech += item
        if speech:
            turn = await self._open_turn()
            max_seconds = min(MAX_TURN_SECONDS, self._transcriber.max_seconds)
            if turn.heard_bytes + len(speech) > max_seconds * 1000 * BYTES_PER_MS:
                message = f"A turn may hold {max_seconds:g} seconds of audio. Commit it or clear it, then send more."
                raise ApiError(message, "audio_too_long")
            await self._hear(turn, bytes(speech), last=False)

    async def _open_turn(self) -> _Turn:
        if self._turn is None:
            await self._socket.set_busy(True)
            self._turn = _Turn(_new_id("item"), listener(self._transcriber, self._settings.ask))
            # Announced now, not at the commit, because a live model's deltas refer to it before then.
            item = {"id": self._turn.item_id, "object": "realtime.item", "type": "message", "role": "user"}
            item_with_content = {**item, "content": [{"type": "input_audio"}]}
            await self._send("conversation.item.added", item=item_with_content, previous_item_id=self._previous_item_id)
        return self._turn

    async def _hear(self, turn: _Turn, pcm: bytes, last: bool) -> None:
        turn.heard_bytes += len(pcm)
        if turn.failure:
            return
        place = {"item_id": turn.item_id, "content_index": 0}
        try:
            async with aclosing(turn.listener.hear(pcm, last)) as texts:
                async for text in texts:
                    if delta := text if turn.text else text.lstrip():
                        turn.text += delta
                        await self._send(f"{_TRANSCRIPTION}.delta", **place, delta=delta)
        except ApiError as error:
            turn.failure = error
            await self._send(f"{_TRANSCRIPTION}.failed", **place, **error.body())
        if last and not turn.failure:
            usage = {"type": "duration", "seconds": turn.heard_bytes / BYTES_PER_MS / 1000}
            await self._send(f"{_TRANSCRIPTION}.completed", **place, transcript=turn.text, usage=usage)

    async def _commit(self, pcm: bytes = b"") -> None:
        if self._detector and self._turn:
            end_ms = self._detector.position_ms
            await self._send("input_audio_buffer.speech_stopped", audio_end_ms=end_ms, item_id=self._turn.item_id)
        turn = await self._open_turn()
        await self._send("input_audio_buffer.committed", item_id=turn.item_id, previous_item_id=self._previous_item_id)
        self._previous_item_id = turn.item_id
        await self._hear(turn, pcm, last=True)
        await self._end_turn()

    async def _end_turn(self) -> None:
        self._turn = None
        if self._detector:
            self._detector.end_turn()
        await self._socket.set_busy(False)

    async def _describe(self, kind: str) -> None:
        await self._send(kind, session={"id": self._id, **self._settings.to_json(self._name)})

    async def _send(self, kind: str, **fields: Any) -> None:
        await self._socket.send({"event_id": _new_id("event"), "type": kind, **fields})
