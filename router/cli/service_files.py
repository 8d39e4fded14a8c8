"""Moved to `router.cli.service`."""

import sys

from router.cli import service

sys.modules[__name__] = service
