"""Running a model's processor on a request's text and media, on the request's own thread."""

import hashlib
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx
from mlx_vlm import utils

from workers.runtime.errors import WorkerError, unsupported
from workers.text.engine import caches
from workers.text.engine.interface import Media, Prompt
from workers.text.engine.keys import PromptKey

_KINDS = ("image", "audio", "video")
# Until an image has been through the processor, its result is taken to be this large.
_FIRST_IMAGE_BYTES = 16 * 2**20
# A processor holds several copies of its result, some in float64, and of the pixels that it was given.
_RESULT_COPIES = 5
_PIXEL_BYTES = 12
_AUDIO_EXPANSION = 16
_VIDEO_FRAMES = 16


class Preparer:
    def __init__(self, config: Any, processor: Any) -> None:
        self._config, self._processor = config, processor
        self.takes_media = hasattr(processor, "tokenizer") or hasattr(processor, "image_processor")
        self._lock = threading.Lock()  # processors keep a call's settings on themselves
        self._image_bytes: int | None = None
        self._placeholders = {kind: _placeholders(config, kind) for kind in _KINDS}

    def size_bytes(self, images: Sequence[Any], audio: Sequence[Any], videos: Sequence[str]) -> int:
        result_bytes = (len(images) + _VIDEO_FRAMES * len(videos)) * (self._image_bytes or _FIRST_IMAGE_BYTES)
        pixels = sum(image.width * image.height for image in images)
        sound_bytes = sum(clip.getbuffer().nbytes for clip in audio)
        return int(_RESULT_COPIES * result_bytes + _PIXEL_BYTES * pixels + _AUDIO_EXPANSION * sound_bytes)

    def prepare(
        self, text: str, images: Sequence[Any], audio: Sequence[Any], videos: Sequence[str], sizes: Mapping[str, Any]
    ) -> Prompt:
        if not self.takes_media:
            raise unsupported("images, audio or video", "The model reads only text.")
        if len(audio) > 1 and not getattr(self._processor, "supports_multiple_audio", False):
            raise unsupported("several audio clips", "Join them into one.")
        sizes = {name: value for name, value in sorted(sizes.items()) if value is not None}
        digests = tuple(
            f"{kind} {_digest(kind, item)} {sizes}"
            for kind, items in zip(_KINDS, (images, audio, videos), strict=True)
            for item in items
        )
        try:
            with self._lock:
                inputs = utils.prepare_inputs(
                    self._processor,
                    images=list(images) or None,
                    audio=list(audio) or None,
                    videos=list(videos) or None,
                    prompts=text,
                    image_token_index=getattr(self._config, "image_token_index", None),
                    add_special_tokens=utils.should_add_special_tokens(self._config.model_type, self._processor),
                    **sizes,
                )
            inputs = dict(inputs)
            caches.evaluate(inputs)  # what is left to compute would be bound to this thread
        except Exception as error:
            raise WorkerError(f"Correct the prompt or its media. The model can't take them: {error}") from None
        # A processor drops what its model has no use for.
        if audio and not any(word in name for name in inputs for word in ("audio", "features", "sound")):
            raise unsupported("audio", "Transcribe it with an `stt` model first.")
        if images:
            self._image_bytes = max(self._image_bytes or 0, caches.size_bytes(inputs) // len(images))
        tokens = mx.array(inputs.pop("input_ids")).tolist()
        return Prompt(tokens[0] if isinstance(tokens[0], list) else tokens, Media(inputs, digests) if digests else None)

    def key_of(self, prompt: Prompt) -> PromptKey | None:
        """None where it can't be told which tokens stand for the media."""
        if prompt.media is None:
            return PromptKey.of(prompt.tokens)
        kinds = {digest.partition(" ")[0] for digest in prompt.media.digests}
        if min(prompt.tokens) < 0 or any(self._placeholders[kind].isdisjoint(prompt.tokens) for kind in kinds):
            return None
        return PromptKey.of(prompt.tokens, prompt.media.digests, set().union(*self._placeholders.values()))


def _placeholders(config: Any, kind: str) -> set[int]:
    config = getattr(config, "thinker_config", config)  # Qwen3-Omni keeps them there
    tokens = (getattr(config, f"{kind}_token_{ending}", None) for ending in ("id", "index"))
    return {token for token in tokens if isinstance(token, int)}


def _digest(kind: str, item: Any) -> str:
    if kind == "video":
        with open(item, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    if kind == "audio":
        return hashlib.sha256(item.getvalue()).hexdigest()
    digest = hashlib.sha256(repr((item.mode, item.size, item.getpalette(), item.info.get("transparency"))).encode())
    digest.update(item.tobytes())
    return digest.hexdigest()
