"""Whisper, which gets its own treatment: long audio in pieces, real streaming, and no work done twice."""

import dataclasses
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import mlx.core as mx

from workers.audio import upstream
from workers.audio.recordings import Recording
from workers.audio.runner import Cost, Runner
from workers.audio.stt.recognizer import Recognizer, read_result
from workers.audio.stt.transcript import Ask, Transcript
from workers.contract import speech
from workers.contract.languages import language_code, whisper_languages
from workers.contract.protocol import LoadSpec
from workers.runtime.errors import WorkerError
from workers.runtime.fields import present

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
# A shorter piece is padded to a window, so it would save no memory.
WINDOW_SECONDS = 30
# The frames of a spectrogram overlap, and are held as real numbers, complex ones and magnitudes.
_SPECTROGRAM_BYTES_PER_SECOND = 650_000
_WINDOW_FRAMES = 3000
_FRAMES_PER_SECOND = 100


def prepare_loading(spec: LoadSpec) -> None:
    """Give a conversion the processor that it lacks, and make a lazy load read the weights while that is built."""
    from mlx_audio.stt.models.whisper import Model

    borrowed = speech.missing_processor(spec.kind, *upstream.describe(spec))

    def overlapped(build_processor: Any) -> Any:
        def hook(model: Any, folder: Path) -> Any:
            with ThreadPoolExecutor(1) as thread:
                built = (
                    thread.submit(_borrow, model, borrowed)
                    if borrowed
                    else thread.submit(build_processor, model, folder)
                )
                upstream.read_weights(model, spec)
            built.result()
            return model

        return staticmethod(hook)

    upstream.patch(Model, "post_load_hook", overlapped)


def _borrow(model: Any, processor: speech.Processor) -> None:
    """mlx-audio's own hook would also take that repo's alignment heads, which belong to another decoder."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from transformers import WhisperProcessor

    # The router has fetched the files, unless this model's `env` gives it a cache of its own.
    for name in processor.files:
        cached = try_to_load_from_cache(processor.repo_id, name)
        path = cached if isinstance(cached, str) else hf_hub_download(processor.repo_id, name)
    model._processor = WhisperProcessor.from_pretrained(Path(path).parent)


class Whisper(Recognizer):
    def __init__(self, model: Any, runner: Runner) -> None:
        super().__init__(model, runner)
        if model._processor is None:
            raise ValueError(
                "This Whisper checkpoint's tokenizer or preprocessor files are damaged. Download it again."
            )
        self.options = {"fp16": model.dtype == mx.float16, **self.options}
        upstream.patch(model, "encoder", _RememberingEncoder)
        # The language is then detected on the very window that is decoded first, so one encoder pass serves both.
        upstream.patch(
            model, "_detect_language", lambda detect: lambda mel, language=None: detect(mel[:-_WINDOW_FRAMES], language)
        )
        # Each window copies the whole vocabulary four times to look up one special token.
        tokenizer = model._processor.tokenizer
        special = tokenizer.get_added_vocab()
        if special.keys() & {"<|nospeech|>", "<|nocaptions|>"}:
            upstream.patch(tokenizer, "get_vocab", lambda _: lambda: special)

    def cost(self, ask: Ask) -> Cost:
        """mlx-audio holds each attention's scores whole, before and after the softmax."""
        shape, width_bytes = self.model.dims, self.model.dtype.size
        encoder = 2 * shape.n_audio_head * shape.n_audio_ctx**2
        cache = 2 * shape.n_text_layer * (shape.n_audio_ctx + shape.n_text_ctx) * shape.n_text_state
        # Every layer's attention to the audio is kept: for a prompt of half the context, and again to time the words.
        tokens = shape.n_text_ctx // 2 * (2 if ask.words else 1)
        decoder = cache + tokens * (shape.n_text_layer * shape.n_text_head * shape.n_audio_ctx + 2 * shape.n_vocab)
        return Cost(max(encoder + cache, decoder) * width_bytes, _SPECTROGRAM_BYTES_PER_SECOND)

    def check(self, ask: Ask) -> Ask:
        from mlx_audio.stt.models.whisper.tokenizer import TO_LANGUAGE_CODE

        if ask.translate and not self.model.is_multilingual:
            raise WorkerError("This Whisper knows only English, so it can't translate.", "unsupported_by_model")
        if ask.language is None or ask.language.lower() == "auto":
            return dataclasses.replace(ask, language=None)
        code = TO_LANGUAGE_CODE.get(ask.language.lower()) or language_code(ask.language)
        if code not in whisper_languages(self.model.dims.n_vocab):
            raise WorkerError(f"This Whisper has no language {ask.language[:50]!r}. Send a code such as `en`, or none.")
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
            most_seconds = WINDOW_SECONDS if ask.stream else PIECE_SECONDS
            for start, samples in self.pieces(recording, ask, most_seconds, WINDOW_SECONDS):
                result = next(upstream.generate(self.model, samples, arguments, stream=False))
                offset_seconds = start / recording.rate
                for segment in result.segments:
                    segment["seek"] += round(offset_seconds * _FRAMES_PER_SECOND)
                    # Whisper can name a time in the padding after the audio, which would overlap the next piece.
                    for edge in ("start", "end"):
                        segment[edge] = min(segment[edge], len(samples) / recording.rate)
                end = start + len(samples)
                piece = read_result(result, offset_seconds, end == recording.length)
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
            self.model.encoder.forget()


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
