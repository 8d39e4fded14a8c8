"""Transcribing one utterance of a realtime session: as it is spoken if the model can, and otherwise at its end."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

from workers.audio import upstream
from workers.audio.stt import sockets, utterances
from workers.audio.stt.recognizer import LEAST_PIECE_SECONDS, Recognizer
from workers.audio.stt.transcript import Ask
from workers.runtime.errors import WorkerError
from workers.runtime.fields import present
from workers.sound import from_pcm

# A live session queues only so much audio, so it is fed and drained in slices.
_SLICE_BYTES = 320 * utterances.BYTES_PER_MS
_TOKENS_PER_STEP = 16


def listener(recognizer: Recognizer, ask: Ask, rank: int) -> "Listener":
    live = hasattr(recognizer.model, "create_streaming_session")
    return (LiveListener if live else Listener)(recognizer, ask, rank)


class Listener:
    def __init__(self, recognizer: Recognizer, ask: Ask, rank: int) -> None:
        self._recognizer = recognizer
        self._ask = ask
        self._rank = rank
        self._audio = bytearray()

    async def hear(self, pcm: bytes, last: bool) -> AsyncGenerator[str, None]:
        """Take more of the utterance, and yield whatever text that settles."""
        self._audio += pcm
        if last and self._audio:
            pieces = sockets.transcribe(self._recognizer, bytes(self._audio), self._ask, self._rank)
            async with aclosing(pieces):
                async for piece in pieces:
                    yield piece.text


class LiveListener(Listener):
    _session: Any = None

    def hear(self, pcm: bytes, last: bool) -> AsyncGenerator[str, None]:
        return self._recognizer.runner.inference.stream(lambda: self._decode(pcm, last), self._rank)

    def _decode(self, pcm: bytes, last: bool) -> Iterator[str]:
        from mlx_audio.utils import resample_audio

        # A session sees a window of a few seconds, however long the utterance is.
        self._recognizer.runner.room.fit(self._recognizer.cost(self._ask), LEAST_PIECE_SECONDS, LEAST_PIECE_SECONDS)
        for offset in range(0, len(pcm), _SLICE_BYTES):
            # A session also ends by itself, when its budget of tokens runs out.
            if self._session is None or self._session.done:
                self._session = self._open()
            samples = from_pcm(pcm[offset : offset + _SLICE_BYTES])
            self._session.feed(resample_audio(samples, utterances.RATE, self._session.input_sample_rate))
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
