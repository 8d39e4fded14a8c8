"""Where mlx-vlm's answer depends on how a prompt is divided into steps, which would make a cached prompt change it."""

from collections.abc import Callable, Mapping
from typing import Any

import mlx.core as mx
import numpy as np

_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")
_OVERLAY = "_apply_blockwise_bidirectional_overlay"


def family_of(model: Any) -> str:
    return type(model).__module__.removeprefix("mlx_vlm.models.").partition(".")[0]


def mend(model: Any) -> None:
    text_model = getattr(model.language_model, "model", None)
    if family_of(model) == "gemma3n":
        for layer in text_model.layers:  # type: ignore[union-attr]
            if layer.self_attn.is_kv_shared_layer:
                layer.self_attn.rope = _before_the_step(layer.self_attn.rope)
    elif family_of(model).startswith("gemma4"):
        setattr(text_model, _OVERLAY, _after_cached_tokens(text_model._block_sequence_ids_for_mask))  # type: ignore[union-attr]


def mended_vectors(model: Any, tokens: Any, vectors: Any, has_media: bool) -> Any:
    """Gemma 3n scales the vectors of the tokens that it generates, and should scale a prompt's text alike."""
    if family_of(model) != "gemma3n":
        return vectors
    scaled = vectors * model.language_model.model.hidden_size**0.5
    return mx.where((tokens < model.embed_vision.vocab_offset)[..., None], scaled, vectors) if has_media else scaled


def image_spans(language: Any, tokens: Any, arguments: Mapping[str, Any]) -> list[tuple[int, int]]:
    """The runs of tokens that attend to each other in both directions. A step must not end inside one."""
    types = next((arguments[name] for name in _TOKEN_TYPES if name in arguments), None)
    if isinstance(token := getattr(language, "bidirectional_image_token_id", None), int):
        is_image = np.array(tokens[0]) == token
    elif types is not None and _is_two_way_gemma4(language):
        is_image = np.isin(np.array(types[0]), (1, 2))
    else:
        return []
    edges = np.flatnonzero(np.diff(is_image, prepend=False, append=False))
    return [(int(first), int(last)) for first, last in edges.reshape(-1, 2)]


def as_if_text(language: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Gemma would have all of a prompt read at once for the sake of one image, and only `image_spans` need to be."""
    types = [name for name in _TOKEN_TYPES if name in arguments and _is_two_way_gemma4(language)]
    hint = {"has_image_tokens": False} if "has_image_tokens" in arguments else {}
    return {**arguments, **hint, **{name: mx.zeros_like(arguments[name]) for name in types}}


def _is_two_way_gemma4(language: Any) -> bool:
    is_mended = _OVERLAY in vars(getattr(language, "model", language))
    return is_mended and getattr(language.config, "use_bidirectional_attention", None) == "vision"


def _before_the_step(rope: Callable[..., Any]) -> Callable[..., Any]:
    """A layer that shares another's keys numbers its queries from that one's length, which has grown by then."""
    return lambda queries, offset: rope(queries, offset=offset - queries.shape[2])


def _after_cached_tokens(image_numbers: Callable[[Any], Any]) -> Callable[[Any, Any], Any]:
    """Gemma 4 lets an image's tokens see each other only in a step with nothing before it."""

    def overlay(mask: Any, token_types: Any) -> Any:
        numbers = image_numbers(token_types)
        is_same = (numbers[..., None] >= 0) & (numbers[..., None] == numbers[..., None, :])
        return mask | mx.pad(is_same, [(0, 0), (0, 0), (mask.shape[-1] - numbers.shape[-1], 0)])[:, None]

    return overlay
