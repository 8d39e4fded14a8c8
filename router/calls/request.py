"""An HTTP request for a model, and all that the router changes in it on its way to a worker.

The changes are worked out once the lease is granted, from the registry's entry then in force.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

import aiohttp
from multidict import CIMultiDict, CIMultiDictProxy, istr

from router.calls.answer import Answer, worker_failed
from router.calls.body import Body, Splice, apply_splices
from router.calls.call import Call, HandedBack, connect
from router.calls.fields import Fields, UrlEncodedFields
from router.calls.json_body import JsonBody, read_json
from router.calls.records import ID_HEADER
from router.errors import ApiError
from router.front.protocol import CONVERSATION_HEADER, FRONT_HEADER
from router.pool.endpoint import BROKEN
from router.pool.lease import Lease
from router.pool.llama_slots import slots_for
from workers.contract.kinds import KINDS, REQUIRED_FIELDS
from workers.contract.protocol import (
    ADAPTER_HEADER,
    CALL_HEADER,
    HANDED_BACK_HEADER,
    KEY_HEADER,
    MODEL_HEADER,
    PRIORITY_HEADER,
)

JSON = "application/json"
# A built-in worker serves each of these under the other path.
_BUILTIN_PATHS = {"/rerank": "/v1/rerank", "/v2/rerank": "/v1/rerank"}
_SOCKET_SUFFIX = "/realtime"  # of the built-in workers' routes that are WebSockets
# The routes that take a conversation, and the field for its system prompt where that isn't one of the messages.
_SYSTEM_FIELDS = {
    **dict.fromkeys(("/v1/chat/completions", "/tokenize", "/api/chat"), None),
    **dict.fromkeys(("/v1/messages", "/v1/messages/count_tokens", "/api/generate"), "system"),
    **dict.fromkeys(("/v1/responses", "/v1/responses/input_tokens"), "instructions"),
}

HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
    | {"proxy-connection", "proxy-authenticate", "proxy-authorization"}
)
_OWN = istr(MODEL_HEADER), istr(PRIORITY_HEADER), istr(KEY_HEADER), istr(ADAPTER_HEADER), istr(CALL_HEADER)
_MODEL_HEADER, _PRIORITY_HEADER, _KEY_HEADER, _ADAPTER_HEADER, _CALL_HEADER = _OWN
_NOT_TO_WORKER = HOP_BY_HOP | {"host", "content-length", "expect", "authorization", "x-api-key", *map(str.lower, _OWN)}
_NOT_TO_WORKER |= {FRONT_HEADER.lower(), CONVERSATION_HEADER.lower()}


@dataclass(slots=True)
class Request:
    """What a client sent, or what the router made for it. `Call.open` sends it."""

    uncapped = False

    method: str
    raw_path: str
    raw_query: str
    headers: CIMultiDictProxy[str]
    body: Body
    fields: Fields | None = None  # of the body, if it has any
    is_socket: bool = False
    is_opaque: bool = False  # under /upstream/, where nothing is decoded or edited
    is_translated: bool = False  # JSON that a dialect wrote, which is read again only if it must be edited
    wants_plain_answer: bool = False  # uncompressed, so that the router can write between its events
    path: str = field(init=False)
    builtin_path: str = field(init=False)
    _query: UrlEncodedFields | None = field(init=False)

    def __post_init__(self) -> None:
        self.path = unquote(self.raw_path) if "%" in self.raw_path else self.raw_path
        self.builtin_path = builtin_path(self.path)
        is_read = self.raw_query and not self.is_opaque
        self._query = UrlEncodedFields(self.raw_query.encode(errors="replace")) if is_read else None

    @property
    def values(self) -> Mapping[str, Any]:
        """Of the fields that the router reads, from the body or else from the query."""
        in_body = self.fields.values if self.fields else {}
        return self._query.values | in_body if self._query else in_body

    @property
    def route(self) -> str | None:
        return None if self.is_opaque else self.builtin_path

    @property
    def label(self) -> str:
        return f"{self.method} {self.raw_path[:100]}"

    def check(self, call: Call) -> None:
        if not call.target.model.builtin:
            return
        name, route = call.name, self.builtin_path
        if self.is_opaque:
            message = f"{name!r} is a built-in model. /upstream/ is for `command` and `url` ones."
            raise ApiError(404, "unknown_route", message)
        is_socket_route = route.endswith(_SOCKET_SUFFIX)
        if is_socket_route != self.is_socket or self.method != ("GET" if is_socket_route else "POST"):
            wanted = "a WebSocket" if is_socket_route else "POST requests"
            raise ApiError(405, "method_not_allowed", f"On {route[:100]}, {name!r} takes only {wanted}.")
        files = call.registry.located.get(call.target.model.name)
        kinds = (files.kind, *files.other_kinds) if files else (call.target.model.entry.kind,)
        if all(kind and route not in KINDS[kind].routes for kind in kinds):
            return  # the pool refuses it for its kind, which says more than a missing field would
        for needed in () if self.is_translated else REQUIRED_FIELDS.get(route, ()):
            if self.fields is None or not (self.fields.has(needed) or call.target.defaults.get(needed) is not None):
                code = "missing_file" if needed == "file" else "missing_field"
                raise ApiError(400, code, f"`{needed}` is missing. The body of a request to {route} must have it.")

    async def send(self, call: Call, lease: Lease, held: AsyncExitStack) -> Answer:
        target = call.target
        splices: Sequence[Splice] = ()
        overrides: Mapping[str, Any] = {}
        if self.is_translated and (target.defaults or target.system or target.model.entry.upstream_model):
            await self._json()
        if target.system:
            splices, overrides = await self._system_prompt(target.system)
        if not target.model.builtin:
            overrides = {**overrides, **await self.take_slot(call, lease, held)}
        headers, (raw_path, splices) = self.headers_for(call, lease), self.edited(call, overrides, splices)

        async def attempt() -> aiohttp.ClientResponse:
            data, size = self.body.payload(splices)
            if size:
                headers["Content-Length"] = str(size)
            return await lease.endpoint.send(self.method, raw_path, headers, data if size else None)

        try:
            response = await connect(lease, attempt)
        except BROKEN as error:
            raise await worker_failed(call, lease, error) from error
        if response.status == 503 and lease.worker and HANDED_BACK_HEADER in response.headers:
            response.close()
            raise HandedBack
        answer = Answer(response, lease, call)
        held.callback(answer.close)
        return answer

    async def take_slot(self, call: Call, lease: Lease, held: AsyncExitStack) -> Mapping[str, Any]:
        """The fields that keep this key's prompt apart from other keys' in a GGUF model's server."""

        async def read_field(name: str, most_bytes: int) -> bytes | None:
            fields, default = await self._json(), call.target.defaults.get(name)
            sent = await fields.text(name, most_bytes)
            return sent if sent is not None or default is None else fields.encode(default)[:most_bytes]

        is_json = self.is_translated or (isinstance(self.fields, JsonBody) and not self.is_socket)
        reader = read_field if is_json else None
        slot = slots_for(lease.worker, call.target.model, call.caller.key_id, self.method, self.raw_path, reader)
        if overrides := await held.enter_async_context(slot):
            await self._json()
        return overrides

    async def _json(self) -> JsonBody:
        if not isinstance(self.fields, JsonBody):
            self.fields = await read_json(self.body)
        return self.fields

    def headers_for(self, call: Call, lease: Lease) -> CIMultiDict[str]:
        model, headers = call.target.model, passed(self.headers, _NOT_TO_WORKER, "sec-websocket-")
        headers[ID_HEADER] = call.id
        if model.builtin:
            headers[_CALL_HEADER] = str(call.serial)
            headers[_MODEL_HEADER] = quote(call.name, errors="replace")
            headers[_PRIORITY_HEADER] = lease.priority
            if call.caller.key:
                headers[_KEY_HEADER] = call.caller.key_id
            if call.adapter:
                headers[_ADAPTER_HEADER] = quote(os.fsencode(call.adapter))
        elif key := model.entry.api_key:
            headers["Authorization"] = f"Bearer {key}"
            if "anthropic-version" in self.headers:
                headers["x-api-key"] = key
        if self.wants_plain_answer:
            headers.popall("Accept-Encoding", None)
        if not self.is_opaque:
            headers.popall("Content-Encoding", None)
            is_json = isinstance(self.fields, JsonBody) and not self.is_socket
            if is_json and "json" not in headers.get("Content-Type", "").lower():
                headers["Content-Type"] = JSON
        return headers

    def edited(
        self, call: Call, overrides: Mapping[str, Any], splices: Sequence[Splice]
    ) -> tuple[str, Sequence[Splice]]:
        """The path with its query, and the body's splices. Fields go in the body if it has any, else in the query."""
        model, defaults, raw_query = call.target.model, call.target.defaults, self.raw_query
        needs_no_name = model.builtin or self.is_translated or "model" in self.values
        name = model.entry.upstream_model or (None if needs_no_name else call.name)
        if (name or defaults or overrides) and not self.is_opaque:
            named, query = {"model": name} if name else {}, self._query or UrlEncodedFields(b"")
            if self.fields is None:
                in_query = query.splices(named, defaults)
            else:
                splices = [*splices, *self.fields.splices({**named, **overrides}, defaults)]
                in_query = query.splices(named, {}) if "model" in query.values else []
            raw_query = apply_splices(raw_query.encode(errors="replace"), in_query).decode()
        path = self.builtin_path if model.builtin else self.raw_path
        return f"{path}?{raw_query}" if raw_query else path, splices

    async def _system_prompt(self, system: str | None) -> tuple[Sequence[Splice], dict[str, Any]]:
        """The splice, or else the field, that gives it to a conversation that has none."""
        fields = self.fields
        if not (system and self.path in _SYSTEM_FIELDS and isinstance(fields, JsonBody)):
            return (), {}
        if any(fields.scan.has_system_message.values()):
            return (), {}
        if name := _SYSTEM_FIELDS[self.path]:
            is_raw = await fields.text("raw", 4) == b"true"  # Ollama's way to send a prompt with no template
            return (), {} if is_raw or await fields.text(name, 2) not in (None, b'""', b"[]") else {name: system}
        if "messages" in fields.scan.has_system_message and (messages := fields.span("messages")):
            first = messages.start + 1
            return [Splice(first, first, fields.encode({"role": "system", "content": system}) + b",")], {}
        return (), {}


