"""The fields of the chat request that every text dialect turns into. `conversation` makes its messages."""

from dataclasses import dataclass, field
from typing import Any

from router.dialects.documents import Json, JsonObject, dump, without_nulls

CHAT_PATH = "/v1/chat/completions"
NO_LIMIT = -1
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}

NUMBER_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "typical_p": (0, 1),
    "top_n_sigma": (0, 100),
    **dict.fromkeys(("threshold", "min_threshold", "editing_threshold"), (0, 1)),
    "xtc_probability": (0, 1),
    "xtc_threshold": (0, 0.5),
    "presence_penalty": (-100, 100),
    "frequency_penalty": (-100, 100),
    "repetition_penalty": (0, 100),
}
_COUNTS = (
    *("repetition_context_size", "presence_context_size", "frequency_context_size"),
    *("thinking_budget", "num_draft_tokens", "min_pixels", "max_pixels"),
    *("max_denoising_steps", "block_length", "num_to_transfer", "max_transfer_per_step", "max_post_steps"),
    *("stability_steps", "diffusion_min_canvas_length", "diffusion_max_canvas_length"),
)
_OTHERS: dict[str, type] = {
    **dict.fromkeys(("logit_bias", "chat_template_kwargs", "response_format", "role_mapping"), dict),
    **dict.fromkeys(("reasoning_effort", "tool_parser", "thinking_start_token", "thinking_end_token"), str),
    **dict.fromkeys(("stop_token_ids", "resize_shape", "documents"), list),
    **dict.fromkeys(("p_less", "ignore_eos", "diffusion_full_canvas"), bool),
    "diffusion_sampler": str,
}
COMMON_NAMES = frozenset(
    (*NUMBER_RANGES, *_COUNTS, *_OTHERS, "max_tokens", "max_completion_tokens", "reasoning", "enable_thinking")
)
_ONE_MODEL = "A worker serves one model: set it under `options` in a registry entry of its own."
_AS_READ = "Send the conversation as the model is to read it."
_REFUSED = {
    **dict.fromkeys(("adapter", "adapters", "adapter_path", "draft_model", "chat_template"), _ONE_MODEL),
    **dict.fromkeys(("functions", "web_search_options"), "Offer functions in `tools`."),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), "Send a schema."),
    **dict.fromkeys(("grammar", "json_schema", "structured_outputs"), "Send a schema."),
    **dict.fromkeys(("transient_context", "tool_result_context", "truncate_prompt_tokens"), _AS_READ),
    **dict.fromkeys(("continuation", "resumable"), _AS_READ),
    **dict.fromkeys(("bad_words", "allowed_token_ids"), "Use `logit_bias`."),
    **dict.fromkeys(
        ("min_tokens", "include_stop_str_in_output", "distributed", "mm_processor_kwargs"), "Leave it out."
    ),
    "audio": "Answers are text; send them to a `tts` model for speech.",
}


@dataclass(frozen=True)
class Destination:
    """What a translation must know of the model that it is for."""

    name: str  # as the client gave it
    builtin: bool = True
    defaults: Json = field(default_factory=dict)

    def with_defaults(self, document: Json) -> JsonObject:
        return JsonObject(without_nulls(self.defaults) | without_nulls(document))


@dataclass(frozen=True)
class AnswerPlan:
    """What is kept of a request while its translation waits and runs."""

    model: str
    stream: bool
    path: str = CHAT_PATH


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None = None) -> Json:
    schema = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description, "parameters": schema, "strict": strict or None}
    return {"type": "function", "function": without_nulls(function)}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def tool_fields(request: JsonObject, tools: list[Json], choice: str | Json, parallel: bool) -> Json:
    names = [tool["function"]["name"] for tool in tools]
    if (choice == "required" and not tools) or (isinstance(choice, dict) and choice["function"]["name"] not in names):
        raise request.invalid("tool_choice", "demands a tool that `tools` doesn't offer")
    return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel} if tools else {}


def schema_format(schema: Json, name: str | None = None, description: str | None = None) -> Json:
    wanted = {"name": name or "answer", "description": description, "schema": schema}
    return {"type": "json_schema", "json_schema": without_nulls(wanted)}


def common_fields(request: JsonObject, destination: Destination) -> Json:
    """Chat's own fields, which clients add to any dialect through `extra_body`, and aliases through their defaults."""
    request.refuse(_REFUSED)
    for name in ("n", "best_of"):
        if request.fields.get(name) not in (None, 1):
            raise request.unsupported(name, "Use /v1/chat/completions, or send one request for each answer.")
    limit_name = "max_completion_tokens" if request.fields.get("max_tokens") is None else "max_tokens"
    fields: Json = {name: request.number(name, *bounds) for name, bounds in NUMBER_RANGES.items()}
    fields |= {name: request.integer(name, 0) for name in _COUNTS}
    fields |= {name: request.get(name, kind) for name, kind in _OTHERS.items()}
    fields |= {
        "top_k": request.integer("top_k", -1),
        "seed": request.integer("seed", -(2**63), 2**64 - 1),
        "stop": request.strings("stop"),
        "max_tokens": request.integer(limit_name, NO_LIMIT),
    }
    if fields["max_tokens"] == 0:
        raise request.invalid(limit_name, "must be at least 1")
    _set_reasoning(fields, request, destination)
    set_thinking(fields, request.get("enable_thinking", bool))
    return without_nulls(fields)


def _set_reasoning(fields: Json, request: JsonObject, destination: Destination) -> None:
    """`reasoning` is an object in Responses. Chat's clients also send a level or a switch under that name."""
    match request.fields.get("reasoning"):
        case None:
            pass
        case bool(enabled):
            set_thinking(fields, enabled)
        case str(effort):
            fields["reasoning_effort"] = effort
        case _ if level := request.child("reasoning").get("effort", str):
            fields["reasoning_effort"] = level
        case other if destination.builtin:  # another server may refuse a field that it doesn't know
            fields["reasoning"] = other


def set_thinking(fields: Json, enabled: bool | None) -> None:
    if enabled is not None:
        fields["chat_template_kwargs"] = (fields.get("chat_template_kwargs") or {}) | {"enable_thinking": enabled}


def continued(messages: list[Json]) -> Json:
    """The fields for messages in which a last one from the assistant is the start of the answer."""
    last = messages[-1]
    if last["role"] != "assistant" or "tool_calls" in last:
        return {"messages": messages}
    if not last["content"] and len(messages) > 1:  # some apps send the empty message that they are about to fill
        return {"messages": messages[:-1]}
    return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}


def encode(destination: Destination, fields: Json, **last: Any) -> bytes:
    """The request's bytes, which end with the field in `last`."""
    fields = without_nulls(fields)
    if not destination.builtin and isinstance(named := fields.get("tool_choice"), dict):  # llama-server ignores this
        only = [tool for tool in fields["tools"] if tool["function"]["name"] == named["function"]["name"]]
        fields |= {"tools": only, "tool_choice": "required", "parallel_tool_calls": False}
    if "max_tokens" in fields and destination.defaults.get("max_completion_tokens"):
        fields["max_completion_tokens"] = fields["max_tokens"]  # or the default would be added, and would win
    if "context_management" in destination.defaults:
        fields["context_management"] = []  # the dialect has acted on that default, and a worker would refuse it
    return dump({"model": destination.name, **STREAMED, **fields, **last})
