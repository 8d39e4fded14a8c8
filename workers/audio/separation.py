"""The source-separation worker, for SAM-Audio."""

import base64
import warnings
from collections.abc import AsyncGenerator, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from workers.audio import upstream
from workers.audio.forms import Text
from workers.audio.recordings import Recording
from workers.audio.runner import Cost, Runner
from workers.contract.protocol import LoadSpec
from workers.media import sound
from workers.media.sound import Samples
from workers.runtime.fields import FormFields
from workers.runtime.host import Host
from workers.runtime.server import Streamed, WorkerRequest, listen

# Both tracks go back inside one JSON body, which at this length is about 460 MB.
MAX_AUDIO_SECONDS = 1800
PIECE_SECONDS, OVERLAP_SECONDS, LEAST_PIECE_SECONDS = 10.0, 3.0, 2.0
# Decoding the latents in chunks bounds the memory that it takes.
DECODE_CHUNK_FRAMES = 50
TRACKS = ("target", "residual")
# A multiple of three, so that each part's base64 has no padding and the parts can be joined.
_SENT_BYTES = 3 * 2**18


class SeparationFields(FormFields):
    description: Text = "speech"
    method: Literal["midpoint", "euler"] = "midpoint"
    steps: Annotated[int, Field(ge=2, le=128)] = 16


def warm(architecture: str | None) -> Iterator[None]:
    yield from upstream.warm("sts", "sam_audio")
    yield from upstream.import_each(["transformers:T5Tokenizer", "transformers:T5Config"])


def serve(spec: LoadSpec, host: Host) -> None:
    runner = Runner(spec, host)
    separator = runner.tasks.load(lambda: Separator(_load(spec), runner))
    listen({"POST /v1/audio/separations": separator.handle}, spec, host)


def _load(spec: LoadSpec) -> Any:
    from huggingface_hub import constants
    from mlx_audio.sts.models.sam_audio import SAMAudio

    folder = upstream.prepare(spec)
    with warnings.catch_warnings():
        # Missing or damaged weights are only a warning to it.
        warnings.filterwarnings("error", category=UserWarning, message="Could not load weights|Weights not found")
        model = SAMAudio.from_pretrained(str(folder))
    # T5 is a repo of its own. Left alone, it loads during the first request, and calls the hub even when it is cached.
    try:
        with upstream.patched(constants, "HF_HUB_OFFLINE", True):
            model.text_encoder(["speech"])
    except (OSError, ImportError, ValueError):
        model.text_encoder(["speech"])
    upstream.read_weights(model, spec)
    return model


class Separator:
    """Works through a recording in overlapping pieces, and keeps both tracks on disk."""

    def __init__(self, model: Any, runner: Runner) -> None:
        self._model = model
        self._runner = runner
        options = upstream.accepted(model.separate_long, runner.model_options)
        self._options = {"ode_decode_chunk_size": DECODE_CHUNK_FRAMES, **options}
        self._piece_seconds = float(self._options.pop("chunk_seconds", PIECE_SECONDS))
        self._overlap_seconds = float(self._options.pop("overlap_seconds", OVERLAP_SECONDS))
        # The codec's first layers work at the audio's own rate, with about ten of their outputs alive at once.
        codec_bytes_per_second = 10 * model.sample_rate * model.audio_codec.config.encoder_dim * model.dtype.size
        self._cost = Cost.from_weights(model, codec_bytes_per_second)

    async def handle(self, request: WorkerRequest) -> Streamed:
        runner, rate = self._runner, self._model.sample_rate
        max_seconds = runner.own_options.max_audio_seconds or MAX_AUDIO_SECONDS
        fields, recording = await runner.read_upload(request, SeparationFields, rate, max_seconds)
        paths = [runner.scratch_wav(request) for _ in TRACKS]
        await runner.tasks.call(partial(self._write, recording, fields, paths), request.rank)
        return Streamed(_json_body(paths, rate), "application/json")

    def _write(self, recording: Recording, fields: SeparationFields, paths: list[Path]) -> None:
        with (
            paths[0].open("r+b") as target_file,
            paths[1].open("r+b") as residual_file,
            sound.wav_writer(target_file, recording.rate) as target,
            sound.wav_writer(residual_file, recording.rate) as residual,
        ):
            for tracks in self._separate(recording, fields):
                target.writeframesraw(sound.to_pcm(tracks[0]))
                residual.writeframesraw(sound.to_pcm(tracks[1]))

    def _separate(self, recording: Recording, fields: SeparationFields) -> Iterator[Samples]:
        """Stretches that follow one another, with a row for each track. Each piece fades into the next."""
        runner, rate = self._runner, recording.rate
        start, tail = 0, np.zeros((len(TRACKS), 0), np.float32)
        while True:
            wanted = min(self._piece_seconds, (recording.length - start) / rate)
            # A piece must reach past the tail of the one before.
            seconds = runner.next_piece(self._cost, wanted, max(LEAST_PIECE_SECONDS, 2 * tail.shape[1] / rate))
            with runner.measuring(self._cost, seconds):
                tracks = self._separate_piece(recording.read(start, round(seconds * rate)), fields)
            fade = (1 - np.cos(np.linspace(0, np.pi, tail.shape[1]))) / 2
            tracks[:, : len(fade)] = tracks[:, : len(fade)] * fade + tail * (1 - fade)
            if start + tracks.shape[1] >= recording.length:
                yield tracks
                return
            kept = tracks.shape[1] - round(min(self._overlap_seconds, seconds / 3) * rate)
            yield tracks[:, :kept]
            start, tail = start + kept, tracks[:, kept:]

    def _separate_piece(self, samples: Samples, fields: SeparationFields) -> Samples:
        batch = self._model.processor(descriptions=[fields.description], audios=[samples])
        result = self._model.separate_long(
            batch.audios,
            batch.descriptions,
            **self._options | {"ode_opt": {"method": fields.method, "step_size": 1 / fields.steps}},
            anchor_ids=batch.anchor_ids,
            anchor_alignment=batch.anchor_alignment,
            chunk_seconds=MAX_AUDIO_SECONDS,  # so that it takes the piece whole
        )
        # The codec pads its output to a whole number of frames.
        return np.stack([upstream.to_samples(getattr(result, name)[0])[: len(samples)] for name in TRACKS])


async def _json_body(paths: list[Path], rate: int) -> AsyncGenerator[bytes, None]:
    yield b"{"
    for name, path in zip(TRACKS, paths, strict=True):
        yield f'"{name}":"'.encode()
        with path.open("rb") as file:
            while data := file.read(_SENT_BYTES):
                yield base64.b64encode(data)
        yield b'",'
    yield f'"sample_rate":{rate}}}'.encode()
