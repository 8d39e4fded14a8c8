"""Taking in a request's body, within its limits."""

import asyncio
import codecs
import contextlib

from aiohttp import web
from aiohttp.http import HttpProcessingError

from router.calls.body import SMALL_BYTES, Body
from router.calls.decoding import Decoder
from router.config.schema import Settings
from router.errors import ApiError
from router.units import format_duration, format_size

LARGEST_JSON_BYTES = 64 * 10**6
FRAMING_CHECK_SECONDS = 0.1
_JSON_SPACE = b" \t\r\n"


async def receive(request: web.BaseRequest, body: Body, settings: Settings, *, opaque: bool) -> bool:
    """Fill `body`, decompressed unless it is opaque. Returns whether it is JSON."""
    encoding = "" if opaque else request.headers.get("Content-Encoding", "").strip().lower()
    content = request.content
    if not encoding and content.is_eof() and content.total_bytes <= min(SMALL_BYTES, settings.max_body_size):
        whole = content.read_nowait()  # it came with the head, and no limit is near
        body.append(whole := whole if opaque else _without_json_mark(whole))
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
            if is_json is None and not body.size:
                data = _without_json_mark(data)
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


def _without_json_mark(start: bytes) -> bytes:
    """Some editors begin a file with a byte order mark, which most servers' JSON parsers refuse."""
    rest = start.removeprefix(codecs.BOM_UTF8)
    return rest if rest.lstrip(_JSON_SPACE).startswith(b"{") else start


async def _next_chunk(request: web.BaseRequest, timeout_seconds: float) -> bytes:
    waited_seconds = 0.0
    while waited_seconds < timeout_seconds:
        step_seconds = min(FRAMING_CHECK_SECONDS, timeout_seconds - waited_seconds)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(step_seconds):
                return await request.content.readany()
        if _has_broken_framing(request):
            raise web.RequestPayloadError
        waited_seconds += step_seconds
    message = f"No more of the body came for {format_duration(timeout_seconds)} (stall_timeout)."
    raise ApiError(408, "upload_stalled", message)


def _has_broken_framing(request: web.BaseRequest) -> bool:
    """aiohttp's C parser doesn't tell a body's reader of a bad chunk. It queues the error as the next request.

    Nothing public shows that. If this attribute goes, a test fails, and such a body gets 408 at stall_timeout.
    """
    return bool(getattr(request.protocol, "_messages", None)) and not request.content.is_eof()


def check_size(size: int, is_json: bool | None, settings: Settings) -> None:
    if size > settings.max_body_size:
        raise ApiError(413, "too_large", f"The body is over max_body_size ({format_size(settings.max_body_size)}).")
    if is_json and size > LARGEST_JSON_BYTES:
        raise ApiError(413, "too_large", f"A JSON body may be {format_size(LARGEST_JSON_BYTES)} at most.")
