"""The requests that HAProxy couldn't route: find the model's name, place it, and carry this one request there."""

import asyncio
import contextlib
import json
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web
from multidict import CIMultiDict

from router.calls import sockets
from router.calls.body import BLOCK_BYTES, SMALL_BYTES, Body
from router.calls.reading import UPSTREAM_PREFIX, read_body, request_of
from router.calls.request import HOP_BY_HOP, passed
from router.config.schema import Settings
from router.errors import ApiError
from router.front.haproxy_config import STORED_ID
from router.front.machines import Lost, Machine, Reply, offer_path
from router.front.protocol import CONVERSATION_HEADER, DECLINED_HEADER, MACHINE_HEADER, NEW, Offer
from router.front.visit import Visit
from router.models.names import LONGEST_NAME
from router.pool.endpoint import NotConnected

Sent = TypeVar("Sent")

_NOT_TO_ROUTER = HOP_BY_HOP | {"content-length", "expect"}
_NAME_FIELDS = {"/api/show": ("model", "name"), "/api/pull": ("model", "name"), "/v1/models": ("model_name", "model")}
_STORED_ID = re.compile(STORED_ID.encode())
_LONGEST_REFERENCE_BYTES = 1024


class _Declined(Exception):
    """The router has not begun the request."""

    def __init__(self, error: ApiError) -> None:
        self.error = error


async def forward(visit: Visit) -> web.StreamResponse:
    http, front = visit.http, visit.front
    if (http.content_length or 0) > SMALL_BYTES or "Transfer-Encoding" in http.headers:
        await visit.accepted("/api/version")  # so that a bad key can't fill the disk
    most_bytes = max(
        (each.report.max_body_bytes for each in front.machines.values() if each.report), default=SMALL_BYTES
    )
    is_opaque = http.path.startswith(UPSTREAM_PREFIX)
    with contextlib.closing(Body(front.spool, most_bytes)) as body:
        settings = Settings.model_construct(max_body_size=most_bytes)
        try:
            fields = await read_body(http, body, settings, opaque=is_opaque)
        except ApiError:
            await visit.accepted("/api/version")  # a bad key comes first, as at a router
            raise
        values = {**http.query, **request_of(http, body, fields).values}
        name = next((values[field] for field in _NAME_FIELDS.get(http.path, ("model",)) if values.get(field)), None)
        headers = passed(
            http.headers, _NOT_TO_ROUTER | (frozenset() if is_opaque else {"content-encoding"}), "sec-websocket-"
        )
        if body.size:
            headers["Content-Length"] = str(body.size)

        async def send(machine: Machine) -> aiohttp.ClientResponse:
            data = body.payload(())[0] if body.size else None
            response = await machine.endpoint.send(http.method, http.rel_url.raw_path_qs, headers, data)
            if DECLINED_HEADER in response.headers:
                async with response:
                    raise _Declined((await Reply.read(machine, response)).error())
            return response

        tag = await _referenced_tag(body) if http.path.startswith("/v1/responses") else None
        machine, response = await _place(visit, name if isinstance(name, str) else None, send, tag)
        return await pass_on(visit, machine, response)


async def to_any(visit: Visit, among: Iterable[Machine] | None = None) -> web.StreamResponse:
    """For a request with no body, which only reads. The first machine that accepts its key answers it."""
    http, refusals = visit.http, []
    headers = passed(http.headers, _NOT_TO_ROUTER, "sec-websocket-")
    for machine in among or sorted(visit.front.reachable, key=lambda each: each.state != "up"):
        with contextlib.suppress(Lost, NotConnected):
            async with machine.watching():
                response = await machine.endpoint.send(http.method, http.rel_url.raw_path_qs, headers, None)
                if DECLINED_HEADER in response.headers:
                    refusals.append(await Reply.read(machine, response))
                    continue
            return await pass_on(visit, machine, response)
    raise visit.refusal(refusals)


