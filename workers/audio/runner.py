"""What the three kinds of audio worker are built on: a model's tasks, the memory for their pieces, and their files."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, TypeVar

import mlx.core as mx
from mlx.utils import tree_flatten

from workers import media
from workers.audio import forms, recordings, upstream
from workers.audio.recordings import Recording
from workers.contract.protocol import LoadSpec
from workers.contract.speech import SpeechOptions
from workers.runtime.estimates import Correction
from workers.runtime.fields import FormFields
from workers.runtime.host import Host
from workers.runtime.server import WorkerRequest
from workers.runtime.tasks import Tasks

F = TypeVar("F", bound=FormFields)

MOST_OVERTAKEN_SECONDS = 10.0
# No two pieces of the same length take quite the same.
MARGIN = 1.05

# Speech models work at about this many positions a second, and each position has a few of the widest layer's outputs
# alive at once. An output wider than the limit is a vocabulary's, and is made for one position only.
_POSITIONS_PER_SECOND = 50
_LIVE_OUTPUTS = 8
_WIDEST_LAYER = 2**15
# Spectrograms, attention scores and a codec's convolutions, which the shapes of the weights say little about.
_UNSEEN_BYTES_PER_SECOND = 8 * 2**20
# On the CPU, a convolution over a spectrogram first copies out its window at each of about this many places a second.
_WINDOWS_PER_SECOND = 1200


@dataclass(frozen=True)
class Cost:
    """What MLX's arrays take at their peak, beyond the weights."""

    fixed_bytes: float
    bytes_per_second: float
    is_guess: bool = False  # so no request is refused on it before it has been measured

    @classmethod
    def from_weights(cls, model: Any, further_bytes_per_second: float = 0) -> "Cost":
        """For a family whose code this worker doesn't know."""
        weights: Any = tree_flatten(model.parameters())
        widths = {name: array.shape[0] for name, array in weights if array.ndim > 1 and array.shape[0] < _WIDEST_LAYER}
        keys = sum(width for name, width in widths.items() if name.endswith(("k_proj.weight", "key.weight")))
        position_bytes = (2 * keys + _LIVE_OUTPUTS * max(widths.values(), default=0)) * mx.float32.size
        window = max((math.prod(array.shape[1:]) for _, array in weights if array.ndim == 4), default=0)
        copied_bytes = 0 if mx.metal.is_available() else _WINDOWS_PER_SECOND * window * mx.float32.size
        second_bytes = _POSITIONS_PER_SECOND * position_bytes + copied_bytes + _UNSEEN_BYTES_PER_SECOND
        # A prompt, and the step in which a cache grows, come to about 256 positions.
        return cls(256 * position_bytes, second_bytes + further_bytes_per_second, is_guess=True)

    def of(self, seconds: float) -> float:
        return self.fixed_bytes + self.bytes_per_second * seconds


class Runner:
    """Construct it before the model is loaded."""

    def __init__(self, spec: LoadSpec, host: Host) -> None:
        self.spec = spec
        self.host = host
        self.tasks = Tasks(host, MOST_OVERTAKEN_SECONDS)
        self.scratch = media.scratch_folder(spec)
        self.own_options = SpeechOptions.own(spec.options, spec.kind)
        self.model_options = {
            name: value for name, value in spec.options.items() if name not in SpeechOptions.model_fields
        }
        self._corrections: dict[Cost, Correction] = defaultdict(lambda: Correction(MARGIN, least_factor=0))
        # Most models have no hook for progress or cancelling, but all evaluate arrays for each token or chunk.
        for name in ("eval", "async_eval"):
            upstream.patch(mx, name, self._with_checkpoint)

    def scratch_wav(self, request: WorkerRequest) -> Path:
        """An empty file that lasts as long as the request."""
        return request.cleanup.enter_context(recordings.scratch_wav(self.scratch))

    async def read_upload(
        self, request: WorkerRequest, schema: type[F], rate: int, max_seconds: float
    ) -> tuple[F, Recording]:
        with TemporaryFile(dir=self.scratch) as upload:
            fields = schema.read(await forms.read(request.http, upload))
            target = self.scratch_wav(request)
            recording = await recordings.decode(upload, target, rate, max_seconds, self.host.progress)
        request.cleanup.push(lambda error, *_: None if error else request.report_usage(audio_seconds=recording.seconds))
        return fields, recording

    # The rest is for the inference thread.

    def next_piece(self, cost: Cost, wanted_seconds: float, least_seconds: float) -> float:
        """Let more urgent requests go first, then do as `fit` does."""
        self.tasks.give_way()
        return self.fit(cost, wanted_seconds, least_seconds)

    def fit(self, cost: Cost, wanted_seconds: float, least_seconds: float) -> float:
        """How long a piece the charge covers. It waits while not even the least fits."""
        correction, least_seconds = self._corrections[cost], min(least_seconds, wanted_seconds)
        lowest_bytes = correction.lowest(cost.of(least_seconds), unmeasured_factor=0 if cost.is_guess else 1)
        return self.tasks.fit(
            lambda seconds: correction.corrected(cost.of(seconds)), wanted_seconds, least_seconds, lowest_bytes
        )

    @contextmanager
    def measuring(self, cost: Cost, seconds: float) -> Iterator[None]:
        with self._corrections[cost].measuring(cost.of(seconds)):
            yield
        self.tasks.note_begun()

    def _with_checkpoint(self, evaluate: Callable[..., Any]) -> Callable[..., Any]:
        def checked(*arrays: Any) -> Any:
            self.tasks.checkpoint()
            return evaluate(*arrays)

        return checked
