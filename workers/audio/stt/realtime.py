"""`/v1/realtime`: the transcription sessions of OpenAI's Realtime API, with their settings and utterances."""

import uuid
from collections.abc import AsyncGenerator, Collection, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import Field, model_validator

from workers import media
from workers.audio import upstream
from workers.audio.forms import Name, Rate, Text
from workers.audio.stt import sockets
from workers.audio.stt.recognizer import LEAST_PIECE_SECONDS, Recognizer
from workers.audio.stt.sockets import (
    BYTES_PER_MS,
    ClientSocket,
    Microphone,
    PauseRules,
    SpeechStarted,
    SpeechStopped,
    SpokenAudio,
    UtteranceDetector,
)
from workers.audio.stt.transcript import Ask
from workers.media.sound import from_pcm
from workers.runtime.errors import WorkerError
from workers.runtime.fields import FormFields, present
from workers.runtime.server import WorkerRequest

# Clients written for OpenAI send these out of habit. They can't be meant as another model of this server's.
_OPENAI_MODELS = ("whisper-1", "gpt-")
# A live session queues only so much audio, so it is fed and drained in slices.
_SLICE_BYTES = 320 * BYTES_PER_MS
_TOKENS_PER_STEP = 16
MAX_UTTERANCE_SECONDS = 1800

_TRANSCRIPTION = "conversation.item.input_audio_transcription"


class _Clearable(FormFields):
    """In an update, null clears a setting, and only a field that is left out stays as it was."""

    @classmethod
    def is_absent(cls, value: object) -> bool:
        return False

    @model_validator(mode="before")
    @classmethod
    def _off_is_null(cls, value: object) -> object:
        """Clients also switch a setting off with `false` or an empty string."""
        if not isinstance(value, Mapping):
            return value
        return {name: None if item is False or item == "" else item for name, item in value.items()}


class _Hints(_Clearable):
    model: Text | None = None
    language: Name | None = None
    prompt: Text | None = None

    def applied_to(self, ask: Ask) -> Ask:
        return replace(ask, **self.model_dump(include={"language", "prompt"}, exclude_unset=True))


class SessionQuery(FormFields):
    transcription_delay_ms: Annotated[int, Field(ge=0, le=60_000)] | None = None


class _SpeechDetection(FormFields):
    type: Literal["server_vad"] | None = None
    threshold: Annotated[float, Field(ge=0, le=1)] | None = None
    prefix_padding_ms: Annotated[int, Field(ge=0, le=10_000)] | None = None
    silence_duration_ms: Annotated[int, Field(ge=0, le=30_000)] | None = None


class _SessionFormat(FormFields):
    type: Literal["audio/pcm"] | None = None
    rate: Rate | None = None


class _SessionInput(_Clearable):
    format: _SessionFormat | None = None
    transcription: _Hints | None = None
    turn_detection: _SpeechDetection | None = None


class _SessionAudio(FormFields):
    input: _SessionInput = Field(default_factory=_SessionInput)


class SessionFields(_Clearable):
    """OpenAI's present form, with settings under `audio.input`, and the flat form of its beta."""

    model: Text | None = None
    audio: _SessionAudio | None = None
    input_audio_format: Literal["pcm16"] | None = None
    input_audio_transcription: _Hints | None = None
    turn_detection: _SpeechDetection | None = None


@dataclass(frozen=True)
class SessionSettings:
    ask: Ask
    rate: int = 24_000
    rules: PauseRules | None = None  # None leaves it to the client to commit

    @classmethod
    def from_query(cls, query: Mapping[str, str]) -> "SessionSettings":
        ask = Ask(stream=True, extras=SessionQuery.read(query).model_dump(exclude_none=True))
        # OpenAI's transcription sessions begin with speech detection on, and its guide's clients never commit.
        rules = PauseRules() if query.get("intent") == "transcription" else None
        return cls(_Hints.read(query).applied_to(ask), rules=rules)

    def updated(self, session: SessionFields, own_names: Collection[str]) -> "SessionSettings":
        audio = (session.audio or _SessionAudio()).input
        hints = audio.transcription or session.input_audio_transcription or _Hints()
        for model in (session.model, hints.model):
            if model and not model.startswith(_OPENAI_MODELS) and model.lower() not in map(str.lower, own_names):
                message = f"A session keeps its model. To use {model[:200]!r}, connect again with it in `?model=`."
                raise WorkerError(message, "model_not_switchable")
        holder = audio if "turn_detection" in audio.model_fields_set else session
        return SessionSettings(
            ask=hints.applied_to(self.ask),
            rate=(audio.format or _SessionFormat()).rate or self.rate,
            rules=_rules(holder.turn_detection) if "turn_detection" in holder.model_fields_set else self.rules,
        )

    def to_json(self, model: str) -> dict[str, Any]:
        detection = self.rules and {
            "type": "server_vad",
            "threshold": self.rules.threshold,
            "prefix_padding_ms": self.rules.prefix_padding_ms,
            "silence_duration_ms": self.rules.silence_duration_ms,
        }
        audio = {
            "format": {"type": "audio/pcm", "rate": self.rate},
            "transcription": present(model=model, language=self.ask.language, prompt=self.ask.prompt),
            "turn_detection": detection,
        }
        return {"object": "realtime.session", "type": "transcription", "model": model, "audio": {"input": audio}}


def _rules(detection: _SpeechDetection | None) -> PauseRules | None:
    if detection is None or not detection.model_fields_set:
        return None
    return PauseRules(**detection.model_dump(exclude={"type"}, exclude_none=True))