async def pass_on(visit: Visit, machine: Machine, answer: aiohttp.ClientResponse) -> web.StreamResponse:
    headers = passed(answer.headers, HOP_BY_HOP, "x-front")
    headers[MACHINE_HEADER] = machine.name
    response = web.StreamResponse(status=answer.status, reason=answer.reason, headers=headers)
    try:
        async with machine.watching(), answer:
            await response.prepare(visit.http)
            async for piece in answer.content.iter_any():
                await response.write(piece)
    except Lost:
        if visit.http.transport:
            visit.http.transport.abort()  # so that no client takes it for a whole answer
    return response


async def _place(
    visit: Visit, name: str | None, send: Callable[[Machine], Awaitable[Sent]], tag: str | None = None
) -> tuple[Machine, Sent]:
    """Send a request to the best machine, and on to the next for as long as none has begun it."""
    http, front = visit.http, visit.front
    name = name and name[: LONGEST_NAME + 1]
    replies = await visit.ask(offer_path(http.rel_url.raw_path[: 2 * LONGEST_NAME], name))
    offers = {reply.machine.number: reply.offer() for reply in replies if reply.is_ok}
    if not offers:
        if nameless := [each.machine for each in replies if each.error().code == "missing_model"]:
            with contextlib.suppress(NotConnected, _Declined):
                async with nameless[0].watching():
                    return nameless[0], await send(nameless[0])  # it can say best what is wrong with the request
        raise visit.refusal(replies)
    turn = http.headers.get(CONVERSATION_HEADER, "")
    is_new = turn == NEW and not (
        http.path.startswith("/v1/responses") and any(each.copy.keeps_responses for each in offers.values())
    )
    owners = {number for number, machine in front.machines.items() if machine.report and machine.report.tag == tag}
    declined: dict[int, ApiError] = {}
    while True:
        left = {number: offer for number, offer in offers.items() if number not in declined}
        owned = {number: offer for number, offer in left.items() if number in owners and not offer.too_large}
        number = front.placement.choose(
            name or "", owned or left, stay_on=int(turn) if turn.isdecimal() else None, is_new=is_new
        )
        if number is None:
            raise _nowhere(visit, offers, declined)
        machine, offer = front.machines[number], offers[number]
        try:
            # Describing or downloading a model takes no room.
            with contextlib.nullcontext() if http.path in ("/api/show", "/api/pull") else front.sending(machine, offer):
                async with machine.watching():
                    sent = await send(machine)
        except NotConnected:
            declined[number] = ApiError(503, "no_machine", f"{machine.name} can't be reached. Try again shortly.", 5)
        except _Declined as refusal:
            declined[number] = refusal.error
        else:
            if name and name not in (offer.copy.model, *offer.copy.aliases):
                front.placement.learn(name, offer.copy.model)
            return machine, sent


def _nowhere(visit: Visit, offers: dict[int, Offer], declined: dict[int, ApiError]) -> ApiError:
    if other := next((error for error in declined.values() if error.status != 507), None):
        return other
    causes = {number: offer.too_large for number, offer in offers.items() if offer.too_large}
    causes |= {number: error.message for number, error in declined.items()}
    if len(causes) < len(offers):  # one has gone down since its offer
        return ApiError(503, "no_machine", f"The model's machine is down. Try again shortly.{visit.absent()}", 5)
    figures = " ".join(f"On {visit.front.machines[number].name}, {cause}" for number, cause in sorted(causes.items()))
    return ApiError(507, "insufficient_memory", f"It fits on no machine that has it. {figures}{visit.absent()}")


async def _referenced_tag(body: Body) -> str | None:
    """Of the router that made the last stored response or item that the request refers to."""
    tags: list[bytes] = []
    for start in range(0, body.size, BLOCK_BYTES):
        block = await body.fetch(start, min(body.size, start + BLOCK_BYTES + _LONGEST_REFERENCE_BYTES))
        tags = _STORED_ID.findall(block) or tags
    return tags[-1].decode() if tags else None


