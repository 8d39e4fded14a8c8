"""What a request for text may say. A known field that would change the answer is honoured or refused."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, field_validator

from workers.contract.options import Count, Pixels, Positive, Share, Temperature
from workers.runtime.errors import WorkerError, unsupported
from workers.runtime.fields import ANOTHER_MODEL, ONE_MODEL, JsonFields, Refusals, refuse_unsupported

MAX_CHOICES = 8
MAX_PROMPTS = 2048  # each counts `n` times
# Counted before anything is validated, which takes time and memory for each item. Some templates take quadratic time
# over tools and documents.
MOST_ITEMS = {
    "messages": 50_000,
    "content": 100_000,
    "tool_calls": 100_000,
    "tools": 1024,
    "documents": 1024,
    "logit_bias": 300_000,
}

Penalty = Annotated[float, Field(ge=-100, le=100)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
Limit = Literal[-1] | Positive
Extent = Annotated[int, Field(ge=1, le=4096)]
Marker = Annotated[str, Field(min_length=1, max_length=100)]

_SCHEMA = "Use `response_format`."
_SPEECH = "Answers are text; send them to a `tts` model for speech."
_HISTORY = "Send the conversation as the model is to read it."

_REFUSED: Refusals = {
    **ANOTHER_MODEL,
    "chat_template": (("",), ONE_MODEL),
    **dict.fromkeys(("context_management", "transient_context", "tool_result_context"), (([], {}), _HISTORY)),
    **dict.fromkeys(("continuation", "resumable", "truncate_prompt_tokens"), ((False,), _HISTORY)),
    **dict.fromkeys(("bad_words", "allowed_token_ids"), (([],), "Use `logit_bias`.")),
    **dict.fromkeys(("min_tokens", "include_stop_str_in_output", "distributed"), ((0,), "Leave it out.")),
    **dict.fromkeys(("grammar", "json_schema", "structured_outputs"), (("",), _SCHEMA)),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), (("",), _SCHEMA)),
    "mm_processor_kwargs": (({},), "Use `min_pixels`, `max_pixels` or `resize_shape`."),
    "best_of": ((1,), "Use `n`, and choose among the answers."),
    "functions": (([],), "Use `tools`."),
    "function_call": (("none",), "Use `tools` and `tool_choice`."),
    "modalities": ((["text"],), _SPEECH),
    "audio": ((), _SPEECH),
    "web_search_options": ((), "Offer search as a function in `tools`."),
}
_REFUSED_IN_CHAT: Refusals = {
    **_REFUSED,
    **dict.fromkeys(("echo", "suffix", "add_special_tokens"), ((False, ""), "Use /v1/completions.")),
    "prompt_logprobs": ((), "Use /v1/completions."),
}

# Arguments of the functions that apply a template. They would replace the template or reshape its tokens.
_NOT_TEMPLATE_VARIABLES = frozenset(
    {"chat_template", "conversation", "messages", "tools", "add_generation_prompt", "continue_final_message"}
    | {"tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs", "processor_kwargs"}
    | {"video", "num_images", "num_audios", "processor", "config", "prompt"}
)


class StreamOptions(JsonFields):
    include_usage: bool = False


class JsonSchema(JsonFields):
    body: dict[str, Any] = Field(alias="schema")
    description: str = ""


class ResponseFormat(JsonFields):
    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: JsonSchema | None = None
    bare_schema: dict[str, Any] | None = Field(default=None, alias="schema")  # as llama.cpp's clients send it


class Denoising(JsonFields):
    """mlx-vlm's settings for a diffusion model. Other models ignore them."""

    max_denoising_steps: Extent | None = None
    block_length: Extent | None = None
    num_to_transfer: Extent | None = None
    max_transfer_per_step: Extent | None = None
    diffusion_min_canvas_length: Extent | None = None
    diffusion_max_canvas_length: Extent | None = None
    max_post_steps: Annotated[int, Field(ge=0, le=4096)] | None = None
    stability_steps: Annotated[int, Field(ge=0, le=4096)] | None = None
    threshold: Share | None = None
    min_threshold: Share | None = None
    editing_threshold: Share | None = None
    diffusion_full_canvas: bool | None = None
    diffusion_sampler: Literal["entropy-bound", "confidence-threshold"] | None = None


