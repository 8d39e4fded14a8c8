"""The routes that concern every machine: each is asked with the client's key, and their answers are made one."""

import asyncio
import contextlib
import dataclasses
import itertools
import json
import time
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import urlencode

from aiohttp import web

from router.api.snapshots import VERSION
from router.calls.json_body import encode_json
from router.errors import ApiError
from router.front import relay
from router.front.front import Front
from router.front.machines import Lost, Machine, Reply, offer_path
from router.front.protocol import MACHINE_HEADER
from router.front.visit import Visit
from router.pool.endpoint import NotConnected

Json = dict[str, Any]

EVENT_SECONDS = 0.25
STATUS_SECONDS = 1.0
MOST_UNSENT_EVENTS = 5000
# Of a model's copies, the one whose state comes first here speaks for it.
_STATES = ("ready", "loading", "downloading", "draining", "stopping", "unloaded", "failed")
_SUMMED = (
    "memory_bytes",
    "charged_bytes",
    "cached_bytes",
    "not_returned_bytes",
    "in_flight",
    "queued",
    "waiting_for_memory",
)
_SUMMED_MEMORY = (
    *("budget_bytes", "charged_bytes", "measured_bytes", "spare_bytes", "pressure_threshold_bytes"),
    *("system_total_bytes", "system_available_bytes", "system_wired_bytes"),
)


def _rank(item: Json) -> tuple[object, ...]:
    state = _STATES.index(item["state"]) if item.get("state") in _STATES else 0
    return (
        state,
        not item.get("queued"),
        bool(item.get("error")),
        item.get("kind") is None,
        item.get("idle_seconds") or 0,
    )


def _grouped(items: Iterable[Json]) -> Iterable[list[Json]]:
    """The items of each name, with the best first. OpenAI's have an `id`, and Ollama's a `name`."""
    groups: dict[str, list[Json]] = {}
    for item in items:
        groups.setdefault(item.get("id") or item["name"], []).append(item)
    return (sorted(group, key=_rank) for group in groups.values())


def _on_machine(item: Json, machine: Machine) -> Json:
    is_there = item["state"] != "unloaded" or item.get("queued") or item.get("wished")
    return item | {"machine": machine.name if is_there else None}


async def listing(visit: Visit) -> web.Response:
    """Any dialect's: each list in it becomes the union."""
    answers = [(reply.machine, reply.json()) for reply in await visit.accepted()]
    merged = answers[0][1]
    for field in [field for field, value in merged.items() if isinstance(value, list)]:
        items = (
            _on_machine(item, machine) if "state" in item else item for machine, each in answers for item in each[field]
        )
        merged[field] = [group[0] for group in _grouped(items)]
    return visit.answer(merged)


async def card(visit: Visit) -> web.Response:
    cards = [_on_machine(reply.json(), reply.machine) for reply in await visit.accepted()]
    return visit.answer(min(cards, key=_rank))


async def requests(visit: Visit) -> web.Response:
    records = [
        record | {"machine": reply.machine.name}
        for reply in await visit.accepted()
        for record in reply.json()["requests"]
    ]
    return visit.answer({"requests": sorted(records, key=lambda record: record["time"])})


async def voices(visit: Visit) -> web.StreamResponse:
    """One model's voices may have to come from its server, which must then be placed."""
    return await (relay.forward if visit.http.query.get("model") else listing)(visit)


async def unload(visit: Visit) -> web.Response:
    """Every copy."""
    replies = await visit.accepted(method="DELETE")
    machines = {MACHINE_HEADER: ", ".join(reply.machine.name for reply in replies)}
    return web.Response(status=replies[0].status, headers=visit.cors | machines)


async def forget_prompts(visit: Visit) -> web.Response:
    answers = [reply.json() for reply in await _on_every_machine(visit, "DELETE")]
    return visit.answer(answers[0] | {field: sum(each[field] for each in answers) for field in ("entries", "bytes")})