def builtin_path(path: str) -> str:
    return _BUILTIN_PATHS.get(path, path)


def posted(path: str, body: Body, fields: Fields | None, content_type: str = JSON) -> Request:
    """A request that the router itself makes."""
    return Request("POST", path, "", CIMultiDictProxy(CIMultiDict({"Content-Type": content_type})), body, fields)


def translated(path: str, body: Body) -> Request:
    request = posted(path, body, None)
    request.is_translated = True
    return request


def headers_to_client(answer: Answer) -> CIMultiDict[str]:
    return passed(answer.headers, HOP_BY_HOP, "access-control-")


def passed(headers: CIMultiDictProxy[str], dropped: frozenset[str], prefix: str) -> CIMultiDict[str]:
    names, kept = tuple(headers), headers.copy()
    if len(names) < len(headers):  # of a name repeated in two spellings, aiohttp's client would send only the last
        spellings = {name.lower(): name for name in names}
        kept = CIMultiDict((spellings[name.lower()], value) for name, value in headers.items())
    for name in _dropped_among(names, dropped, prefix):
        kept.popall(name, None)
    for options in headers.getall("Connection", ()):
        for name in options.split(","):
            kept.popall(name.strip(), None)
    return kept


@lru_cache(maxsize=64)
def _dropped_among(names: tuple[str, ...], dropped: frozenset[str], prefix: str) -> list[str]:
    """A client or a server sends the same names every time."""
    return [name for name in names if name.lower() in dropped or name.lower().startswith(prefix)]
