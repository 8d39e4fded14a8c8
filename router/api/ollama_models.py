"""Ollama's routes that list, describe and download models. None of them loads one."""

import asyncio
import time

from aiohttp import web

from router.api import guards
from router.api.client import Client, naming
from router.api.dialects.reply import Reply, json_response
from router.api.service import Service
from router.calls.json_body import slimmed
from router.dialects.documents import JsonObject
from router.dialects.ollama.cards import VERSION, Card
from router.dialects.ollama.pulling import PullWriter
from router.errors import ApiError
from router.models.locate import Located
from router.models.names import Target
from router.pool.pool import Pool

PROGRESS_SECONDS = 0.25
_NAME_FIELDS = ("model", "name")
_KINDS = (None, "chat", "vlm", "embedding")  # those that Ollama has routes for, and unknown ones
_IN_MEMORY = ("loading", "ready", "draining")
_ADVICE = {
    "/api/delete": "To delete a download, run `mlx-swap rm MODEL`.",
    "/api/copy": "To give a model another name, add it to its `aliases` in the registry.",
    "/api/push": "To publish a model, upload its folder to Hugging Face.",
}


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
async def show(client: Client) -> web.Response:
    call = client.call
    if not call.registry.is_real(call.target.model.name):  # at a 404, `ollama run` pulls it
        raise ApiError(404, "model_not_found", f"{call.name!r} is not in the registry, and has not been pulled.")
    card = _card(call.pool, call.target)
    return json_response(card.shown() | ({} if card.kind in _KINDS else {"capabilities": []}))


@naming(_NAME_FIELDS)
async def pull(client: Client) -> web.StreamResponse:
    async with slimmed(client.json) as slim:
        stream = await slim.apply(lambda document: JsonObject(document).get("stream", bool) is not False)
    pool, model = client.call.pool, client.call.target.model
    writer = PullWriter(_card(pool, client.call.target).digest)
    reply, download = Reply(client, writer, stream), asyncio.create_task(pool.download(model))
    try:
        while not (await asyncio.wait([download], timeout=PROGRESS_SECONDS))[0]:
            progress = (pool.view.model(model.name) or {}).get("download")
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
    return Card(target.name, model.name, pool.view.kind_of(model), pool.registry.located.get(model.name) or Located())
