"""Everything that touches mlx-vlm, whose loaders and scoring are undocumented. A contract test uses each part.

Its server package is imported only for the models that need it, since it is large.
"""

from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_vlm import embedding_loader, prompt_utils, reranker_loader, utils

from workers.runtime.errors import WorkerError, unsupported


def import_architecture(architecture: str) -> None:
    # Which kind will be loaded isn't known here, and an embedding model may have a module of its own.
    for name in {architecture, embedding_loader.EMBEDDING_MODEL_REMAPPING.get(architecture, architecture)}:
        with suppress(ImportError):
            import_module(f"mlx_vlm.models.{utils.get_model_type({'model_type': name})}")


def load_embedder(folder: Path, pooling: dict[str, Any] | None) -> Any:
    """It also reads the weights in every subfolder, and fails on those that the model's class has no place for."""
    model = embedding_loader.load_embedding_model(folder)
    model.pooling_config = pooling
    return model


def load_processor(folder: Path) -> Any:
    return utils.load_processor(folder, add_detokenizer=False)


def load_reranker(folder: Path) -> tuple[Any, Any]:
    model, processor = reranker_loader.load_reranker(folder)
    return model, processor


def embed_image(model: Any, processor: Any, image: Any) -> tuple[Any, int]:
    """The image's vector, and its count of tokens."""
    refusal = unsupported("images", "The model reads only text.")
    if getattr(processor, "image_processor", None) is None:
        raise refusal
    # A model such as SigLIP has a tower for images alone. The others read one as a turn of a chat.
    chat = [{"role": "user", "content": [{"type": "image"}]}]
    has_tower = getattr(model, "is_dual_encoder", False)
    try:
        inputs = utils.prepare_inputs(
            processor,
            images=[utils.load_image(image)],
            prompts=None if has_tower else prompt_utils.get_chat_template(processor, chat, add_generation_prompt=True),
            image_token_index=getattr(getattr(model, "config", None), "image_token_index", None),
        )
    except ValueError as error:
        raise WorkerError(f"The model can't read this image: {error}") from None
    if inputs.get("pixel_values") is None:
        raise refusal
    output, mask = model(**inputs), inputs.get("attention_mask")
    vectors = output.text_embeds if getattr(output, "image_embeds", None) is None else output.image_embeds
    vector = vectors[0].astype(mx.float32)
    mx.eval(vector)
    return vector, 0 if mask is None else int(mask.sum())


class Judge:
    """A language model that ranks by how likely it is to answer "yes", such as Qwen3-Reranker."""

    def __init__(self, model: Any, processor: Any, folder: Path, max_tokens: int | None) -> None:
        self._model, self._processor = model, processor
        self._reranking = import_module("mlx_vlm.server.reranking")
        if model.config.model_type == "qwen3_vl":
            self._reranking.ensure_chat_template(processor, str(folder))
        self.max_tokens: int = min(self._reranking.DEFAULT_MAX_LENGTH, max_tokens or 2**31)
        # Its scoring takes no argument for this.
        vars(self._reranking)["DEFAULT_MAX_LENGTH"] = self.max_tokens

    def score(self, query: Any, documents: Sequence[Any], instruction: str | None) -> tuple[list[float], int]:
        """Each of the query and the documents has `text`, `image` and `video`."""
        first, *rest = (self._reranking.RerankItem(item.text, item.image, item.video) for item in (query, *documents))
        model = self._model
        scores, tokens = self._reranking.score_documents(model, self._processor, model.config, first, rest, instruction)
        return scores, tokens
