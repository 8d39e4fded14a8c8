"""Transcribing one turn of a realtime session: as it is spoken if the model can, and otherwise at its end."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

from workers.audio import turns, upstream
from workers.audio.decoding import from_pcm
from workers.audio.fields import present
from workers.audio.sockets import Transcriber
from workers.audio.transcript import Ask
from workers.errors import ApiError

# A live session queues only so much audio, so it is fed and drained in slices.
_SLICE_BYTES = 320 * turns.BYTES_PER_MS
_TOKENS_PER_STEP = 16


def listener(transcriber: Transcriber, ask: Ask) -> "Listener":
    live = hasattr(transcriber.recognizer.model, "create_streaming_session")
    return (LiveListener if live else Listener)(transcriber, ask)


class Listener:
    def __init__(self, transcriber: Transcriber, ask: Ask) -> None:
        self._transcriber = transcriber
        self._ask = ask
        self._audio = bytearray()

    async def hear(self, pcm: bytes, last: bool) -> AsyncGenerator[str, None]:
        """Take more of the turn, and yield whatever text that settles."""
        self._audio += pcm
        if last and self._audio:
            async with aclosing(self._transcriber.transcribe(bytes(self._audio), self._ask)) as pieces:
                async for piece in pieces:
                    yield piece.text


class LiveListener(Listener):
    _session: Any = None

    def hear(self, pcm: bytes, last: bool) -> AsyncGenerator[str, None]:
        return self._transcriber.inference.stream(lambda: self._decode(pcm, last))

    def _decode(self, pcm: bytes, last: bool) -> Iterator[str]:
        from mlx_audio.utils import resample_audio

        for offset in range(0, len(pcm), _SLICE_BYTES):
            # A session also ends by itself, when its budget of tokens runs out.
            if self._session is None or self._session.done:
                self._session = self._open()
            samples = from_pcm(pcm[offset : offset + _SLICE_BYTES])
            self._session.feed(resample_audio(samples, turns.RATE, self._session.input_sample_rate))
            while not self._session.done and (deltas := self._session.step(max_decode_tokens=_TOKENS_PER_STEP)):
                yield from deltas
        if last and self._session is not None:
            self._session.close()
            while not self._session.done:
                yield from self._session.step(max_decode_tokens=_TOKENS_PER_STEP)

    def _open(self) -> Any:
        recognizer = self._transcriber.recognizer
        create = recognizer.model.create_streaming_session
        arguments = {**recognizer.options, **present(language=self._ask.language), **self._ask.extras}
        try:
            return create(**upstream.accepted(create, arguments))
        except ValueError as error:
            raise ApiError(f"The model refused the session's settings: {error}", "refused_by_model") from error
