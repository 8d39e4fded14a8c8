"""Passing a worker's answer on to the client, byte for byte and as it comes."""

import asyncio
import contextlib
import json
import socket
import struct
from typing import Any

import aiohttp
from aiohttp import web

from router.calls import headers
from router.calls.exchange import Answer

SMALL_ANSWER_BYTES = 64 * 1024
LAST_WRITE_SECONDS = 0.5
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Relay:
    def __init__(self, request: web.BaseRequest, stream_headers: dict[str, str]) -> None:
        self._request = request
        self._stream_headers = stream_headers  # what the caller can't add afterwards, once a head has been sent
        self.response: web.StreamResponse | None = None  # once its head has been sent
        self._is_between_events = True

    async def pass_on(self, answer: Answer) -> web.StreamResponse:
        sent = headers.to_client(answer.headers)
        sent.add("Server-Timing", answer.server_timing)
        if sent.get("Content-Type", "").startswith("text/event-stream"):
            sent["X-Accel-Buffering"] = "no"
        piece = b""
        if (length := answer.length) is not None and length <= SMALL_ANSWER_BYTES:
            piece = await answer.next_piece()
            if answer.is_all_read:  # head and body leave in one write
                return web.Response(status=answer.status, reason=answer.reason, headers=sent, body=piece or None)
        sent.extend(self._stream_headers)
        self.response = response = web.StreamResponse(status=answer.status, reason=answer.reason, headers=sent)
        await response.prepare(self._request)
        while piece := piece or await answer.next_piece():
            self._is_between_events = piece.endswith((b"\n\n", b"\r\n\r\n"))
            await response.write(piece)
            piece = b""
        await response.write_eof()
        return response

    async def break_off(self, error_body: dict[str, Any]) -> web.StreamResponse:
        """End an answer that has begun, in a way that no client takes for a clean end."""
        response, transport = self.response, self._request.transport
        assert response
        is_events = response.content_type == "text/event-stream" and "Content-Encoding" not in response.headers
        # An event could make up a declared length, and the answer would then look whole.
        if is_events and response.content_length is None and self._is_between_events:
            event = json.dumps({"type": "error", **error_body})
            with contextlib.suppress(OSError):
                async with asyncio.timeout(LAST_WRITE_SECONDS):
                    await response.write(f"event: error\ndata: {event}\n\n".encode())
        if transport and not transport.is_closing():
            if self._request.version < aiohttp.HttpVersion11:  # it has no chunks, so a plain close is a clean end
                transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            transport.abort()
        return response
