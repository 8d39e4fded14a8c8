"""Other names for a model's folder, for loaders that put its path into a glob pattern without escaping it."""

import re
import tempfile
from pathlib import Path

from workers import media
from workers.contract.protocol import LoadSpec

_GLOB_CHARACTERS = re.compile(r"[\[\]*?]")


def plain_folder(path: str | Path, spec: LoadSpec) -> Path:
    """The folder itself, or a link to it if its path would be read as a pattern, as `Disk [1]/model` would."""
    folder = Path(path).absolute()
    if not _GLOB_CHARACTERS.search(str(folder)):
        return folder
    link = _new_name(folder, spec)
    link.symlink_to(folder)
    return link


def top_files(path: str | Path, spec: LoadSpec) -> Path:
    """A folder with a plain path that links to this one's files, and not to its subfolders."""
    folder = Path(path).absolute()
    view = _new_name(folder, spec)
    view.mkdir()
    for file in folder.iterdir():
        if file.is_file():
            (view / file.name).symlink_to(file)
    return view


def _new_name(folder: Path, spec: LoadSpec) -> Path:
    """Among the worker's scratch files, which go when it does. Some models are recognised by their folder's name."""
    scratch = media.scratch_folder(spec)
    scratch.mkdir(exist_ok=True)
    return Path(tempfile.mkdtemp(dir=scratch), _GLOB_CHARACTERS.sub("_", folder.name))
