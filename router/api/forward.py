"""The routes that reach a model."""

import asyncio
import logging

from aiohttp import WSMsgType, web

from router.api import guards
from router.api.service import Service
from router.api.traffic import Observation
from router.errors import ApiError
from router.pool.lease import Lease
from router.proxy import sockets
from router.proxy.body import BLOCK_BYTES, Body, apply_splices
from router.proxy.call import UPSTREAM_PREFIX, Call, make_call, read_call, upstream_call, wants_socket
from router.proxy.json_fields import JsonFields, parse_small
from router.proxy.receive import receive
from router.proxy.relay import Relay, Unreached
from router.scheduler.events import Wedged

log = logging.getLogger(__name__)

MOST_WORKERS_TRIED = 3
# The WebSocket that names its model in its first message.
NAMED_LATER_ROUTE = "/v1/audio/transcriptions/realtime"
FIRST_MESSAGE_SECONDS = 30.0
CLIENT_LEFT = 499


async def forward(request: web.BaseRequest, service: Service) -> web.StreamResponse:
    pool = service.pool
    seen = Observation(request.path, pool.clock.now())
    body = Body(service.spool, pool.registry.config.settings.max_body_size)
    is_socket = wants_socket(request)
    service.forwarding += not is_socket
    try:
        if is_socket:
            return await _forward_socket(request, service, body, seen)
        return await _forward_http(request, service, await _read(request, service, body, seen), seen)
    except ApiError as error:
        seen.status = error.status
        raise
    except asyncio.CancelledError:
        seen.status = seen.status if seen.status == 101 else CLIENT_LEFT
        raise
    finally:
        body.close()
        service.forwarding -= not is_socket
        service.metrics.traffic.observe(seen)
        log.debug("%s %s for %s: %s", request.method, request.path, seen.model, seen.status)


async def _read(request: web.BaseRequest, service: Service, body: Body, seen: Observation) -> Call:
    registry = service.pool.registry
    if not request.path.startswith(UPSTREAM_PREFIX):
        return _admit(request, service, await read_call(request, registry.names, body), seen)
    call = _admit(request, service, upstream_call(request, registry.names), seen)
    await receive(request, body, registry.config.settings, opaque=True)
    call.body = body
    return call


def _admit(request: web.BaseRequest, service: Service, call: Call, seen: Observation) -> Call:
    seen.model = call.model.name
    if call.keep_alive_seconds is not None and not guards.is_admin(request, service.pool.registry.config):
        call.keep_alive_seconds = None
    return call


async def _forward_http(
    request: web.BaseRequest, service: Service, call: Call, seen: Observation
) -> web.StreamResponse:
    relay = Relay(request, call, guards.cors_headers(request, service.pool.registry.config))
    tries_left = MOST_WORKERS_TRIED
    while True:
        lease = seen.lease = Lease(service.pool, call.model, call.route, call.label, call.keep_alive_seconds)
        try:
            async with lease:
                try:
                    response = await relay.run(lease)
                except Unreached as error:
                    if lease.worker:  # before the lease ends, so that no other request is given this worker
                        service.pool.dispatch(Wedged(lease.worker.id, error.message))
                    raise
        except ApiError as error:
            tries_left -= 1
            if isinstance(error, Unreached) and lease.worker and tries_left:
                continue
            if relay.response is None:
                error.server_timing = lease.server_timing()
                raise
            seen.status = error.status
            return await relay.break_off(error)
        seen.status, seen.first_byte_at = response.status, relay.first_byte_at
        return response


async def _forward_socket(
    request: web.BaseRequest, service: Service, body: Body, seen: Observation
) -> web.StreamResponse:
    if not web.WebSocketResponse().can_prepare(request):
        raise ApiError(400, "invalid_handshake", "This is not a valid WebSocket handshake.")
    client, first_message, relay = None, None, None
    try:
        if request.path == NAMED_LATER_ROUTE:
            client = await sockets.accept(request, sockets.protocols_without_key(request)[:1])
            call, first_message = await _read_first_message(request, service, client, body)
            _admit(request, service, call, seen)
        else:
            call = await _read(request, service, body, seen)
        relay = sockets.SocketRelay(request, call, service.pool, client)
        seen.status = 101
        await relay.run(first_message)
    except ApiError as error:
        client = relay.client if relay else client
        if client is None:
            raise
        seen.status = error.status
        await sockets.close_with_error(client, error)
        return client
    assert relay.client is not None
    return relay.client


async def _read_first_message(
    request: web.BaseRequest, service: Service, client: web.WebSocketResponse, body: Body
) -> tuple[Call, str]:
    problem = ApiError(400, "missing_model", 'The first message must be a JSON object, like {"model": "whisper"}.')
    try:
        message = await asyncio.wait_for(client.receive(), FIRST_MESSAGE_SECONDS)
    except TimeoutError as error:
        raise problem from error
    if (
        message.type is not WSMsgType.TEXT
        or len(message.data) > BLOCK_BYTES
        or not message.data.lstrip().startswith("{")
    ):
        raise problem
    body.append(raw := message.data.encode())
    call = make_call(request, service.pool.registry.names, body, JsonFields(parse_small(raw), body), is_json=False)
    return call, apply_splices(raw, call.splices or ()).decode()
