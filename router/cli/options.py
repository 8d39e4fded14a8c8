"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

ANY_NAME = "A name that `list` prints, a hub id or page, OWNER/REPO:QUANT, a folder or a file."

Url = Annotated[
    str | None,
    Option("--url", metavar="URL", envvar="MLX_SWAP_URL", help="The router. Default http://127.0.0.1:8000."),
]
ApiKey = Annotated[
    str | None, Option("--api-key", metavar="KEY", envvar="MLX_SWAP_API_KEY", help="The router's key, if it has any.")
]
Registry = Annotated[
    Path | None, Option("--config", "-c", metavar="FILE", envvar="MLX_SWAP_CONFIG", help="The registry.")
]
RegistryForAddress = Annotated[
    Path | None,
    Option("--config", "-c", metavar="FILE", envvar="MLX_SWAP_CONFIG", help="A registry to take the address from."),
]
RegistryOrDefault = Annotated[
    Path | None,
    Option(
        "--config", "-c", metavar="FILE", envvar="MLX_SWAP_CONFIG", help="The registry. Default: the one from `init`."
    ),
]
NoAuth = Annotated[bool, Option("--no-auth", help="Allow a non-loopback address without api_keys.")]


def registry_or_default(given: Path | None) -> Path | None:
    from router.config.loading import default_registry

    if given:
        return given.expanduser().absolute()
    return default_registry() if default_registry().exists() else None
