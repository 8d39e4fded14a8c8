"""Taking in a client's request: its body, within the limits, and the model that it names."""

import asyncio
import codecs
import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from aiohttp import web
from aiohttp.http import HttpProcessingError

from router.calls.body import SMALL_BYTES, Body
from router.calls.call import Call
from router.calls.caller import Caller, priority_of_tier
from router.calls.decoding import Decoder
from router.calls.fields import Fields, read_form
from router.calls.json_body import not_an_object, read_json
from router.calls.request import Request
from router.config.schema import Settings
from router.errors import ApiError
from router.models.names import Names
from router.units import format_duration, format_size, parse_duration

UPSTREAM_PREFIX = "/upstream/"
LARGEST_JSON_BYTES = 64 * 10**6
_JSON_SPACE = b" \t\r\n"
_PARENT_SEGMENT = re.compile(r"[/\\]\.\.(?:[/\\;]|$)")
_LONGEST_DURATION = 100
# The APIs of objects that a service keeps for its clients. Their requests name no model, so none can be routed.
STORED_OBJECTS = "files|uploads|batches|vector_stores|assistants|threads|conversations|containers|fine_tuning|evals"
_OF_STORED_OBJECT = re.compile(
    rf"/v1/({STORED_OBJECTS}|messages/batches|(?:responses|chat/completions)(?=/(?!input_tokens|compact)[^/]))(/|$)"
)


async def read_request(http: web.BaseRequest, call: Call, name_fields: Sequence[str] = ("model",)) -> Request:
    """Take in the body, and give the call its model. Raises ApiError."""
    if call.route.startswith(UPSTREAM_PREFIX):
        return await _read_upstream(http, call)
    body = call.new_body()
    request = request_of(http, body, await read_body(http, body, call.registry.config.settings, opaque=False))
    await direct(call, request, name_fields)
    return request


async def read_body(http: web.BaseRequest, body: Body, settings: Settings, *, opaque: bool) -> Fields | None:
    """Fill `body`, and return its fields if it has any. Raises ApiError."""
    if not http.body_exists:
        return None
    if await _receive(http, body, settings, opaque=opaque):
        return await read_json(body)
    if opaque:
        return None
    if body.size and http.content_type == "application/json":
        raise not_an_object()
    return await read_form(body, http.headers.get("Content-Type", ""))


def request_of(http: web.BaseRequest, body: Body, fields: Fields | None) -> Request:
    raw_path, _, raw_query = http.rel_url.raw_path_qs.partition("?")
    return Request(http.method, raw_path, raw_query, http.headers, body, fields, is_socket=wants_socket(http))


async def direct(call: Call, request: Request, name_fields: Sequence[str] = ("model",), name: Any = None) -> None:
    """Give the call the model, the priority and the `keep_alive` that the request asks for."""
    values = request.values
    name = next((values[field] for field in name_fields if field in values), name)
    if name is None:
        name = call.registry.names.default_for(request.builtin_path)
    if not isinstance(name, str):
        raise _no_model(request, name)
    await call.find(name)
    _check_path(request.path)
    if "service_tier" in values and (priority := priority_of_tier(values["service_tier"])):
        call.caller = dataclasses.replace(call.caller, priority=priority)
    if "keep_alive" in values:
        seconds = keep_alive_seconds(values["keep_alive"])
        call.caller = dataclasses.replace(call.caller, keep_alive_seconds=seconds if call.caller.is_admin else None)


async def _read_upstream(http: web.BaseRequest, call: Call) -> Request:
    request = request_of(http, call.new_body(), None)
    name, raw_path = split_upstream(request.raw_path, call.registry.names, call.caller)
    request = dataclasses.replace(request, raw_path=raw_path, is_opaque=True)
    await call.find(name)
    _check_path(request.path)
    await _receive(http, request.body, call.registry.config.settings, opaque=True)
    return request


def split_upstream(raw_path: str, names: Names, caller: Caller) -> tuple[str, str]:
    """`/upstream/{model}/{path}`. A name may hold slashes, so the longest that is a model wins."""
    segments = raw_path.removeprefix(UPSTREAM_PREFIX).split("/")
    prefixes = ((count, unquote("/".join(segments[:count]))) for count in range(min(len(segments), 32), 0, -1))
    known = (each for each in prefixes if names.knows(each[1]) and caller.sees(names.resolve(each[1]).model))
    count, name = next(known, (1, unquote(segments[0])))
    return name, "/" + "/".join(segments[count:])


