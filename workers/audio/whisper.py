"""Whisper, which gets its own treatment: long audio in pieces, real streaming, and no work done twice."""

import dataclasses
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from workers.audio import upstream
from workers.audio.decoding import Recording, Samples
from workers.audio.fields import present
from workers.audio.recognizer import Recognizer, read_result
from workers.audio.transcript import Ask, Transcript
from workers.contract.protocol import LoadSpec
from workers.errors import ApiError

IMPORTS = (
    "transformers:WhisperTokenizer",
    "transformers:WhisperFeatureExtractor",
    "transformers:WhisperProcessor",
    "transformers:WhisperConfig",
    "transformers:AutoFeatureExtractor",
    "multiprocessing.synchronize",  # for the lock of a progress bar that is never shown
)

# mlx-audio makes the spectrogram of all that it is given at once, at more than 2 GB an hour.
PIECE_SECONDS = 300
# One window, so that text leaves as soon as it is decoded. mlx-audio's own streaming drops the prompt and the times.
STREAMED_PIECE_SECONDS = 30
CUT_SEARCH_SECONDS = 5
_WINDOW_FRAMES = 3000
_FRAMES_PER_SECOND = 100


def overlap_loading(spec: LoadSpec) -> None:
    """Make a lazy load of Whisper read the weights while it builds the tokenizer, which takes about as long."""
    from mlx_audio.stt.models.whisper import Model

    build_tokenizer = Model.post_load_hook

    def both(model: Any, folder: Path) -> Any:
        if spec.float32:
            model.set_dtype(mx.float32)
        weights = model.parameters()
        with ThreadPoolExecutor(1) as thread:
            built = thread.submit(build_tokenizer, model, folder)
            # In one call, because this thread would wait for the GIL between several.
            mx.eval(weights)
        return built.result()

    Model.post_load_hook = staticmethod(both)


class Whisper(Recognizer):
    def __init__(self, model: Any, spec: LoadSpec) -> None:
        super().__init__(model, spec)
        if model._processor is None:
            raise ValueError(
                "This Whisper checkpoint has no usable tokenizer or preprocessor files. "
                "Use one that has them, such as mlx-community/whisper-large-v3-turbo-asr-fp16."
            )
        self.options = {"fp16": model.dtype == mx.float16, **self.options}
        self._encoder = model.encoder = _RememberingEncoder(model.encoder)
        # The language is then detected on the very window that is decoded first, so one encoder pass serves both.
        detect = model._detect_language
        model._detect_language = lambda mel, language=None: detect(mel[:-_WINDOW_FRAMES], language)
        # Each window copies the whole vocabulary four times to look up one special token.
        tokenizer = model._processor.tokenizer
        special = tokenizer.get_added_vocab()
        if special.keys() & {"<|nospeech|>", "<|nocaptions|>"}:
            tokenizer.get_vocab = lambda: special

    def check(self, ask: Ask) -> Ask:
        from mlx_audio.stt.models.whisper.tokenizer import LANGUAGES, TO_LANGUAGE_CODE

        if ask.language is None or ask.language.lower() == "auto":
            return dataclasses.replace(ask, language=None)
        name = ask.language.lower()
        code = TO_LANGUAGE_CODE.get(name) or name.replace("_", "-").partition("-")[0]
        if code not in list(LANGUAGES)[: self.model.num_languages]:
            raise ApiError(f"Whisper has no language {ask.language[:50]!r}. Send a code such as `en`, or none.")
        return dataclasses.replace(ask, language=code)

    def transcribe(self, recording: Recording, ask: Ask) -> Iterator[Transcript]:
        arguments = self.options | present(
            task="translate" if ask.translate else None,
            language=ask.language,
            initial_prompt=ask.prompt,
            # As at OpenAI, 0 means greedy first and warmer only where that fails, which is the model's default.
            temperature=ask.temperature or None,
            word_timestamps=ask.words or None,
            hotwords=ask.extras.get("hotwords"),
        )
        try:
            for start, samples in _pieces(recording, STREAMED_PIECE_SECONDS if ask.stream else PIECE_SECONDS):
                result = next(upstream.generate(self.model, samples, arguments, stream=False))
                offset_seconds = start / recording.rate
                for segment in result.segments:
                    segment["seek"] += round(offset_seconds * _FRAMES_PER_SECOND)
                    # Whisper can name a time in the padding after the audio, which would overlap the next piece.
                    for edge in ("start", "end"):
                        segment[edge] = min(segment[edge], len(samples) / recording.rate)
                piece = read_result(result, offset_seconds)
                end = start + len(samples)
                span = {"start_time": offset_seconds, "end_time": end / recording.rate}
                yield dataclasses.replace(
                    piece, native={**span, "is_final": end == recording.length} if ask.stream else {}
                )
                if result.text.strip():
                    arguments["language"] = result.language
                    # Text that needed a high temperature is often a loop, which a prompt would carry on.
                    reliable = arguments.get("condition_on_previous_text", True)
                    reliable = reliable and result.segments[-1]["temperature"] <= 0.5
                    arguments["initial_prompt"] = result.text if reliable else None
        finally:
            self._encoder.forget()


class _RememberingEncoder:
    """Language detection, each retry at a higher temperature and word timing all encode the same window."""

    def __init__(self, encoder: Any) -> None:
        self._encoder = encoder
        self._last: tuple[Any, Any] | None = None

    def __call__(self, mel: Any) -> Any:
        if self._last is None or not mx.array_equal(self._last[0], mel).item():
            self._last = mel, self._encoder(mel)
            # Left to NumPy, the evaluation would hold the GIL, and with it the server and SIGTERM, for seconds.
            mx.eval(self._last)
        return self._last[1]

    def forget(self) -> None:
        self._last = None


def _pieces(recording: Recording, max_seconds: int) -> Iterator[tuple[int, Samples]]:
    """Each piece's first sample and its audio. A cut falls in the quietest fifth of a second near the limit."""
    start, step = 0, recording.rate // 5
    while start < recording.length:
        samples = recording.read(start, max_seconds * recording.rate)
        if start + len(samples) < recording.length:
            tail = samples[-CUT_SEARCH_SECONDS * recording.rate :]
            quietest = int(np.square(tail).reshape(-1, step).sum(axis=1).argmin())
            samples = samples[: len(samples) - len(tail) + quietest * step + step // 2]
        yield start, samples
        start += len(samples)
