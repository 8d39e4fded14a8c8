"""The routes that reach a model as they are, over HTTP or a WebSocket."""

import asyncio

from aiohttp import WSMsgType, web

from router.api import guards
from router.api.calls import SOCKET_OPENED, Counted
from router.api.service import Service
from router.calls import sockets
from router.calls.body import BLOCK_BYTES
from router.calls.call import Call, make_call, wants_socket
from router.calls.exchange import exchange
from router.calls.json_fields import read_json
from router.calls.relay import Relay
from router.dialects.errors import error_body
from router.errors import ApiError

# The WebSocket that names its model in its first message.
NAMED_LATER_ROUTE = "/v1/audio/transcriptions/realtime"
FIRST_MESSAGE_SECONDS = 30.0


async def forward(request: web.BaseRequest, service: Service) -> web.StreamResponse:
    caller, is_socket = guards.caller(request, service.pool.config), wants_socket(request)
    with Counted(service, request.path, caller, is_socket=is_socket) as counted:
        if is_socket:
            return await _relay_socket(request, service, counted)
        return await relay(request, service, await counted.read(request))


async def relay(request: web.BaseRequest, service: Service, call: Call) -> web.StreamResponse:
    client = Relay(request, guards.cors_headers(request, service.pool.config))
    try:
        async with exchange(service.switchboard, call) as answer:
            return await client.pass_on(answer)
    except ApiError as error:
        if client.response is None:
            raise
        call.outcome.status = error.status
        return await client.break_off(error_body(request.path, error))


async def _relay_socket(request: web.BaseRequest, service: Service, counted: Counted) -> web.StreamResponse:
    if not web.WebSocketResponse().can_prepare(request):
        raise ApiError(400, "invalid_handshake", "This is not a valid WebSocket handshake.")
    bridge = sockets.SocketRelay(request, service.switchboard)
    try:
        if request.path == NAMED_LATER_ROUTE:
            client = await bridge.accept(sockets.protocols_without_key(request)[:1])
            call = await _read_first_message(request, service, client, counted)
        else:
            call = await counted.read(request)
        counted.outcome.status = SOCKET_OPENED
        await bridge.run(call)
    except ApiError as error:
        if bridge.client is None:
            raise
        counted.outcome.status = error.status
        error.message = counted.caller.censor(error.message, service.pool.registry.names)
        await sockets.close_with_error(bridge.client, error)
    assert bridge.client is not None
    return bridge.client


async def _read_first_message(
    request: web.BaseRequest, service: Service, client: web.WebSocketResponse, counted: Counted
) -> Call:
    problem = ApiError(400, "missing_model", 'The first message must be a JSON object, like {"model": "whisper"}.')
    try:
        async with asyncio.timeout(FIRST_MESSAGE_SECONDS):
            message = await client.receive()
    except TimeoutError as error:
        raise problem from error
    text = message.data if message.type is WSMsgType.TEXT else ""
    if len(text) > BLOCK_BYTES or not text.lstrip().startswith("{"):
        raise problem
    counted.body.append(text.encode())
    fields = await read_json(counted.body)
    return await make_call(request, service.pool.registry, counted.caller, counted.outcome, counted.body, fields)
