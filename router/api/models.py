"""Listing, loading and unloading models. Listing loads nothing and counts as no use."""

import asyncio
import time
from typing import Any

from aiohttp import web

from router.api import guards, status
from router.api.forward import forward
from router.api.service import Service
from router.config import Model
from router.errors import ApiError
from router.models.names import Target
from router.pool.lease import Lease
from router.pool.pool import Pool
from workers.contract.voices import OPENAI_VOICES, list_voices

PREFIX = "/v1/models/"
_STARTED = int(time.time())


def _card(pool: Pool, name: str, model: Model) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "mlx-swap",
        "state": status.state_of(pool, model.name),
        "kind": status.kind_of(pool, model),
        "alias_of": None if name == model.name else model.name,
        # What Anthropic's clients require.
        "type": "model",
        "display_name": name,
        "lifecycle": "active",
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(_STARTED)),
    }


def _targets(pool: Pool) -> dict[str, Target]:
    return {name: each for name, each in pool.registry.names.targets.items() if pool.registry.is_real(each.model.name)}


async def list_models(request: web.BaseRequest, service: Service) -> web.Response:
    pool = service.pool
    cards = [_card(pool, name, target.model) for name, target in _targets(pool).items()]
    return web.json_response({"object": "list", "data": cards, "has_more": False})


async def get_model(request: web.BaseRequest, service: Service) -> web.Response:
    pool, name = service.pool, request.path.removeprefix(PREFIX)
    if not name:
        return await list_models(request, service)
    model = pool.registry.names.resolve(name).model
    if not pool.registry.is_real(model.name):
        raise ApiError(404, "model_not_found", f"{name!r} is not in the registry, and has not been used yet.")
    return web.json_response(_card(pool, name, model))


def _managed(request: web.BaseRequest, pool: Pool) -> Model:
    guards.require_admin(request, pool.registry.config)
    name = request.query.get("model_name") or request.query.get("model")
    if not name:
        raise ApiError(400, "missing_model", "Name the model in the query, as ?model_name=NAME.")
    # mlx_audio.server's own page sends the name in quotes.
    model = pool.registry.names.resolve(name if pool.registry.names.knows(name) else name.strip('"')).model
    if model.entry.url:
        raise ApiError(400, "not_managed", f"{name!r} is a `url` model, which the router neither loads nor unloads.")
    return model


async def load(request: web.BaseRequest, service: Service) -> web.Response:
    pool = service.pool
    model = _managed(request, pool)
    async with Lease(pool, model, None, "an operator's load", uncapped=True) as lease:
        answer = {"status": "success", "message": f"{model.name} is loaded", **_card(pool, model.name, model)}
        return web.json_response(answer, headers={"Server-Timing": lease.server_timing()})


async def unload(request: web.BaseRequest, service: Service) -> web.Response:
    pool = service.pool
    model = _managed(request, pool)
    force = request.query.get("force", "false").lower()
    if force not in ("true", "1", "false", "0"):
        raise ApiError(400, "invalid_force", "`force` must be true or false.")
    if not await pool.unload(model.name, force in ("true", "1")):
        raise ApiError(404, "not_loaded", f"{model.name!r} is not loaded.")
    return web.Response(status=204)


def _speech_targets(pool: Pool) -> dict[str, Target]:
    return {name: each for name, each in _targets(pool).items() if status.kind_of(pool, each.model) == "tts"}


async def list_speech_models(request: web.BaseRequest, service: Service) -> web.Response:
    return web.json_response({"models": [{"id": name} for name in _speech_targets(service.pool)]})


async def list_speech_voices(request: web.BaseRequest, service: Service) -> web.StreamResponse:
    pool, name = service.pool, request.query.get("model")
    targets = [pool.registry.names.resolve(name)] if name else list(_speech_targets(pool).values())
    if name and not targets[0].model.builtin:
        return await forward(request, service)
    located = (pool.registry.located.get(target.model.name) for target in targets)
    own: set[str] = set()
    for folder in {files.folder for files in located if files and files.folder}:
        own.update(await asyncio.to_thread(list_voices, folder))

    def cards(names: list[str]) -> list[dict[str, str]]:
        return [{"id": voice, "name": voice} for voice in dict.fromkeys(names)]

    # `data` is what mlx_audio.server's clients read, and `voices` what Open WebUI does.
    listing = {"data": cards(sorted(own)), "voices": cards([*sorted(own), *OPENAI_VOICES])}
    return web.json_response({"object": "list", "model": name, **listing})
