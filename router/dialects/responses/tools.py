"""Responses has several types of tool, and chat only functions. Each type is shown to the model as a function."""

from dataclasses import dataclass

from router.dialects import chat_request as chat
from router.dialects.chat_stream import ToolCall
from router.dialects.documents import Json, JsonObject, as_text, without_nulls

CALL_TYPES = ("function_call", "custom_tool_call", "shell_call", "apply_patch_call")
RESULT_TYPES = tuple(f"{name}_output" for name in CALL_TYPES)
TOOL_LIST_TYPES = ("additional_tools", "tool_search_output")  # items that offer more tools in mid-conversation

_STRING = {"type": "string"}
_PATCH_OPERATIONS = ("create_file", "update_file", "delete_file")
_RAW_INPUT = {"type": "object", "properties": {"input": _STRING}, "required": ["input"]}
_FIXED = {
    "shell": chat.function_tool(
        "shell",
        "Run shell commands, one after another.",
        {"type": "object", "properties": {"commands": {"type": "array", "items": _STRING}}, "required": ["commands"]},
    ),
    "apply_patch": chat.function_tool(
        "apply_patch",
        "Create, update or delete one file. Each line of `diff` starts with @@, +, - or a space.",
        {
            "type": "object",
            "properties": {"type": {"type": "string", "enum": _PATCH_OPERATIONS}, "path": _STRING, "diff": _STRING},
            "required": ["type", "path"],
        },
    ),
}


@dataclass(frozen=True)
class OfferedTool:
    type: str
    name: str
    namespace: str | None = None


def chat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def read_tools(request: JsonObject) -> tuple[Json, dict[str, OfferedTool]]:
    """The chat request's fields, and what each function in them stands for."""
    functions: dict[str, Json] = {}
    offered: dict[str, OfferedTool] = {}
    for entry in _entries(request):
        namespace = entry.need("name", str) if entry.need("type", str) == "namespace" else None
        for tool in entry.children("tools") if namespace else [entry]:
            kind = tool.need("type", str)
            if kind not in ("function", "custom", *_FIXED):
                continue  # one that OpenAI's own servers would run, such as web search
            tool = tool.child("function") if tool.get("function", dict) else tool
            meant = OfferedTool(kind, kind if kind in _FIXED else tool.need("name", str), namespace)
            name = chat_name(meant.name, namespace)
            if offered.setdefault(name, meant) != meant:
                raise request.invalid("tools", f"has two tools that the model would know as {name[:100]!r}")
            functions[name] = _FIXED.get(kind) or _function(name, kind, tool)
    choice, allowed = _choice(request)
    shown = [function for name, function in functions.items() if allowed is None or name in allowed]
    return chat.tool_fields(request, shown, choice, request.get("parallel_tool_calls", bool) is not False), offered


def _entries(request: JsonObject) -> list[JsonObject]:
    items = request.children("input") if isinstance(request.fields.get("input"), list) else []
    holders = [request, *(item for item in items if item.fields.get("type") in TOOL_LIST_TYPES)]
    return [entry for holder in holders for entry in holder.children("tools")]


def _function(name: str, kind: str, tool: JsonObject) -> Json:
    description = tool.get("description", str)
    if kind == "function":
        return chat.function_tool(name, description, tool.get("parameters", dict), tool.get("strict", bool))
    grammar = tool.child("format").get("definition", str)
    advice = "Put the raw text in `input`." + (f" It must follow this grammar:\n{grammar}" if grammar else "")
    return chat.function_tool(name, f"{description or ''}\n{advice}".lstrip(), _RAW_INPUT)


def _choice(request: JsonObject) -> tuple[str | Json, set[str] | None]:
    """The choice, and the only functions to show, if it names some."""
    if not isinstance(request.fields.get("tool_choice"), dict):
        return request.word("tool_choice", ("auto", "none", "required"), default="auto"), None
    wanted = request.child("tool_choice")
    if wanted.word("type", ("function", "custom", *_FIXED, "allowed_tools")) != "allowed_tools":
        return chat.named_choice(_name_in(wanted, wanted.need("type", str))), None
    tools = [(tool, tool.need("type", str)) for tool in wanted.children("tools")]
    allowed = {_name_in(tool, kind) for tool, kind in tools if kind in ("function", "custom", *_FIXED)}
    return wanted.word("mode", ("auto", "required"), default="auto"), allowed


def _name_in(reference: JsonObject, kind: str) -> str:
    return kind if kind in _FIXED else chat_name(reference.need("name", str), reference.get("namespace", str))


def past_call(item: JsonObject) -> ToolCall:
    """A call in `input`, as the model made it."""
    kind = item.need("type", str).removesuffix("_call")
    match kind:
        case "function":
            arguments = item.fields.get("arguments") or {}
        case "custom_tool":
            arguments = {"input": item.need("input", str)}
        case "shell":
            arguments = without_nulls(item.need("action", dict))
        case _:  # release 36e81e9 gave a `patch` instead
            arguments = item.get("operation", dict) or {"diff": item.need("patch", str)}
    return ToolCall(item.need("call_id", str), _name_in(item, kind), as_text(arguments))


def call_item(call: ToolCall, offered: dict[str, OfferedTool]) -> Json:
    """The output item for a call.

    One whose arguments don't suit its tool stays a function call, which the client answers with an error that the model
    can learn from.
    """
    tool = offered.get(call.name) or OfferedTool("function", call.name)
    named = without_nulls({"call_id": call.id, "name": tool.name, "namespace": tool.namespace})
    match tool.type, call.parsed():
        case "custom", {"input": str(text)}:
            return {"type": "custom_tool_call", **named, "input": text}
        case "custom", arguments if len(arguments) == 1 and isinstance(text := next(iter(arguments.values())), str):
            # Models trained on such a tool give its one argument the name that they learned, such as `patch`.
            return {"type": "custom_tool_call", **named, "input": text}
        case "shell", {"commands": list(commands)} if all(isinstance(command, str) for command in commands):
            return {"type": "shell_call", "call_id": call.id, "action": {"commands": commands}}
        case "apply_patch", {"type": "delete_file", "path": str(path)}:
            return {"type": "apply_patch_call", "call_id": call.id, "operation": {"type": "delete_file", "path": path}}
        case "apply_patch", {"type": "create_file" | "update_file" as action, "path": str(path), "diff": str(diff)}:
            operation = {"type": action, "path": path, "diff": diff}
            return {"type": "apply_patch_call", "call_id": call.id, "operation": operation}
    return {"type": "function_call", **named, "arguments": call.arguments}
