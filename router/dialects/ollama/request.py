"""From Ollama's chat and generate requests to a chat or completion request."""

from dataclasses import dataclass

from router.dialects import chat_request as chat
from router.dialects.chat_request import AnswerPlan, Conversation, Destination, image_part, text_part
from router.dialects.documents import LARGEST_COUNT, Json, JsonObject, as_text, without_nulls

COMPLETIONS_PATH = "/v1/completions"
MOST_CALLS = 1000  # in one message, since each result is looked for among them
# How the base64 of each format begins. Decoders go by the content, but a data URL must name some type.
_IMAGE_TYPES = {"/9j/": "jpeg", "R0lG": "gif", "UklG": "webp"}
_REFUSED_IN_GENERATE = {
    "context": "Use /api/chat to carry on a conversation.",
    "template": "Set `chat_template` in the model's options, or send the finished prompt with `raw`.",
}


@dataclass(frozen=True)
class OllamaPlan(AnswerPlan):
    is_chat: bool = True
    is_empty: bool = False  # it asks only for the model to be loaded or unloaded


def translate_chat(document: Json, destination: Destination) -> tuple[bytes, OllamaPlan]:
    request = JsonObject(document)
    fields, messages = _fields(request, destination), _messages(request)
    plan = OllamaPlan(destination.name, request.get("stream", bool) is not False, is_empty=not messages)
    if plan.is_empty:
        return b"", plan
    functions = [tool.child("function") for tool in request.children("tools")]
    tools = [
        chat.function_tool(each.need("name", str), each.get("description", str), each.get("parameters", dict))
        for each in functions
    ]
    fields |= chat.tool_fields(request, tools, "auto", parallel=True) | chat.continued(messages)
    return chat.encode(destination, fields), plan


def translate_generate(document: Json, destination: Destination) -> tuple[bytes, OllamaPlan]:
    request = JsonObject(document)
    request.refuse(_REFUSED_IN_GENERATE)
    fields, images = _fields(request, destination), _images(request)
    prompt, suffix = request.get("prompt", str) or "", request.get("suffix", str) or None
    is_raw = bool(request.get("raw", bool) or suffix)
    path = COMPLETIONS_PATH if is_raw else chat.CHAT_PATH
    is_empty = not (prompt or images or suffix)
    plan = OllamaPlan(destination.name, request.get("stream", bool) is not False, path, False, is_empty)
    if is_raw:
        request.refuse(dict.fromkeys(("images", "logprobs"), "Leave out `raw` and `suffix`."))
        return chat.encode(destination, fields | {"suffix": suffix}, prompt=prompt), plan
    conversation = Conversation()
    if system := request.get("system", str):
        conversation.say("system", [text_part(system)])
    conversation.say("user", [*images, text_part(prompt)])
    return chat.encode(destination, fields, messages=conversation.finish()), plan


def _messages(request: JsonObject) -> list[Json]:
    conversation = Conversation()
    unanswered: dict[str, str] = {}  # the latest reply's calls: each one's name by its id
    for number, message in enumerate(request.children("messages")):
        role = message.need("role", str).lower()
        parts = [*_images(message), text_part(message.get("content", str) or "")]
        if role not in ("user", "tool"):
            message.refuse({"images": "Put images in a user's message."})
        if role == "tool":
            call_id = _answered_call(message, unanswered) or f"call{number:05}"
            conversation.result(call_id, parts, unanswered.pop(call_id, message.get("tool_name", str)))
        elif role == "assistant":
            conversation.extend_reply("reasoning_content", message.get("thinking", str) or "")
            conversation.say(role, parts)
            unanswered = {}
            if len(calls := message.children("tool_calls")) > MOST_CALLS:
                raise message.invalid("tool_calls", f"may have {MOST_CALLS:,} calls at most")
            for index, call in enumerate(calls):
                function = call.child("function")
                call_id, name = call.get("id", str) or f"c{number:05}{index:03}", function.need("name", str)
                conversation.call(call_id, name, as_text(function.get("arguments", dict) or {}))
                unanswered[call_id] = name
        elif role in ("user", "system"):
            conversation.say(role, parts)
        else:
            raise message.invalid("role", "must be one of system, user, assistant, tool")
    return conversation.finish()


def _answered_call(result: JsonObject, unanswered: dict[str, str]) -> str | None:
    """A result may give its call's id, or its tool's name, or nothing but its place in the order."""
    name = result.get("tool_name", str)
    by_name = next((call_id for call_id, called in unanswered.items() if called == name), None) if name else None
    return result.get("tool_call_id", str) or by_name or next(iter(unanswered), None)


def _images(holder: JsonObject) -> list[Json]:
    return [
        image_part(f"data:image/{_IMAGE_TYPES.get(data[:4], 'png')};base64,{data}")
        for data in holder.strings("images") or ()
    ]


def _fields(request: JsonObject, destination: Destination) -> Json:
    """Options that size Ollama's own runner, such as `num_ctx` and `num_gpu`, are ignored."""
    options = request.child("options")
    options.refuse({"mirostat": "Use `temperature`, `top_p`, `top_k` or `min_p`."})
    fields = chat.common_fields(destination.with_defaults({}), destination) | chat.common_fields(options, destination)
    limit, window = options.integer("num_predict", -2), options.integer("repeat_last_n", -1)
    if fields.get("seed", 0) < 0:
        del fields["seed"]
    window = LARGEST_COUNT if window == -1 else window
    own = {
        "max_tokens": limit if limit and limit > 0 else None,
        "repetition_penalty": 1.0 if window == 0 else options.number("repeat_penalty", 0, 100),
        "repetition_context_size": window or None,
        "response_format": _format(request),
        "logprobs": request.get("logprobs", bool) or None,
        "top_logprobs": request.integer("top_logprobs", 0, 20) or None,
    }
    if destination.builtin:
        fields.setdefault("reasoning", {})  # in this protocol, a model that can think does so by default
    else:  # llama-server knows these two only by Ollama's names
        own |= {name: options.fields.get(name) for name in ("repeat_penalty", "repeat_last_n")}
    fields |= without_nulls(own)
    if isinstance(level := request.fields.get("think"), str):
        fields["reasoning_effort"] = level
        chat.set_thinking(fields, level != "none")
    else:
        chat.set_thinking(fields, request.get("think", bool))
    return fields


def _format(request: JsonObject) -> Json | None:
    match request.fields.get("format"):
        case None | "":
            return None
        case "json":
            return {"type": "json_object"}
        case dict(schema):
            return chat.schema_format(schema)
    raise request.invalid("format", 'must be "json" or a JSON schema')
