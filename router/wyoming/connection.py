"""One client: its events are read while the steps that earlier ones called for are carried out."""

import asyncio
import contextlib
import logging
from typing import Any

from wyoming.asr import Transcript
from wyoming.audio import AudioStop
from wyoming.error import Error
from wyoming.event import Event, async_write_event
from wyoming.tts import SynthesizeStopped

from router.dialects.wyoming import session
from router.dialects.wyoming.audio import SILENCE_FORMAT, Format
from router.dialects.wyoming.framing import LONGEST_HEADER_BYTES, BadEvent, read_header
from router.errors import ApiError
from router.wyoming.speech import Speech

log = logging.getLogger(__name__)

SILENCE_SECONDS = 120.0  # long enough for a language model to call a tool in the middle of its text
FAREWELL_SECONDS = 1.0
MOST_STEPS_WAITING = 256


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, speech: Speech) -> None:
        self._reader, self._writer, self._speech = reader, writer, speech
        self._steps: asyncio.Queue[session.Step] = asyncio.Queue(MOST_STEPS_WAITING)
        self._format: Format | None = None  # of the speech that is being sent
        self._silence: asyncio.Timeout | None = None
        self._ended: asyncio.Future[Error] = asyncio.get_running_loop().create_future()

    def end(self, text: str, code: str) -> None:
        if not self._ended.done():
            self._ended.set_result(Error(text.encode(errors="replace").decode(), code))

    async def serve(self) -> None:
        tasks = [] if self._ended.done() else [asyncio.create_task(work()) for work in (self._read, self._work)]
        endings: list[asyncio.Future[Any]] = [*tasks, self._ended]
        try:
            done, _ = await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            for finished in done:
                self._explain(finished.exception())
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self._speech.finish()
            await self._close()

    def _explain(self, error: BaseException | None) -> None:
        if isinstance(error, BadEvent):
            self.end(f"{error} (request {self._speech.record_refusal(400, 'bad_event')})", "bad_event")
        elif isinstance(error, ApiError):
            request_id = error.request_id or self._speech.record_refusal(error.status, error.code)
            self.end(f"{error.message} (request {request_id})", error.code)
        elif isinstance(error, TimeoutError):
            self.end(f"Nothing was sent or read for {SILENCE_SECONDS:g} s.", "timeout")
        elif error and not isinstance(error, OSError | EOFError):  # those mean that the client has left
            log.error("a Wyoming connection failed", exc_info=error)
            self.end("The router failed on this request. Its log has the cause.", "internal_error")

    async def _close(self) -> None:
        with contextlib.suppress(OSError):
            async with asyncio.timeout(FAREWELL_SECONDS):
                if self._ended.done():
                    await self._send(self._ended.result().event())
                    self._writer.write_eof()
                    # Closing with unread data would reset the connection, and the client might lose the error.
                    while await self._reader.read(2**16):
                        pass
        self._writer.transport.abort()

    async def _read(self) -> None:
        events, is_hearing = session.Session(), False
        while True:
            event = await self._next_event()  # also while an utterance is being heard, to notice if the client leaves
            if is_hearing:
                await self._steps.join()  # no further audio is taken in meanwhile, so one utterance is held at most
            steps = events.receive(event)
            for step in steps:
                await self._steps.put(step)
            is_hearing = any(isinstance(step, session.Hear) for step in steps)
            await asyncio.sleep(0)  # a flood of small events must not hold up the router's streams

    async def _next_event(self) -> Event:
        try:
            header = read_header(await self._reader.readuntil(b"\n"))
        except asyncio.LimitOverrunError as error:
            raise BadEvent(f"An event's header may be {LONGEST_HEADER_BYTES:,} bytes at most.") from error
        event = header.event(await self._reader.readexactly(header.data_bytes + header.payload_bytes))
        if self._silence and not self._silence.expired():
            self._silence.reschedule(asyncio.get_running_loop().time() + SILENCE_SECONDS)
        return event

    async def _work(self) -> None:
        while True:
            # The clock runs only between steps: a client that waits for an answer isn't silent.
            async with asyncio.timeout(SILENCE_SECONDS) as self._silence:
                try:
                    step = await self._steps.get()
                finally:
                    self._silence = None
            await self._carry_out(step)
            self._steps.task_done()

    async def _carry_out(self, step: session.Step) -> None:
        match step:
            case session.TellModels():
                await self._send((await self._speech.info()).event())
            case session.Prepare(kind):
                await self._speech.prepare(kind)
            case session.Hear(wav, language):
                text = await self._speech.hear(wav, language) if wav else ""
                self._speech.finish()
                await self._send(Transcript(text, language=language).event())
            case session.Speak(text, voice):
                await self._play(*await self._speech.speak(text, voice))
            case session.EndSpeech(streamed):
                self._speech.finish()
                await self._play(self._format or SILENCE_FORMAT, b"")
                self._format = None
                await self._send(AudioStop().event(), *([SynthesizeStopped().event()] if streamed else []))
            case Event():
                await self._send(step)

    async def _play(self, form: Format, samples: bytes) -> None:
        if self._format is None:
            self._format = form
            await self._send(form.start())
        if form != self._format:
            raise ApiError(502, "worker_failed", "The model's sample rate changed from one sentence to the next.")
        await self._send(*form.chunks(samples))

    async def _send(self, *events: Event) -> None:
        for event in events:
            if self._writer.is_closing():
                raise ConnectionResetError
            async with asyncio.timeout(SILENCE_SECONDS):
                await async_write_event(event, self._writer)