class _Listener:
    """Transcribes one utterance at its end."""

    def __init__(self, recognizer: Recognizer, ask: Ask, rank: int) -> None:
        self._recognizer = recognizer
        self._ask = ask
        self._rank = rank
        self.audio = SpokenAudio(recognizer)

    async def hear(self, pcm: bytes, last: bool) -> AsyncGenerator[str, None]:
        """Take more of the utterance, and yield whatever text that settles."""
        self.audio.add(pcm)
        if last and self.audio.size_bytes:
            async with aclosing(self.audio.transcribe(self._ask, self._rank)) as pieces:
                async for piece in pieces:
                    yield piece.text


class _LiveListener(_Listener):
    """Transcribes it as it is spoken, for a model that can."""

    _session: Any = None

    def hear(self, pcm: bytes, last: bool) -> AsyncGenerator[str, None]:
        return self._recognizer.runner.tasks.stream(lambda: self._decode(pcm, last), self._rank)

    def _decode(self, pcm: bytes, last: bool) -> Iterator[str]:
        from mlx_audio.utils import resample_audio

        # A session sees a window of a few seconds, however long the utterance is.
        self._recognizer.runner.fit(self._recognizer.cost(self._ask), LEAST_PIECE_SECONDS, LEAST_PIECE_SECONDS)
        for offset in range(0, len(pcm), _SLICE_BYTES):
            # A session also ends by itself, when its budget of tokens runs out.
            if self._session is None or self._session.done:
                self._session = self._open()
            samples = from_pcm(pcm[offset : offset + _SLICE_BYTES])
            self._session.feed(resample_audio(samples, sockets.RATE, self._session.input_sample_rate))
            while not self._session.done and (deltas := self._session.step(max_decode_tokens=_TOKENS_PER_STEP)):
                yield from deltas
        if last and self._session is not None:
            self._session.close()
            while not self._session.done:
                yield from self._session.step(max_decode_tokens=_TOKENS_PER_STEP)

    def _open(self) -> Any:
        recognizer = self._recognizer
        create = recognizer.model.create_streaming_session
        arguments = {**recognizer.options, **present(language=self._ask.language), **self._ask.extras}
        try:
            return create(**upstream.accepted(create, arguments))
        except ValueError as error:
            raise WorkerError(f"The model refused the session's settings: {error}", "refused_by_model") from error


class _ClientEvent(FormFields):
    type: Name | None = None
    session: SessionFields = Field(default_factory=SessionFields)
    audio: str = ""


async def handle(recognizer: Recognizer, request: WorkerRequest) -> web.StreamResponse:
    settings = SessionSettings.from_query(dict(request.http.query))
    settings = replace(settings, ask=recognizer.check(settings.ask))
    async with sockets.accept(request) as socket:
        session = _RealtimeSession(recognizer, socket, request.model, settings)
        request.cleanup.callback(session.drop_utterance)
        await session.run(_greeting(request.http))
    return socket.response


def _greeting(http: web.BaseRequest) -> str:
    """The beta has another first event. A browser, which can't set a header, asks for it as a protocol."""
    said = http.headers.get("OpenAI-Beta", "") + http.headers.get("Sec-WebSocket-Protocol", "")
    is_beta = "realtime=v1" in said or "openai-beta.realtime-v1" in said
    return (
        "transcription_session.created"
        if is_beta and http.query.get("intent") == "transcription"
        else "session.created"
    )


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:20]}"


@dataclass
class _Utterance:
    item_id: str
    listener: _Listener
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
        self._microphone = Microphone(settings.rate, self._socket)
        self._detector = UtteranceDetector(settings.rules) if settings.rules else None
        self._utterance: _Utterance | None = None
        self._previous_item_id: str | None = None
        self._received_bytes = 0

    async def run(self, greeting: str) -> None:
        await self._describe(greeting)
        while True:
            message = await self._socket.receive(self._quiet_seconds())
            event: dict[str, Any] = {}
            try:
                if message is None:
                    await self._commit()
                else:
                    await self._act(_ClientEvent.read(event := await self._socket.parse(message)))
            except WorkerError as error:
                cause = event.get("event_id")
                await self._send("error", error={**error.body()["error"], "event_id": cause and str(cause)[:512]})

    def drop_utterance(self) -> None:
        if self._utterance:
            self._utterance.listener.audio.close()
        self._utterance = None

    def _quiet_seconds(self) -> float | None:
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
            self._microphone = Microphone(settings.rate, self._socket)
        if settings.rules != self._settings.rules:
            position_ms = self._received_bytes // BYTES_PER_MS
            self._detector = UtteranceDetector(settings.rules, position_ms) if settings.rules else None
        self._settings = settings

    async def _append(self, encoded: str) -> None:
        pcm = b"".join(self._microphone.convert(b"".join(media.from_base64(encoded, "`audio`"))))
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
            listen = _LiveListener if hasattr(self._recognizer.model, "create_streaming_session") else _Listener
            listener = listen(self._recognizer, self._settings.ask, self._socket.rank)
            self._utterance = _Utterance(_new_id("item"), listener)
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
        self.drop_utterance()
        if self._detector:
            self._detector.end_utterance()
        await self._socket.set_busy(False)

    async def _describe(self, kind: str) -> None:
        await self._send(kind, session={"id": self._id, **self._settings.to_json(self._name)})

    async def _send(self, kind: str, **fields: Any) -> None:
        await self._socket.send({"event_id": _new_id("event"), "type": kind, **fields})