async def reload(visit: Visit) -> web.Response:
    answers = [reply.json() for reply in await _on_every_machine(visit, "POST")]
    return visit.answer({field: sorted({name for each in answers for name in each[field]}) for field in answers[0]})


async def _on_every_machine(visit: Visit, method: str) -> list[Reply]:
    """Raises ApiError unless each machine did it or doesn't have the model, since half of it must not pass for all."""
    replies = await visit.ask(method=method)
    if not (done := [reply for reply in replies if reply.is_ok]):
        raise visit.refusal(replies)
    answered, where = {reply.machine for reply in replies}, ", ".join(reply.machine.name for reply in done)
    for reply in replies:
        if not reply.is_ok and (error := reply.error()).code != "model_not_found":
            raise ApiError(
                error.status, error.code, f"Done on {where}, but not on {reply.machine.name}: {error.message}"
            )
    if absent := [machine.name for machine in visit.front.machines.values() if machine not in answered]:
        raise ApiError(503, "no_machine", f"Done on {where}. Down, and so not done: {', '.join(absent)}.", 5)
    return done


async def logs(visit: Visit) -> web.StreamResponse:
    name = visit.http.query.get("model")
    return await relay.to_any(visit, [await _last_host(visit, name)] if name else None)


async def _last_host(visit: Visit, name: str) -> Machine:
    """The machine whose output of a model is the one to read: where it runs, or else has failed, or else has run."""
    offers = {reply.machine: reply.offer() for reply in await visit.accepted(offer_path("", name))}
    outputs = await visit.ask(f"/api/logs?{urlencode({'model': name}, errors='replace')}", among=offers)
    if not (readable := [reply for reply in outputs if reply.is_ok]):
        raise visit.refusal(outputs)

    def rank(reply: Reply) -> tuple[object, ...]:
        copy = offers[reply.machine].copy
        return copy.state in ("unloaded", "failed"), copy.state != "failed", not reply.body, copy.idle_seconds

    return min(readable, key=rank).machine


async def status(visit: Visit) -> web.Response:
    return visit.answer(_one_status(visit.front, await _statuses(visit)))


async def _statuses(visit: Visit) -> dict[Machine, Json]:
    if not visit.front.reachable:
        await visit.admit()
        return {}
    return {reply.machine: reply.json() for reply in await visit.accepted("/api/status")}


def _one_status(front: Front, statuses: Mapping[Machine, Json]) -> Json:
    """In the form of a router's, with each model once."""
    each, memories = list(statuses.values()), [status["memory"] for status in statuses.values()]
    registries = {machine.name: status["registry"] for machine, status in statuses.items()}
    models = (_on_machine(model, machine) for machine, status in statuses.items() for model in status["models"])
    caps = [status["max_resident_models"] for status in each]
    return (each[0] if each else {"eviction": None}) | {
        "version": VERSION,
        "time": time.time(),
        "admin": any(status["admin"] for status in each),
        "shutting_down": front.is_closing,
        "max_resident_models": sum(caps) if all(caps) else 0,
        "registry": {
            "path": None,
            "error": " ".join(f"On {name}: {it['error']}" for name, it in registries.items() if it["error"]) or None,
            "needs_restart": sorted({key for registry in registries.values() for key in registry["needs_restart"]}),
        },
        "memory": {field: _total([memory[field] for memory in memories]) for field in _SUMMED_MEMORY}
        | {"pressure": any(memory["pressure"] for memory in memories)},
        "spares": [
            spare | {"machine": machine.name} for machine, status in statuses.items() for spare in status["spares"]
        ],
        "machines": [
            {
                "name": machine.name,
                "state": machine.state,
                "error": machine.problem,
                "memory": statuses.get(machine, {}).get("memory"),
            }
            for machine in front.machines.values()
        ],
        "models": [_one_model(copies) for copies in _grouped(models)],
    }


def _total(values: list[int | None]) -> int | None:
    """None is no limit, or no reading."""
    return None if None in values else sum(filter(None, values))


