"""Reading a client's media file with FFmpeg: nothing but that file, and all of the audio in it."""

import itertools
import os
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

import av
from av.container import InputContainer

from workers.runtime.errors import WorkerError

MAX_JOINED_FILES = 20_000

# FFmpeg also reads playlists and concat scripts, which open whatever files and URLs they name. None is listed here,
# and with no protocol allowed, nothing but the file in hand can be opened.
_DEMUXERS = "wav,w64,mp3,flac,ogg,mov,matroska,aac,aiff,caf,amr,asf,au,avi,mpeg,mpegts"
_SAFE_INPUT = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none"}
# Before 19, which Python 3.11 can't install, PyAV fails on a tag that isn't UTF-8. From 19 on, it has no such argument.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}

# FFmpeg stops where a header says that its file ends, so files joined end to end are found by how each begins.
# Each row has the distance of the pattern from the file's start. No pattern is short enough to be in audio by chance.
_BEGINNINGS = [
    (offset, re.compile(pattern, re.DOTALL))
    for offset, pattern in [
        (0, rb"RIFF....WAVE"),
        (0, rb"FORM....AIF[FC]"),
        (0, rb"fLaC[\x00\x80]\x00\x00\x22"),
        (0, rb"caff\x00\x01\x00\x00"),
        (0, rb"\.snd\x00\x00\x00"),
        (0, rb"OggS\x00\x02\x00{8}"),
        (0, rb"\x1a\x45\xdf\xa3.{1,8}\x42\x86\x81"),
        (4, rb"ftyp(?:M4A |M4B |mp4[12]|iso[m2-9]|qt  |3gp[4-6]|dash)"),
    ]
]
_LONGEST_BEGINNING_BYTES = 32
_SCAN_BYTES = 2**20
# An Ogg file has a first page for each of its tracks, and they come together.
_OGG_FIRST_PAGES_BYTES = 256
_MAX_WAV_CHUNKS = 100


def _open(file: Any, **options: str) -> InputContainer:
    container: InputContainer = av.open(file, "r", container_options=_SAFE_INPUT | options, **_ANY_TAGS)
    return container


def audio_frames(file: IO[bytes], step: Callable[[], None]) -> Iterator[av.AudioFrame]:
    """The first audio track of each file that `file` is made of. `step` is called often, and may raise."""
    for start, end in itertools.pairwise(_edges(file, step)):
        part = _Part(file, start, end)
        with _open(part, **({"ignore_length": "1"} if part.outlasts_its_header() else {})) as container:
            for packet in container.demux(container.streams.audio[0]) if container.streams.audio else ():
                step()
                try:
                    yield from packet.decode()
                except av.InvalidDataError:
                    continue  # players skip a damaged packet too, and a recording that was cut off ends with one


def _edges(file: IO[bytes], step: Callable[[], None]) -> list[int]:
    size = file.seek(0, os.SEEK_END)
    head = _read_at(file, 0, _LONGEST_BEGINNING_BYTES)
    least_bytes = _OGG_FIRST_PAGES_BYTES if head.startswith(b"OggS") else 1
    edges = [0]
    for offset, pattern in (row for row in _BEGINNINGS if row[1].match(head, row[0])):
        for position in range(0, size, _SCAN_BYTES):
            step()
            for match in pattern.finditer(_read_at(file, position, _SCAN_BYTES + _LONGEST_BEGINNING_BYTES)):
                if (edge := position + match.start() - offset) >= edges[-1] + least_bytes:
                    edges.append(edge)
            if len(edges) > MAX_JOINED_FILES:
                raise WorkerError(f"Join at most {MAX_JOINED_FILES:,} files into one.", "invalid_audio", 413)
    return [*edges, size]


def _read_at(file: IO[bytes], position: int, size: int) -> bytes:
    file.seek(position)
    return file.read(size)


class _Part:
    """A stretch of a file. It has no name, so FFmpeg judges it by content alone."""

    def __init__(self, file: IO[bytes], start: int, end: int) -> None:
        self._file, self._start, self._size, self._position = file, start, end - start, 0
        self._is_wav = self._peek(0, 4) == b"RIFF"

    def outlasts_its_header(self) -> bool:
        """Whether this is a WAV whose samples go on past their stated end, as when a recorder died or was streaming."""
        position = 12
        for _ in range(_MAX_WAV_CHUNKS if self._is_wav else 0):
            head = self._peek(position, 8)
            position += 8 + (size := int.from_bytes(head[4:], "little")) + size % 2
            if head[:4] == b"data":
                # Not every writer pads a chunk to an even size. Some reserve space, which stays full of zeros.
                has_tags = any(map(self._is_tag_at, {position, position - size % 2}))
                rest = (self._peek(start, _SCAN_BYTES) for start in range(position, self._size, _SCAN_BYTES))
                return not has_tags and any(block.count(0) < len(block) for block in rest)
        return False

    def _is_tag_at(self, position: int) -> bool:
        head = self._peek(position, 8)
        fits = position + 8 + int.from_bytes(head[4:], "little") <= self._size
        is_chunk = fits and re.match(rb"[\w ]{4}", head) is not None
        return is_chunk or head.startswith((b"LIST", b"ID3", b"TAG", b"APETAGEX"))

    def _peek(self, position: int, size: int) -> bytes:
        size = min(size, self._size - position)
        return _read_at(self._file, self._start + position, size) if size > 0 else b""

    def read(self, size: int) -> bytes:
        data = self._peek(self._position, size)
        self._position += len(data)
        return data

    def seekable(self) -> bool:
        # In a WAV that it can seek in, FFmpeg searches any padding after the audio for tags, at about 1 MB a second.
        return not self._is_wav

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int) -> int:
        position = offset + {os.SEEK_CUR: self._position, os.SEEK_END: self._size}.get(whence, 0)
        if position < 0:
            return -1  # a damaged header can point anywhere
        self._position = position
        return position
