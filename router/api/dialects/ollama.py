"""The routes of Ollama's API: those that reach a model, and those that list, describe and download models."""

import asyncio
import logging
import time
from dataclasses import replace
from functools import partial

from aiohttp import web

from router.api import guards
from router.api.client import Client, for_model, naming, raise_refusal
from router.api.dialects.attachments import send_fitted
from router.api.dialects.reply import Reply, destination_of, json_response, speaks, translate_into
from router.api.service import Service
from router.calls.body import Body
from router.calls.json_body import slimmed
from router.calls.reading import keep_alive_seconds
from router.calls.request import translated
from router.dialects.documents import JsonObject
from router.dialects.ollama import context, embeddings
from router.dialects.ollama.answer import OllamaWriter
from router.dialects.ollama.models import VERSION, Card, PullWriter
from router.dialects.ollama.request import OllamaPlan, translate_chat, translate_generate
from router.dialects.writer import Stamp
from router.errors import ApiError
from router.models.locate import Located
from router.models.names import Target
from router.pool.pool import Pool

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 0.25
_NAME_FIELDS = ("model", "name")
_KINDS = (None, "chat", "vlm", "embedding")  # those that Ollama has routes for, and unknown ones
_IN_MEMORY = ("loading", "ready", "draining")
_ADVICE = {
    "/api/delete": "To delete a download, run `mlx-swap rm MODEL`.",
    "/api/copy": "To give a model another name, add it to its `aliases` in the registry.",
    "/api/push": "To publish a model, upload its folder to Hugging Face.",
}


@for_model
async def chat(client: Client) -> web.StreamResponse:
    if speaks(client, "ollama"):
        return await client.relay()
    return await _answer(client, *await translate_into(client, translate_chat))


@for_model
async def generate(client: Client) -> web.StreamResponse:
    if speaks(client, "ollama"):
        return await client.relay()
    return await _answer(client, *await _translate_generate(client))


async def _translate_generate(client: Client) -> tuple[Body, OllamaPlan, Body]:
    """The history goes into a body too, since the request may wait for long, among many others."""
    body, history, destination = client.call.new_body(), client.call.new_body(), destination_of(client.call)
    async with slimmed(client.json) as slim:
        text, plan = await slim.apply(lambda document: translate_generate(document, destination))
        await slim.write(text, body)
        await slim.write(plan.history, history)
    return body, replace(plan, history=b""), history


async def _answer(client: Client, body: Body, plan: OllamaPlan, history: Body | None = None) -> web.StreamResponse:
    writer = OllamaWriter(plan, stamp := Stamp())
    if plan.is_empty:
        return json_response(writer.without_text(await _load_or_unload(client)))
    if plan.ignored_options:
        log.info(
            "ignored Ollama's options %s in a request for %s", ", ".join(map(repr, plan.ignored_options)), plan.model
        )
    reply = Reply(client, writer, plan.stream)
    *calls, ending = await send_fitted(client.call, body, lambda fitted: reply.follow(plan.path, fitted, stamp))
    await reply.add(calls)
    if history and 0 < history.size <= context.LARGEST_TEXT_BYTES:
        writer.context = await asyncio.to_thread(context.pack, await history.fetch(0, history.size), writer.reply())
    await reply.add([ending])
    return await reply.end()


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
        timing, waited_seconds = answer.lease.server_timing(), answer.lease.queue_seconds + answer.lease.load_seconds
        async for data in answer:
            await result.fill(writer.feed(data))
    await result.fill(writer.end(time.monotonic_ns() - began_ns, round(waited_seconds * 1e9)))
    await result.finish()
    return await client.send_body(result, {"Content-Type": "application/json", "Server-Timing": timing})


async def _load_or_unload(client: Client) -> str:
    """What a request with nothing to answer asks for. Returns which it was."""
    pool, model, keep_alive = client.service.pool, client.call.target.model, client.request.values.get("keep_alive")
    if keep_alive is None or keep_alive_seconds(keep_alive) != 0:
        await client.call.load()
        return "load"
    guards.require_admin(client.http, pool.config)
    if not model.entry.url:
        await pool.unload(model.name, force=False)
    return "unload"


async def version(_: web.BaseRequest, __: Service) -> web.Response:
    return json_response({"version": VERSION})


async def tags(request: web.BaseRequest, service: Service) -> web.Response:
    await service.pool.registry.refresh()
    cards = [_card(service.pool, target) for target in _visible(request, service.pool)]
    return json_response({"models": [card.listed() for card in cards if card.kind in _KINDS]})


async def ps(request: web.BaseRequest, service: Service) -> web.Response:
    """Each model once, under the first name that the key may use. Speech models are here too, as they take memory."""
    pool, models = service.pool, []
    loaded = {each["id"]: each for each in pool.view.active_models() if each["state"] in _IN_MEMORY}
    for target in _visible(request, pool):
        if not target.model.entry.url and (status := loaded.pop(target.model.name, None)):
            size_bytes = status["memory_bytes"] or status["charged_bytes"]
            models.append(_card(pool, target).running(size_bytes, time.time(), status["expires_in_seconds"]))
    return json_response({"models": models})


@naming(_NAME_FIELDS)
async def show(client: Client) -> web.StreamResponse:
    pool, call = client.service.pool, client.call
    if not pool.registry.is_real(call.target.model.name):  # at a 404, `ollama run` pulls it
        raise ApiError(404, "model_not_found", f"{call.name!r} is not in the registry, and has not been pulled.")
    card = _card(pool, call.target)
    return json_response(card.shown() | ({} if card.kind in _KINDS else {"capabilities": []}))


@naming(_NAME_FIELDS)
async def pull(client: Client) -> web.StreamResponse:
    async with slimmed(client.json) as slim:
        stream = await slim.apply(lambda document: JsonObject(document).get("stream", bool) is not False)
    pool, target = client.service.pool, client.call.target
    writer = PullWriter(_card(pool, target).digest)
    reply = Reply(client, writer, stream)
    download = asyncio.create_task(pool.download(target.model, ends_with_caller=True))
    try:
        while not (await asyncio.wait([download], timeout=PROGRESS_SECONDS))[0]:
            progress = (pool.view.model(target.model.name) or {}).get("download")
            if progress and progress["total_bytes"]:
                writer.done_bytes, writer.total_bytes = progress["done_bytes"], progress["total_bytes"]
                await reply.send(writer.sign_of_life)
        await download
    finally:
        download.cancel()
    await reply.send(writer.succeed)
    return await reply.end()


async def refuse(request: web.BaseRequest, _: Service) -> web.Response:
    advice = _ADVICE.get(request.path, "To add a model, or one with other defaults, write an entry in the registry.")
    raise ApiError(
        501, "not_supported", f"This is mlx-swap, which doesn't change models through Ollama's API. {advice}"
    )


def _visible(request: web.BaseRequest, pool: Pool) -> list[Target]:
    targets = guards.caller(request, pool.config).visible(pool.registry.names)
    return [target for target in targets.values() if pool.registry.is_real(target.model.name)]


def _card(pool: Pool, target: Target) -> Card:
    model = target.model
    files = pool.registry.located.get(model.name) or Located()
    return Card(target.name, model.name, pool.view.kind_of(model), files, target.system)
