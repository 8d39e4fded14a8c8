"""What a worker is sent for a call. It is worked out once the lease is granted, from the entry then in force."""

from collections.abc import Sequence
from dataclasses import dataclass

from multidict import CIMultiDict

from router.calls import headers
from router.calls.body import Splice, apply_splices
from router.calls.call import Call, query_fields
from router.calls.form_fields import UrlEncodedFields
from router.calls.json_fields import JsonBodyFields
from router.errors import ApiError
from router.models.registry import Registry
from workers.contract.kinds import KINDS, REQUIRED_FIELDS

_SOCKET_SUFFIX = "/realtime"  # of the built-in workers' routes that are WebSockets


@dataclass(slots=True)
class Outgoing:
    raw_path: str  # with the query
    headers: CIMultiDict[str]
    splices: Sequence[Splice]


def prepare(call: Call, priority: str) -> Outgoing:
    model = call.target.model
    sent = headers.to_worker(call.headers, model, call.name, priority, call.caller.key_id)
    splices: Sequence[Splice] = ()
    raw_query = call.raw_query
    if not call.is_opaque:
        sent.popall("Content-Encoding", None)
        is_json = isinstance(call.fields, JsonBodyFields) and not call.is_socket
        if is_json and "json" not in sent.get("Content-Type", "").lower():
            sent["Content-Type"] = "application/json"
        splices, raw_query = _edits(call)
    path = call.builtin_path if model.builtin else call.raw_path
    return Outgoing(f"{path}?{raw_query}" if raw_query else path, sent, splices)


def _edits(call: Call) -> tuple[Sequence[Splice], str]:
    """The name and the defaults go in the body if it has fields, and otherwise in the query."""
    model, defaults, fields, query = call.target.model, call.target.defaults, call.fields, query_fields(call.raw_query)
    is_named = (fields and "model" in fields.values) or (query and "model" in query.values)
    name = model.entry.upstream_model or (None if is_named or model.builtin else call.name)
    if not (name or defaults):
        return (), call.raw_query
    overrides = {"model": name} if name else {}
    raw_query = call.raw_query.encode(errors="replace")
    if fields is None:
        return (), apply_splices(raw_query, UrlEncodedFields(raw_query).splices(overrides, defaults)).decode()
    in_query = query.splices(overrides, {}) if query and "model" in query.values else ()
    return fields.splices(overrides, defaults), apply_splices(raw_query, in_query).decode()


def check_for_builtin(call: Call, registry: Registry) -> None:
    """Refuse now what the worker would refuse only after a load, and perhaps an eviction."""
    name, route = call.name, call.builtin_path
    if call.is_opaque:
        message = f"{name!r} is a built-in model. /upstream/ is for `command` and `url` ones."
        raise ApiError(404, "unknown_route", message)
    is_socket_route = route.endswith(_SOCKET_SUFFIX)
    if is_socket_route != call.is_socket or call.method != ("GET" if is_socket_route else "POST"):
        wanted = "a WebSocket" if is_socket_route else "POST requests"
        raise ApiError(405, "method_not_allowed", f"On {route[:100]}, {name!r} takes only {wanted}.")
    files = registry.located.get(call.target.model.name)
    kinds = (files.kind, *files.other_kinds) if files else (call.target.model.entry.kind,)
    if all(kind and route not in KINDS[kind].routes for kind in kinds):
        return  # the pool refuses it for its kind, which says more than a missing field would
    for field in REQUIRED_FIELDS.get(route, ()):
        if call.fields is None or not (call.fields.has(field) or call.target.defaults.get(field) is not None):
            code = "missing_file" if field == "file" else "missing_field"
            raise ApiError(400, code, f"`{field}` is missing. The body of a request to {route} must have it.")
