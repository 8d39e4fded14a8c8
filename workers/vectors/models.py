"""The loaded model: an embedder or a reranker. Every method blocks, and runs on the thread that loaded it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from workers.contract import vectors
from workers.contract.options import VectorOptions
from workers.contract.protocol import LoadSpec
from workers.runtime import folders
from workers.runtime.errors import WorkerError, unsupported
from workers.runtime.estimates import Shape
from workers.runtime.precision import read_wide
from workers.text import checkpoint
from workers.text.huggingface import govern_remote_code
from workers.vectors import sentence_config, upstream
from workers.vectors.mpnet import MPNet

# Of a long text, only so much is tokenized: this many characters for each token that the model reads, or more if
# those hold too few tokens.
_CHARACTERS_PER_TOKEN = (8, 64)
MAX_CHARACTERS = 500_000
# A tokenizer keeps several records for each byte and token.
_TOKENIZER_BYTES_PER_BYTE, _SHORT_TEXT_BYTES = 300, 2**15


@dataclass(frozen=True)
class Item:
    """An input, a query or a document."""

    text: str = ""
    image: Any = None  # its source, and later the decoded image
    video: Any = None

    @property
    def has_media(self) -> bool:
        return self.image is not None or self.video is not None


def input_bytes(shape: Shape, tokens: int) -> float:
    """What one input of a batch takes, in float32. Even where attention is fused, a mask has each pair of tokens."""
    return 4 * (1.5 * shape.numbers(tokens, tokens) + 3 * tokens**2)


class VectorModel:
    """What the two kinds share."""

    def __init__(self, spec: LoadSpec, options: VectorOptions) -> None:
        self.folder = Path(spec.path)
        self._file_config = sentence_config.read_json(self.folder / "config.json")
        if reason := vectors.why_not(spec.kind, self.folder, self._file_config):
            raise ValueError(reason)
        self.config = checkpoint.text_config(spec.path)
        self.shape = Shape.of(self.config)
        self._architecture = vectors.architecture(self._file_config)
        refusals = govern_remote_code(spec.trust_remote_code, self.config)
        try:
            self._model, self._processor = self._load(spec)
        except Exception as error:
            raise refusals[0] if refusals else error from None
        if spec.float32 and not isinstance(self._model, MPNet):
            read_wide(self._model)
        mx.eval(self._model.parameters())
        self._tokenizer = getattr(self._processor, "tokenizer", self._processor)
        self._lowercase = sentence_config.read_json(self.folder / "sentence_bert_config.json").get("do_lower_case")
        self.max_tokens = sentence_config.max_tokens(self.folder, self.config, self._tokenizer, options.max_length)

    def _load(self, spec: LoadSpec) -> tuple[Any, Any]:
        raise NotImplementedError

    def shortened(self, text: str, cover: Callable[[float], None]) -> tuple[str, int]:
        """A start of the text that holds all that the model reads, and its count of tokens, which may be too many.

        `cover` returns once the worker's charge has room for so many more bytes.
        """
        for characters in (*(self.max_tokens * each for each in _CHARACTERS_PER_TOKEN), MAX_CHARACTERS):
            start = text[: min(characters, MAX_CHARACTERS)]
            start = start.lower() if self._lowercase else start
            if (size_bytes := len(start.encode())) > _SHORT_TEXT_BYTES:
                cover(size_bytes * _TOKENIZER_BYTES_PER_BYTE)
            count = len(self._tokenizer(start, verbose=False)["input_ids"])
            # The cut may fall inside a word and change its tokens, so it must lie well past the limit.
            if len(text) <= characters or count > self.max_tokens + 32:
                break
        if count == 0:  # a model needs one token at least
            return self._tokenizer.eos_token or self._tokenizer.pad_token, 1
        return start, count

    def _encode(self, *texts: list[str]) -> dict[str, mx.array]:
        # SigLIP has no attention mask, and was trained on texts padded to its full length.
        padding = "max_length" if self._architecture == "siglip" else True
        limits = {"padding": padding, "truncation": True, "max_length": self.max_tokens}
        encoded = self._tokenizer(*texts, **limits, return_attention_mask=True, return_tensors="np")
        names = ("input_ids", "attention_mask", "token_type_ids")
        return {name: mx.array(encoded[name]) for name in names if name in encoded}


class Embedder(VectorModel):
    def _load(self, spec: LoadSpec) -> tuple[Any, Any]:
        name, pooling = self._architecture, sentence_config.pooling_config(self.folder)
        is_whole = vectors.makes_own_vectors(self.folder, name)
        folder = (folders.plain_folder if is_whole else folders.top_files)(self.folder, spec)
        if name == "mpnet":
            model, pooling = MPNet(folder, self.config), pooling or {"pooling_mode": "mean"}
        else:
            model = upstream.load_embedder(folder, pooling if is_whole else None)
        # Where no pooling is declared, the model's class has the usual one for its architecture.
        self._head = sentence_config.Head(self.folder, pooling) if pooling and not is_whole else None
        return model, upstream.load_processor(folder)

    def embed(self, items: Sequence[Item]) -> tuple[list[Any], int]:
        """Texts, or one image. Each gets an array of length 1, and their tokens are counted together."""
        if items[0].has_media:
            vector, tokens = upstream.embed_image(self._model, self._processor, items[0].image)
            return [_finite(vector)], tokens
        inputs = self._encode([item.text for item in items])
        mask = inputs["attention_mask"]
        output = self._model(inputs["input_ids"], attention_mask=mask)
        found = output.text_embeds if self._head is None else self._head(output.last_hidden_state, mask)
        rows, is_token = np.array(sentence_config.unit_length(found.astype(mx.float32))), np.array(mask, bool)
        # Some models give a vector for each token.
        kept = [row[real] if row.ndim == 2 else row for row, real in zip(rows, is_token, strict=True)]
        return [_finite(row) for row in kept], int(is_token.sum())


class Reranker(VectorModel):
    def __init__(self, spec: LoadSpec, options: VectorOptions) -> None:
        super().__init__(spec, options)
        self._judge = None
        if self._architecture not in vectors.CLASSIFIERS:
            self._judge = upstream.Judge(self._model, self._processor, self.folder, self.max_tokens)
            self.max_tokens = self._judge.max_tokens

    def _load(self, spec: LoadSpec) -> tuple[Any, Any]:
        return upstream.load_reranker(folders.top_files(self.folder, spec))

    def score(self, query: Item, documents: Sequence[Item], instruction: str | None) -> tuple[list[Any], int]:
        if self._architecture != "qwen3_vl" and any(item.has_media for item in (query, *documents)):
            raise unsupported("images or video", "The model reads only text.")
        if self._judge is not None:
            scores, tokens = self._judge.score(query, documents, instruction)
            return _finite(scores).tolist(), tokens
        if instruction:
            raise unsupported("`instruction`", "Only a reranker that is a language model takes one.")
        inputs = self._encode([query.text] * len(documents), [document.text for document in documents])
        logits = self._model(**inputs).logits[:, 0].astype(mx.float32)
        return _finite(mx.sigmoid(logits)).tolist(), int(np.array(inputs["attention_mask"]).sum())


def _finite(values: Any) -> Any:
    array = np.asarray(values, "<f4")
    if not np.isfinite(array).all():
        message = "The model gave numbers that aren't finite. If it is in float16, use a bfloat16 or float32 copy."
        raise WorkerError(message, "inference_failed", 500)
    return array
