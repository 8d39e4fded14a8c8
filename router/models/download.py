"""Moved to `router.models.hub_client`."""

from router.models.hub_client import *  # noqa: F403
