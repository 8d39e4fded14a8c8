"""A prompt's images, audio and video, decoded only while the worker's charge covers them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from workers import media
from workers.contract.protocol import LoadSpec
from workers.runtime.allowance import Allowance
from workers.runtime.errors import WorkerError
from workers.text.chat.vocabulary import Cancelled
from workers.text.engine.interface import Engine

MAX_ATTACHMENTS = 256

# Every image stays decoded. One at a time, a decoder has its own buffers, and a copy is turned upright.
KEPT_BYTES_PER_PIXEL = 4
WORK_BYTES_PER_PIXEL = 8
# For the frames that are sampled from a video.
VIDEO_BYTES = 512 * 2**20

_BARE_BASE64 = re.compile(r"[A-Za-z0-9+/=\s_-]{256,}")


@dataclass(frozen=True)
class Attachments:
    images: list[Any]
    audio: list[Any]
    videos: list[str]


def decoding_bytes(pictures: Sequence[Any]) -> int:
    pixels = [picture.width * picture.height for picture in pictures]
    return int(sum(pixels) * KEPT_BYTES_PER_PIXEL + max(pixels, default=0) * WORK_BYTES_PER_PIXEL)


@contextmanager
def opened(
    sources: dict[str, list[object]], spec: LoadSpec, engine: Engine, memory: Allowance, cancelled: Cancelled
) -> Iterator[Attachments]:
    """One hold covers them all, and the processor's work on them. With several, two requests could block each other."""
    if sum(map(len, sources.values())) > MAX_ATTACHMENTS:
        raise WorkerError(f"Send at most {MAX_ATTACHMENTS} images, clips and videos in one request.")
    with ExitStack() as stack:
        pictures = [stack.enter_context(media.open_image(source, spec)) for source in sources["image"]]
        folder = stack.enter_context(media.scratch(spec)) if sources["video"] else ""
        videos = [media.video(source, spec, folder) for source in sources["video"]]
        audio = [media.audio(_as_url(source), spec) for source in sources["audio"]]
        size_bytes = (
            decoding_bytes(pictures) + len(videos) * VIDEO_BYTES + engine.preparing_bytes(pictures, audio, videos)
        )
        stack.enter_context(memory.hold(size_bytes, cancelled))
        yield Attachments([media.decode_image(picture) for picture in pictures], audio, videos)


def _as_url(source: object) -> object:
    """OpenAI's `input_audio` holds base64 with nothing before it."""
    return f"data:;base64,{source}" if isinstance(source, str) and _BARE_BASE64.fullmatch(source) else source
