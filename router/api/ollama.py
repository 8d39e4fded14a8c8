"""Ollama's routes that reach a model."""

import time
from collections.abc import Callable
from functools import partial

from aiohttp import web

from router.api import guards
from router.api.calls import ask, incoming, load_now
from router.api.forward import relay
from router.api.service import Service
from router.api.translate_answer import Reply, json_response, raise_refusal, speaks
from router.api.translate_body import empty_body, finish, translate_into
from router.calls.body import Body
from router.calls.call import Call, keep_alive_seconds
from router.dialects.chat_request import Destination
from router.dialects.documents import Json
from router.dialects.ollama import embeddings
from router.dialects.ollama.answer import OllamaWriter
from router.dialects.ollama.request import OllamaPlan, translate_chat, translate_generate
from router.dialects.writer import Stamp


async def chat(request: web.BaseRequest, service: Service) -> web.StreamResponse:
    return await _answer(request, service, translate_chat)


async def generate(request: web.BaseRequest, service: Service) -> web.StreamResponse:
    return await _answer(request, service, translate_generate)


async def embed(request: web.BaseRequest, service: Service) -> web.StreamResponse:
    async with incoming(request, service) as call, empty_body(service) as body, empty_body(service) as result:
        if speaks(call, "ollama"):
            return await relay(request, service, call)
        began_ns = time.monotonic_ns()
        translate = partial(embeddings.translate, is_old_form=request.path == "/api/embeddings")
        plan = await translate_into(body, call, translate)
        if not plan.input_count:
            await _load_or_unload(request, service, call)
            return json_response(embeddings.empty_answer(plan))
        writer = embeddings.EmbeddingsWriter(plan)
        await result.fill(writer.begin())
        async with ask(service, call.name, plan.path, body, within=call) as answer:
            await raise_refusal(answer)
            async for data in answer:
                await result.fill(writer.feed(data))
        waited_ns = round((answer.queue_seconds + answer.load_seconds) * 1e9)
        await result.fill(writer.end(time.monotonic_ns() - began_ns, waited_ns))
        await finish(result)
        return await _send(request, service, result, answer.server_timing)


async def _answer(
    request: web.BaseRequest, service: Service, translate: Callable[[Json, Destination], tuple[bytes, OllamaPlan]]
) -> web.StreamResponse:
    async with incoming(request, service) as call, empty_body(service) as body:
        if speaks(call, "ollama"):
            return await relay(request, service, call)
        plan, stamp = await translate_into(body, call, translate), Stamp()
        writer = OllamaWriter(plan, stamp)
        if plan.is_empty:
            return json_response(writer.without_text(await _load_or_unload(request, service, call)))
        return await Reply(request, service, call, writer, plan.stream).give_answer(plan.path, body, stamp)


async def _load_or_unload(request: web.BaseRequest, service: Service, call: Call) -> str:
    """What a request with nothing to answer asks for. Returns which it was."""
    keep_alive = call.fields.values.get("keep_alive") if call.fields else None
    if keep_alive is None or keep_alive_seconds(keep_alive) != 0:
        await load_now(service, call)
        return "load"
    guards.require_admin(request, service.pool.config)
    if not call.target.model.entry.url:
        await service.pool.unload(call.target.model.name, force=False)
    return "unload"


async def _send(request: web.BaseRequest, service: Service, result: Body, server_timing: str) -> web.StreamResponse:
    own = {"Content-Type": "application/json", "Content-Length": str(result.size), "Server-Timing": server_timing}
    response = web.StreamResponse(headers=guards.cors_headers(request, service.pool.config) | own)
    await response.prepare(request)
    async for block in result.blocks(0, result.size):
        await response.write(block)
    await response.write_eof()
    return response
