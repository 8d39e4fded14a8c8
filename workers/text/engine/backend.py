"""What the engine needs of a library that runs models: `lm` has it for mlx-lm, and `vlm` for mlx-vlm."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from workers.runtime.errors import unsupported
from workers.text.engine import caches
from workers.text.engine.interface import EngineSettings, Media, Order, Prompt
from workers.text.engine.job import Job
from workers.text.engine.keys import PromptKey

DEFAULT_KV_GROUP_SIZE = 64
DEFAULT_QUANTIZED_KV_START = 5000


class Backend(ABC):
    """Constructing one loads the model. Only `check`, `key_of` and preparing may run on another thread."""

    tokenizer: Any
    processor: Any = None
    end_tokens: frozenset[int]
    reads_together = False  # whether `read` takes several prompts at once
    skips_padding = False  # whether those may differ in length
    can_batch = True  # whether answers may take their steps together
    is_solitary = False  # whether it runs one request at a time, and no request's cache serves another

    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings
        start = DEFAULT_QUANTIZED_KV_START if settings.quantized_kv_start is None else settings.quantized_kv_start
        self.quantized_from = math.inf if settings.kv_bits is None else start
        self.kv_group_size = settings.kv_group_size or DEFAULT_KV_GROUP_SIZE

    @abstractmethod
    def new_cache(self) -> caches.Layers: ...

    @abstractmethod
    def quantize(self, layers: caches.Layers) -> None:
        """In place. Layers that are quantized already, or can't be, stay as they are."""

    @abstractmethod
    def trace(self, layers: caches.Layers) -> Any:
        """Two tokens' logits. They are never computed: only their shape and those in `layers` are used."""

    @abstractmethod
    def next_stop(self, job: Job, wanted: int) -> int:
        """Where a step through the prompt ends, that would best end at `wanted`. Past the prompt, its position."""

    @abstractmethod
    def read(self, jobs: Sequence[Job], stops: Sequence[int]) -> Any:
        """Bring each one's cache up to its stop. Returns the logits that follow, if that was the last token."""

    def scored_tokens(self, job: Job, stop: int) -> int:
        """For how many tokens a step through the prompt computes logits."""
        return 0

    @abstractmethod
    def decode(self, inputs: Any, layers: caches.Layers, jobs: Sequence[Job]) -> Any:
        """The logits after `inputs`, which has a row of tokens for each job."""

    def speculate(self, job: Job) -> bool:
        """Add some tokens to an answer with the draft model's help. False if it can't help with this one."""
        return False

    def drafted_tokens(self, job: Job) -> int:
        return 0

    def unembedded(self, job: Job) -> tuple[int, Media | None] | None:
        """The tokens and media that `embed` must see to before the next step, if any."""
        return None

    def embed(self, job: Job) -> None:
        raise NotImplementedError

    def check(self, order: Order) -> None:  # noqa: B027
        """Raises WorkerError if it asks for something that this model can't do."""

    def key_of(self, prompt: Prompt) -> PromptKey | None:
        return PromptKey.of(prompt.tokens)

    def prepare(
        self, text: str, images: Sequence[Any], audio: Sequence[Any], videos: Sequence[str], sizes: Mapping[str, Any]
    ) -> Prompt:
        raise unsupported("images, audio or video", "The model reads only text.")

    def drop_features(self) -> bool:
        """Free what is kept of encoded images. False if there was nothing."""
        return False

    def preparing_bytes(self, images: Sequence[Any], audio: Sequence[Any], videos: Sequence[str]) -> int:
        """What `prepare` takes while it runs."""
        return 0
