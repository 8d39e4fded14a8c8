"""Responses has several types of tool, and chat only functions. Each type is shown to the model as a function."""

from dataclasses import dataclass

from router.dialects import chat_request as chat
from router.dialects.chat_stream import ToolCall
from router.dialects.conversation import readable
from router.dialects.documents import Json, JsonObject, as_text, load, without_nulls

CALL_TYPES = ("function_call", "custom_tool_call", "shell_call", "apply_patch_call")
_TOOL_LISTS = ("additional_tools", "tool_search_output")  # items that offer more tools in mid-conversation
_NO_ARGUMENTS = ("type", "id", "call_id", "status", "fingerprint", "caller", "execution")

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
_SHOWN_TYPES = ("function", "custom", *_FIXED)  # the others are run by OpenAI's own servers, such as web search


@dataclass(frozen=True)
class OfferedTool:
    type: str
    name: str
    namespace: str | None = None


def chat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def read_tools(request: JsonObject, items: list[JsonObject]) -> tuple[Json, dict[str, OfferedTool]]:
    """The chat request's fields, and what each function in them stands for."""
    toolbox = _Toolbox(request)
    for item in items:
        if item.fields.get("type") in _TOOL_LISTS:
            toolbox.add(item.children("tools"))
        elif item.fields.get("type") == "configuration_update":
            toolbox.update(item.child("tools"))
    choice, allowed = _choice(request)
    shown = [function for name, function in toolbox.active().items() if allowed is None or name in allowed]
    parallel = request.get("parallel_tool_calls", bool) is not False
    return chat.tool_fields(request, shown, choice, parallel), toolbox.offered


class _Toolbox:
    """The tools, as the items of a conversation change them."""

    def __init__(self, request: JsonObject) -> None:
        self._request = request
        self.offered: dict[str, OfferedTool] = {}
        self._functions: dict[str, Json] = {}
        # When each tool or namespace was last turned on or off. Going through its tools each time could take long.
        self._switches: dict[tuple[str, str | None], tuple[int, bool]] = {}
        self._changes = 0
        self.add(request.children("tools"))

    def add(self, entries: list[JsonObject]) -> None:
        for entry in entries:
            namespace = entry.need("name", str) if entry.need("type", str) == "namespace" else None
            for tool in entry.children("tools") if namespace else [entry]:
                if (kind := tool.need("type", str)) in _SHOWN_TYPES:
                    self._add(kind, _unnested(tool), namespace)

    def update(self, change: JsonObject) -> None:
        if change.get("replace", list) is not None:
            self._switch("all", None, False)
        for entry in change.children("replace") + change.children("add"):
            if entry.get("definition", dict):
                self.add([entry.child("definition")])
            else:
                self._refer(entry.child("reference"), True)
        for reference in change.children("remove"):
            self._refer(reference, False)

    def active(self) -> dict[str, Json]:
        def is_on(name: str) -> bool:
            keys = ("tool", name), ("namespace", self.offered[name].namespace), ("all", None)
            return max(self._switches[key] for key in keys if key in self._switches)[1]

        return {name: function for name, function in self._functions.items() if is_on(name)}

    def _add(self, kind: str, tool: JsonObject, namespace: str | None) -> None:
        meant = OfferedTool(kind, kind if kind in _FIXED else tool.need("name", str), namespace)
        name = chat_name(meant.name, namespace)
        if self.offered.setdefault(name, meant) != meant:
            raise self._request.invalid("tools", f"has two tools that the model would know as {name[:100]!r}")
        self._functions[name] = _FIXED.get(kind) or _function(name, kind, tool)
        self._switch("tool", name, True)

    def _refer(self, reference: JsonObject, is_on: bool) -> None:
        if (kind := reference.need("type", str)) == "namespace":
            self._switch(kind, reference.need("name", str), is_on)
        elif kind in _SHOWN_TYPES:
            self._switch("tool", _name_in(reference, kind), is_on)

    def _switch(self, scope: str, name: str | None, is_on: bool) -> None:
        self._changes += 1
        self._switches[scope, name] = self._changes, is_on


def echo(request: JsonObject) -> Json:
    """`tools` and `tool_choice` for a response, whose schema knows only functions, and wants all of their fields."""
    functions = [_unnested(tool) for tool in request.children("tools") if tool.fields["type"] == "function"]
    names = ("name", "description", "parameters", "strict")
    tools = [{"type": "function"} | {name: tool.fields.get(name) for name in names} for tool in functions]
    match request.fields.get("tool_choice"):
        case {"type": "function", "name": name}:
            choice: str | Json | None = {"type": "function", "name": name}
        case {"type": "allowed_tools", **rest}:
            allowed = [tool.fields for tool in request.child("tool_choice").children("tools")]
            named = [{"type": "function", "name": tool["name"]} for tool in allowed if tool["type"] == "function"]
            choice = {"type": "allowed_tools", "mode": rest.get("mode") or "auto", "tools": named}
        case other:
            choice = "required" if isinstance(other, dict) else other or None
    return {"tools": tools, "tool_choice": choice}


def _unnested(tool: JsonObject) -> JsonObject:
    """Chat's form is taken too."""
    return tool.child("function") if tool.get("function", dict) else tool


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
    if wanted.word("type", (*_SHOWN_TYPES, "allowed_tools")) != "allowed_tools":
        return chat.named_choice(_name_in(wanted, wanted.need("type", str))), None
    tools = [(tool, tool.need("type", str)) for tool in wanted.children("tools")]
    allowed = {_name_in(tool, kind) for tool, kind in tools if kind in _SHOWN_TYPES}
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
        case "apply_patch":
            arguments = item.need("operation", dict)
        case _:  # of a tool that the model isn't shown
            rest = {name: value for name, value in item.fields.items() if name not in _NO_ARGUMENTS}
            return ToolCall(item.need("call_id", str), kind, as_text(readable(rest)))
    return ToolCall(item.need("call_id", str), _name_in(item, kind), as_text(arguments))


def call_item(call: ToolCall, offered: dict[str, OfferedTool]) -> Json:
    """The output item for a call.

    One whose arguments don't suit its tool stays a function call, which the client answers with an error that the model
    can learn from.
    """
    tool = offered.get(call.name) or OfferedTool("function", call.name)
    named = without_nulls({"call_id": call.id, "name": tool.name, "namespace": tool.namespace})
    # The arguments stay whole and in their order, so that the call comes back as the model wrote it.
    arguments = {} if tool.type == "function" else load(call.arguments)
    match tool.type, arguments:
        case "custom", {"input": str(text)}:
            return {"type": "custom_tool_call", **named, "input": text}
        case "custom", _ if len(arguments) == 1 and isinstance(text := next(iter(arguments.values())), str):
            # Models trained on such a tool give its one argument the name that they learned.
            return {"type": "custom_tool_call", **named, "input": text}
        case "shell", {"commands": list(commands)} if all(isinstance(command, str) for command in commands):
            return {"type": "shell_call", "call_id": call.id, "action": arguments}
        case "apply_patch", (
            {"type": "delete_file", "path": str()}
            | {"type": "create_file" | "update_file", "path": str(), "diff": str()}
        ):
            return {"type": "apply_patch_call", "call_id": call.id, "operation": arguments}
    return {"type": "function_call", **named, "arguments": call.arguments}
