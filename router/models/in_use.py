"""Moved to `router.models.sources.hub`."""

from router.models.sources.hub import *  # noqa: F403
