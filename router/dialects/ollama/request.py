"""From Ollama's chat and generate requests to a chat or completion request."""

import re
from dataclasses import dataclass, replace

from router.dialects import chat_request as chat
from router.dialects.chat_request import AnswerPlan, Destination
from router.dialects.conversation import Conversation, image_part, text_part
from router.dialects.documents import Json, JsonObject, as_text, without_nulls
from router.dialects.ollama import context
from router.dialects.ollama.options import read_options

COMPLETIONS_PATH = "/v1/completions"
MOST_CALLS = 1000  # in one message, since each result is looked for among them
# How the base64 of each format begins. Decoders go by the content, but a data URL must name some type.
_IMAGE_TYPES = {"/9j/": "jpeg", "R0lG": "gif", "UklG": "webp"}
_ROLES = {"developer": "system", "model": "assistant", "function": "tool", "ipython": "tool", "": "user"}
_TEMPLATE_VARIABLE = re.compile(r"\{\{\s*\.(System|Prompt|Suffix)\s*\}\}")
_MOST_TEMPLATE_VARIABLES = 4  # each may stand for megabytes
_MOST_IGNORED = 20


@dataclass(frozen=True)
class OllamaPlan(AnswerPlan):
    is_chat: bool = True
    is_empty: bool = False  # it asks only for the model to be loaded or unloaded
    ignored_options: tuple[str, ...] = ()
    history: bytes = b""  # for the answer's `context`


def translate_chat(document: Json, destination: Destination) -> tuple[bytes, OllamaPlan]:
    request = JsonObject(document)
    (fields, plan), messages = _fields(request, destination), _messages(request)
    if not messages:
        return b"", replace(plan, is_empty=True)
    functions = [tool.child("function") for tool in request.children("tools")]
    tools = [
        chat.function_tool(name, each.get("description", str), each.get("parameters", dict))
        for each in functions
        if (name := each.get("name", str))
    ]
    conversation = chat.continued(messages)
    if "response_format" in fields:  # a grammar can't take up an answer in its middle
        conversation = {"messages": conversation["messages"]}
    return chat.encode(destination, fields | chat.tool_fields(request, tools, "auto", True) | conversation), plan


def translate_generate(document: Json, destination: Destination) -> tuple[bytes, OllamaPlan]:
    request = JsonObject(document)
    (fields, plan), images = _fields(request, destination), _images(request)
    prompt, suffix = request.get("prompt", str) or "", request.get("suffix", str) or None
    plan = replace(plan, is_chat=False, is_empty=not (prompt or images or suffix))
    is_raw, template = request.get("raw", bool), request.get("template", str)
    if template and not is_raw:
        is_raw, prompt, suffix = True, _filled_template(request), None
    if is_raw or suffix:
        request.refuse({"images": "Leave out `raw`, `suffix` and `template`."})
        alternatives = fields.pop("top_logprobs", 0)
        fields |= {"suffix": suffix, "logprobs": alternatives if fields.get("logprobs") else None}
        return chat.encode(destination, fields, prompt=prompt), replace(plan, path=COMPLETIONS_PATH)
    earlier = context.unpack(request)
    conversation = Conversation(earlier)
    system_so_far = next((each["content"] for each in reversed(earlier) if each["role"] == "system"), None)
    if (system := request.get("system", str)) and system != system_so_far:  # clients send it with every turn
        conversation.say("system", [text_part(system)])
    conversation.say("user", [*images, text_part(prompt)])
    messages = conversation.finish()
    return chat.encode(destination, fields, messages=messages), replace(plan, history=context.history_of(messages))


def _filled_template(request: JsonObject) -> str:
    """Of Go's templates, only variables are understood."""
    template = request.need("template", str)
    rest, count = _TEMPLATE_VARIABLE.subn("", template)
    if "{{" in rest or count > _MOST_TEMPLATE_VARIABLES:
        advice = "Set `chat_template` in the model's options, or send the finished prompt with `raw`."
        raise request.unsupported("template", f"It may only name .System, .Prompt and .Suffix. {advice}")
    return _TEMPLATE_VARIABLE.sub(lambda variable: request.get(variable[1].lower(), str) or "", template)


def _messages(request: JsonObject) -> list[Json]:
    conversation = Conversation()
    unanswered: dict[str, str] = {}  # the latest reply's calls: each one's name by its id
    for number, message in enumerate(request.children("messages")):
        given_role = (message.get("role", str) or "").lower()
        role = _ROLES.get(given_role, given_role)
        parts = [*_images(message), text_part(message.get("content", str) or "")]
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
                call_id, name = call.get("id", str) or f"c{number:05}{index:03}", function.get("name", str) or "unnamed"
                conversation.call(call_id, name, as_text(function.fields.get("arguments") or {}))
                unanswered[call_id] = name
        elif role in ("user", "system"):
            conversation.say(role, parts)
        else:  # Ollama takes any role, and some of its models have their own
            conversation.say("user", [text_part(f"{role}:"), *parts])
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


def _fields(request: JsonObject, destination: Destination) -> tuple[Json, OllamaPlan]:
    """What /api/chat and /api/generate share."""
    options, ignored = read_options(request.child("options"), destination)
    own = {
        "response_format": _format(request),
        "logprobs": request.get("logprobs", bool) or None,
        "top_logprobs": request.integer("top_logprobs", 0, 20) or None,
    }
    fields = chat.common_fields(destination.with_defaults({}), destination) | options | without_nulls(own)
    if isinstance(level := request.fields.get("think"), str):
        fields["reasoning_effort"] = level
        chat.set_thinking(fields, level != "none")
    else:
        chat.set_thinking(fields, request.get("think", bool))
    names = tuple(name[:40] for name in ignored[:_MOST_IGNORED])
    return fields, OllamaPlan(destination.name, request.get("stream", bool) is not False, ignored_options=names)


def _format(request: JsonObject) -> Json | None:
    match request.fields.get("format"):
        case None | "":
            return None
        case "json":
            return {"type": "json_object"}
        case dict(schema):
            return chat.schema_format(schema)
    raise request.invalid("format", 'must be "json" or a JSON schema')
