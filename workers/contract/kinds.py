"""The kinds of built-in worker, and the requests that each takes."""

from dataclasses import dataclass

from workers.contract.options import TEXT_FIELDS


@dataclass(frozen=True)
class Kind:
    """A kind's module has two functions.

    `warm(architecture)` is a generator that imports what a load will need, and yields between imports so that
    a load can cut in. `serve(spec, host)` loads the model, listens, calls `host.ready()` and blocks.
    """

    module: str
    routes: tuple[str, ...]
    max_concurrency: int
    extra: str | None = None  # the optional install that it needs
    faster_in_float32: bool = False  # on Linux CPU with OpenBLAS


_TEXT_ROUTES = ("/v1/chat/completions", "/v1/completions", "/tokenize")

KINDS = {
    "stt": Kind(
        "workers.audio.stt",
        ("/v1/audio/transcriptions", "/v1/audio/translations", "/v1/audio/transcriptions/realtime", "/v1/realtime"),
        max_concurrency=2,
        faster_in_float32=True,
    ),
    "tts": Kind("workers.audio.tts", ("/v1/audio/speech",), max_concurrency=2),
    "separation": Kind("workers.audio.separation", ("/v1/audio/separations",), max_concurrency=2),
    "chat": Kind("workers.text", _TEXT_ROUTES, max_concurrency=32, faster_in_float32=True),
    "vlm": Kind("workers.text.vision", _TEXT_ROUTES, max_concurrency=8, extra="vlm", faster_in_float32=True),
    "embedding": Kind("workers.vectors", ("/v1/embeddings",), max_concurrency=8, extra="vlm", faster_in_float32=True),
    "rerank": Kind("workers.vectors", ("/v1/rerank",), max_concurrency=8, extra="vlm", faster_in_float32=True),
}

# What the JSON body or form of a built-in model's route must have. A request without it loads nothing.
REQUIRED_FIELDS = {
    "/v1/chat/completions": ("messages",),
    "/v1/completions": ("prompt",),
    "/v1/embeddings": ("input",),
    "/v1/rerank": ("query", "documents"),
    "/v1/audio/speech": ("input",),
    "/v1/audio/transcriptions": ("file",),
    "/v1/audio/translations": ("file",),
    "/v1/audio/separations": ("file",),
}

# The fields that each kind honours, on any of its routes. It refuses or ignores any other.
REQUEST_FIELDS = {
    "chat": TEXT_FIELDS,
    "vlm": TEXT_FIELDS,
    "stt": frozenset(
        {"file", "response_format", "stream", "language", "prompt", "keywords", "temperature"}
        | {"timestamp_granularities", "word_timestamps", "max_tokens", "chunk_duration", "frame_threshold"}
        | {"prefill_step_size", "context", "text", "verbose", "sample_rate", "streaming", "transcription_delay_ms"}
    ),
    "tts": frozenset(
        {"input", "voice", "response_format", "stream_format", "stream", "speed", "instructions", "instruct"}
        | {"ref_audio", "ref_text", "gender", "lang_code", "pitch", "temperature", "top_p", "top_k"}
        | {"repetition_penalty", "streaming_interval", "max_tokens", "verbose"}
    ),
    "separation": frozenset({"file", "description", "method", "steps"}),
    "embedding": frozenset({"input", "encoding_format", "dimensions", "truncate"}),
    "rerank": frozenset({"query", "documents", "instruction", "top_n", "return_documents"}),
}

# The imports that show an extra is installed.
EXTRA_MODULES = {"vlm": ("mlx_vlm",), "kokoro": ("phonemizer", "espeakng_loader")}
