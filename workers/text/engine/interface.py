"""What the chat API and an engine say to each other: token ids go in, and token ids come out.

    engine = load(spec, host, settings)
    running = engine.submit(Order(Prompt(tokens)), deliver)

`deliver` is called on the inference thread, so it must only pass the event on. It gets `Admitted`, then `Scored` if
the order asks for that, then a `Token` for each token of the answer, then `Ended`. A `Failed` may take the place of any
of them, and is then the last. After `running.cancel()` it may still get an event that was under way, and no last one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

PRIORITIES = ("high", "normal", "low")


@dataclass(frozen=True)
class EngineSettings:
    """The model's options that act below the tokens, under their names in the registry. None is the default."""

    adapter_path: str | None = None
    draft_model: str | None = None
    draft_kind: str | None = None
    num_draft_tokens: int = 3
    context_length: int | None = None
    decode_concurrency: int = 32
    prompt_concurrency: int = 8
    prefill_step_size: int | None = None
    prompt_cache_size: int | None = None
    prompt_cache_bytes: int | None = None
    vision_cache_size: int | None = None
    kv_bits: float | None = None
    kv_group_size: int | None = None
    kv_quant_scheme: str | None = None
    quantized_kv_start: int | None = None


@dataclass(frozen=True)
class Media:
    """A prompt's images, audio and video, as the model's processor made them. `Engine.prepare` builds it."""

    inputs: Mapping[str, Any]
    digests: tuple[str, ...]  # one for each image, clip or video
    image_tokens: tuple[int, ...] = ()  # how many tokens stand for each image, where the prompt doesn't show it


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]
    media: Media | None = None
    # Lengths at which a later prompt is likely to part from this one, in order: the end of each system or user
    # message, and last the place where the template opens the answer. State that can't be cut back is kept at each.
    checkpoints: Sequence[int] = ()


@dataclass(frozen=True)
class Sampler:
    """How tokens are chosen. A temperature or `top_p` near 0 is greedy, and a `top_k` out of range is off."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    typical_p: float = 1.0
    top_n_sigma: float = 0.0
    p_less: bool = False
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_context_size: int = 20
    presence_context_size: int | None = None  # None counts the whole answer, and none of the prompt
    frequency_context_size: int | None = None


class Guide(Protocol):
    """Limits one answer's tokens. It is called on the inference thread, and what it raises fails that answer alone."""

    def allowed(self) -> Any:
        """The next token's choices as llguidance packs them: a numpy array, 32 to an int32. None allows all."""

    def advance(self, token: int) -> None:
        """Take in the token that was chosen. It isn't called for one that ends the answer."""


@dataclass(frozen=True)
class Order:
    """One answer to make."""

    prompt: Prompt
    max_tokens: int | None = None  # None goes on until the context is full, and 0 only reads the prompt
    sampler: Sampler = Sampler()
    guide: Guide | None = None
    end_tokens: frozenset[int] | None = None  # None is the model's own
    alternatives: int | None = None  # how many likely tokens to list beside each; None computes no log probabilities
    num_draft_tokens: int | None = None
    scores_prompt: bool = False  # whether the prompt's own tokens get log probabilities and `alternatives` too
    priority: str = "normal"
    key: str = ""  # stands for the caller's key: only orders with the same one share cached prompts
    adapter: Any = None  # what `Engine.adapter` gave
    denoising: Mapping[str, Any] = field(default_factory=dict)  # mlx-vlm's request fields for a diffusion model

    @property
    def is_plain(self) -> bool:
        """Whether each token depends on the model's logits alone, and nothing but the token is wanted."""
        sampler = self.sampler
        is_penalized = sampler.presence_penalty or sampler.frequency_penalty or sampler.repetition_penalty not in (0, 1)
        wants_scores = self.alternatives is not None or self.scores_prompt
        return not (is_penalized or sampler.logit_bias or wants_scores) and self.guide is None


@dataclass(frozen=True)
class Admitted:
    """There is room for the prompt, and the answer's head may be sent."""


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float = 0.0
    alternatives: tuple[tuple[int, float], ...] = ()  # the likeliest first, all finite
    cached_tokens: int = 0  # how much of the prompt was not read again; the same on each token of an answer


@dataclass(frozen=True)
class Scored:
    """The next stretch of the prompt. The first begins at its second token, since nothing predicts the first."""

    tokens: tuple[Token, ...]


@dataclass(frozen=True)
class Ended:
    reason: Literal["stop", "length"]
    cached_tokens: int
    end_token: int | None = None  # with `stop`: it came as no `Token`, though it was generated


@dataclass(frozen=True)
class Failed:
    """Before `Admitted`, the error may be a prompt that can never fit, or a request that is handed back."""

    error: Exception


Event = Admitted | Scored | Token | Ended | Failed


class Running(Protocol):
    def cancel(self) -> None:
        """Stop at the next step, from any thread. What was read and written so far stays in the prompt cache."""

    def pause(self, is_paused: bool) -> None:
        """Take no steps for it while its client is behind with reading, from any thread."""


class Engine(Protocol):
    tokenizer: Any  # transformers' own, not a backend's wrapper
    processor: Any  # mlx-vlm's for a model that takes media, and otherwise None
    config: Mapping[str, Any]  # config.json
    context_tokens: int | None
    vocabulary_size: int  # the width of the logits, which may be more than the tokenizer has
    end_tokens: frozenset[int]

    def prepare(
        self,
        text: str,
        images: Sequence[Any] = (),
        audio: Sequence[Any] = (),
        videos: Sequence[str] = (),
        **sizes: Any,
    ) -> Prompt:
        """The prompt for a rendered template with media. It blocks, so call it on a thread of the request's own.

        It takes Pillow images, paths of WAV files and videos, and `min_pixels`, `max_pixels` and
        `resize_shape`. Raises `WorkerError` for media that the model can't take.
        """

    def preparing_bytes(self, images: Sequence[Any], audio: Sequence[Any], videos: Sequence[str]) -> int:
        """The memory that `prepare` takes, which its caller must hold. The images need not be decoded yet."""

    def adapter(self, folder: str, cancelled: Callable[[], bool]) -> Any:
        """For an `Order`: the adapter in this folder, or with none, that of `adapter_path`, or None.

        It may read files and wait for memory, so call it on a thread of the request's own.
        """

    def submit(self, order: Order, deliver: Callable[[Event], None]) -> Running:
        """From any thread. The engine checks the prompt's length and ids, and reports progress and usage itself."""