class Generation(Denoising):
    """The fields of both routes."""

    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    stop: list[Annotated[str, Field(max_length=1000)]] = Field(default_factory=list, max_length=64)
    stop_token_ids: list[Count] = Field(default_factory=list, max_length=64)
    ignore_eos: bool = False
    response_format: ResponseFormat | None = None
    num_draft_tokens: Annotated[int, Field(ge=0, le=64)] | None = None

    # These have the names of the engine's `Sampler`, and None leaves the choice to the model's defaults.
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Share | None = None
    typical_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_n_sigma: Annotated[float, Field(ge=0, le=100)] | None = None
    p_less: bool | None = None
    xtc_probability: Share | None = None
    xtc_threshold: Annotated[float, Field(ge=0, le=0.5)] | None = None
    seed: int | None = None
    logit_bias: dict[Annotated[int, Field(strict=False, ge=0)], Penalty] | None = None
    repetition_penalty: Annotated[float, Field(ge=0, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_context_size: Count | None = None
    presence_context_size: Count | None = None
    frequency_context_size: Count | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, value: object) -> object:
        stops = [value] if isinstance(value, str) else value
        return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops

    @property
    def alternatives(self) -> int | None:
        """How many likely tokens to list beside each chosen one. None if no log probabilities are wanted."""
        return None

    @property
    def most_alternatives(self) -> int | None:
        """How many the engine is to list, for the answer or for the prompt."""
        return self.alternatives

    @property
    def scores_prompt(self) -> bool:
        return False

    @property
    def echoes_scores(self) -> bool:
        """Whether `logprobs` begins with the prompt's tokens."""
        return False

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return None
        if wanted.json_schema is not None:
            return wanted.json_schema.body
        if wanted.bare_schema is None and wanted.type == "json_schema":
            raise WorkerError("Give `response_format` a `json_schema` object with a `schema`.")
        return {"type": "object"} if wanted.bare_schema is None and wanted.type else wanted.bare_schema


class Part(JsonFields):
    model_config = ConfigDict(extra="allow")  # clients put a medium's source under many names

    type: str
    text: str = ""
    refusal: str = ""


class CalledFunction(JsonFields):
    name: str = ""
    arguments: str | dict[str, Any] = ""


class CalledCustomTool(JsonFields):
    name: str = ""
    input: str = ""


class PastCall(JsonFields):
    id: str = ""
    function: CalledFunction = Field(default_factory=CalledFunction)
    custom: CalledCustomTool | None = None


class Message(JsonFields):
    model_config = ConfigDict(extra="allow")  # templates read `name`, `reasoning_content` and more

    role: str
    content: str | list[Part] = ""
    tool_calls: list[PastCall] = Field(default_factory=list)
    function_call: CalledFunction | None = None  # from before there were `tool_calls`
    tool_call_id: str = ""
    refusal: str = ""


class Function(JsonFields):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(JsonFields):
    type: Literal["function"] = "function"
    function: Function


class Reasoning(JsonFields):
    effort: str | None = None
    enabled: bool | None = None


class ChatRequest(Generation):
    messages: Annotated[list[Message], Field(min_length=1)]
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    reasoning: Reasoning | None = None
    enable_thinking: bool | None = None
    thinking_budget: Count | None = None
    thinking_start_token: Marker | None = None
    thinking_end_token: Marker | None = None
    tool_parser: str = ""
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    documents: list[dict[str, Any]] | None = None
    role_mapping: dict[str, str] | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    min_pixels: Pixels | None = None
    max_pixels: Pixels | None = None
    resize_shape: Annotated[list[Annotated[int, Field(ge=1, le=8000)]], Field(min_length=1, max_length=2)] | None = None

    @field_validator("reasoning", mode="before")
    @classmethod
    def _as_object(cls, value: object) -> object:
        return {"enabled": value} if isinstance(value, bool) else {"effort": value} if isinstance(value, str) else value

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_variables(cls, value: dict[str, Any]) -> dict[str, Any]:
        for name in value:
            if name in _NOT_TEMPLATE_VARIABLES or name.startswith("return_"):
                raise ValueError(f"only the template's own variables may be set, and {name!r} is not one")
        return value

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    @property
    def offered(self) -> list[Function]:
        """The functions that the model is shown."""
        return [] if self.tool_choice == "none" else [tool.function for tool in self.tools]

    @property
    def callable(self) -> list[Function]:
        if isinstance(self.tool_choice, Tool):
            return [function for function in self.offered if function.name == self.tool_choice.function.name][:1]
        return self.offered

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def one_call(self) -> bool:
        return not self.parallel_tool_calls or isinstance(self.tool_choice, Tool)


class TextRequest(Generation):
    prompt: Annotated[list[str | list[Count]], Field(min_length=1)]  # `read_text` puts a single one into a list
    max_tokens: Literal[-1] | Count | None = None  # 0 only reads the prompt
    max_completion_tokens: Literal[-1] | Count | None = None
    suffix: str = ""
    echo: bool = False
    add_special_tokens: bool = True
    logprobs: TopLogprobs | None = None
    prompt_logprobs: TopLogprobs | None = None

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def most_alternatives(self) -> int | None:
        return max((each for each in (self.logprobs, self.prompt_logprobs) if each is not None), default=None)

    @property
    def scores_prompt(self) -> bool:
        return self.echoes_scores or self.prompt_logprobs is not None

    @property
    def echoes_scores(self) -> bool:
        return self.echo and self.logprobs is not None


def warm() -> Iterator[object]:
    for fields in (Generation, ChatRequest, TextRequest, Reasoning):
        yield fields.model_rebuild(force=True)


def _check_counts(body: Mapping[str, Any]) -> None:
    messages = body["messages"] if isinstance(body.get("messages"), list) else []
    inner = (body.get("chat_template_kwargs"), *messages[: MOST_ITEMS["messages"]])
    holders = [body, *(each for each in inner if isinstance(each, dict))]
    for name, most in MOST_ITEMS.items():
        if sum(len(each[name]) for each in holders if isinstance(each.get(name), list | dict)) > most:
            raise WorkerError(f"Send at most {most:,} items of `{name}` in one request.")


def read_chat(body: dict[str, Any]) -> ChatRequest:
    refuse_unsupported(body, _REFUSED_IN_CHAT)
    _check_counts(body)
    request = ChatRequest.read(body)
    if request.must_call and not request.callable:
        raise WorkerError("`tool_choice` demands a call of a function that isn't in `tools`. Add it there.")
    if request.continue_final_message:
        last = request.messages[-1]
        if last.role != "assistant" or last.tool_calls:
            raise WorkerError("With `continue_final_message`, end `messages` with the assistant's text.")
        if request.must_call or request.answer_schema is not None:
            raise unsupported("`continue_final_message` with a `response_format` or a forced call", "Send one of them.")
    return request


def read_text(body: dict[str, Any]) -> TextRequest:
    refuse_unsupported(body, _REFUSED)
    _check_counts(body)
    body = dict(body)
    prompt = body.get("prompt")
    if isinstance(prompt, str) or (isinstance(prompt, list) and prompt and not isinstance(prompt[0], str | list)):
        body["prompt"] = [prompt]
    elif isinstance(prompt, list) and len(prompt) > MAX_PROMPTS:
        raise WorkerError(f"Send at most {MAX_PROMPTS:,} prompts in one request.")
    if isinstance(body.get("logprobs"), bool):  # as mlx-lm's own clients send it
        body["logprobs"] = (body.get("top_logprobs") or 0) if body["logprobs"] else None
    request = TextRequest.read(body)
    if len(request.prompt) * request.n > MAX_PROMPTS:
        raise WorkerError(f"Send fewer prompts or a lower `n`: one request gets at most {MAX_PROMPTS:,} choices.")
    if request.suffix and not all(isinstance(each, str) for each in request.prompt):
        raise unsupported("`suffix` with a prompt of token ids", "Send the prompt as text.")
    if request.suffix and request.scores_prompt:
        raise unsupported("`suffix` with log probabilities of the prompt", "Send one of them.")
    return request
