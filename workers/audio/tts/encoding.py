"""Encoding speech piece by piece into one container."""

import io
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import IO, Any

import av
import av.filter
import numpy as np

from workers.media.sound import Samples, to_pcm, wav_writer


@dataclass(frozen=True)
class Encoding:
    content_type: str
    container: str | None = None  # None for plain samples
    codec: str = ""
    bit_rate: int = 0
    rate: int | None = None  # None keeps the model's, if the codec takes it


FORMATS = {
    "mp3": Encoding("audio/mpeg", "mp3", "libmp3lame", 128_000),
    "opus": Encoding("audio/ogg", "ogg", "libopus", 64_000, rate=48_000),
    "ogg": Encoding("audio/ogg", "ogg", "libopus", 64_000, rate=48_000),
    "webm": Encoding("audio/webm", "webm", "libopus", 64_000, rate=48_000),
    "aac": Encoding("audio/aac", "adts", "aac", 96_000),
    "flac": Encoding("audio/flac", "flac", "flac"),
    "wav": Encoding("audio/wav"),
    "pcm": Encoding("audio/pcm", rate=24_000),
}

# Muxers hold back up to several seconds unless told otherwise.
_PROMPT_MUXING = {"ogg": {"page_duration": "100000"}, "webm": {"cluster_time_limit": "100"}}
_UNKNOWN_SIZE = 0xFFFFFFFF


def encode(pieces: Iterable[Samples], rate: int, name: str, speed: float) -> Iterator[bytes]:
    """Yield bytes as soon as each piece is encoded, in a container whose header has no length."""
    pipe = _Pipe()
    for _ in _encode(pieces, rate, name, speed, pipe):
        if data := pipe.take():
            yield data


def encode_file(pieces: Iterable[Samples], rate: int, name: str, speed: float, file: IO[bytes]) -> None:
    """Write a whole file, with its length in the header."""
    for _ in _encode(pieces, rate, name, speed, file):
        pass


def _encode(pieces: Iterable[Samples], rate: int, name: str, speed: float, sink: Any) -> Iterator[None]:
    """Yields each time that a piece has been written to `sink`, and at the end."""
    encoding = FORMATS[name]
    rates = av.Codec(encoding.codec, "w").audio_rates if encoding.codec else None
    output_rate = encoding.rate or (rate if not rates or rate in rates else 48_000)
    batches = _filtered(pieces, rate, output_rate, speed)
    if encoding.container:
        yield from _mux(batches, encoding, output_rate, sink)
        return
    if name == "wav":
        sink.write(_wav_header(output_rate, None))
    for batch in batches:
        sink.write(b"".join(frame.to_ndarray().tobytes() for frame in batch))
        yield
    if name == "wav" and not isinstance(sink, _Pipe):
        size_bytes = sink.tell()
        sink.seek(0)
        sink.write(_wav_header(output_rate, size_bytes))


def _filtered(pieces: Iterable[Samples], rate: int, output_rate: int, speed: float) -> Iterator[list[av.AudioFrame]]:
    """For each piece, and once more at the end, the frames that are ready at the new speed and rate."""
    # One atempo filter, which keeps the pitch, can halve the speed at most.
    tempos = [] if speed == 1 else [speed] if speed >= 0.5 else [0.5, speed * 2]
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add_abuffer(sample_rate=rate, format="s16", layout="mono", time_base=Fraction(1, rate)),
        *(graph.add("atempo", str(tempo)) for tempo in tempos),
        graph.add("aformat", f"sample_fmts=s16:sample_rates={output_rate}"),
        graph.add("abuffersink"),
    ).configure()
    position = 0
    for piece in pieces:
        frame = av.AudioFrame.from_ndarray(np.frombuffer(to_pcm(piece), "<i2")[None], "s16", "mono")
        frame.sample_rate, frame.pts = rate, position
        position += frame.samples
        graph.push(frame)
        yield list(_pull(graph))
    graph.push(None)
    yield list(_pull(graph))


def _pull(graph: av.filter.Graph) -> Iterator[Any]:
    try:
        while True:
            yield graph.pull()
    except (av.BlockingIOError, av.EOFError):
        return


def _wav_header(rate: int, file_bytes: int | None) -> bytes:
    file = io.BytesIO()
    wav_writer(file, rate).close()
    header = bytearray(file.getvalue())
    # Each of the two sizes counts what follows it.
    for offset in (4, 40):
        struct.pack_into("<I", header, offset, _UNKNOWN_SIZE if file_bytes is None else file_bytes - offset - 4)
    return bytes(header)


class _Pipe:
    """Has no `seek`, so a muxer writes the form of its container that needs no going back."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self.write = self._chunks.append

    def take(self) -> bytes:
        """What has been written since the last call."""
        data = b"".join(self._chunks)
        self._chunks.clear()
        return data


def _mux(batches: Iterator[list[av.AudioFrame]], encoding: Encoding, rate: int, sink: Any) -> Iterator[None]:
    options = {"flush_packets": "1", **_PROMPT_MUXING.get(encoding.container or "", {})}
    with av.open(sink, "w", encoding.container, container_options=options) as container:
        stream: Any = container.add_stream(encoding.codec, rate, layout="mono")
        if encoding.bit_rate:
            stream.codec_context.bit_rate = encoding.bit_rate
        position = 0
        for batch in batches:
            for frame in batch:
                frame.pts, frame.time_base = position, Fraction(1, rate)
                position += frame.samples
                container.mux(stream.encode(frame))
            yield
        container.mux(stream.encode(None))
    yield
