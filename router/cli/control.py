"""The commands that show or steer a running router: `ps`, `load`, `unload`, `forget` and `logs`."""

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer
from typer import Argument, Option

from router.cli import options
from router.cli.client import Client, ClientError, Unreachable, find_router
from router.cli.terminal import NOTHING, duration, failing_on, printable, say, size, table
from router.units import format_size

_HEADINGS = ("MODEL", "KIND", "STATE", "PID", "MEMORY", "RUNNING", "QUEUED", "IDLE", "EXPIRES")

Models = Annotated[list[str], Argument(metavar="MODEL...", help="Names or aliases.")]

POLL_SECONDS = 0.5
CANCEL_TRIES = 5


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
    if status["models"] and "machines" in status:
        table([(*_HEADINGS, "MACHINE"), *([*_row(model), _machines_of(model)] for model in status["models"])])
    elif status["models"]:
        table([_HEADINGS, *map(_row, status["models"])])
    else:
        say("No model is listed, and none has been used yet.")
    say()
    for model in status["models"]:
        for remark in _remarks(model):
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


def _machines_of(model: dict[str, Any]) -> str:
    return ", ".join(filter(None, (model["machine"], *model["also_on"]))) or NOTHING


def _whole_seconds(seconds: float | None) -> str:
    return NOTHING if seconds is None else duration(round(seconds)) if seconds >= 1 else "0 s"


def _remarks(model: dict[str, Any]) -> Iterator[str]:
    if (download := model["download"]) and download["total_bytes"]:
        yield f"downloaded {format_size(download['done_bytes'])} of {format_size(download['total_bytes'])}"
    if model["waiting_for"]:
        priorities = ", ".join(f"{count} {name}" for name, count in model["queued_by_priority"].items() if count)
        yield f"waited {_whole_seconds(model['oldest_wait_seconds'])} ({priorities}): {model['waiting_for']}"
    if count := model["waiting_for_memory"]:
        yield f"{count} of its running requests {'waits' if count == 1 else 'wait'} for memory"
    if model["wished"] and not model["pid"] and not model["download"]:
        yield "an operator's load is waiting for room"
    if model["adapters"]:
        yield f"with adapters as {', '.join(model['adapters'])}"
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
    for machine in status.get("machines", [{"name": "Memory", "memory": memory}]):
        state = f"{machine['state']}. " if "state" in machine else ""
        yield f"{machine['name']}: {state}{_memory(machine['memory']) if machine['memory'] else machine['error'] or ''}"
    if memory["pressure"]:
        yield "The system is under memory pressure, so idle workers are being evicted."
    if registry["error"]:
        yield f"The registry was not reloaded: {registry['error']}"
    if registry["needs_restart"]:
        yield f"A change of {' and '.join(registry['needs_restart'])} needs a restart."
    if status["shutting_down"]:
        yield "The router is shutting down."


def _memory(memory: dict[str, Any]) -> str:
    budget = f"of a {size(memory['budget_bytes'])} budget" if memory["budget_bytes"] else "with no budget"
    spare = f" (spare: {size(memory['spare_bytes'])})" if memory["spare_bytes"] else ""
    system = f"{format_size(memory['system_available_bytes'])} of {format_size(memory['system_total_bytes'])}"
    return f"{format_size(memory['charged_bytes'])} charged{spare} {budget}. The system has {system} available."


def load(
    models: Models, url: options.Url = None, api_key: options.ApiKey = None, config: options.RegistryForAddress = None
) -> None:
    """Load models, and wait until they are ready."""
    with failing_on(ClientError):
        client = Client(find_router(url, config), api_key)
        _each(client, list(map(_for_router, models)), "loaded", lambda name: client.load(name)["machine"])


def unload(
    models: Annotated[list[str] | None, Argument(metavar="[MODEL]...", help="Names or aliases.")] = None,
    every: Annotated[bool, Option("--all", help="Every model that is loaded or on its way.")] = False,
    force: Annotated[bool, Option("--force", help="Cut running requests, and fail waiting ones.")] = False,
    url: options.Url = None,
    api_key: options.ApiKey = None,
    config: options.RegistryForAddress = None,
) -> None:
    """Unload models or cancel their downloads, and wait until their processes have gone."""
    if every == bool(models):
        raise typer.BadParameter("name the models, or give --all")
    with failing_on(ClientError):
        client = Client(find_router(url, config), api_key)

        def unload_one(name: str) -> str | None:
            try:
                return client.unload(name, force)
            except ClientError as error:
                if not (every and error.code == "not_loaded"):  # it left by itself since the list was made
                    raise
                return None

        present = (model for model in client.status()["models"] if model["pid"] or model["wished"] or model["download"])
        names = models or [model["id"] for model in present]
        if not names:
            say("No model is loaded.")
        _each(client, names, "unloaded", unload_one)