def wants_socket(http: web.BaseRequest) -> bool:
    return http.headers.get("Upgrade", "").lower() == "websocket"


def keep_alive_seconds(value: Any) -> float:
    text = f"{value:f}" if isinstance(value, float) else str(value).strip()
    try:
        # The parser's time grows with the square of the length.
        seconds = parse_duration(text.removeprefix("-") if len(text) <= _LONGEST_DURATION else "")
    except ValueError as error:
        message = '`keep_alive` must be seconds or a duration like "5m". 0 unloads at once, and a negative one never.'
        raise ApiError(400, "invalid_keep_alive", message) from error
    return math.inf if text.startswith("-") and seconds else seconds


def _check_path(decoded_path: str) -> None:
    """A server that resolved `..` would let the client out of a `url` model's base path, with that model's key."""
    if ".." in decoded_path and _PARENT_SEGMENT.search(decoded_path):
        raise ApiError(400, "invalid_path", "A path may not have a `..` segment.")


def _no_model(request: Request, name: Any) -> ApiError:
    if name is not None:
        return ApiError(400, "invalid_model", "`model` must be a string.")
    if stored := _OF_STORED_OBJECT.match(request.path):
        problem = f"The router doesn't serve the API of stored objects under /v1/{stored[1]}."
        advice = "Send each request whole to its model. To reach a model's own server, add ?model=NAME."
        return ApiError(404, "unsupported_api", f"{problem} {advice}")
    is_unread = request.fields is None and request.body.size > 0
    problem = "Its body is neither a JSON object in UTF-8 nor a form. " if is_unread else ""
    advice = "Send `model` in the JSON, the form or the query, or set default_models in the registry."
    return ApiError(400, "missing_model", f"{request.method} {request.path[:100]} names no model. {problem}{advice}")


async def _receive(http: web.BaseRequest, body: Body, settings: Settings, *, opaque: bool) -> bool:
    """Fill `body`, decompressed unless it is opaque. Returns whether it is JSON."""
    encoding = "" if opaque else http.headers.get("Content-Encoding", "").strip().lower()
    content = http.content
    if not encoding and content.is_eof() and content.total_bytes <= min(SMALL_BYTES, settings.max_body_size):
        whole = content.read_nowait()  # it came with the head, and no limit is near
        body.append(whole := whole if opaque else _without_json_mark(whole))
        return not opaque and whole.lstrip(_JSON_SPACE).startswith(b"{")
    decoder = Decoder(encoding) if encoding not in ("", "identity") else None
    declared = http.content_length or 0
    is_json: bool | None = False if opaque else None
    check_size(declared, is_json, settings)
    while not content.at_eof():
        try:
            chunk = content.read_nowait() or await _next_chunk(http, settings.stall_timeout)
        except (web.RequestPayloadError, HttpProcessingError) as error:
            raise ApiError(400, "invalid_body", "The body's framing is broken.") from error
        for data in decoder.feed(chunk) if decoder and chunk else (chunk,):
            if is_json is None and not body.size:
                data = _without_json_mark(data)
            if is_json is None and (start := data.lstrip(_JSON_SPACE)):
                is_json = start.startswith(b"{")
            check_size(max(declared, body.size + len(data), content.total_bytes), is_json, settings)
            await body.fill(data)
    if decoder:
        decoder.finish()
    await body.finish()
    return bool(is_json)


def _without_json_mark(start: bytes) -> bytes:
    """Some editors begin a file with a byte order mark, which most servers' JSON parsers refuse."""
    rest = start.removeprefix(codecs.BOM_UTF8)
    return rest if rest.lstrip(_JSON_SPACE).startswith(b"{") else start


async def _next_chunk(http: web.BaseRequest, timeout_seconds: float) -> bytes:
    try:
        async with asyncio.timeout(timeout_seconds if math.isfinite(timeout_seconds) else None):
            return await http.content.readany()
    except TimeoutError as error:
        message = f"No more of the body came for {format_duration(timeout_seconds)} (stall_timeout)."
        raise ApiError(408, "upload_stalled", message) from error


def check_size(size: int, is_json: bool | None, settings: Settings) -> None:
    if size > settings.max_body_size:
        raise ApiError(413, "too_large", f"The body is over max_body_size ({format_size(settings.max_body_size)}).")
    if is_json and size > LARGEST_JSON_BYTES:
        raise ApiError(413, "too_large", f"A JSON body may be {format_size(LARGEST_JSON_BYTES)} at most.")
