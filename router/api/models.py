"""Listing, loading and unloading models. Listing loads nothing and counts as no use."""

import asyncio
import time
from typing import Any

from aiohttp import web

from router import tasks
from router.api import guards
from router.api.client import forward
from router.api.service import Service
from router.api.snapshots import encode_listing
from router.calls.caller import Caller
from router.config import Model
from router.errors import NOT_USED_YET, ApiError
from router.models import adapters
from router.models.names import Target
from router.pool.pool import Pool
from workers.contract.voices import OPENAI_VOICES, list_voices

PREFIX = "/v1/models/"
_STARTED = int(time.time())
_STARTED_TEXT = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(_STARTED))


def _card(pool: Pool, name: str, model: Model) -> dict[str, Any]:
    files = pool.registry.located.get(model.name)
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "mlx-swap",
        "state": pool.view.state_of(model.name),
        "kind": pool.view.kind_of(model),
        "alias_of": None if name == model.name else model.name,
        "has_adapter": adapters.of_alias(model, name) is not None,
        "context_length": files.context_length if files else None,
        "quantization": (files and files.details.quantization) or None,
        "capabilities": files.capabilities if files else (),
        # What Anthropic's clients require.
        "type": "model",
        "display_name": name,
        "lifecycle": "active",
        "created_at": _STARTED_TEXT,
    }


async def _targets(request: web.BaseRequest, pool: Pool) -> dict[str, Target]:
    await pool.registry.refresh()
    visible = guards.caller(request, pool.config).visible(pool.registry.names)
    return {name: each for name, each in visible.items() if pool.registry.is_real(each.model.name)}


def _for_client(request: web.BaseRequest, card: dict[str, Any]) -> dict[str, Any]:
    """Anthropic's clients expect an object of their own under `capabilities`, or null."""
    if "anthropic-version" in request.headers:
        return card | {"capabilities": None, "max_input_tokens": card["context_length"]}
    return card


async def list_models(request: web.BaseRequest, service: Service) -> web.Response:
    pool = service.pool
    targets = await _targets(request, pool)
    cards = (_for_client(request, _card(pool, name, each.model)) for name, each in targets.items())
    return web.json_response(body=await encode_listing({"object": "list", "has_more": False}, "data", cards))


async def get_model(request: web.BaseRequest, service: Service) -> web.Response:
    pool, name = service.pool, request.path.removeprefix(PREFIX)
    if not name:
        return await list_models(request, service)
    model = (await guards.caller(request, pool.config).find(pool.registry, name)).model
    if not pool.registry.is_real(model.name):
        raise ApiError(404, "model_not_found", f"{name!r} {NOT_USED_YET}.")
    return web.json_response(_for_client(request, _card(pool, name, model)))


def operated(pool: Pool, caller: Caller, name: str) -> str:
    """The model that an operator means by a name. It may have left the registry, if its worker has yet to go."""
    if pool.view.worker_of(name) is not None and caller.sees(pool.registry.models.get(name, name)):
        return name
    return caller.resolve(pool.registry.names, name).model.name


def _named(request: web.BaseRequest, pool: Pool) -> str:
    name = request.query.get("model_name") or request.query.get("model")
    if not name:
        raise ApiError(400, "missing_model", "Name the model in the query, as ?model_name=NAME.")
    # mlx_audio.server's own page sends the name in quotes.
    return name if pool.registry.names.knows(name) else name.strip('"')


def _switch(request: web.BaseRequest, name: str, default: bool) -> bool:
    value = request.query.get(name, str(default)).lower()
    if value not in ("true", "1", "false", "0"):
        raise ApiError(400, f"invalid_{name}", f"`{name}` must be true or false.")
    return value in ("true", "1")


def _not_managed(name: str) -> ApiError:
    return ApiError(400, "not_managed", f"{name!r} is a `url` model, which the router neither loads nor unloads.")


async def load(request: web.BaseRequest, service: Service) -> web.Response:
    pool = service.pool
    guards.require_admin(request, pool.config)
    call = service.begin_call(request)
    await call.find(name := _named(request, pool))
    if (model := call.target.model).entry.url:
        raise _not_managed(name)
    if not _switch(request, "wait", default=True):
        pool.wish(model)
        answer = {"status": "accepted", "message": f"{model.name} will be loaded", **_card(pool, model.name, model)}
        return web.json_response(answer, status=202)
    server_timing = (await call.load()).server_timing()
    model = call.target.model
    answer = {"status": "success", "message": f"{model.name} is loaded", **_card(pool, model.name, model)}
    return web.json_response(answer, headers={"Server-Timing": server_timing})


async def unload(request: web.BaseRequest, service: Service) -> web.Response:
    pool = service.pool
    name = operated(pool, guards.require_admin(request, pool.config), _named(request, pool))
    force, waits = _switch(request, "force", default=False), _switch(request, "wait", default=True)
    has_worker, model = pool.view.worker_of(name) is not None, pool.registry.models.get(name)
    if model and model.entry.url and not has_worker:
        raise _not_managed(name)
    if has_worker and not waits:
        tasks.spawn(_unload_later(pool, name, force))
    elif not await pool.unload(name, force):
        raise ApiError(404, "not_loaded", f"{name!r} is not loaded.")
    return web.Response(status=204 if waits else 202)


async def _unload_later(pool: Pool, name: str, force: bool) -> None:
    await pool.unload(name, force)


async def _speech_targets(request: web.BaseRequest, pool: Pool) -> dict[str, Target]:
    targets = await _targets(request, pool)
    return {name: each for name, each in targets.items() if pool.view.kind_of(each.model) == "tts"}


async def list_speech_models(request: web.BaseRequest, service: Service) -> web.Response:
    return web.json_response({"models": [{"id": name} for name in await _speech_targets(request, service.pool)]})


async def list_speech_voices(request: web.BaseRequest, service: Service) -> web.StreamResponse:
    pool, name = service.pool, request.query.get("model")
    caller = guards.caller(request, pool.config)
    targets = {name: await caller.find(pool.registry, name)} if name else await _speech_targets(request, pool)
    if name and not targets[name].model.builtin:
        return await forward(request, service)
    located = (pool.registry.located.get(target.model.name) for target in targets.values())
    own: set[str] = set()
    for folder in {files.folder for files in located if files and files.folder}:
        own.update(await asyncio.to_thread(list_voices, folder))

    def cards(names: list[str]) -> list[dict[str, str]]:
        return [{"id": voice, "name": voice} for voice in dict.fromkeys(names)]

    # `data` is what mlx_audio.server's clients read, and `voices` what Open WebUI does.
    listing = {"data": cards(sorted(own)), "voices": cards([*sorted(own), *OPENAI_VOICES])}
    return web.json_response({"object": "list", "model": name, **listing})
