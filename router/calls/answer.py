"""A worker's answer over HTTP, piece by piece, and what to tell the client when it breaks."""

import asyncio
import contextlib
import dataclasses

import aiohttp

from router.calls.call import RECONNECT_PAUSES_SECONDS, Call
from router.calls.usage import AnswerEnds
from router.config.schema import NO_HEALTH_CHECK
from router.errors import ApiError, without_output
from router.journal import Used
from router.pool.endpoint import BROKEN, NotConnected
from router.pool.lease import Lease

# How long to wait for a worker's exit, to be able to say why its connection broke.
EXIT_WAIT_SECONDS = 0.5
PROBE_SECONDS = 0.25


class Answer:
    """Iterate over it for the body. The time between two pieces is the reader's, and is no stall of the worker."""

    def __init__(self, response: aiohttp.ClientResponse, lease: Lease, call: Call) -> None:
        self._response, self.lease, self._call = response, lease, call
        self.status, self.reason, self.headers = response.status, response.reason, response.headers
        self._last_piece = b""
        self._began_at = lease.now()
        call.status, call.error_code = response.status, None
        # A built-in worker tells its usage itself, but its stream may still end in an error.
        is_told = lease.model.builtin and response.ok and response.content_length is not None
        is_text = response.content_type.endswith(("json", "event-stream"))
        encoding = response.headers.get("Content-Encoding", "").lower()
        self._ends = AnswerEnds(encoding) if is_text and not is_told else None
        # A server may send its head at once and then think for long, so only a head with a length counts as progress.
        if response.content_length is not None:
            lease.progress()

    @property
    def length(self) -> int | None:
        return self._response.content_length

    @property
    def is_all_read(self) -> bool:
        return self._response.content.at_eof()

    def __aiter__(self) -> "Answer":
        return self

    async def __anext__(self) -> bytes:
        if piece := await self.next_piece():
            return piece
        raise StopAsyncIteration

    async def read(self, most_bytes: int) -> bytes:
        """It stops at the first piece that takes it past the limit."""
        data = bytearray()
        while len(data) <= most_bytes and (piece := await self.next_piece()):
            data += piece
        return bytes(data)

    async def next_piece(self) -> bytes:
        """It is empty at the answer's end."""
        lease = self.lease
        if lease.writing:
            lease.progress_at, lease.writing = lease.now(), False
        try:
            piece = await self._response.content.readany()
            if not piece and not await self._is_whole():
                raise aiohttp.ServerDisconnectedError
        except BROKEN as error:
            raise await worker_failed(self._call, lease, error) from error
        lease.progress()
        lease.writing = True
        if self._ends:
            self._ends.add(piece)
        self._last_piece = piece or self._last_piece
        self._call.first_byte_at = self._call.first_byte_at or lease.progress_at
        return piece

    def close(self) -> None:
        if not self._response.closed:  # at the answer's end, its connection was kept for the next request
            self._response.close()
        if not self._ends:
            return
        call, model, (usage, code) = self._call, self.lease.model, self._ends.read()
        call.error_code = code if self.status >= 400 or not usage else None
        if usage and not model.builtin:
            if usage.generated_tokens and not usage.generation_seconds:
                # A whole answer's head comes only at its end.
                began_at = self._began_at if self.length is None else self.lease.granted_at or self._began_at
                usage = dataclasses.replace(usage, generation_seconds=self.lease.now() - began_at)
            call.pool.report(Used(model.name, call.caller.key_id, call.serial, usage))

    async def _is_whole(self) -> bool:
        """Where an answer's only end is the close, a server's death looks just like it."""
        if self.length is not None or "Transfer-Encoding" in self.headers:
            return True
        has_no_body = self.status in (204, 304) or self._response.method == "HEAD"
        return has_no_body or self._last_piece.rstrip().endswith(b"data: [DONE]") or await _still_serves(self.lease)


async def _still_serves(lease: Lease) -> bool:
    """Asks the server itself, as news of an exit comes late, and never for a `url` model or from inside a wrapper."""
    path = "/" if lease.model.entry.health_path == NO_HEALTH_CHECK else lease.model.entry.health_path
    for pause in (0, *RECONNECT_PAUSES_SECONDS):
        await asyncio.sleep(pause)
        if lease.worker and lease.worker.ended.is_set():
            break
        try:
            async with asyncio.timeout(PROBE_SECONDS):
                (await lease.endpoint.send("GET", path, {}, None)).close()
            return True
        except TimeoutError:
            return True  # only busy, since a dead server refuses at once
        except (NotConnected, *BROKEN):
            continue
    return False


async def worker_failed(call: Call, lease: Lease, error: BaseException) -> ApiError:
    cause = f"its connection broke ({str(error) or type(error).__name__})."
    if worker := lease.worker:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(EXIT_WAIT_SECONDS):
                await worker.ended.wait()
        cause = worker.death or cause
    cause = cause if call.caller.is_admin else without_output(cause)
    return ApiError(502, "worker_failed", f"{lease.model.name!r} failed while answering: {cause}")
