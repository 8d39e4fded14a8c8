"""The files and URLs that a request's fields may name. The router imports this, so it is standard library only."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from workers.contract.protocol import LoadSpec


class Forbidden(Exception):
    """Answered with 403."""


def is_within(path: Path, patterns: Sequence[str]) -> bool:
    """Whether a resolved path is, or lies under, a folder or glob in `patterns`."""
    places = [str(place) for place in (path, *path.parents)]
    return any(place == pattern or fnmatchcase(place, pattern) for place in places for pattern in patterns)


def allowed_file(name: str, spec: LoadSpec) -> Path:
    """The file that `name` leads to, with links followed first. The answer doesn't tell whether it exists."""
    try:
        path = Path(name).expanduser().resolve()
    except (OSError, RuntimeError, ValueError) as error:
        raise Forbidden(f"{name[:200]!r} is not a usable path.") from error
    if spec.allow_paths is not None and not is_within(path, spec.allow_paths):
        raise Forbidden(f"Requests may not read {name[:200]!r}. Add its folder to allow_paths in the registry.")
    return path


def check_remote(spec: LoadSpec) -> None:
    if not spec.allow_remote_media:
        raise Forbidden("Requests may not name URLs to fetch. Send the data itself, or set allow_remote_media: true.")
