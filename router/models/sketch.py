"""Sketches a hub model in a folder, so that the code that reads models on disk can judge one that isn't.

Configs are fetched whole. Of a weight file only the header is, and the rest is a hole that takes no room on disk. Any
other file is there in name only.
"""

import dataclasses
import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from router.models import kind
from router.models.hub_listing import (
    DownloadFailed,
    Gated,
    Listing,
    Order,
    authorization,
    explaining,
    list_files,
    retried,
)

if TYPE_CHECKING:
    from huggingface_hub import HfApi

LISTING_FILE = "listing.json"
LARGEST_PART_BYTES = 32 * 10**6
_PARALLEL_FILES = 8
_FIRST_READ_BYTES = 4096
_GGUF_SHAPE_BYTES = 256 * 1024  # its values stand before its vocabulary
_ADDED_TOKENS_BYTES = 500_000
_ZIP_INDEX_BYTES = 1024


def folder_in(parent: Path, repo_id: str) -> Path:
    """Laid out like a snapshot, under the model's own name, which may tell its kind."""
    return parent / "snapshots" / repo_id.partition("/")[2]


def write(order: Order, parent: Path, *, token: str | None = None, endpoint: str | None = None) -> None:
    """Raises DownloadFailed."""
    from huggingface_hub import HfApi

    api = HfApi(endpoint=endpoint, token=token)
    with explaining(order):
        listing = list_files(api, order)
    try:
        with explaining(order):
            _Sketch(api, order.repo_id, listing, folder_in(parent, order.repo_id)).write()
    except Gated as error:
        listing = dataclasses.replace(listing, closed=str(error))
    (parent / LISTING_FILE).write_text(json.dumps(dataclasses.asdict(listing)))


def read_listing(parent: Path) -> Listing:
    return Listing(**json.loads((parent / LISTING_FILE).read_bytes()))


class _Sketch:
    def __init__(self, api: "HfApi", repo_id: str, listing: Listing, folder: Path) -> None:
        self._api, self._repo_id, self._listing, self._folder = api, repo_id, listing, folder

    def write(self) -> None:
        listing = self._listing
        # The quantizations of one model have one shape, so one header serves for them all.
        shape = self._read(listing.files_of(listing.quants[0])[0], 0, _GGUF_SHAPE_BYTES) if listing.quants else b""
        with ThreadPoolExecutor(_PARALLEL_FILES) as threads:
            list(threads.map(partial(self._write_file, shape), listing.sizes))

    def _write_file(self, shape: bytes, name: str) -> None:
        path, size_bytes = self._folder / name, self._listing.sizes[name]
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix not in (".gguf", ".safetensors", ".npz", ".pth"):
            path.write_bytes(self._small_file(name))
            return
        path.write_bytes(shape if path.suffix == ".gguf" else self._header(name))
        os.truncate(path, size_bytes)
        if path.suffix == ".npz":  # an archive's index is at its end
            with path.open("r+b") as file:
                file.write(self._read(name, file.seek(max(0, size_bytes - _ZIP_INDEX_BYTES)), _ZIP_INDEX_BYTES))

    def _small_file(self, name: str) -> bytes:
        own = PurePosixPath(name).name
        if "config" in own or own.startswith(("modules.", "chat_template.")):
            return self._read(name, 0, self._listing.sizes[name])
        if name == "tokenizer.json" and {"stt", "tts"} & set(kind.suggested_by(self._folder.name)):
            return self._read(name, 0, _ADDED_TOKENS_BYTES) + b"}"
        return b"{}"

    def _header(self, name: str) -> bytes:
        if not name.endswith(".safetensors"):
            return b""
        start = self._read(name, 0, _FIRST_READ_BYTES)
        end = 8 + int.from_bytes(start[:8], "little")
        return start + self._read(name, len(start), end - len(start)) if end <= self._listing.sizes[name] else start

    def _read(self, name: str, start: int, size_bytes: int) -> bytes:
        return retried(partial(self._read_once, name, start, size_bytes))

    def _read_once(self, name: str, start: int, size_bytes: int) -> bytes:
        from huggingface_hub import constants, get_session, hf_hub_url, hf_raise_for_status

        if (size_bytes := min(size_bytes, self._listing.sizes[name] - start)) <= 0:
            return b""
        if size_bytes > LARGEST_PART_BYTES:
            raise DownloadFailed(f"its {name} has a header or settings of over {LARGEST_PART_BYTES // 10**6} MB")
        url = hf_hub_url(self._repo_id, name, revision=self._listing.commit, endpoint=self._api.endpoint)
        headers = authorization(self._api) | {"Range": f"bytes={start}-{start + size_bytes - 1}"}
        timeout, data = constants.HF_HUB_DOWNLOAD_TIMEOUT, bytearray()
        with get_session().stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as response:
            hf_raise_for_status(response)
            unwanted_bytes = 0 if response.status_code == 206 else start  # a mirror may send only whole files
            for piece in response.iter_bytes():
                data += piece[unwanted_bytes:]
                unwanted_bytes = max(0, unwanted_bytes - len(piece))
                if len(data) > size_bytes:
                    break
        return bytes(data[:size_bytes])
