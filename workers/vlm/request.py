"""What a `vlm` model's options and requests may say. mlx-vlm checks the shapes; this covers what it would drop."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import ByteSize, Field

from workers.errors import ApiError
from workers.text.fields import (
    DEFAULT_MAX_TOKENS,
    REFUSED,
    Count,
    Options,
    Positive,
    Refusals,
    Sampling,
    Stops,
    refuse_unsupported,
    without_nulls,
)
from workers.text.old_refusals import unsupported
from workers.vlm.media import MAX_IMAGE_PIXELS

_HISTORY = "Send the whole conversation with each request."
_REFUSED: Refusals = {
    **REFUSED,
    **dict.fromkeys(("continuation", "resumable", "continue_final_message"), ((False,), _HISTORY)),
    **dict.fromkeys(("conversation", "container"), ((), _HISTORY)),
    "distributed": ((False,), "Run mlx-vlm's own server as a `command` model."),
    "background": ((False,), "Wait for the answer, or stream it."),
    "prompt": ((), "Send the text itself, as `messages` or `input`."),
    "mcp_servers": (([],), "Offer their functions in `tools`."),
}
_REFUSED_IN_RESPONSES: Refusals = {
    "tool_choice": (("auto", "none"), "Use `auto` or `none`, or /v1/chat/completions."),
    "top_logprobs": ((0,), "Use /v1/chat/completions."),
}

_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image_url", "input_image")
VIDEO_PARTS = ("video", "video_url", "input_video")

Pixels = Annotated[int, Field(ge=1, le=MAX_IMAGE_PIXELS)]


class VlmOptions(Options):
    """Named after the flags of mlx-vlm's server, where it has one."""

    adapter_path: str | None = None
    draft_model: str | None = None
    draft_kind: str | None = None
    context_length: Positive | None = None
    max_tokens: Positive = DEFAULT_MAX_TOKENS
    prefill_step_size: Positive | None = None
    prompt_cache_bytes: ByteSize | None = None
    vision_cache_size: Positive | None = None
    min_pixels: Pixels | None = None
    max_pixels: Pixels | None = None
    kv_bits: Annotated[float, Field(gt=0, le=8)] | None = None
    kv_group_size: Literal[32, 64, 128] | None = None
    kv_quant_scheme: Literal["uniform", "turboquant"] | None = None
    quantized_kv_start: Count | None = None


class _Checked(Sampling):
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    max_output_tokens: Positive | None = None
    stop_sequences: Stops = Field(default_factory=list)
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    typical_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    tools: list[dict[str, Any]] = Field(default_factory=list)
    parallel_tool_calls: bool = True
    min_pixels: Pixels | None = None
    resize_shape: list[Annotated[int, Field(ge=1, le=8000)]] | None = None


@dataclass(frozen=True)
class Prepared:
    """A body for mlx-vlm, and what the request asks for that mlx-vlm would ignore."""

    body: dict[str, Any]
    seed: int | None = None
    min_p: float = 0.0
    stops: list[str] = field(default_factory=list)
    keep_stop: bool = False  # the Messages route cuts the text itself, in order to name the sequence
    uses_tools: bool = False
    must_call: bool = False
    one_call: bool = False


def prepare(path: str, body: dict[str, Any], options: VlmOptions, vocabulary_size: int) -> Prepared:
    refuse_unsupported(body, _REFUSED)
    checked = _Checked.read(body).made_safe(vocabulary_size)
    if others := sorted(checked.chat_template_kwargs.keys() - {"enable_thinking"}):
        raise unsupported(f"`chat_template_kwargs.{others[0][:40]}`", "Only `enable_thinking` reaches the template.")
    body = body | checked.model_dump(include={"temperature", "top_p", "top_k", "seed"}, exclude_none=True)
    limit = checked.max_completion_tokens or checked.max_output_tokens or checked.max_tokens or options.max_tokens
    body["max_output_tokens" if path.startswith("/v1/responses") else "max_tokens"] = limit

    choice = body.get("tool_choice", "auto")
    one_call = not checked.parallel_tool_calls
    if isinstance(choice, dict):
        one_call = one_call or bool(choice.get("disable_parallel_tool_use"))
        choice = choice.get("type")
    if choice == "none":
        body.pop("tools", None)

    anthropic = path.startswith("/v1/messages")
    if anthropic:
        _check_messages(body)
    elif path.startswith("/v1/responses"):
        _check_responses(body)
    else:
        _check_chat(body)
    return Prepared(
        body,
        seed=checked.seed,
        min_p=checked.min_p or 0.0,
        stops=[stop for stop in checked.stop_sequences if stop] if anthropic else checked.stop,
        keep_stop=anthropic,
        uses_tools=bool(body.get("tools")),
        must_call=choice not in ("auto", "none"),
        one_call=one_call,
    )


def _objects(value: object) -> Iterator[dict[str, Any]]:
    return (item for item in value if isinstance(item, dict)) if isinstance(value, list) else iter(())


def _only(part: dict[str, Any], types: tuple[str, ...], place: str) -> None:
    if part.get("type") not in types:
        raise unsupported(f"{str(part.get('type'))[:40]!r} content in {place}", f"Use one of {', '.join(types)}.")


def _check_chat(body: dict[str, Any]) -> None:
    for message in _objects(body.get("messages")):
        media = (*_IMAGE_PARTS, "input_audio", *VIDEO_PARTS) if message.get("role") == "user" else ()
        for part in _objects(message.get("content")):
            _only(part, (*_TEXT_PARTS, *media), f"a message from {str(message.get('role'))[:20]!r}")
            if part["type"] == "image_url" and isinstance(part.get("image_url"), str):
                part["image_url"] = {"url": part["image_url"]}
    if isinstance(body.get("stream_options"), dict):
        body["stream_options"] = without_nulls(body["stream_options"])
    if body.get("top_logprobs"):
        body["logprobs"] = True
    # Left unset, mlx-vlm replaces the start of a long conversation with a summary, and tells nobody.
    body.setdefault("context_management", [])


def _check_responses(body: dict[str, Any]) -> None:
    refuse_unsupported(body, _REFUSED_IN_RESPONSES)
    for item in _objects(body.get("input")):
        if item.get("type") == "item_reference":
            raise unsupported("`item_reference`", "Send the item itself, or use `previous_response_id`.")
        if item.get("type") in (None, "message"):
            for part in _objects(item.get("content")):
                _only(part, (*_TEXT_PARTS, *_IMAGE_PARTS), "`input`")


def _check_messages(body: dict[str, Any]) -> None:
    messages = list(_objects(body.get("messages")))
    if not messages:
        raise ApiError("Send `messages`, with at least one message.")
    if messages[-1].get("role") == "assistant":
        raise unsupported("continuing an assistant message", "End `messages` with one from the user.")
    for message in messages:
        own = (
            ("image", "tool_result") if message.get("role") == "user" else ("tool_use", "thinking", "redacted_thinking")
        )
        for block in _objects(message.get("content")):
            for part in (block, *_objects(block.get("content"))):
                _check_source(part)
            _only(block, ("text", *own), f"a message from {str(message.get('role'))[:20]!r}")


def _check_source(block: dict[str, Any]) -> None:
    source = block["source"] if isinstance(block.get("source"), dict) else {}
    if block.get("type") == "document":
        if source.get("type") != "text":
            raise unsupported("documents other than plain text", "Send its text, or its pages as images.")
        block.update(type="text", text=source.get("data"))
    elif block.get("type") == "image" and source.get("type") not in ("base64", "url"):
        raise unsupported("this image source", "Use one of type `base64` or `url`.")
