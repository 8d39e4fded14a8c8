"""A router for as long as one command runs, where none answers.

`python -m router.cli.private_router [REGISTRY]` reads a key from standard input and serves on a free loopback port
until that pipe closes, so it ends with the command however the command does.
"""

import contextlib
import json
import os
import re
import secrets
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from router.cli import options
from router.cli.client import Client, ClientError, NotRunning, find_router
from router.cli.terminal import say


@contextlib.contextmanager
def reach(url: str | None, api_key: str | None, registry: Path | None, model: str) -> Iterator[Client]:
    """The running router if it can serve the model, or else one of this command's own. A given `url` has to answer."""
    registry = options.registry_or_default(registry)
    client = Client(find_router(url, registry), api_key)
    try:
        is_front = "machines" in client.status()
        why_not = (
            None
            if url or is_front or _serves(client, registry, model)
            else f"The router at {client.url} doesn't serve it"
        )
    except NotRunning:
        if url:
            raise
        why_not = f"No router is running at {client.url}"
    if why_not is None:
        yield client
        return
    if sys.stderr.isatty():
        say(f"{why_not}, so one is started for the while.", err=True)
    with _started(registry) as client:
        yield client


def _serves(client: Client, registry: Path | None, name: str) -> bool:
    """`allow_unlisted` limits a router's clients, not the owner of its machine, who can fetch a model for it to find.

    It is True too where no other router would do better, so that this one gives the refusal.
    """
    path = os.path.abspath(name) if os.path.exists(name) else name
    if client.knows(path) or client.knows(name):
        return True
    from router.cli import naming, pull
    from router.config.resolved import is_loopback
    from router.errors import ApiError
    from router.models.hub_listing import DownloadFailed
    from router.models.locate import find

    if not is_loopback(urlsplit(client.url).hostname or ""):
        return True
    config = naming.read_registry(registry)
    try:
        model = naming.choose(config, name)
    except ApiError:
        return True
    if model.hub and find(model) is None:
        try:
            with contextlib.redirect_stdout(sys.stderr):
                pull.fetch(config, model, pull.refuse, client.status())
        except DownloadFailed as error:
            raise ClientError(f"{name!r} can't be loaded: {error}") from error
    return client.knows(path)


@contextlib.contextmanager
def _started(registry: Path | None) -> Iterator[Client]:
    key = secrets.token_urlsafe()
    command = [sys.executable, "-P", "-m", __name__, *([str(registry)] if registry else [])]
    # In a session of its own, so that a Ctrl-C which is meant for an answer doesn't reach it.
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, start_new_session=True
    )
    assert process.stdin and process.stderr
    try:
        process.stdin.write(f"{key}\n".encode())
        process.stdin.flush()
        url = _read_address(iter(process.stderr))
        threading.Thread(target=deque, args=(process.stderr, 0), daemon=True).start()  # reads and drops its log
        yield Client(url, key, listing_command="list")  # `ps` would find no router
    finally:
        process.stdin.close()
        process.wait()


def _read_address(log: Iterator[bytes]) -> str:
    message = "it printed nothing"
    for line in log:
        message = json.loads(line)["message"] if line.startswith(b"{") else line.decode(errors="replace").strip()
        if found := re.match(r"listening on (\S+)", message):
            return found[1]
    raise ClientError(f"The router could not start: {message}")


def _serve(registry: str | None = None) -> None:
    from router import logs, server
    from router.config import ConfigError, Sources, load

    key = sys.stdin.readline().strip()

    def stop_with_the_command() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_with_the_command, daemon=True).start()
    # Only this user has the key, so any model that they name may run.
    flags: dict[str, str | None] = {"host": "127.0.0.1", "port": "0", "api_keys": key, "admin_keys": key}
    flags |= {"allow_unlisted": "*", "wyoming_port": "off", "shutdown_notice": "0"}
    logs.configure("info", as_json=True)
    try:
        path = Path(registry) if registry else None
        if load(Sources(path, flags)).discover is None:  # as a flag, it would replace a registry's list of folders
            flags["discover"] = "true"
        server.run(Sources(path, flags))
    except ConfigError as error:
        sys.exit(json.dumps({"message": str(error)}))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
