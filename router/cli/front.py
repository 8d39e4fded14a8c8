"""`mlx-swap front`."""

import logging
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from router.cli.serve import LogFormat, LogLevel
from router.cli.terminal import fail, failing_on

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8080  # not a router's 8000, since one machine often runs both


def front(
    urls: Annotated[list[str], Argument(metavar="URL...", help="The routers, like http://studio.local:8000.")],
    host: Annotated[str, Option(help="The address to listen on.")] = DEFAULT_HOST,
    port: Annotated[int, Option(metavar="PORT", min=0, max=65535)] = DEFAULT_PORT,
    api_key: Annotated[
        str | None,
        Option(metavar="KEY", envvar="MLX_SWAP_API_KEY", help="A key of the routers, only for reading them."),
    ] = None,
    no_auth: Annotated[
        bool, Option("--no-auth", help="Allow a non-loopback address for routers without keys.")
    ] = False,
    log_file: Annotated[Path | None, Option(metavar="FILE", help="Log to this file, which is rotated.")] = None,
    log_format: Annotated[LogFormat, Option(envvar="MLX_SWAP_LOG_FORMAT")] = LogFormat.TEXT,
    log_level: Annotated[LogLevel, Option(envvar="MLX_SWAP_LOG_LEVEL")] = LogLevel.INFO,
) -> None:
    """Serve several routers at one address.

    Each model goes to a machine that has it and has room for it. HAProxy carries the traffic, and must be installed.
    """
    from router import logs
    from router.config import ConfigError
    from router.front import server

    with failing_on(OSError):
        logs.configure(log_level, log_format is LogFormat.JSON, log_file.expanduser() if log_file else None)
    log = logging.getLogger("router")
    try:
        server.run(server.Options(urls, host, port, (api_key or "").strip() or None, no_auth))
    except ConfigError as error:
        if log_file:
            log.error("%s", error)
        fail(str(error))
    except Exception as error:
        log.exception("the front failed")  # a service has no standard error to show it on
        raise typer.Exit(1) from error
