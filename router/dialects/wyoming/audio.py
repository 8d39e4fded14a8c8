"""Wyoming's raw samples, to and from the WAV files that the speech routes take and give."""

import io
import wave
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from wyoming.audio import AudioChunk, AudioStart
from wyoming.event import Event

from router.dialects.wyoming.framing import BadEvent

CHUNK_FRAMES = 2048
_RANGES = {"rate": (8000, 192_000), "width": (1, 4), "channels": (1, 8)}


@dataclass(frozen=True)
class Format:
    rate: int
    width: int
    channels: int

    @classmethod
    def of(cls, data: dict[str, Any]) -> "Format":
        for name, (least, most) in _RANGES.items():
            if not isinstance(data.get(name), int) or not least <= data[name] <= most:
                raise BadEvent(f"Audio needs a `{name}` that is a whole number from {least} to {most}.")
        return cls(data["rate"], data["width"], data["channels"])

    @property
    def frame_bytes(self) -> int:
        return self.width * self.channels

    def start(self) -> Event:
        return AudioStart(**asdict(self)).event()

    def chunks(self, samples: bytes) -> Iterator[Event]:
        step = CHUNK_FRAMES * self.frame_bytes
        for start in range(0, len(samples), step):
            yield AudioChunk(**asdict(self), audio=samples[start : start + step]).event()


SILENCE_FORMAT = Format(24_000, 2, 1)  # what a text with nothing to say is announced as


def to_wav(form: Format, samples: bytes | bytearray) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((form.channels, form.width, form.rate, 0, "NONE", ""))
        writer.writeframes(samples)
    return file.getvalue()


def from_wav(data: bytes) -> tuple[Format, bytes]:
    """Raises ValueError for anything but WAV with integer samples. Some servers send a file for each phrase."""
    file = io.BytesIO(data)
    parts = [_read_file(file)]
    while data.startswith(b"RIFF", file.tell()):
        parts.append(_read_file(file))
    if len({form for form, _ in parts}) > 1:
        raise ValueError("its format changes midway")
    return parts[0][0], b"".join(samples for _, samples in parts)


def _read_file(file: io.BytesIO) -> tuple[Format, bytes]:
    try:
        with wave.open(file) as reader:
            form = Format(reader.getframerate(), reader.getsampwidth(), reader.getnchannels())
            # A server that streams can't know the length that its header should give, and may write 0.
            return form, reader.readframes(reader.getnframes()) or file.read()
    except (wave.Error, EOFError) as error:
        raise ValueError(str(error) or "it is cut short") from error
