"""One HTTP exchange with a worker, streamed both ways."""

import asyncio
import contextlib
import json
import socket
import struct

import aiohttp
from aiohttp import web

from router.errors import ApiError
from router.pool.endpoint import NotConnected
from router.pool.lease import Lease
from router.proxy import headers
from router.proxy.call import Call

SMALL_ANSWER_BYTES = 64 * 1024
# A full listen queue refuses a connection just as a dead server does, so one refusal proves nothing.
RECONNECT_PAUSES_SECONDS = (0.02, 0.1, 0.4)
# How long to wait for a worker's exit, to be able to say why its connection broke.
EXIT_WAIT_SECONDS = 0.5
PROBE_SECONDS = 0.25
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Unreached(ApiError):
    """No connection was made, so the worker provably never saw the request."""

    def __init__(self, call: Call, error: Exception) -> None:
        super().__init__(502, "worker_unreachable", f"{call.model.name!r} can't be reached: {error}")


class Relay:
    def __init__(self, request: web.BaseRequest, call: Call, stream_headers: dict[str, str]) -> None:
        self._request, self._call = request, call
        self._stream_headers = stream_headers  # what the caller can't add afterwards, once a head has been sent
        self.response: web.StreamResponse | None = None  # once its head has been sent
        self.first_byte_at: float | None = None
        self._tail = b"\n\n"

    async def run(self, lease: Lease) -> web.StreamResponse:
        try:
            upstream = await self._send(lease)
            try:
                return await self._pass_on(upstream, lease)
            finally:
                if not upstream.closed:  # at the answer's end, its connection went back to the pool
                    upstream.close()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            if lease.writing:
                raise ApiError(499, "client_closed", "The client closed the connection.") from error
            raise await worker_failed(lease, error) from error

    async def _send(self, lease: Lease) -> aiohttp.ClientResponse:
        call, endpoint = self._call, lease.endpoint
        pauses = iter(RECONNECT_PAUSES_SECONDS)
        while True:
            data, size = call.body.payload(call.splices or ()) if call.body else (b"", 0)
            if size:
                call.headers["Content-Length"] = str(size)
            try:
                return await endpoint.send(self._request.method, call.raw_path, call.headers, data if size else None)
            except NotConnected as error:
                pause = next(pauses, None)
                if lease.worker is None or pause is None:
                    raise Unreached(call, error) from error
                await asyncio.sleep(pause)
                if lease.worker.ended.is_set():
                    raise Unreached(call, error) from error

    async def _pass_on(self, upstream: aiohttp.ClientResponse, lease: Lease) -> web.StreamResponse:
        sent = headers.to_client(upstream.headers)
        sent.add("Server-Timing", lease.server_timing())
        if sent.get("Content-Type", "").startswith("text/event-stream"):
            sent["X-Accel-Buffering"] = "no"
        content, length = upstream.content, upstream.content_length
        chunk = b""
        if length is not None and length <= SMALL_ANSWER_BYTES:
            lease.progress()
            chunk = await content.readany()
            if content.at_eof():  # head and body leave in one write
                self.first_byte_at = lease.progress_at
                return web.Response(status=upstream.status, reason=upstream.reason, headers=sent, body=chunk or None)
        sent.extend(self._stream_headers)
        self.response = response = web.StreamResponse(status=upstream.status, reason=upstream.reason, headers=sent)
        lease.writing = True
        await response.prepare(self._request)
        lease.writing = False
        # A server may send its head at once and then think for long, so the head alone doesn't start the stall clock.
        while chunk := chunk or await content.readany():
            lease.progress()
            self.first_byte_at = self.first_byte_at or lease.progress_at
            lease.writing = True
            await response.write(chunk)
            lease.progress()
            lease.writing = False
            self._tail, chunk = chunk, b""
        if length is None and "Transfer-Encoding" not in upstream.headers and not await self._is_whole(upstream, lease):
            raise aiohttp.ServerDisconnectedError
        lease.writing = True
        await response.write_eof()
        return response

    async def _is_whole(self, upstream: aiohttp.ClientResponse, lease: Lease) -> bool:
        """For an answer whose only end is the close, which a server's death looks just like."""
        has_no_body = upstream.status in (204, 304) or upstream.method == "HEAD"
        return has_no_body or self._tail.rstrip().endswith(b"data: [DONE]") or await _still_serves(lease)

    async def break_off(self, error: ApiError) -> web.StreamResponse:
        """End an answer that has begun, in a way that no client takes for a clean end."""
        response, transport = self.response, self._request.transport
        assert response
        is_events = response.content_type == "text/event-stream" and "Content-Encoding" not in response.headers
        # An event could make up a declared length, and the answer would then look whole.
        if is_events and response.content_length is None and self._tail.endswith((b"\n\n", b"\r\n\r\n")):
            event = json.dumps({"type": "error", **error.body()})
            with contextlib.suppress(OSError):
                await asyncio.wait_for(response.write(f"event: error\ndata: {event}\n\n".encode()), EXIT_WAIT_SECONDS)
        if transport and not transport.is_closing():
            if self._request.version < aiohttp.HttpVersion11:  # it has no chunks, so a plain close is a clean end
                transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            transport.abort()
        return response


async def _still_serves(lease: Lease) -> bool:
    """Asks the server itself, as news of an exit comes late, and never for a `url` model or from inside a wrapper."""
    endpoint = lease.endpoint
    for pause in (0, *RECONNECT_PAUSES_SECONDS):
        await asyncio.sleep(pause)
        if lease.worker and lease.worker.ended.is_set():
            break
        try:
            url = endpoint.url(lease.model.entry.health_path)
            async with asyncio.timeout(PROBE_SECONDS), endpoint.session.get(url, allow_redirects=False):
                return True
        except TimeoutError:
            return True  # only busy, since a dead server refuses at once
        except (aiohttp.ClientError, OSError):
            continue
    return False


async def worker_failed(lease: Lease, error: BaseException) -> ApiError:
    cause = f"its connection broke ({str(error) or type(error).__name__})."
    if worker := lease.worker:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(worker.ended.wait(), EXIT_WAIT_SECONDS)
        cause = worker.death or cause
    return ApiError(502, "worker_failed", f"{lease.model.name!r} failed while answering: {cause}")
