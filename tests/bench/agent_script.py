"""What a coding agent asks of a model over one session, and the same requests in each dialect.

The assistant's past turns are scripted, so that every server and every model gets the same requests.
"""

import json
import random
from dataclasses import dataclass

from tests.support.families import WORDS

ANSWER_TOKENS = 8
TOOLS = [
    {
        "name": name,
        "description": description,
        "parameters": {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]},
    }
    for name, description in (("read", "Read a file."), ("test", "Run a file's tests."))
]


@dataclass(frozen=True)
class Request:
    label: str
    messages: list
    tools: list
    after_swap: bool = False


@dataclass(frozen=True)
class Size:
    """Lengths are in words, each of which is a token of the generated checkpoints."""

    system: int
    result: int  # of a tool call, on average
    calls: tuple  # how many in each of the user's turns


SHORT = Size(system=300, result=80, calls=(8, 2))
LONG = Size(system=4000, result=560, calls=(8,) * 6)
SMALL_CONTEXT = Size(system=400, result=80, calls=(4, 3, 3))  # for SmolLM2, where a word is about two tokens


def session(size):
    """The requests in order. Each turn has one swap: in turn among its tool calls, and before the user speaks."""
    rng = random.Random(0)

    def words(count):
        return " ".join(rng.choices(WORDS, k=count))

    def call_a_tool(messages):
        name, call_id = rng.choice(TOOLS)["name"], f"call_{len(messages)}"
        function = {"name": name, "arguments": json.dumps({"path": words(1)})}
        calls = [{"id": call_id, "type": "function", "function": function}]
        messages.append(_says("assistant", "") | {"reasoning_content": words(size.result // 4), "tool_calls": calls})
        result = words(rng.randint(size.result // 2, size.result * 3 // 2))
        messages.append(_says("tool", result) | {"tool_call_id": call_id})

    system, titler = _says("system", words(size.system)), _says("system", words(20))
    main, second = [system], [system, _says("user", words(60))]
    yield Request("the second agent's task", [*second], TOOLS)
    for turn, calls in enumerate(size.calls, 1):
        main.append(_says("user", words(40)))
        yield Request(f"turn {turn}", [*main], TOOLS, after_swap=turn % 2 == 0)
        if turn % 2 == 0:
            main[-1] = _says("user", main[-1]["content"] + " " + words(10))
            yield Request(f"turn {turn}, edited", [*main], TOOLS)
        yield Request(f"turn {turn}, its title", [titler, main[-1]], [])
        for call in range(1, calls + 1):
            call_a_tool(main)
            yield Request(f"turn {turn}, call {call}", [*main], TOOLS, after_swap=turn % 2 == 1 and call == 3)
            if call % 4 == 2:
                call_a_tool(second)
                yield Request(f"turn {turn}, the second agent after call {call}", [*second], TOOLS)
        if turn == len(size.calls):
            yield Request(f"turn {turn}, regenerated", [*main], TOOLS)
        main.append(_says("assistant", words(30)) | {"reasoning_content": words(size.result // 4)})


def without_tools(request):
    """For a template that knows neither tools nor reasoning, which each server would otherwise make up differently."""
    messages = []
    for message in request.messages:
        calls = [json.dumps(call["function"]) for call in message.get("tool_calls", ())]
        role = "user" if message["role"] == "tool" else message["role"]
        messages.append(_says(role, message["content"] + "".join(calls)))
    return Request(request.label, messages, [], request.after_swap)


def _says(role, text):
    return {"role": role, "content": text}


def as_chat(request):
    body = {"messages": request.messages, "max_tokens": ANSWER_TOKENS, "temperature": 0}
    body["chat_template_kwargs"] = {"enable_thinking": True}
    return body | ({"tools": [{"type": "function", "function": each} for each in TOOLS]} if request.tools else {})


def as_responses(request):
    items = []
    for message in request.messages:
        if thought := message.get("reasoning_content"):
            items.append({"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": thought}]})
        if message["role"] == "tool":
            call_id = message["tool_call_id"]
            items.append({"type": "function_call_output", "call_id": call_id, "output": message["content"]})
        elif message["content"]:
            items.append(_says(message["role"], message["content"]))
        for call in message.get("tool_calls", ()):
            items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
    body = {"input": items, "tools": [{"type": "function", "strict": False, **each} for each in request.tools]}
    return body | {"max_output_tokens": ANSWER_TOKENS, "temperature": 0, "reasoning": {"effort": "medium"}}


def as_messages(request):
    system, *rest = request.messages
    messages = []
    for message in rest:
        blocks = []
        if thought := message.get("reasoning_content"):
            blocks.append({"type": "thinking", "thinking": thought, "signature": ""})
        if message["role"] == "tool":
            blocks.append(
                {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
            )
        elif message["content"]:
            blocks.append({"type": "text", "text": message["content"]})
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        messages.append(_says("assistant" if message["role"] == "assistant" else "user", blocks))
    tools = [
        {"name": each["name"], "description": each["description"], "input_schema": each["parameters"]}
        for each in request.tools
    ]
    body = {"system": system["content"], "messages": messages, "tools": tools, "thinking": {"type": "adaptive"}}
    return body | {"max_tokens": ANSWER_TOKENS, "temperature": 0}


def as_ollama(request):
    messages = []
    for message in request.messages:
        said = _says(message["role"], message["content"])
        if thought := message.get("reasoning_content"):
            said["thinking"] = thought
        for call in message.get("tool_calls", ()):
            function = call["function"] | {"arguments": json.loads(call["function"]["arguments"])}
            said["tool_calls"] = [{"function": function}]
        messages.append(said)
    body = {"messages": messages, "tools": as_chat(request).get("tools", []), "think": True, "stream": False}
    return body | {"options": {"num_predict": ANSWER_TOKENS, "temperature": 0}}
