"""Ollama's routes that reach a model."""

import time
from collections.abc import Callable
from functools import partial

from aiohttp import web

from router.api import guards
from router.api.client import Client, for_model, raise_refusal
from router.api.dialects.reply import Reply, json_response, speaks, translate_into
from router.calls.reading import keep_alive_seconds
from router.calls.request import translated
from router.dialects.chat_request import Destination
from router.dialects.documents import Json
from router.dialects.ollama import embeddings
from router.dialects.ollama.answer import OllamaWriter
from router.dialects.ollama.request import OllamaPlan, translate_chat, translate_generate
from router.dialects.writer import Stamp


@for_model
async def chat(client: Client) -> web.StreamResponse:
    return await _answer(client, translate_chat)


@for_model
async def generate(client: Client) -> web.StreamResponse:
    return await _answer(client, translate_generate)


@for_model
async def embed(client: Client) -> web.StreamResponse:
    if speaks(client, "ollama"):
        return await client.relay()
    began_ns = time.monotonic_ns()
    translate = partial(embeddings.translate, is_old_form=client.http.path == "/api/embeddings")
    body, plan = await translate_into(client, translate)
    if not plan.input_count:
        await _load_or_unload(client)
        return json_response(embeddings.empty_answer(plan))
    writer, result = embeddings.EmbeddingsWriter(plan), client.call.new_body()
    await result.fill(writer.begin())
    async with client.call.open(translated(plan.path, body)) as answer:
        await raise_refusal(answer)
        async for data in answer:
            await result.fill(writer.feed(data))
    lease = answer.lease
    await result.fill(
        writer.end(time.monotonic_ns() - began_ns, round((lease.queue_seconds + lease.load_seconds) * 1e9))
    )
    await result.finish()
    return await client.send_body(result, {"Content-Type": "application/json", "Server-Timing": lease.server_timing()})


async def _answer(
    client: Client, translate: Callable[[Json, Destination], tuple[bytes, OllamaPlan]]
) -> web.StreamResponse:
    if speaks(client, "ollama"):
        return await client.relay()
    (body, plan), stamp = await translate_into(client, translate), Stamp()
    writer = OllamaWriter(plan, stamp)
    if plan.is_empty:
        return json_response(writer.without_text(await _load_or_unload(client)))
    reply = Reply(client, writer, plan.stream)
    await reply.add(await reply.follow(plan.path, body, stamp))
    return await reply.end()


async def _load_or_unload(client: Client) -> str:
    """What a request with nothing to answer asks for. Returns which it was."""
    call, keep_alive = client.call, client.request.values.get("keep_alive")
    if keep_alive is None or keep_alive_seconds(keep_alive) != 0:
        await call.load()
        return "load"
    guards.require_admin(client.http, call.pool.config)
    if not call.target.model.entry.url:
        await call.pool.unload(call.target.model.name, force=False)
    return "unload"
