"""Asking a model with a translated request, and giving the client the answer in its own dialect."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from aiohttp import web

from router.api import guards
from router.api.calls import ask
from router.api.service import Service
from router.calls.body import Body
from router.calls.call import Call
from router.calls.exchange import Answer
from router.dialects.chat_stream import ChatReader, Piece, worker_error
from router.dialects.documents import Json, dump
from router.dialects.writer import Stamp, Writer
from router.errors import ApiError

# Claude Code and Codex give up on a stream after 300 s without an event.
SILENCE_SECONDS = 60.0
LARGEST_ERROR_BYTES = 2**20


def json_response(document: Json, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=dump(document), content_type="application/json", headers=headers)


def speaks(call: Call, api: str) -> bool:
    """Whether the model's own server takes this dialect, so that the request can pass as bytes."""
    return not call.target.model.builtin and api in call.target.model.entry.apis


async def raise_refusal(answer: Answer) -> None:
    if answer.status != 200:
        error = worker_error(answer.status, await read_small(answer))
        retry_after = answer.headers.get("Retry-After", "")
        error.retry_after_seconds = int(retry_after[:9]) if retry_after.isdecimal() else None
        raise error


async def read_small(answer: Answer) -> bytes:
    data = b""
    async for piece in answer:
        if len(data := data + piece) > LARGEST_ERROR_BYTES:
            break
    return data


class Reply:
    """One answer to a client. A stream's head is held back as long as it can be, so that a refusal has its status."""

    def __init__(self, request: web.BaseRequest, service: Service, call: Call, writer: Writer, stream: bool) -> None:
        self._request, self._service, self._call = request, service, call
        self._writer, self._stream = writer, stream
        self._headers: dict[str, str] = {}
        self._response: web.StreamResponse | None = None
        self._writing = asyncio.Lock()
        self._now = service.pool.clock.now
        self._written_at = self._now()

    async def give(self, produce: Callable[[], Awaitable[None]]) -> web.StreamResponse:
        """`produce` calls `follow` and `send`, and may raise ApiError at any point."""
        pulse = asyncio.create_task(self._show_life()) if self._stream else None
        try:
            await produce()
        except ApiError as error:
            if self._response is None:
                raise
            self._call.outcome.status = error.status
            await self.send(partial(self._writer.fail, error))
        finally:
            if pulse:
                pulse.cancel()
        if self._response is None:
            return json_response(self._writer.whole(), self._headers)
        await self._response.write_eof()
        return self._response

    async def give_answer(self, path: str, body: Body, stamp: Stamp) -> web.StreamResponse:
        async def produce() -> None:
            await self.add(await self.follow(path, body, stamp))

        return await self.give(produce)

    async def follow(self, path: str, body: Body, stamp: Stamp) -> list[Piece]:
        """Ask the model and pass its answer on. Returns the last pieces, which the caller is to `add`."""
        reader = ChatReader(stamp.id)
        async with ask(self._service, self._call.name, path, body, within=self._call) as answer:
            await raise_refusal(answer)
            self._headers["Server-Timing"] = answer.server_timing
            self._writer.waited_ns = round((answer.queue_seconds + answer.load_seconds) * 1e9)
            if answer.headers.get("Content-Type", "").startswith("text/event-stream"):
                await self.send(list)  # the worker has admitted it, so the stream can begin
            async for data in answer:
                await self.add(reader.feed(data))
        return list(reader.close())

    async def add(self, pieces: Iterable[Piece]) -> None:
        events: list[Json] = []
        async with self._writing:
            try:
                for piece in pieces:
                    await self._open()
                    events += self._writer.add(piece)
            finally:  # what came before an error in the same bytes still belongs to the client
                await self._write(events)

    async def send(self, make_events: Callable[[], list[Json]]) -> None:
        """The events are made only now, because some dialects number them in order."""
        async with self._writing:
            await self._open()
            await self._write(make_events())

    async def _open(self) -> None:
        if self._stream and self._response is None:
            cors = guards.cors_headers(self._request, self._service.pool.config)
            own = {"Content-Type": self._writer.content_type, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            self._response = web.StreamResponse(headers={**self._headers, **cors, **own})
            await self._response.prepare(self._request)
            await self._write(self._writer.begin())

    async def _write(self, events: list[Json]) -> None:
        if events and self._response is not None:
            await self._response.write(self._writer.encode(events))
            self._written_at = self._now()

    async def _show_life(self) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                await asyncio.sleep(self._written_at + SILENCE_SECONDS - self._now())
                if self._now() - self._written_at >= SILENCE_SECONDS:
                    await self.send(self._writer.sign_of_life)
