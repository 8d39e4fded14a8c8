"""What a `chat` model's options and requests may say."""

from typing import Annotated, Any, Literal

from pydantic import ByteSize, ConfigDict, Field

from workers.errors import ApiError
from workers.text.fields import (
    DEFAULT_MAX_TOKENS,
    REFUSED,
    Count,
    Fields,
    Options,
    Positive,
    Refusals,
    Sampling,
    Share,
    Temperature,
    refuse_unsupported,
)
from workers.text.old_refusals import unsupported

_AS_VLM = "Set `kind: vlm` for this model in the registry."
_REFUSED: Refusals = {
    **REFUSED,
    "response_format": (({"type": "text"},), f"{_AS_VLM} That kind enforces JSON."),
    "tool_choice": (("auto", "none"), "Use `auto` or `none`."),
    "suffix": (("",), "Write the model's own fill-in-the-middle markers into `prompt`."),
}

TopLogprobs = Annotated[int, Field(ge=0, le=20)]


class ChatOptions(Options):
    """Named after the flags of mlx-lm's server, where it has one."""

    adapter_path: str | None = None
    draft_model: str | None = None
    num_draft_tokens: Annotated[int, Field(ge=0, le=64)] = 3
    chat_template: str | None = None
    chat_template_args: dict[str, Any] = Field(default_factory=dict)
    context_length: Positive | None = None
    max_tokens: Positive = DEFAULT_MAX_TOKENS
    temp: Temperature = 0.0
    top_p: Share = 1.0
    top_k: Count = 0
    min_p: Share = 0.0
    decode_concurrency: Positive = 32
    prompt_concurrency: Positive = 8
    prefill_step_size: Positive | None = None
    prompt_cache_size: Count = 10
    prompt_cache_bytes: ByteSize | None = None
    kv_bits: Literal[2, 3, 4, 5, 6, 8] | None = None
    kv_group_size: Literal[32, 64, 128] = 64
    quantized_kv_start: Count = 5000


class StreamOptions(Fields):
    include_usage: bool = False


class Generation(Sampling):
    """The fields of both routes."""

    stream_options: StreamOptions = StreamOptions()
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    xtc_probability: Share = 0.0
    xtc_threshold: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    num_draft_tokens: Annotated[int, Field(ge=0, le=64)] | None = None

    @property
    def alternatives(self) -> int | None:
        """How many likely tokens to list beside each chosen one. None if no log probabilities are wanted."""
        raise NotImplementedError


class Part(Fields):
    type: str
    text: str = ""
    refusal: str = ""


class Message(Fields):
    model_config = ConfigDict(extra="allow")  # templates read `name`, `tool_call_id`, `reasoning_content` and more

    role: str
    content: str | list[Part] = ""
    tool_calls: list[dict[str, Any]] = Field(default_factory=list)

    def for_template(self) -> dict[str, Any]:
        content = self.content
        if isinstance(content, list):
            for part in content:
                if part.type not in ("text", "refusal"):
                    raise unsupported(f"{part.type[:40]!r} content", f"If the model takes media: {_AS_VLM}")
            content = "".join(part.text or part.refusal for part in content)
        calls = {"tool_calls": self.tool_calls} if self.tool_calls else {}
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": content, **calls, **(self.model_extra or {})}


class ChatRequest(Generation):
    messages: Annotated[list[Message], Field(min_length=1)]
    tools: list[dict[str, Any]] = Field(default_factory=list)
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    role_mapping: dict[str, str] | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        return [] if self.tool_choice == "none" else self.tools

    @property
    def template_variables(self) -> dict[str, Any]:
        effort: dict[str, Any] = {}
        if self.reasoning_effort == "none":
            effort = {"enable_thinking": False}
        elif self.reasoning_effort:
            effort = {"reasoning_effort": self.reasoning_effort}
        return {**effort, **self.chat_template_kwargs}


class TextRequest(Generation):
    prompt: str | list[Count]
    echo: bool = False
    logprobs: TopLogprobs | None = None

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


def read_chat(body: dict[str, Any]) -> ChatRequest:
    refuse_unsupported(body, _REFUSED)
    request = ChatRequest.read(body)
    for tool in request.tools:
        if tool.get("type", "function") != "function":
            raise unsupported("tools other than functions", "Give each tool the type `function`.")
        if not isinstance(tool.get("function"), dict) or not isinstance(tool["function"].get("name"), str):
            raise ApiError("Give each of `tools` a `function` object with a `name`.")
    return request


def read_text(body: dict[str, Any]) -> TextRequest:
    refuse_unsupported(body, _REFUSED)
    body = dict(body)
    prompt = body.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise unsupported("several prompts in one request", "Send one request for each; they are batched.")
        body["prompt"] = prompt[0]
    if isinstance(body.get("logprobs"), bool):  # as mlx-lm's own clients send it
        body["logprobs"] = (body.get("top_logprobs") or 0) if body["logprobs"] else None
    request = TextRequest.read(body)
    if request.echo and request.logprobs is not None:
        raise unsupported("log probabilities of the prompt", "Send `echo` or `logprobs`, not both.")
    return request
