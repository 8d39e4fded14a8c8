"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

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
NoAuth = Annotated[bool, Option("--no-auth", help="Allow a non-loopback address without api_keys.")]
