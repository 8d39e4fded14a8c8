"""A request made ready for its worker: which model it names, and what to send."""

import asyncio
import math
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from aiohttp import web
from multidict import CIMultiDict

from router.config import Model
from router.errors import ApiError
from router.models.names import Names, Target
from router.proxy import headers
from router.proxy.body import BLOCK_BYTES, Body, Splice, apply_splices
from router.proxy.fields import Fields
from router.proxy.form_fields import MultipartFields, UrlEncodedFields
from router.proxy.json_fields import read_json
from router.proxy.receive import receive
from router.units import parse_duration

UPSTREAM_PREFIX = "/upstream/"
_SOCKET_SUFFIX = "/realtime"  # of the built-in workers' routes that are WebSockets
_PARENT_SEGMENT = re.compile(r"[/\\]\.\.(?:[/\\;]|$)")
_LONGEST_DURATION = 100


@dataclass(slots=True)
class Call:
    model: Model
    route: str | None  # what a built-in worker must serve
    label: str
    raw_path: str
    headers: CIMultiDict[str]
    body: Body | None = None
    splices: list[Splice] | None = None
    keep_alive_seconds: float | None = None


async def read_call(request: web.BaseRequest, names: Names, body: Body) -> Call:
    fields, is_json = None, False
    if request.body_exists:
        is_json = await receive(request, body, names.config.settings, opaque=False)
        fields = await read_json(body) if is_json else await _read_form(request, body)
    return make_call(request, names, body, fields, is_json)


def make_call(request: web.BaseRequest, names: Names, body: Body, fields: Fields | None, is_json: bool) -> Call:
    path, _, raw_query = request.rel_url.raw_path_qs.partition("?")
    query = UrlEncodedFields(raw_query.encode(errors="replace")) if raw_query else None
    given = _value("model", fields, query)
    name = names.default_for(request.path) if given is None else given
    if not isinstance(name, str):
        raise _no_model(request, name, unread=fields is None and body.size > 0)
    target = names.resolve(name)
    model = target.model
    if not model.builtin:
        _check_path(request.path)
    elif request.method != "POST" or request.path.endswith(_SOCKET_SUFFIX):
        _check_socket_route(request, name)
    call = Call(
        model, request.path, f"{request.method} {path[:100]}", path, headers.to_worker(request.headers, model, name)
    )
    call.body = body
    call.headers.popall("Content-Encoding", None)
    if is_json and "json" not in call.headers.get("Content-Type", "").lower():
        call.headers["Content-Type"] = "application/json"
    if (keep_alive := _value("keep_alive", fields, query)) is not None:
        call.keep_alive_seconds = _keep_alive_seconds(keep_alive)
    sent_name = model.entry.upstream_model or (None if given or model.builtin else name)
    if sent_name or target.defaults:
        raw_query = _edit(call, target, sent_name, fields, raw_query)
    if raw_query:
        call.raw_path = f"{path}?{raw_query}"
    return call


def wants_socket(request: web.BaseRequest) -> bool:
    return request.headers.get("Upgrade", "").lower() == "websocket"


def _check_socket_route(request: web.BaseRequest, name: str) -> None:
    """The worker would refuse it too, but only after a load, and perhaps an eviction."""
    is_socket_route = request.path.endswith(_SOCKET_SUFFIX)
    if not (is_socket_route and wants_socket(request)):
        wanted = "a WebSocket" if is_socket_route else "POST requests"
        raise ApiError(405, "method_not_allowed", f"On {request.path[:100]}, {name!r} takes only {wanted}.")


def _check_path(decoded_path: str) -> None:
    """A server that resolved `..` would let the client out of a `url` model's base path, with that model's key."""
    if ".." in decoded_path and _PARENT_SEGMENT.search(decoded_path):
        raise ApiError(400, "invalid_path", "A path may not have a `..` segment.")


def _edit(call: Call, target: Target, sent_name: str | None, fields: Fields | None, raw_query: str) -> str:
    """Put the name and the defaults in the body if it has fields, and otherwise in the query, which is returned."""
    overrides = {"model": sent_name} if sent_name else {}
    raw = raw_query.encode(errors="replace")
    query = UrlEncodedFields(raw)
    if fields is None:
        splices = query.splices(overrides, target.defaults)
    else:
        call.splices = fields.splices(overrides, target.defaults)
        splices = query.splices(overrides, {}) if "model" in query.values else []
    return apply_splices(raw, splices).decode()


def upstream_call(request: web.BaseRequest, names: Names) -> Call:
    """`/upstream/{model}/{path}`. A name may hold slashes, so the longest that is a model wins."""
    path, mark, query = request.rel_url.raw_path_qs.partition("?")
    segments = path.removeprefix(UPSTREAM_PREFIX).split("/")
    prefixes = ((count, unquote("/".join(segments[:count]))) for count in range(min(len(segments), 32), 0, -1))
    count, name = next((each for each in prefixes if names.knows(each[1])), (1, unquote(segments[0])))
    model = names.resolve(name).model
    if model.builtin:
        raise ApiError(
            404, "unknown_route", f"{name!r} is a built-in model. /upstream/ is for `command` and `url` ones."
        )
    rest = "/" + "/".join(segments[count:])
    _check_path(unquote(rest))
    return Call(
        model,
        None,
        f"{request.method} {rest[:100]}",
        rest + mark + query,
        headers.to_worker(request.headers, model, name),
    )


async def _read_form(request: web.BaseRequest, body: Body) -> Fields | None:
    content_type = request.content_type
    if content_type.startswith("multipart/"):
        header = request.headers["Content-Type"]
        return await asyncio.to_thread(MultipartFields, body, header) if body.file else MultipartFields(body, header)
    # curl gives that type to any upload, so a large one isn't taken for a form.
    if content_type == "application/x-www-form-urlencoded" and body.size <= BLOCK_BYTES:
        form = UrlEncodedFields(body.read(0, body.size))
        return form if form.spans() else None
    if content_type == "application/json" and body.size:
        raise ApiError(400, "invalid_json", "The body is not usable JSON: it must be an object, starting with `{`.")
    return None


def _value(name: str, fields: Fields | None, query: Fields | None) -> Any:
    for source in (fields, query):
        if source and (value := source.values.get(name)) is not None and value != "":
            return value
    return None


def _no_model(request: web.BaseRequest, name: Any, unread: bool) -> ApiError:
    if name is not None:
        return ApiError(400, "invalid_model", "`model` must be a string.")
    problem = "Its body is neither a JSON object nor a form. " if unread else ""
    advice = "Send `model` in the JSON, the form or the query, or set default_models in the registry."
    return ApiError(400, "missing_model", f"{request.method} {request.path[:100]} names no model. {problem}{advice}")


def _keep_alive_seconds(value: Any) -> float:
    text = f"{value:f}" if isinstance(value, float) else str(value).strip()
    try:
        # The parser's time grows with the square of the length.
        seconds = parse_duration(text.removeprefix("-") if len(text) <= _LONGEST_DURATION else "")
    except ValueError as error:
        message = '`keep_alive` must be seconds or a duration like "5m". 0 unloads at once, and a negative one never.'
        raise ApiError(400, "invalid_keep_alive", message) from error
    return math.inf if text.startswith("-") and seconds else seconds
