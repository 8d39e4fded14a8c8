"""Taking in a request's body, within its limits."""

import asyncio
import math

from aiohttp import web
from aiohttp.http import HttpProcessingError

from router.config.schema import Settings
from router.errors import ApiError
from router.proxy.body import SMALL_BYTES, Body
from router.proxy.decoding import Decoder
from router.units import format_duration, format_size

LARGEST_JSON_BYTES = 64 * 10**6
_JSON_SPACE = b" \t\r\n"


async def receive(request: web.BaseRequest, body: Body, settings: Settings, *, opaque: bool) -> bool:
    """Fill `body`, decompressed unless it is opaque. Returns whether it is JSON."""
    encoding = "" if opaque else request.headers.get("Content-Encoding", "").strip().lower()
    content = request.content
    if not encoding and content.is_eof() and content.total_bytes <= min(SMALL_BYTES, settings.max_body_size):
        body.append(whole := content.read_nowait())  # it came with the head, and no limit is near
        return not opaque and whole.lstrip(_JSON_SPACE).startswith(b"{")
    decoder = Decoder(encoding) if encoding not in ("", "identity") else None
    declared = request.content_length or 0
    is_json: bool | None = False if opaque else None
    check_size(declared, is_json, settings)
    while not content.at_eof():
        try:
            chunk = content.read_nowait() or await _next_chunk(request, settings.stall_timeout)
        except (web.RequestPayloadError, HttpProcessingError) as error:
            raise ApiError(400, "invalid_body", "The body's framing is broken.") from error
        for data in decoder.feed(chunk) if decoder and chunk else (chunk,):
            if is_json is None and (start := data.lstrip(_JSON_SPACE)):
                is_json = start.startswith(b"{")
            check_size(max(declared, body.size + len(data), content.total_bytes), is_json, settings)
            if body.append(data):
                await body.flush()
    if decoder:
        decoder.finish()
    if body.file:
        await body.flush()
    return bool(is_json)


async def _next_chunk(request: web.BaseRequest, timeout_seconds: float) -> bytes:
    try:
        async with asyncio.timeout(None if math.isinf(timeout_seconds) else timeout_seconds):
            return await request.content.readany()
    except TimeoutError as error:
        message = f"No more of the body came for {format_duration(timeout_seconds)} (stall_timeout)."
        raise ApiError(408, "upload_stalled", message) from error


def check_size(size: int, is_json: bool | None, settings: Settings) -> None:
    if size > settings.max_body_size:
        raise ApiError(413, "too_large", f"The body is over max_body_size ({format_size(settings.max_body_size)}).")
    if is_json and size > LARGEST_JSON_BYTES:
        raise ApiError(413, "too_large", f"A JSON body may be {format_size(LARGEST_JSON_BYTES)} at most.")