def _one_model(copies: list[Json]) -> Json:
    best, *others = copies
    if not others:
        return best | {"also_on": []}
    return best | {
        **{field: sum(copy[field] for copy in copies) for field in _SUMMED},
        "queued_by_priority": {
            word: sum(copy["queued_by_priority"][word] for copy in copies) for word in best["queued_by_priority"]
        },
        "aliases": list(dict.fromkeys(alias for copy in copies for alias in copy["aliases"])),
        "adapters": list(dict.fromkeys(alias for copy in copies for alias in copy["adapters"])),
        "usable": any(copy["usable"] for copy in copies),
        "wished": any(copy["wished"] for copy in copies),
        "also_on": [copy["machine"] for copy in others if copy["machine"] and copy["state"] != "failed"],
    }


@dataclasses.dataclass
class _Following:
    """One client's streams of events, one from each machine that is up."""

    visit: Visit
    statuses: dict[Machine, Json]
    logs_from: Machine | None
    unsent: deque[tuple[str, Json]] = dataclasses.field(default_factory=lambda: deque(maxlen=MOST_UNSENT_EVENTS))
    refused: set[Machine] = dataclasses.field(default_factory=set)
    _last_ids: dict[str, int] = dataclasses.field(default_factory=dict)  # by tag, as each stream repeats the history

    async def read(self, machine: Machine, tag: str) -> None:
        path = self.visit.http.rel_url.raw_path_qs if machine is self.logs_from else "/api/events"
        with contextlib.suppress(Lost, NotConnected):
            async with machine.watching(), await machine.endpoint.send("GET", path, self.visit.headers, None) as stream:
                if stream.status != 200:
                    self.refused.add(machine)
                    self.statuses.pop(machine, None)
                    return
                unfinished = b""
                async for piece in stream.content.iter_any():
                    *events, unfinished = (unfinished + piece).split(b"\n\n")
                    for event in events:
                        name, _, data = event.removeprefix(b"event: ").partition(b"\ndata: ")
                        self._take(machine, tag, name.decode(), json.loads(data))

    def _take(self, machine: Machine, tag: str, name: str, data: Json) -> None:
        if name == "status":
            self.statuses[machine] = data
        elif name != "happening":
            self.unsent.append((name, data | {"machine": machine.name}))
        elif data["id"] > self._last_ids.get(tag, 0):
            self._last_ids[tag] = data["id"]
            self.unsent.append(
                (name, data | {"machine": machine.name, "message": f"{machine.name}: {data['message']}"})
            )


async def events(visit: Visit) -> web.StreamResponse:
    front, logged = visit.front, visit.http.query.get("logs")
    following = _Following(visit, await _statuses(visit), await _last_host(visit, logged) if logged else None)
    response, ids, shown_at = await visit.begin("text/event-stream; charset=utf-8"), itertools.count(1), 0.0
    readers: dict[Machine, asyncio.Task[None]] = {}
    try:
        # It ends once every router that is up refuses the key, and the client then learns why by asking again.
        while (
            visit.http.method != "HEAD"
            and not front.is_closing
            and not (following.refused and following.refused >= set(front.reachable))
        ):
            for machine in front.machines.values():
                if machine.report is None:
                    following.statuses.pop(machine, None)
                elif machine not in following.refused and (machine not in readers or readers[machine].done()):
                    readers[machine] = asyncio.create_task(following.read(machine, machine.report.tag))
            await asyncio.sleep(EVENT_SECONDS)
            news = sorted(following.unsent, key=lambda event: event[1].get("time", 0))
            following.unsent.clear()
            news = [(name, data | {"id": next(ids)} if name == "happening" else data) for name, data in news]
            if news or time.monotonic() - shown_at >= STATUS_SECONDS - EVENT_SECONDS:
                shown_at = time.monotonic()
                news.append(("status", _one_status(front, following.statuses)))
                await response.write(
                    b"".join(b"event: %s\ndata: %s\n\n" % (name.encode(), encode_json(data)) for name, data in news)
                )
    finally:
        for reader in readers.values():
            reader.cancel()
    return response
