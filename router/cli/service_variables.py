"""A service's environment. It reads no shell profile, and yet should see the models and settings that the user does."""

import os
import plistlib
import re
from pathlib import Path
from xml.parsers.expat import ExpatError

from router.config import ConfigError, document, variables
from router.config.loading import KEY_OF_VARIABLE

_PLACES = ("PATH", "HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT", "XDG_CACHE_HOME", "XDG_STATE_HOME", "MLX_SWAP_STATE_DIR")
_ASSIGNMENT = re.compile(r"""^[ \t]*(\w+)[ \t]*=[ \t]*(["']?)(.*?)\2[ \t]*$""", re.MULTILINE)


def gather(registry: Path | None, own_path: Path) -> tuple[dict[str, str], dict[str, str]]:
    """Those to write into the service's file, and all that it will have. `own_path` holds the user's own."""
    named = variables.names_in(document.read(registry).data) if registry else set()
    shells = {name: os.environ[name] for name in (*_PLACES, *KEY_OF_VARIABLE, *sorted(named)) if name in os.environ}
    if own_path.suffix == ".plist":  # it is the file that is about to be replaced
        written = _in_agent(own_path) | shells
        return written, written
    own = _in_environment_file(own_path)
    written = {name: value for name, value in shells.items() if name not in own}
    return written, written | own


def _in_agent(path: Path) -> dict[str, str]:
    try:
        return dict(plistlib.loads(path.read_bytes()).get("EnvironmentVariables", {})) if path.exists() else {}
    except (ValueError, ExpatError) as error:
        raise ConfigError(f"{path}: {error}. Correct the file, or remove it") from error


def _in_environment_file(path: Path) -> dict[str, str]:
    text = path.read_text("utf-8", "replace") if path.exists() else ""
    return {name: value for name, _, value in _ASSIGNMENT.findall(text)}
