"""The files and URLs that a speech request names as its voice or its reference audio."""

import base64
import io
import os
from pathlib import Path
from typing import IO

import aiohttp

from workers.audio import decoding
from workers.audio.decoding import Recording
from workers.contract import access
from workers.contract.protocol import LoadSpec
from workers.errors import ApiError

MAX_REFERENCE_SECONDS = 600
MAX_DOWNLOAD_BYTES = 64 * 2**20
DOWNLOAD_TIMEOUT_SECONDS = 60

# Saved voices, which a model reads itself. Any other file is audio.
VOICE_SUFFIXES = (".safetensors", ".npz", ".json")
_AUDIO_SUFFIXES = (".wav", ".mp3", ".flac", ".ogg", ".m4a")


def is_location(voice: str) -> bool:
    """Whether a model might take `voice` for a file or a URL. Some try any string as a path."""
    return (
        any(mark in voice for mark in "/\\")
        or voice.startswith(("~", "data:"))
        or voice.lower().endswith(VOICE_SUFFIXES + _AUDIO_SUFFIXES)
        or os.path.isfile(voice)
    )


def local_file(name: str, spec: LoadSpec) -> Path:
    path = access.allowed_file(name, spec)
    # Only a regular file: reading a pipe or a device might never end.
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        raise ApiError(f"The server has no readable file {name[:200]!r}. Check the path.", "file_not_found")
    return path


async def fetch_audio(location: str, target: Path, rate: int, spec: LoadSpec) -> Recording:
    """Decode a path, a `data:` URL or an http(s) URL into `target`. A model is never given the original."""
    with await _open(location, spec) as source:
        return await decoding.decode(source, target, rate, MAX_REFERENCE_SECONDS, lambda: None)


async def _open(location: str, spec: LoadSpec) -> IO[bytes]:
    if location.startswith("data:"):
        try:
            return io.BytesIO(base64.b64decode(location.partition(",")[2], validate=True))
        except ValueError:
            raise ApiError("A data URL must have the form data:audio/wav;base64,<data>.") from None
    if "://" not in location:
        return local_file(location, spec).open("rb")
    access.check_remote(spec)
    if not location.lower().startswith(("http://", "https://")):
        raise ApiError("Only http and https URLs can be fetched.")
    return await _download(location)


async def _download(url: str) -> IO[bytes]:
    data = io.BytesIO()
    timeout = aiohttp.ClientTimeout(DOWNLOAD_TIMEOUT_SECONDS)
    try:
        async with aiohttp.ClientSession(timeout=timeout, raise_for_status=True) as client, client.get(url) as response:
            async for chunk in response.content.iter_any():
                if data.tell() + len(chunk) > MAX_DOWNLOAD_BYTES:
                    message = f"{url[:200]} is over {MAX_DOWNLOAD_BYTES // 2**20} MiB. Use a shorter clip."
                    raise ApiError(message, "download_too_large", 413)
                data.write(chunk)
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        reason = str(error)[:200] or type(error).__name__
        raise ApiError(f"Could not fetch {url[:200]}: {reason}. Check the URL.", "download_failed") from None
    data.seek(0)
    return data
