"""Running a model's processor on a request's text and media, on the request's own thread."""

import hashlib
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_vlm import utils
from numpy.typing import NDArray

from workers.runtime.errors import WorkerError, unsupported
from workers.text.engine import layers as model_layers
from workers.text.engine.interface import Media, Prompt

_KINDS = ("image", "audio", "video")
# Until an image has been through the processor, its result is taken to be this large.
_FIRST_IMAGE_BYTES = 16 * 2**20
# A processor holds several copies of its result, some in float64, and of the pixels that it was given.
_RESULT_COPIES = 5
_PIXEL_BYTES = 12
_AUDIO_EXPANSION = 16
_VIDEO_FRAMES = 16
_REMEMBERED_IMAGES = 1024


class Preparer:
    def __init__(self, config: Any, processor: Any) -> None:
        self._config, self._processor = config, processor
        self.takes_media = hasattr(processor, "tokenizer") or hasattr(processor, "image_processor")
        self._lock = threading.Lock()  # processors keep a call's settings on themselves
        self._image_bytes: int | None = None
        self._token_counts: dict[str, int] = {}  # how many tokens stand for each image, by its digest
        self._placeholders = {kind: _placeholders(config, kind) for kind in _KINDS}

    def size_bytes(self, images: Sequence[Any], audio: Sequence[Any], videos: Sequence[str]) -> int:
        result_bytes = (len(images) + _VIDEO_FRAMES * len(videos)) * (self._image_bytes or _FIRST_IMAGE_BYTES)
        pixels = sum(image.width * image.height for image in images)
        sound_bytes = sum(os.path.getsize(clip) if isinstance(clip, str) else clip.getbuffer().nbytes for clip in audio)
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
            inputs = self._process(text, images, audio, videos, sizes)
            model_layers.evaluate(inputs)  # what is left to compute would be bound to this thread
        except Exception as error:
            raise WorkerError(f"Correct the prompt or its media. The model can't take them: {error}") from None
        # A processor drops what its model has no use for.
        if audio and not any(word in name for name in inputs for word in ("audio", "features", "sound")):
            raise unsupported("audio", "Transcribe it with an `stt` model first.")
        if images:
            self._image_bytes = max(self._image_bytes or 0, model_layers.size_bytes(inputs) // len(images))
        tokens = mx.array(inputs.pop("input_ids")).tolist()
        tokens = tokens[0] if isinstance(tokens[0], list) else tokens
        counts = self._count_tokens(tokens, images, digests, sizes)
        return Prompt(tokens, Media(inputs, digests, counts) if digests else None)

    def codes_of(self, prompt: Prompt) -> NDArray[np.int64] | None:
        """None where it can't be told which tokens stand for the media."""
        codes = np.array(prompt.tokens, np.int64)
        if prompt.media is None:
            return codes
        if codes.min() < 0:
            return None
        tokens, everything = codes.copy(), prompt.media.digests
        for kind in _KINDS:
            places = np.flatnonzero(np.isin(tokens, list(self._placeholders[kind])))
            if not (digests := [digest for digest in everything if digest.startswith(kind)]):
                continue
            if not len(places):
                return None
            shares = _runs(places) if len(digests) > 1 else [places]
            if kind == "image" and prompt.media.image_tokens:
                shares = np.split(places, np.cumsum(prompt.media.image_tokens)[:-1])
            # Some models mark a video's frames as images. A token that may stand for any medium is named after all.
            is_shared = any(self._placeholders[kind] & self._placeholders[other] for other in _KINDS if other != kind)
            if len(shares) != len(digests) or (is_shared and len(digests) < len(everything)):
                shares, digests = [places], [repr(everything)]
            for share, digest in zip(shares, digests, strict=True):
                codes[share] = -1 - int.from_bytes(hashlib.sha256(digest.encode()).digest()[:8]) // 2
        return codes

    def _process(
        self, text: str, images: Sequence[Any], audio: Sequence[Any], videos: Sequence[str], sizes: Mapping[str, Any]
    ) -> dict[str, Any]:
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
        return dict(inputs)

    def _count_tokens(
        self, tokens: Sequence[int], images: Sequence[Any], digests: Sequence[str], sizes: Mapping[str, Any]
    ) -> tuple[int, ...]:
        """How many tokens stand for each image, where a model cuts them into tiles. Empty if that can't be told.

        Without it, a new image would change the name of every token of those before it.
        """

        def places(tokens: Any) -> NDArray[np.intp]:
            return np.flatnonzero(np.isin(np.array(tokens).ravel(), list(self._placeholders["image"])))

        whole = places(tokens)
        if len(images) < 2 or len(_runs(whole)) == len(images):
            return ()
        known = dict(self._token_counts)
        for image, digest in zip(images, digests, strict=False):
            if digest not in known:
                try:
                    alone = self._process(str(self._processor.image_token), [image], (), (), sizes)
                except Exception:  # this processor takes no such prompt
                    return ()
                known[digest] = len(places(alone["input_ids"]))
        self._token_counts = dict(list(known.items())[-_REMEMBERED_IMAGES:])
        counts = tuple(known[digest] for digest in digests[: len(images)])
        return counts if sum(counts) == len(whole) else ()


def _runs(places: NDArray[np.intp]) -> list[NDArray[np.intp]]:
    return np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)


def _placeholders(config: Any, kind: str) -> set[int]:
    config = getattr(config, "thinker_config", config)  # Qwen3-Omni keeps them there
    tokens = (getattr(config, f"{kind}_token_{ending}", None) for ending in ("id", "index"))
    return {token for token in tokens if isinstance(token, int)}


def _digest(kind: str, item: Any) -> str:
    if isinstance(item, str):
        with open(item, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    if kind == "audio":
        return hashlib.sha256(item.getvalue()).hexdigest()
    digest = hashlib.sha256(repr((item.mode, item.size, item.getpalette(), item.info.get("transparency"))).encode())
    digest.update(item.tobytes())
    return digest.hexdigest()
