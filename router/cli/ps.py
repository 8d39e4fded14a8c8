"""`mlx-swap ps`."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from router.cli import options
from router.cli.client import Client, ClientError, find_router
from router.cli.terminal import NOTHING, duration, failing_on, say, size, table
from router.units import format_size

_HEADINGS = ("MODEL", "KIND", "STATE", "PID", "MEMORY", "RUNNING", "QUEUED", "IDLE", "EXPIRES")


def ps(
    as_json: Annotated[bool, typer.Option("--json", help="Print /api/status as it is.")] = False,
    url: options.Url = None,
    api_key: options.ApiKey = None,
    config: options.RegistryForAddress = None,
) -> None:
    """Show what is loaded, and what requests are waiting for."""
    with failing_on(ClientError):
        status = Client(find_router(url, config), api_key).status()
    if as_json:
        say(json.dumps(status, indent=2))
        return
    if status["models"]:
        table([_HEADINGS, *map(_row, status["models"])])
    else:
        say("No model is listed, and none has been used yet.")
    say()
    for model in status["models"]:
        for remark in remarks(model):
            say(f"{model['id']}: {remark}")
    for line in _summary(status):
        say(line)


def _row(model: dict[str, Any]) -> list[str]:
    idle, expires = (model[key] for key in ("idle_seconds", "expires_in_seconds"))
    return [
        model["id"],
        model["kind"] or (NOTHING if model["source"] == "model" else model["source"]),
        model["state"],
        str(model["pid"] or NOTHING),
        size(model["memory_bytes"]),
        str(model["in_flight"]),
        str(model["queued"]),
        _whole_seconds(idle),
        "pinned" if model["pinned"] else "never" if idle is not None and expires is None else _whole_seconds(expires),
    ]


def _whole_seconds(seconds: float | None) -> str:
    return NOTHING if seconds is None else duration(round(seconds)) if seconds >= 1 else "0 s"


def remarks(model: dict[str, Any]) -> Iterator[str]:
    if (download := model["download"]) and download["total_bytes"]:
        yield f"downloaded {format_size(download['done_bytes'])} of {format_size(download['total_bytes'])}"
    if model["waiting_for"]:
        priorities = ", ".join(f"{count} {name}" for name, count in model["queued_by_priority"].items() if count)
        yield f"waited {_whole_seconds(model['oldest_wait_seconds'])} ({priorities}): {model['waiting_for']}"
    if count := model["waiting_for_memory"]:
        yield f"{count} of its running requests {'waits' if count == 1 else 'wait'} for memory"
    if model["wished"] and not model["pid"] and not model["download"]:
        yield "an operator's load is waiting for room"
    if model["prefetched"]:
        yield "prefetched, and not used yet"
    if model["leaving_because"]:
        yield f"leaving ({model['leaving_because']})"
    if model["error"]:
        retry = model["retry_in_seconds"]
        yield model["error"] + (f" (next attempt in {duration(retry)})" if retry else "")
    if model["not_returned_bytes"]:
        yield f"{size(model['not_returned_bytes'])} of wired memory has not come back"


def _summary(status: dict[str, Any]) -> Iterator[str]:
    memory, registry = status["memory"], status["registry"]
    budget = f"of a {size(memory['budget_bytes'])} budget" if memory["budget_bytes"] else "with no budget"
    spare = f" (spare: {size(memory['spare_bytes'])})" if memory["spare_bytes"] else ""
    system = f"{format_size(memory['system_available_bytes'])} of {format_size(memory['system_total_bytes'])}"
    yield f"Memory: {format_size(memory['charged_bytes'])} charged{spare} {budget}. The system has {system} available."
    if memory["pressure"]:
        yield "The system is under memory pressure, so idle workers are being evicted."
    if registry["error"]:
        yield f"The registry was not reloaded: {registry['error']}"
    if registry["needs_restart"]:
        yield f"A change of {' and '.join(registry['needs_restart'])} needs a restart."
    if status["shutting_down"]:
        yield "The router is shutting down."
