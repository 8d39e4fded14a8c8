"""A request for a model, as the client made it. `outgoing` says what a worker gets."""

import asyncio
import dataclasses
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from aiohttp import web
from multidict import CIMultiDictProxy

from router.calls.body import BLOCK_BYTES, Body
from router.calls.caller import Caller, priority_of_tier
from router.calls.fields import Fields
from router.calls.form_fields import MultipartFields, UrlEncodedFields
from router.calls.json_fields import not_an_object, read_json
from router.calls.receive import receive
from router.errors import ApiError
from router.models.names import Target
from router.models.registry import Registry
from router.pool.lease import Lease
from router.units import parse_duration

UPSTREAM_PREFIX = "/upstream/"
# A built-in worker serves each of these under the other path.
BUILTIN_PATHS = {"/rerank": "/v1/rerank", "/v2/rerank": "/v1/rerank"}
_PARENT_SEGMENT = re.compile(r"[/\\]\.\.(?:[/\\;]|$)")
_LONGEST_DURATION = 100


@dataclass(slots=True)
class CallOutcome:
    """What became of one client's request, filled in as it goes, for the metrics and the log."""

    route: str
    began_at: float
    key_name: str = ""
    model: str | None = None
    status: int = 200
    lease: Lease | None = None
    first_byte_at: float | None = None


@dataclass(slots=True)
class Call:
    name: str  # of the model or an alias, as the client sent it
    target: Target  # what the name means now; a reload may change it
    caller: Caller
    outcome: CallOutcome
    method: str
    raw_path: str
    raw_query: str
    headers: CIMultiDictProxy[str]
    body: Body
    fields: Fields | None = None  # of the body, if it has any
    is_socket: bool = False
    is_opaque: bool = False  # under /upstream/, where nothing is decoded or edited

    def __post_init__(self) -> None:
        self.outcome.model = self.target.model.name

    @property
    def label(self) -> str:
        """How status and errors speak of it."""
        label = f"{self.method} {self.raw_path[:100]}"
        return f"a WebSocket ({label})" if self.is_socket else label

    @property
    def builtin_path(self) -> str:
        path = unquote(self.raw_path) if "%" in self.raw_path else self.raw_path
        return BUILTIN_PATHS.get(path, path)


async def read_call(
    request: web.BaseRequest,
    registry: Registry,
    caller: Caller,
    outcome: CallOutcome,
    body: Body,
    name_fields: Sequence[str],
) -> Call:
    fields: Fields | None = None
    if request.body_exists:
        is_json = await receive(request, body, registry.config.settings, opaque=False)
        fields = await read_json(body) if is_json else await read_form(body, request.headers.get("Content-Type", ""))
    return await make_call(request, registry, caller, outcome, body, fields, name_fields)


async def make_call(
    request: web.BaseRequest,
    registry: Registry,
    caller: Caller,
    outcome: CallOutcome,
    body: Body,
    fields: Fields | None,
    name_fields: Sequence[str] = ("model",),
) -> Call:
    path, _, raw_query = request.rel_url.raw_path_qs.partition("?")
    query = query_fields(raw_query)
    values = (query.values if query else {}) | (fields.values if fields else {})
    name = next((values[field] for field in name_fields if field in values), None)
    if name is None:
        name = registry.names.default_for(BUILTIN_PATHS.get(request.path, request.path))
    if not isinstance(name, str):
        raise _no_model(request, name, unread=fields is None and body.size > 0)
    target = await caller.find(registry, name)
    _check_path(request.path)
    if "service_tier" in values and (priority := priority_of_tier(values["service_tier"])):
        caller = dataclasses.replace(caller, priority=priority)
    if "keep_alive" in values:
        seconds = keep_alive_seconds(values["keep_alive"])
        caller = dataclasses.replace(caller, keep_alive_seconds=seconds if caller.is_admin else None)
    method, headers = request.method, request.headers
    return Call(name, target, caller, outcome, method, path, raw_query, headers, body, fields, wants_socket(request))


async def read_upstream_call(
    request: web.BaseRequest, registry: Registry, caller: Caller, outcome: CallOutcome, body: Body
) -> Call:
    """`/upstream/{model}/{path}`. A name may hold slashes, so the longest that is a model wins."""
    path, _, raw_query = request.rel_url.raw_path_qs.partition("?")
    segments = path.removeprefix(UPSTREAM_PREFIX).split("/")
    prefixes = ((count, unquote("/".join(segments[:count]))) for count in range(min(len(segments), 32), 0, -1))
    names = registry.names
    known = (each for each in prefixes if names.knows(each[1]) and caller.sees(names.resolve(each[1]).model))
    count, name = next(known, (1, unquote(segments[0])))
    rest = "/" + "/".join(segments[count:])
    target = await caller.find(registry, name)
    call = Call(name, target, caller, outcome, request.method, rest, raw_query, request.headers, body)
    call.is_socket, call.is_opaque = wants_socket(request), True
    _check_path(unquote(rest))
    await receive(request, body, registry.config.settings, opaque=True)
    return call


def wants_socket(request: web.BaseRequest) -> bool:
    return request.headers.get("Upgrade", "").lower() == "websocket"


async def read_form(body: Body, content_type: str) -> Fields | None:
    media_type = content_type.partition(";")[0].strip().lower()
    if media_type.startswith("multipart/"):
        if body.file:
            return await asyncio.to_thread(MultipartFields, body, content_type)
        return MultipartFields(body, content_type)
    # curl gives that type to any upload, so a large one isn't taken for a form.
    if media_type == "application/x-www-form-urlencoded" and body.size <= BLOCK_BYTES:
        form = UrlEncodedFields(body.read(0, body.size))
        return form if form.spans() else None
    if media_type == "application/json" and body.size:
        raise not_an_object()
    return None


def keep_alive_seconds(value: Any) -> float:
    text = f"{value:f}" if isinstance(value, float) else str(value).strip()
    try:
        # The parser's time grows with the square of the length.
        seconds = parse_duration(text.removeprefix("-") if len(text) <= _LONGEST_DURATION else "")
    except ValueError as error:
        message = '`keep_alive` must be seconds or a duration like "5m". 0 unloads at once, and a negative one never.'
        raise ApiError(400, "invalid_keep_alive", message) from error
    return math.inf if text.startswith("-") and seconds else seconds


def query_fields(raw_query: str) -> UrlEncodedFields | None:
    return UrlEncodedFields(raw_query.encode(errors="replace")) if raw_query else None


def _check_path(decoded_path: str) -> None:
    """A server that resolved `..` would let the client out of a `url` model's base path, with that model's key."""
    if ".." in decoded_path and _PARENT_SEGMENT.search(decoded_path):
        raise ApiError(400, "invalid_path", "A path may not have a `..` segment.")


def _no_model(request: web.BaseRequest, name: Any, unread: bool) -> ApiError:
    if name is not None:
        return ApiError(400, "invalid_model", "`model` must be a string.")
    problem = "Its body is neither a JSON object in UTF-8 nor a form. " if unread else ""
    advice = "Send `model` in the JSON, the form or the query, or set default_models in the registry."
    return ApiError(400, "missing_model", f"{request.method} {request.path[:100]} names no model. {problem}{advice}")
