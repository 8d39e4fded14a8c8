"""What a registry entry may tell a text or vector model: its `options`, and the request fields in its `defaults`.

The router checks them before a load, and the worker reads them.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ByteSize, ConfigDict, Field, ValidationError, field_validator

MAX_IMAGE_PIXELS = 64_000_000
# The options whose value is a local folder, which must exist.
FOLDER_OPTIONS = ("adapter_path", "draft_model")

Count = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[int, Field(ge=1, lt=2**31)]
Share = Annotated[float, Field(ge=0, le=1)]
Temperature = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Pixels = Annotated[int, Field(ge=1, le=MAX_IMAGE_PIXELS)]


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    @classmethod
    def read(cls, options: Mapping[str, Any], kind: str) -> Self:
        """Raises ValueError, with a sentence that names the option. Null means absent."""
        if unknown := sorted(options.keys() - cls.model_fields.keys()):
            known = ", ".join(sorted(cls.model_fields)) or "no options"
            raise ValueError(f"unknown option {unknown[0]!r}. A model of kind {kind} takes {known}.")
        try:
            return cls.model_validate({name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            problem = error.errors(include_input=False, include_url=False)[0]
            raise ValueError(f"correct the option `{problem['loc'][0]}`: {problem['msg']}.") from None


class TextOptions(Options):
    """Named after the flags of mlx-lm's and mlx-vlm's servers, where they have one."""

    adapter_path: str | None = None
    draft_model: str | None = None
    context_length: Positive | None = None
    max_tokens: Positive | None = None
    temp: Temperature | None = None
    top_p: Share | None = None
    top_k: Count | None = None
    min_p: Share | None = None
    chat_template: str | None = None
    chat_template_args: dict[str, Any] = Field(default_factory=dict)
    decode_concurrency: Positive = 32
    prompt_concurrency: Positive = 8
    prefill_step_size: Positive | None = None
    prompt_cache_size: Count | None = None
    prompt_cache_bytes: ByteSize | None = None
    num_draft_tokens: Annotated[int, Field(ge=0, le=64)] = 3
    kv_group_size: Literal[32, 64, 128] = 64
    quantized_kv_start: Count = 5000

    @field_validator("prompt_cache_bytes", mode="before")
    @classmethod
    def _auto(cls, value: object) -> object:
        """None is whatever of the budget is free."""
        return None if isinstance(value, str) and value.strip().lower() == "auto" else value


class ChatOptions(TextOptions):
    kv_bits: Literal[2, 3, 4, 5, 6, 8] | None = None


class VlmOptions(TextOptions):
    kv_bits: Annotated[float, Field(gt=0, le=8)] | None = None
    kv_quant_scheme: Literal["uniform", "turboquant"] | None = None
    draft_kind: str | None = None
    vision_cache_size: Positive | None = None
    min_pixels: Pixels | None = None
    max_pixels: Pixels | None = None


class VectorOptions(Options):
    batch_size: Positive = 16
    max_length: Annotated[int, Field(ge=4, lt=2**31)] | None = None


OPTIONS: dict[str, type[Options]] = {
    "chat": ChatOptions,
    "vlm": VlmOptions,
    "embedding": VectorOptions,
    "rerank": VectorOptions,
}


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The fields that `chat` and `vlm` workers honour, which are the same for both. They refuse or ignore any other.
_GENERATION_FIELDS = _names("""
    stream stream_options n max_tokens max_completion_tokens stop stop_token_ids ignore_eos response_format
    num_draft_tokens logprobs top_logprobs
    temperature top_p top_k min_p typical_p top_n_sigma p_less xtc_probability xtc_threshold seed logit_bias
    repetition_penalty presence_penalty frequency_penalty
    repetition_context_size presence_context_size frequency_context_size
    max_denoising_steps block_length num_to_transfer max_transfer_per_step max_post_steps stability_steps
    threshold min_threshold editing_threshold
    diffusion_min_canvas_length diffusion_max_canvas_length diffusion_full_canvas diffusion_sampler
""")
CHAT_FIELDS = _GENERATION_FIELDS | _names("""
    messages tools tool_choice parallel_tool_calls tool_parser
    reasoning reasoning_effort enable_thinking thinking_budget thinking_start_token thinking_end_token
    continue_final_message add_generation_prompt chat_template_kwargs documents role_mapping
    min_pixels max_pixels resize_shape
""")
COMPLETION_FIELDS = _GENERATION_FIELDS | _names("prompt suffix echo add_special_tokens prompt_logprobs")
TEXT_FIELDS = CHAT_FIELDS | COMPLETION_FIELDS
