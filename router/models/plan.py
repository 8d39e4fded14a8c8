"""Moved to `router.models.sizing`."""

from router.models.sizing import *  # noqa: F403
