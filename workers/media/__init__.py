"""The images, audio and video that a request names, read under the registry's rules.

A source is a `data:` URL, an http(s) URL, or a path. Model code would open any path or URL itself, and hand any bytes
to decoders that follow playlists, so it is given only what comes out of here. These functions block. Pillow, PyAV and
httpx are imported where they are used, since most workers never need them.
"""

import base64
import io
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from workers.contract import access
from workers.contract.options import MAX_IMAGE_PIXELS
from workers.contract.protocol import LoadSpec
from workers.runtime.errors import WorkerError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_MEDIA_BYTES = 256 * 2**20
MAX_AUDIO_SECONDS = 1800
DOWNLOAD_SECONDS = 60
# For the frames that are sampled from a video.
VIDEO_BYTES = 512 * 2**20

# Pillow knows more, but some of those run another program.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
# FFmpeg's names for containers that hold their own data. Playlists, such as hls and concat, name files and URLs.
_VIDEO_CONTAINERS = "mov,matroska,avi"
# The `base64` command breaks its output into lines, and web libraries often use the alphabet that is safe in URLs.
_TO_PLAIN_BASE64 = str.maketrans("-_", "+/", " \t\r\n=")
_BASE64_SLICE = 2**18
_IMAGE_DATA_URL = re.compile(r"data:image/[\w.+-]++(?:;[\w.+-]++=[^\s;,]*+)*+;base64,[\w+/=\r\n-]*+\s*+", re.A | re.I)


def scratch_folder(spec: LoadSpec) -> Path:
    """For a request's files. It is beside the socket, where the router cleans up after a worker that was killed."""
    return Path(f"{spec.socket_path}.files")


def scratch(spec: LoadSpec) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(dir=scratch_folder(spec), ignore_cleanup_errors=True)


def open_source(source: object, spec: LoadSpec) -> IO[bytes]:
    if not isinstance(source, str) or not source:
        raise WorkerError("Give each image, audio or video as a data URL, an http(s) URL or a path.")
    scheme = source[:16].partition(":")[0].lower() if ":" in source[:16] else ""
    if scheme == "data":
        return _decoded(source, spec)
    if scheme in ("http", "https"):
        access.check_remote(spec)
        return _download(source, spec)
    if scheme != "file" and source.startswith("://", len(scheme)):
        raise WorkerError("Only http and https URLs can be fetched.")
    path = local_file(unquote(urlsplit(source).path) if scheme == "file" else source, spec)
    if path.stat().st_size > MAX_MEDIA_BYTES:
        raise _too_large()
    return path.open("rb")


def is_image_data_url(text: str) -> bool:
    """For a field that takes both text and images. A text may begin as such a URL does, or quote one."""
    return _IMAGE_DATA_URL.fullmatch(text) is not None


def from_base64(text: str, what: str, start: int = 0) -> Iterator[bytes]:
    """The bytes in slices, since each step of decoding makes a copy."""
    digits = ""
    try:
        for offset in range(start, len(text), _BASE64_SLICE):
            digits += text[offset : offset + _BASE64_SLICE].translate(_TO_PLAIN_BASE64)
            whole = len(digits) - len(digits) % 4
            yield base64.b64decode(digits[:whole], validate=True)
            digits = digits[whole:]
        yield base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise WorkerError(f"{what} must be base64.") from None


def _decoded(url: str, spec: LoadSpec) -> IO[bytes]:
    with ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.SpooledTemporaryFile(_BASE64_SLICE, dir=str(scratch_folder(spec))))
        for block in from_base64(url, "What follows a data URL's comma", url.find(",") + 1 or len(url)):
            file.write(block)
        file.seek(0)
        on_failure.pop_all()
        return file


def local_file(name: str, spec: LoadSpec) -> Path:
    path = access.allowed_file(name, spec)
    # Only a regular file will do, since reading a pipe or a device might never end.
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        message = f"{name[:200]!r} is not a readable file on the server. Correct the path, or send a data URL."
        raise WorkerError(message, "file_not_found")
    return path


