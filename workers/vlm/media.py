"""The images, audio and video that a request names, read under the registry's rules.

mlx-vlm would open any path or URL itself, and hand any bytes to decoders that follow playlists. It is given only
what comes out of here. These functions block.
"""

import base64
import io
import os
import tempfile
import wave
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx
from PIL import Image, ImageOps

from workers.contract import access
from workers.contract.protocol import LoadSpec
from workers.errors import ApiError

MAX_MEDIA_BYTES = 256 * 2**20
MAX_IMAGE_PIXELS = 64_000_000
MAX_AUDIO_SECONDS = 1800
FETCH_TIMEOUT_SECONDS = 30

# Pillow knows more, but some of those run another program.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
# FFmpeg's names for containers that hold their own data. Playlists, such as hls and concat, name files and URLs.
_VIDEO_CONTAINERS = "mov,matroska,avi"


def read(source: object, spec: LoadSpec) -> bytes:
    if isinstance(source, io.BytesIO):
        return source.getvalue()
    if not isinstance(source, str) or not source:
        raise ApiError("Give each image, audio or video as a data URL, an http(s) URL or a path.")
    scheme = source[:16].partition(":")[0].lower() if ":" in source[:16] else ""
    if scheme == "data":
        return _decode(source)
    if scheme in ("http", "https"):
        access.check_remote(spec)
        return _fetch(source)
    return _read_file(access.allowed_file(unquote(urlsplit(source).path) if scheme == "file" else source, spec))


def image(source: object, spec: LoadSpec) -> Image.Image:
    if isinstance(source, Image.Image):  # a video's frame
        return source
    data = read(source, spec)
    try:
        picture = Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS)
        if picture.width * picture.height > MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        return ImageOps.exif_transpose(picture)
    except Image.DecompressionBombError:
        raise ApiError(f"Scale the image down to {MAX_IMAGE_PIXELS:,} pixels or fewer.", status=413) from None
    except Exception:  # Pillow's decoders raise many kinds
        raise ApiError(f"The image can't be decoded. Send one of {', '.join(_IMAGE_FORMATS)}.") from None


def audio(source: object, spec: LoadSpec) -> io.BytesIO:
    """The sound as a mono WAV file, which mlx-vlm reads without ffmpeg."""
    import av  # slow to import, and few models listen

    from workers.containers import open_media

    data = read(source, spec)
    result = io.BytesIO()
    try:
        with open_media(io.BytesIO(data)) as container:
            rate = min(container.streams.audio[0].codec_context.sample_rate, 48000)
            resampler = av.AudioResampler("s16", "mono", rate)
            with wave.open(result, "wb") as out:
                out.setparams((1, 2, rate, 0, "NONE", ""))
                for frame in container.decode(audio=0):
                    for piece in resampler.resample(frame):
                        out.writeframesraw(piece.to_ndarray().tobytes())
                    if out.tell() > MAX_AUDIO_SECONDS * rate:
                        raise ApiError(f"Cut the audio to {MAX_AUDIO_SECONDS // 60} minutes or less.", status=413)
    except (av.FFmpegError, IndexError, ValueError, wave.Error):
        raise ApiError("The audio can't be decoded. Send wav, mp3, flac, ogg, m4a or webm.") from None
    result.seek(0)
    return result


def video(source: object, spec: LoadSpec, folder: str) -> str:
    """A private copy in `folder`, since OpenCV reads only from a path."""
    data = read(source, spec)
    if not (data[4:8] == b"ftyp" or data[:4] == b"\x1a\x45\xdf\xa3" or (data[:4], data[8:12]) == (b"RIFF", b"AVI ")):
        raise ApiError("The video can't be decoded. Send mp4, mov, webm, mkv or avi.")
    # OpenCV guesses the format again by itself, and takes its options only from here.
    os.environ["OPENCV_FFMPEG_CAPTURE_OPTIONS"] = f"format_whitelist;{_VIDEO_CONTAINERS}"
    with tempfile.NamedTemporaryFile(dir=folder, suffix=".mp4", delete=False) as file:
        file.write(data)
    return file.name


def scratch(spec: LoadSpec) -> tempfile.TemporaryDirectory[str]:
    """Beside the socket, where the router cleans up after a worker that was killed."""
    return tempfile.TemporaryDirectory(dir=Path(spec.socket_path).parent, ignore_cleanup_errors=True)


def _decode(url: str) -> bytes:
    try:
        return base64.b64decode(url.partition(",")[2])
    except ValueError:
        raise ApiError("A data URL must hold base64 after its comma.") from None


def _read_file(path: Path) -> bytes:
    try:
        if not path.is_file():  # a pipe or a device would never end
            raise FileNotFoundError
        if path.stat().st_size > MAX_MEDIA_BYTES:
            raise _too_large()
        return path.read_bytes()
    except OSError:
        raise ApiError(f"{str(path)[:200]!r} is not a readable file. Send the data itself as a data URL.") from None


def _fetch(url: str) -> bytes:
    data = bytearray()
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=FETCH_TIMEOUT_SECONDS) as response:
            if not response.is_success:
                raise ApiError(f"{url[:200]} answered {response.status_code}. Correct the URL, or send a data URL.")
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > MAX_MEDIA_BYTES:
                    raise _too_large()
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise ApiError(f"Could not fetch {url[:200]}: {error}. Correct the URL, or send a data URL.") from None
    return bytes(data)


def _too_large() -> ApiError:
    return ApiError(f"Send a file of {MAX_MEDIA_BYTES // 2**20} MiB or less.", status=413)
