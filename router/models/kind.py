"""A model's kind. Its files decide, and its name only where they can't.

Many speech and vector models are built on a language model and declare themselves as one, so that only the name tells.
"""

import contextlib
import re
from functools import lru_cache
from pathlib import Path

from router.models import details
from router.models.checkpoint import Checkpoint
from workers.contract import backends
from workers.contract.speech import SEPARATION_KEYS

_NAMES = {
    "rerank": {"rerank", "reranker"},
    "embedding": {"embed", "embedding", "embeddings"},
    "stt": {"asr", "stt"},
    "tts": {"tts", "orpheus", "outetts", "soprano", "vyvotts", "maya1"},
}
# The many fine-tunes of Orpheus and VyvoTTS have other names, but keep the 28,672 sound tokens that those add to
# Llama's and Qwen3's vocabularies, and may pad them.
_SOUND_VOCABULARIES = {"llama": range(156_938, 157_057), "qwen3": range(180_351, 180_481)}
# Qwen3's embedders and rerankers keep its head and chat template, but drop the padding of its 151,936 tokens.
_QWEN3_VECTOR_VOCABULARIES = range(151_643, 151_936)
_LEAST_TEXT_TOKENS = 30_000  # a model for speech alone has a few thousand
_LEAST_SOUND_TOKENS = 2_000  # added to a text vocabulary. Llama adds 256 tokens of its own, and Mistral 1,000
_HEAD_BYTES = 10**6


def detect(checkpoint: Checkpoint) -> str | None:
    config = checkpoint.config
    model_type, classes = backends.architecture(config) or "", str(config.get("architectures") or "")
    words, named = _words(checkpoint.name), suggested_by(checkpoint.name)
    if config.keys() >= SEPARATION_KEYS:
        return "separation"
    if kind := _declared_vector_kind(checkpoint, classes, named):
        return kind
    if config.get("vocab_size") in _SOUND_VOCABULARIES.get(model_type, ()):
        return "tts"
    runs_as_chat = backends.may_run("chat", config)
    is_language_model = "ForCausalLM" in classes or "LMHead" in classes or (runs_as_chat and not classes)
    generates = is_language_model or ("ForConditionalGeneration" in classes and (runs_as_chat or checkpoint.has_vision))
    if named and generates and _is_made_for_chat(checkpoint, model_type, named):
        named = []
    # A speech model with no model_type is known by its name alone.
    audio = [kind for kind in ("stt", "tts") if ({model_type} if model_type else words) & backends.model_types(kind)]
    audio = [kind for kind in audio if kind in named] or audio
    if len(audio) == 1 and (audio[0] in named or not runs_as_chat):
        return audio[0]
    if named and named[0] in ("rerank", "embedding"):
        return named[0]
    if checkpoint.has_vision and (runs_as_chat or not audio):
        has_backend = backends.has_extra("vlm") and backends.may_run("vlm", config)
        return "chat" if runs_as_chat and not has_backend else "vlm"
    if (is_language_model and "tts" in named) or (model_type == "llama" and "acoustic_dim" in config):
        return "tts"
    if (is_language_model and runs_as_chat) or (not audio and (is_language_model or runs_as_chat)):
        only_vlm_has_it = not runs_as_chat and model_type in backends.model_types("vlm")
        return "vlm" if only_vlm_has_it and "model_file" not in config else "chat"
    return None


@lru_cache(maxsize=4096)
def guess(name: str) -> str | None:
    """From its name alone, for a model whose files aren't here yet."""
    own = (kind for kind in ("stt", "tts") if _words(name) & (backends.families(kind) - backends.families("chat")))
    return next(iter(suggested_by(name)), None) or next(own, None)


def suggested_by(name: str) -> list[str]:
    return [kind for kind in _NAMES if _words(name) & _NAMES[kind]]


def _words(name: str) -> set[str]:
    return set(re.split(r"[^a-z0-9]+", name.lower()))


def _declared_vector_kind(checkpoint: Checkpoint, classes: str, named: list[str]) -> str | None:
    """sentence-transformers lists the modules of embedders and of rerankers, and only an embedder's pool."""
    modules = _head(checkpoint.folder / "modules.json")
    if "ForSequenceClassification" in classes or b"LogitScore" in modules:
        return "rerank"
    if modules or checkpoint.config.get("use_bidirectional_attention") is True:
        return "rerank" if "rerank" in named and b"Pooling" not in modules else "embedding"
    return None


def _is_made_for_chat(checkpoint: Checkpoint, model_type: str, named: list[str]) -> bool:
    """Whether the files of a model that writes tokens rule out the other kinds that its name suggests."""
    size = checkpoint.config.get("vocab_size")
    if not details.chat_template(checkpoint.folder):
        return False
    if any(kind in named and model_type in backends.model_types(kind) for kind in ("stt", "tts")):
        # The added tokens stand first, and parsing a whole tokenizer would hold up the router.
        added_count = _head(checkpoint.folder / "tokenizer.json").partition(b'"normalizer"')[0].count(b'"content"')
        is_small = isinstance(size, int) and size < _LEAST_TEXT_TOKENS
        return not (is_small or added_count >= _LEAST_SOUND_TOKENS)
    return not (model_type == "qwen3_vl" or (model_type == "qwen3" and size in _QWEN3_VECTOR_VOCABULARIES))


def _head(path: Path) -> bytes:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return file.read(_HEAD_BYTES)
    return b""
