"""What the engine needs of a library that runs models: `lm` has it for mlx-lm, and `vlm` for mlx-vlm."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map
from numpy.typing import NDArray

from workers.runtime.errors import unsupported
from workers.text.engine import layers as model_layers
from workers.text.engine.interface import EngineSettings, Media, Order, Prompt
from workers.text.engine.jobs import Job
from workers.text.engine.layers import Layers

DEFAULT_KV_GROUP_SIZE = 64
DEFAULT_QUANTIZED_KV_START = 5000


class Backend(ABC):
    """Constructing one loads the model. Only `check`, `codes_of` and preparing may run on another thread."""

    tokenizer: Any
    processor: Any = None
    end_tokens: frozenset[int]
    language: Any  # the part of the model that adapters change
    models: list[Any]  # the main one, and any draft model
    load_again: "Callable[[], Backend]"
    reads_together = False  # whether `read` takes several prompts at once
    skips_padding = False  # whether those may differ in length
    can_batch = True  # whether answers may take their steps together
    is_solitary = False  # whether it runs one request at a time, and no request's state serves another
    has_weights = True
    weights_bytes = 0
    features_bytes = 0  # what it keeps of encoded images

    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings
        start = DEFAULT_QUANTIZED_KV_START if settings.quantized_kv_start is None else settings.quantized_kv_start
        self.quantized_from = math.inf if settings.kv_bits is None else start
        self.kv_group_size = settings.kv_group_size or DEFAULT_KV_GROUP_SIZE

    @abstractmethod
    def new_layers(self) -> Layers: ...

    @abstractmethod
    def quantize(self, layers: Layers) -> None:
        """In place. Layers that are quantized already, or can't be, stay as they are."""

    @abstractmethod
    def trace(self, layers: Layers) -> Any:
        """Two tokens' logits. They are never computed: only their shape and those in `layers` are used."""

    @abstractmethod
    def read(self, jobs: Sequence[Job], stops: Sequence[int]) -> Any:
        """Bring each one's layers up to its stop. Returns a row of logits for each of `scored_tokens`, if any."""

    @abstractmethod
    def decode(self, inputs: Any, layers: Layers, jobs: Sequence[Job]) -> Any:
        """The logits after `inputs`, which has a row of tokens for each job."""

    def speculate(self, job: Job) -> bool:
        """Add some tokens to an answer with the draft model's help. False if it can't help with this one."""
        return False

    def embed(self, job: Job) -> None:
        raise NotImplementedError

    def examples(self) -> tuple[Any, Layers, Layers]:
        """Logits, and the layers before and after they are quantized, all for their shapes alone."""
        plain = self.new_layers()
        logits, quantized = self.trace(plain), plain
        self.weights_bytes = model_layers.size_bytes([model.parameters() for model in self.models])
        self.can_batch &= self.settings.draft_model is None and model_layers.can_merge(plain)
        if self.settings.kv_bits is not None:
            self.quantize(quantized := [copy.copy(layer) for layer in plain])
        return logits, plain, quantized

    def quantize_if_due(self, job: Job) -> None:
        if job.position >= self.quantized_from:
            self.quantize(job.layers)

    def unload(self) -> None:
        """Free the weights and keep all else, such as the tokenizer that running answers use."""
        for model in self.models:
            model.update(tree_map(lambda array: mx.zeros((0,), array.dtype), model.parameters()))
        self.has_weights = False

    def reload(self) -> None:
        for model, loaded in zip(self.models, self.load_again().models, strict=True):
            model.update(loaded.parameters())
        self.has_weights = True

    def drop_features(self) -> None:  # noqa: B027
        """Free what is kept of encoded images."""

    # The planner's questions, which change nothing

    @abstractmethod
    def next_stop(self, job: Job, wanted: int) -> int:
        """Where a step through the prompt ends, that would best end at `wanted`. Past the prompt, its position."""

    def scored_tokens(self, job: Job, stop: int) -> int:
        """For how many tokens a step through the prompt computes logits."""
        return stop - job.position if job.is_scoring else 0

    def drafted_tokens(self, job: Job) -> int:
        return 0

    def unembedded(self, job: Job) -> tuple[int, Media | None] | None:
        """The tokens and media that `embed` must see to before the next step, if any."""
        return None

    def is_about_to_lose_state(self, job: Job) -> bool:
        """Whether its next step leaves layers from which what it has read so far can't be had again."""
        return job.position == self.quantized_from

    # For a request's own thread

    def check(self, order: Order) -> None:  # noqa: B027
        """Raises WorkerError if it asks for something that this model can't do."""

    def codes_of(self, prompt: Prompt) -> NDArray[np.int64] | None:
        """The prompt as the prompt cache knows it, or None if it can't."""
        return np.array(prompt.tokens, np.int64)

    def prepare(
        self, text: str, images: Sequence[Any], audio: Sequence[Any], videos: Sequence[str], sizes: Mapping[str, Any]
    ) -> Prompt:
        raise unsupported("images, audio or video", "The model reads only text.")

    def preparing_bytes(self, images: Sequence[Any], audio: Sequence[Any], videos: Sequence[str]) -> int:
        """What `prepare` takes while it runs."""
        return 0
