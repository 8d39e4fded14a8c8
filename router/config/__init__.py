"""The registry file, environment variables and flags, resolved into one immutable `Config`."""

from router.config.loading import Sources, load, read_address
from router.config.problems import ConfigError
from router.config.resolved import Config, Key, Model

__all__ = ["Config", "ConfigError", "Key", "Model", "Sources", "load", "read_address"]
