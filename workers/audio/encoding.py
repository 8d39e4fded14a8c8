"""Encoding speech piece by piece into one container."""

import io
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
import av.filter
import numpy as np

from workers.audio.decoding import Samples, write_wav


@dataclass(frozen=True)
class Format:
    content_type: str
    container: str | None = None  # None for plain samples
    codec: str = ""
    bit_rate: int = 0
    rate: int | None = None  # None keeps the model's, if the codec takes it


FORMATS = {
    "mp3": Format("audio/mpeg", "mp3", "libmp3lame", 128_000),
    "opus": Format("audio/ogg", "ogg", "libopus", 64_000, rate=48_000),
    "ogg": Format("audio/ogg", "ogg", "libopus", 64_000, rate=48_000),
    "webm": Format("audio/webm", "webm", "libopus", 64_000, rate=48_000),
    "aac": Format("audio/aac", "adts", "aac", 96_000),
    "flac": Format("audio/flac", "flac", "flac"),
    "wav": Format("audio/wav"),
    "pcm": Format("audio/pcm", rate=24_000),
}

# Muxers hold back up to several seconds unless told otherwise.
_PROMPT_MUXING = {"ogg": {"page_duration": "100000"}, "webm": {"cluster_time_limit": "100"}}
_UNKNOWN_SIZE = 0xFFFFFFFF


def to_pcm(samples: Samples) -> bytes:
    return (np.clip(np.nan_to_num(samples), -1, 1) * 32767).astype("<i2").tobytes()


def encode(pieces: Iterable[Samples], rate: int, name: str, speed: float, whole: bool) -> Iterator[bytes]:
    """Yield bytes as soon as each piece is encoded or, if `whole`, once, with the length in the header."""
    spec = FORMATS[name]
    rates = av.Codec(spec.codec, "w").audio_rates if spec.codec else None
    output_rate = spec.rate or (rate if not rates or rate in rates else 48_000)
    batches = _filtered(pieces, rate, output_rate, speed)
    if spec.container:
        chunks = _muxed(batches, spec, output_rate, whole)
    else:
        chunks = (b"".join(frame.to_ndarray().tobytes() for frame in batch) for batch in batches)
        if name == "wav":
            chunks = _wav(chunks, output_rate, whole)
    yield from [b"".join(chunks)] if whole else filter(None, chunks)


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


def _wav(chunks: Iterator[bytes], rate: int, whole: bool) -> Iterator[bytes]:
    file = io.BytesIO()
    write_wav(file, b"".join(chunks) if whole else b"", rate)
    if not whole:
        for size_offset in (4, 40):
            file.seek(size_offset)
            file.write(struct.pack("<I", _UNKNOWN_SIZE))
    # The header waits for the first audio, as the 200 goes out with it.
    yield file.getvalue() + next(chunks, b"")
    yield from chunks


class _Pipe:
    """Has no `seek`, so a muxer writes the form of its container that needs no going back."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self.write = self._chunks.append

    def getvalue(self) -> bytes:
        """What has been written since the last call."""
        data = b"".join(self._chunks)
        self._chunks.clear()
        return data


def _muxed(batches: Iterator[list[av.AudioFrame]], spec: Format, rate: int, whole: bool) -> Iterator[bytes]:
    sink = io.BytesIO() if whole else _Pipe()
    options = {"flush_packets": "1", **_PROMPT_MUXING.get(spec.container or "", {})}
    with av.open(sink, "w", spec.container, container_options=options) as container:
        stream: Any = container.add_stream(spec.codec, rate, layout="mono")
        if spec.bit_rate:
            stream.codec_context.bit_rate = spec.bit_rate
        position = 0
        for batch in batches:
            for frame in batch:
                frame.pts, frame.time_base = position, Fraction(1, rate)
                position += frame.samples
                container.mux(stream.encode(frame))
            if not whole:
                yield sink.getvalue()
        container.mux(stream.encode(None))
    yield sink.getvalue()
