"""What a command shows while it waits for a model."""

import contextlib
import sys
import threading
from collections.abc import Iterator

from router.cli.client import Client, ClientError
from router.cli.ps import remarks
from router.cli.terminal import printable

POLL_SECONDS = 0.5


@contextlib.contextmanager
def watching(client: Client, name: str) -> Iterator[None]:
    """On a terminal, show what the wait is for: a download or a drain can take minutes."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.text import Text

    ended = threading.Event()

    def watch() -> None:
        with contextlib.suppress(ClientError):  # the call that is waited for reports it
            while not ended.wait(POLL_SECONDS):
                for model in client.status()["models"]:
                    names = (model["id"], model["id"].rpartition("/")[2], *model["aliases"])
                    if name.casefold() in map(str.casefold, names):
                        spinner.update(Text(printable(f"{name}: {next(remarks(model), model['state'])}")))

    with Console(stderr=True).status(Text(printable(name))) as spinner:
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            ended.set()