async def forward_socket(visit: Visit) -> web.StreamResponse:
    http, protocols = visit.http, sockets.protocols_without_key(visit.http)
    if not web.WebSocketResponse().can_prepare(http):
        raise ApiError(400, "invalid_handshake", "This is not a valid WebSocket handshake.")
    is_session = sockets.is_unnamed_session(http)
    if not (is_session or http.path == sockets.NAMED_IN_FIRST_MESSAGE):
        machine, upstream = await _open_socket(visit, http.query.get("model") or None)
        async with upstream:
            client = await sockets.accept(http, [upstream.protocol] if upstream.protocol else [], visit.id)
            return await _join(machine, client, upstream, skips_greeting=False)
    await visit.accepted("/api/version")
    client = await sockets.accept(http, protocols[:1], visit.id)
    try:
        if is_session:
            await client.send_json(sockets.greeting(http))
        first = await sockets.first_message(client)
        machine, upstream = await _open_named_by(visit, first, is_session)
    except ApiError as error:
        await sockets.close_with_error(client, error)
        return client
    async with upstream:
        if first is not None:
            await sockets.send(upstream, first)
        return await _join(machine, client, upstream, skips_greeting=is_session)


async def _open_named_by(
    visit: Visit, first: str | bytes | None, is_session: bool
) -> tuple[Machine, aiohttp.ClientWebSocketResponse]:
    update = sockets.SessionUpdate.of(first)
    name = (update.name if update else None) if is_session else _model_in(first) or visit.http.query.get("model")
    try:
        return await _open_socket(visit, name)
    except ApiError as error:
        # Clients send OpenAI's names out of habit, and a router then takes its default.
        if not (is_session and error.status == 404 and name and name.startswith(sockets.OPENAI_MODELS)):
            raise
        return await _open_socket(visit, None)


def _model_in(message: str | bytes | None) -> str | None:
    with contextlib.suppress(ValueError, RecursionError, AttributeError):
        if (
            isinstance(message, str)
            and len(message) <= BLOCK_BYTES
            and isinstance(name := json.loads(message).get("model"), str)
        ):
            return name
    return None


async def _open_socket(visit: Visit, name: str | None) -> tuple[Machine, aiohttp.ClientWebSocketResponse]:
    http = visit.http
    headers: CIMultiDict[str] = passed(http.headers, _NOT_TO_ROUTER, "sec-websocket-")

    async def connect(machine: Machine) -> aiohttp.ClientWebSocketResponse:
        try:
            path, offered = http.rel_url.raw_path_qs, sockets.offered_protocols(http)
            return await machine.endpoint.open_socket(path, headers, offered, sockets.REFUSED_BYTES)
        except aiohttp.WSServerHandshakeError as refusal:
            declined = refusal.headers.get(DECLINED_HEADER) if refusal.headers else None
            status = int(declined or refusal.status)
            error = ApiError(max(status, 400), "socket_refused", f"{machine.name} refused the WebSocket with {status}.")
            raise (_Declined(error) if declined else error) from refusal

    return await _place(visit, name, connect)


async def _join(
    machine: Machine, client: web.WebSocketResponse, upstream: aiohttp.ClientWebSocketResponse, *, skips_greeting: bool
) -> web.WebSocketResponse:
    async def pump(source: sockets.Socket, sink: sockets.Socket, skips_first: bool) -> None:
        while (message := await source.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            if not skips_first:
                await sockets.send(sink, message.data)
            skips_first = False
        if message.type is WSMsgType.CLOSE and message.data not in sockets.UNSENDABLE_CODES:
            closing.append((message.data or WSCloseCode.OK, message.extra or ""))

    closing: list[tuple[int, str]] = []
    pumps = [
        asyncio.create_task(each) for each in (pump(client, upstream, False), pump(upstream, client, skips_greeting))
    ]
    try:
        with contextlib.suppress(Lost):
            async with machine.watching():
                await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
    finally:
        has_client_left = pumps[0].done()
        for each in pumps:
            each.cancel()
    if closing or has_client_left:
        for end in (upstream, client):
            await sockets.close(end, *(closing[0] if closing else (WSCloseCode.GOING_AWAY, "")))
    else:
        await sockets.close_with_error(client, Lost(machine))
    return client
