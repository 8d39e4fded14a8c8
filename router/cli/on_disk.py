"""What `list`, `rm` and `init` share: the registry, and the models on disk."""

from pathlib import Path

from rich.console import Console
from rich.text import Text

from router.cli import options
from router.cli.terminal import failing_on, printable
from router.config import Config, ConfigError, Sources, load
from router.models import discover
from router.models.discover import Found


def read_registry(given: Path | None) -> Config:
    with failing_on(ConfigError):
        return load(Sources(options.registry_or_default(given), no_auth=True))


def search(config: Config) -> list[Found]:
    """`discover` limits what a router's clients see, not the person who owns the disk."""
    found: list[Found] = []
    with Console(stderr=True).status("") as status:
        for place in discover.places(config):
            status.update(Text(printable(f"Searching {place.folder}")))
            found += discover.scan(config, place)
    return found
