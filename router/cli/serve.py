"""`mlx-swap serve`."""

import logging
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from router.cli import options
from router.cli.terminal import fail, failing_on


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def serve(
    context: typer.Context,
    config: options.Registry = None,
    host: Annotated[str | None, Option(help="The address to listen on. Default 127.0.0.1.")] = None,
    port: Annotated[str | None, Option(metavar="PORT", help="Default 8000.")] = None,
    max_resident_models: Annotated[str | None, Option(metavar="N", help="Default 0, no cap.")] = None,
    model_idle_ttl_seconds: Annotated[str | None, Option(metavar="SECONDS", help="Default 0, never.")] = None,
    memory_budget: Annotated[str | None, Option(metavar="SIZE", help="Like 24GB or 60%. Default auto.")] = None,
    allowed_origins: Annotated[list[str] | None, Option(help="Web origins that may call, besides local ones.")] = None,
    no_auth: options.NoAuth = False,
    log_file: Annotated[
        Path | None, Option(metavar="FILE", envvar="MLX_SWAP_LOG_FILE", help="Log to this file, which is rotated.")
    ] = None,
    log_format: Annotated[LogFormat, Option(envvar="MLX_SWAP_LOG_FORMAT")] = LogFormat.TEXT,
    log_level: Annotated[
        LogLevel, Option(envvar="MLX_SWAP_LOG_LEVEL", help="debug logs each request.")
    ] = LogLevel.INFO,
) -> None:
    """Run the router.

    Without a registry, local clients may name any Hugging Face id or folder.
    """
    from router import logs, server
    from router.config import ConfigError, Sources

    # mlx_audio.server takes several origins after one flag.
    if context.args and not allowed_origins:
        raise typer.BadParameter(f"unexpected argument {context.args[0]!r}. A registry is given with --config")
    flags = {
        "host": host,
        "port": port,
        "max_resident_models": max_resident_models,
        "idle_ttl": model_idle_ttl_seconds,
        "memory_budget": memory_budget,
        "allowed_origins": ",".join([*allowed_origins, *context.args]) if allowed_origins else None,
    }
    with failing_on(OSError):
        logs.configure(log_level, log_format is LogFormat.JSON, log_file.expanduser() if log_file else None)
    log = logging.getLogger("router")
    if config is None and (default := options.registry_or_default(None)):
        log.info("%s is not in use. To serve its models, name it with --config", default)
    try:
        server.run(Sources(config.expanduser() if config else None, flags, no_auth=no_auth))
    except ConfigError as error:
        if log_file or log_format is LogFormat.JSON:
            log.error("%s", error)
        if log_format is LogFormat.TEXT:
            fail(str(error))
        raise typer.Exit(1) from error
    except Exception as error:
        log.exception("the router failed")  # a service has no standard error to show it on
        raise typer.Exit(1) from error
