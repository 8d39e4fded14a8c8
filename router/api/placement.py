"""For a front, a router reports its room, says what it makes of a name, and declines what it can't serve."""

import asyncio
import dataclasses
import math

from aiohttp import web

from router.api import guards
from router.api.service import Service
from router.calls.reading import UPSTREAM_PREFIX, split_upstream
from router.calls.request import builtin_path
from router.errors import ApiError
from router.front.protocol import DECLINED_HEADER, DECLINED_STATUS, FRONT_HEADER, TAG, Offer, Report
from router.models.locate import Located, find

_DECLINED_CODES = ("invalid_api_key", "model_not_found", "shutting_down", "backing_off", "worker_unreachable")


async def report(request: web.BaseRequest, service: Service) -> web.Response:
    pool, settings = service.pool, service.pool.config.settings
    if guards.caller(request, pool.config).is_bounded:
        raise ApiError(403, "admin_only", "This concerns every model, so it needs a key without a list of `models`.")
    service.reported_at = pool.clock.now()
    told = Report(
        budget_bytes=int(pool.view.budget_bytes) if math.isfinite(pool.view.budget_bytes) else None,
        copies=pool.view.copies(),
        max_resident=settings.max_resident_models or None,
        is_under_pressure=pool.view.memory()["pressure"],
        is_closing=service.closing,
        has_keys=bool(pool.config.keys),
        max_body_bytes=settings.max_body_size,
        tag=TAG,
    )
    return web.json_response(dataclasses.asdict(told))


async def offer(request: web.BaseRequest, service: Service) -> web.Response:
    """For the `model` of a request to `route`. It loads nothing, and counts as no use."""
    pool, route = service.pool, request.query.get("route", "")
    caller, names = guards.caller(request, pool.config), pool.registry.names
    name = request.query.get("model") or names.default_for(builtin_path(route))
    if route.startswith(UPSTREAM_PREFIX):
        name, _ = split_upstream(route, names, caller)
    if name is None:
        raise ApiError(400, "missing_model", "The request names no model, and default_models has none for its route.")
    target = await caller.find(pool.registry, name)
    told = pool.view.offer(target.name, target.model)
    if target.model.name not in pool.registry.models and isinstance(
        files := await asyncio.to_thread(find, target.model), Located
    ):
        told = Offer(told.name, dataclasses.replace(told.copy, size_bytes=files.weights.size_bytes))
    aliases = tuple(alias for alias in told.copy.aliases if caller.may_use(alias, target.model.name))
    too_large = told.too_large and caller.censor(told.too_large, pool.registry.names)
    told = dataclasses.replace(told, copy=dataclasses.replace(told.copy, aliases=aliases), too_large=too_large)
    return web.json_response(dataclasses.asdict(told))


def decline(request: web.BaseRequest, error: ApiError, response: web.StreamResponse) -> None:
    """Tell a front, if this error is one, that no worker has begun the request and another machine may serve it."""
    if (
        FRONT_HEADER in request.headers
        and not error.was_sent
        and (error.status == 507 or error.code in _DECLINED_CODES)
    ):
        response.headers[DECLINED_HEADER] = str(error.status)
        response.set_status(DECLINED_STATUS)
