"""LM Studio's folder, which has a `publisher/name` for each model."""

import contextlib
import json
import os
from pathlib import Path

from router.config import Config
from router.config.hub_names import HUB_ID
from router.models.sources import Place, folders


def places(config: Config) -> list[Place]:
    return [Place("LM Studio", folder, folders.walk) for folder in _folders()]


def has(name: str) -> bool:
    return bool(HUB_ID.fullmatch(name)) and any(os.path.isdir(folder / name) for folder in _folders())


def _folders() -> list[Path]:
    home = Path.home()
    usual = [home / ".lmstudio/models", home / ".cache/lm-studio/models"]
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        moved = Path(json.loads((home / ".lmstudio/settings.json").read_bytes())["downloadsFolder"])
        return [moved, *usual] if moved.is_absolute() else usual
    return usual