def forget(
    model: Annotated[str | None, Argument(metavar="[MODEL]", help="A name or alias. Default: every model.")] = None,
    url: options.Url = None,
    api_key: options.ApiKey = None,
    config: options.RegistryForAddress = None,
) -> None:
    """Delete saved prompts."""
    with failing_on(ClientError):
        deleted = Client(find_router(url, config), api_key).forget(model)
    say(f"deleted {deleted['entries']} saved prompts ({format_size(deleted['bytes'])})")


def logs(
    model: Annotated[str, Argument(metavar="MODEL", help="A name or alias.")],
    follow: Annotated[bool, Option("--follow", "-f", help="Go on printing lines as they come.")] = False,
    url: options.Url = None,
    api_key: options.ApiKey = None,
    config: options.RegistryForAddress = None,
) -> None:
    """Print what a model's workers have written."""
    with failing_on(ClientError):
        for line in Client(find_router(url, config), api_key).logs(model, follow):
            say(line)


def _for_router(name: str) -> str:
    return os.path.abspath(name) if name.startswith(("./", "../")) else name  # it has another working directory


def _each(client: Client, names: list[str], done: str, act: Callable[[str], str | None]) -> None:
    """One name's refusal doesn't hold up the others."""
    failed = False
    for name in names:
        began = time.monotonic()
        try:
            with watching(client, name):
                machine = act(name)
        except Unreachable:
            raise
        except ClientError as error:
            say(str(error), err=True)
            failed = True
        else:
            say(f"{done} {name}{f' on {machine}' if machine else ''} in {duration(time.monotonic() - began)}")
    if failed:
        raise typer.Exit(1)


def choose(client: Client, name: str, needed: str) -> tuple[str, dict[str, Any]]:
    """For `run` and `launch`: a model's name for the router, and its card.

    If only its files can tell the card's `needed` field, it is loaded first.
    """
    if not name.strip():
        raise ClientError("The model's name is empty.")
    card = {} if name.startswith(".") else _card(client, name)
    if not card and os.path.exists(name):
        name = os.path.abspath(name)  # the router has another working directory
        card = _card(client, name)
    if card.get(needed):
        return name, card
    try:
        with watching(client, name):
            loaded = client.load(name)
        if loaded.get("quantization") and "gguf" in name.lower() and not card:
            say(f"{name} is here as {loaded['quantization']}.", err=True)
        return name, loaded
    except ClientError as error:
        if error.code in ("admin_only", "not_managed"):
            return name, card
        raise


def _card(client: Client, name: str) -> dict[str, Any]:
    try:
        return client.card(name)
    except ClientError as error:
        if error.code != "model_not_found":  # a hub id or a folder is unknown until it has been used
            raise
    return {}


@contextlib.contextmanager
def watching(client: Client, name: str) -> Iterator[None]:
    """A download or a drain can take minutes. Show what the wait is for, and have Ctrl-C cancel a download."""
    try:
        with _showing(client, name):
            yield
    except KeyboardInterrupt:
        with contextlib.suppress(ClientError):
            _cancel_download(client, name)
        raise


def _cancel_download(client: Client, name: str) -> None:
    """Unless others wait for it. The router may take a moment to notice that this command no longer does."""
    for _ in range(CANCEL_TRIES):
        if not (model := _status_of(client, name)) or not model["download"]:
            return
        if not model["queued"]:
            client.unload(model["id"], force=False)
            say("The download was cancelled. The next one goes on from here.", err=True)
            return
        time.sleep(POLL_SECONDS / CANCEL_TRIES)


def _status_of(client: Client, name: str) -> dict[str, Any] | None:
    from router.config.hub_names import HubName

    wanted = str(HubName.parse(name) or name).casefold()
    for model in client.status()["models"]:
        if wanted in map(str.casefold, (model["id"], model["id"].rpartition("/")[2], *model["aliases"])):
            return dict(model)
    return None


@contextlib.contextmanager
def _showing(client: Client, name: str) -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.text import Text

    ended = threading.Event()

    def watch() -> None:
        with contextlib.suppress(ClientError):  # the call that is waited for reports it
            while not ended.wait(POLL_SECONDS):
                if model := _status_of(client, name):
                    place = f" on {model['machine']}" if model.get("machine") else ""
                    spinner.update(Text(printable(f"{name}{place}: {next(_remarks(model), model['state'])}")))

    with Console(stderr=True).status(Text(printable(name))) as spinner:
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            ended.set()
