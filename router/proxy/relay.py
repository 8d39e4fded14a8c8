"""One HTTP exchange with a worker, streamed both ways."""

import asyncio
import contextlib
import json

import aiohttp
from aiohttp import web

from router.errors import ApiError
from router.pool.lease import Lease
from router.proxy import headers
from router.proxy.call import Call

SMALL_ANSWER_BYTES = 64 * 1024
# A full listen queue refuses a connection just as a dead server does, so one refusal proves nothing.
RECONNECT_PAUSES_SECONDS = (0.02, 0.1, 0.4)
# How long to wait for a worker's exit, to be able to say why its connection broke.
EXIT_WAIT_SECONDS = 0.5
CLOSE_WAIT_SECONDS = 0.05


class Unreached(ApiError):
    """No connection was made, so the worker provably never saw the request."""

    def __init__(self, call: Call, error: Exception) -> None:
        super().__init__(502, "worker_unreachable", f"{call.model.name!r} can't be reached: {error}")


class Relay:
    def __init__(self, request: web.Request, call: Call) -> None:
        self._request, self._call = request, call
        self.response: web.StreamResponse | None = None  # once its head has been sent
        self.first_byte_at: float | None = None
        self._tail = b"\n\n"

    async def run(self, lease: Lease) -> web.StreamResponse:
        try:
            upstream = await self._send(lease)
            try:
                return await self._pass_on(upstream, lease)
            finally:
                upstream.release()  # closes the connection, unless the answer was read to its end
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
                return await endpoint.session.request(
                    self._request.method,
                    endpoint.url(call.raw_path),
                    headers=call.headers,
                    data=data if size else None,
                    allow_redirects=False,
                )
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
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
        if length is None and "Transfer-Encoding" not in upstream.headers and await _died(lease, CLOSE_WAIT_SECONDS):
            # This answer's only end is the close, which a worker's death looks just like.
            raise aiohttp.ServerDisconnectedError
        lease.writing = True
        await response.write_eof()
        return response

    async def break_off(self, error: ApiError) -> web.StreamResponse:
        """End an answer that has begun, in a way that no client takes for a clean end."""
        response, transport = self.response, self._request.transport
        assert response
        is_events = response.content_type == "text/event-stream" and "Content-Encoding" not in response.headers
        if is_events and self._tail.endswith((b"\n\n", b"\r\n\r\n")):
            event = json.dumps({"type": "error", **error.body()})
            with contextlib.suppress(OSError):
                await asyncio.wait_for(response.write(f"event: error\ndata: {event}\n\n".encode()), EXIT_WAIT_SECONDS)
        if transport:
            transport.abort()
        return response


async def _died(lease: Lease, wait_seconds: float) -> bool:
    if lease.worker is None:
        return False
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(lease.worker.ended.wait(), wait_seconds)
    return lease.worker.death is not None


async def worker_failed(lease: Lease, error: BaseException) -> ApiError:
    died = await _died(lease, EXIT_WAIT_SECONDS)
    cause = lease.worker.death if lease.worker and died else f"its connection broke ({error or type(error).__name__})."
    return ApiError(502, "worker_failed", f"{lease.model.name!r} failed while answering: {cause}")
