"""Moved to `router.cli.disk`."""

from router.cli.disk import *  # noqa: F403