def open_image(source: object, spec: LoadSpec) -> "Image":
    """Only its header is read, so its size is known before it takes any memory. Closing it closes its file."""
    from PIL import Image

    file = open_source(source, spec)
    with ExitStack() as on_failure, _image_errors():
        picture = Image.open(on_failure.enter_context(file), formats=_IMAGE_FORMATS)
        if picture.width * picture.height > MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        on_failure.pop_all()
        return picture


def decoding_bytes(pictures: Sequence["Image"]) -> int:
    """Every image stays decoded. One at a time, a decoder has its own buffers, and a copy is turned upright."""
    pixels = [picture.width * picture.height for picture in pictures]
    return 4 * sum(pixels) + 8 * max(pixels, default=0)


def decode_image(picture: "Image") -> "Image":
    """An upright copy, with its pixels in memory."""
    from PIL import ImageOps

    with _image_errors():
        return ImageOps.exif_transpose(picture)


@contextmanager
def _image_errors() -> Iterator[None]:
    from PIL import Image

    try:
        yield
    except Image.DecompressionBombError:
        raise WorkerError(f"Scale the image down to {MAX_IMAGE_PIXELS:,} pixels or fewer.", status=413) from None
    except Exception:  # Pillow's decoders raise many kinds
        raise WorkerError(f"The image can't be decoded. Send one of {', '.join(_IMAGE_FORMATS)}.") from None


def audio(source: object, spec: LoadSpec, rate: int = 48_000) -> io.BytesIO:
    """The sound as a mono 16-bit WAV file at `rate`."""
    from workers.media import sound

    wav = io.BytesIO()
    with open_source(source, spec) as file:
        sound.convert(file, wav, rate, MAX_AUDIO_SECONDS)
    wav.seek(0)
    return wav


def audio_file(source: object, spec: LoadSpec, folder: str, rate: int = 48_000) -> str:
    """The path of the sound as a mono 16-bit WAV file in `folder`. Half an hour of it would take 170 MB of memory."""
    from workers.media import sound

    with open_source(source, spec) as file, tempfile.NamedTemporaryFile(dir=folder, suffix=".wav", delete=False) as wav:
        sound.convert(file, wav, rate, MAX_AUDIO_SECONDS)
    return wav.name


def video(source: object, spec: LoadSpec, folder: str) -> str:
    """The path of a private copy in `folder`, since OpenCV reads only from a path."""
    with open_source(source, spec) as file:
        head = file.read(12)
        if not (head[4:8] == b"ftyp" or head[:4] == b"\x1a\x45\xdf\xa3" or (head[:4], head[8:]) == (b"RIFF", b"AVI ")):
            raise WorkerError("The video can't be decoded. Send mp4, mov, webm, mkv or avi.")
        # OpenCV guesses the format again by itself, and takes its options only from here.
        os.environ["OPENCV_FFMPEG_CAPTURE_OPTIONS"] = f"format_whitelist;{_VIDEO_CONTAINERS}"
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".mp4", delete=False) as copy:
            file.seek(0)
            shutil.copyfileobj(file, copy)
    return copy.name


def _download(url: str, spec: LoadSpec) -> IO[bytes]:
    import httpx

    deadline = time.monotonic() + DOWNLOAD_SECONDS
    with ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile(dir=scratch_folder(spec)))
        try:
            with httpx.stream("GET", url, follow_redirects=True, timeout=DOWNLOAD_SECONDS) as response:
                if not response.is_success:
                    raise _not_fetched(url, f"it answered {response.status_code}")
                for chunk in response.iter_bytes():
                    if file.tell() + len(chunk) > MAX_MEDIA_BYTES:
                        raise _too_large()
                    if time.monotonic() > deadline:
                        raise _not_fetched(url, f"it took over {DOWNLOAD_SECONDS} s")
                    file.write(chunk)
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            raise _not_fetched(url, str(error)[:200] or type(error).__name__) from None
        file.seek(0)
        on_failure.pop_all()
        return file


def _not_fetched(url: str, reason: str) -> WorkerError:
    return WorkerError(
        f"Could not fetch {url[:200]}: {reason}. Correct the URL, or send a data URL.", "download_failed"
    )


def _too_large() -> WorkerError:
    return WorkerError(f"Send a file of {MAX_MEDIA_BYTES // 2**20} MiB or less.", "media_too_large", 413)
