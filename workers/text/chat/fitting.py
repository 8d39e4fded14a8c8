"""A conversation, reshaped into what one chat template can take without failing and without losing a message.

Templates don't say what they can take, so each question is put to the template as a small sample conversation, once.
Every change is made where its message stands. The prompt of one turn then stays the start of the next turn's, and the
prompt cache stays warm.
"""

import hashlib
import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

from workers.text.chat.conversation import Content, Turn, as_parts, joined, with_texts
from workers.text.chat.formats import TAUGHT
from workers.text.chat.markup import Markup
from workers.text.chat.request import Function
from workers.text.chat.template import Template

Tool = dict[str, Any]

# The text of a message that a template demands, and that nobody wrote.
FILLER = "..."
NO_RESULT = "[This call got no result.]"

_TOOLS_LIST = "You can call these functions:\n{functions}"
_TOOLS_LESSON = """

To call one, write its name and its arguments as JSON between tags, like this:
<tool_call>
{"name": "the function's name", "arguments": {"an argument's name": "its value"}}
</tool_call>
Its result comes back between <tool_response> tags."""
_MARKER = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,40}\]")
_JSON_TYPES = ("string", "integer", "number", "boolean", "array", "object")


class Fitter:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._takes = lru_cache(256)(self._try)

    def fit(self, turns: Sequence[Turn], markup: Markup, is_continued: bool = False) -> list[Turn]:
        """With `is_continued`, the last turn is the start of the answer, and keeps its text as it is."""
        result = [self._readable(turn, markup) for turn in turns[: len(turns) - is_continued]]
        result += turns[len(result) :]
        result = [each for turn, results in _exchanges(result) for each in self._exchange(turn, results, markup)]
        return self._bridged(self._joined(result), is_continued)

    def with_tools(self, turns: list[Turn], tools: Sequence[Tool], markup: Markup) -> tuple[list[Turn], list[Tool]]:
        """The turns, and the tools to give the template. If it can't show them, the system message does."""
        if not tools:
            return turns, []
        if markup.calls is not TAUGHT and self._takes("user", shown="probe_function"):
            hides_references = not self._takes("user", shown="probe_definition")
            return turns, [_spelled_out(tool) if hides_references and _has_references(tool) else tool for tool in tools]
        functions = "\n".join(_json(tool["function"]) for tool in tools)
        lesson = _TOOLS_LIST.format(functions=functions) + _TOOLS_LESSON * (markup.calls is TAUGHT)
        if turns[0]["role"] == "system":
            return [turns[0] | {"content": joined([turns[0]["content"], lesson])}, *turns[1:]], []
        return [{"role": "system", "content": lesson}, *turns], []

    def renderable(self, tool: Tool) -> Tool:
        """The tool, in a plainer form if the template fails on it. Some demand a description, or one of few schemas."""
        described = tool | {"function": {"description": ""} | tool["function"]}
        for form in (tool, described, _spelled_out(tool)):
            if self._template.sample(sample("user"), tools=[form]) is not None:
                return form
        return tool

    def defused(self, text: str) -> str:
        """The text with a zero-width space in each of the model's markers, so that they are read as text."""
        return _MARKER.sub(lambda found: _broken(found[0]) if self._template.knows(found[0]) else found[0], text)

    def _readable(self, turn: Turn, markup: Markup) -> Turn:
        role, content = turn["role"], turn["content"]
        if role == "assistant" and isinstance(content, str):
            # Templates take all that comes before the end of reasoning for reasoning, even where prose only names it.
            for start, end in markup.thoughts.items():
                is_prose = end in content and not content.lstrip().startswith(start)
                if is_prose and not self._takes("user +prose user", prose=f"{start} {end}"):
                    turn = with_texts(turn, self.defused)
        elif role not in ("system", "user", "tool") and not (role.isidentifier() and self._takes(f"user {role}")):
            return turn | {"role": "user"}
        return turn

    def _exchange(self, turn: Turn, results: list[Turn], markup: Markup) -> Iterator[Turn]:
        """A turn, and the results of its calls."""
        if "tool_calls" not in turn:
            yield turn
            return
        calls, is_taught = turn["tool_calls"], markup.calls is TAUGHT
        if markup.calls.name == "mistral":
            calls = [call | {"id": _nine_characters(call["id"])} for call in calls]
            results = [result | {"tool_call_id": _nine_characters(result["tool_call_id"])} for result in results]
        if is_taught or not self._takes("user +call tool"):
            written = "\n".join(f"{TAUGHT.start}\n{_json(call['function'])}\n{TAUGHT.end}" for call in calls)
            yield _without(turn, "tool_calls") | {"content": joined([turn["content"], written])}
            is_shown = not is_taught and self._takes("user assistant tool")
            yield from self._results(results) if is_shown else map(_as_response, results)
            return
        if turn["content"] and not self._takes("user +text_and_call tool"):
            yield _without(turn, "tool_calls")
            turn = {"role": "assistant", "content": ""}
        elif turn["content"] and "reasoning_content" in turn and not self._takes("user +all_three tool"):
            turn = turn | {"reasoning_content": joined([turn["reasoning_content"], turn["content"]]), "content": ""}
        if len(calls) == 1 or self._takes("user +calls tool tool"):
            yield turn | {"tool_calls": calls}
        else:
            for at, call in enumerate(calls):
                yield (turn if at == 0 else {"role": "assistant", "content": ""}) | {"tool_calls": [call]}
                yield from self._results(results[at : at + 1])
            return
        yield from self._results(results)

    def _results(self, results: list[Turn]) -> Iterator[Turn]:
        """Media that the template can't show in a result follow it, in a message from the user."""
        moved: list[dict[str, Any]] = []
        for result in results:
            parts = as_parts(result["content"])
            media = [part for part in parts if part["type"] != "text"]
            if media and not (all(part["type"] == "image" for part in media) and self._shows_images_in_results()):
                moved += [*as_parts(f"[From the result of {result['name']}:]"), *media]
                texts = (part.get("text", f"[The {part['type']} follows.]") for part in parts)
                result = result | {"content": "\n".join(texts)}
            yield result
        if moved:
            yield {"role": "user", "content": moved}

    def _shows_images_in_results(self) -> bool:
        return self._takes("user +call +image_result")

    def _joined(self, turns: Sequence[Turn]) -> list[Turn]:
        """A system message that can't stand where it is joins the message before it, or else becomes the user's."""
        groups: list[list[Turn]] = []
        takes_next = False
        for turn in turns:
            role, before = turn["role"], groups[-1][0]["role"] if groups else None
            if role == "system" and not self._takes_system_after(before):
                joins = before in ("system", "user", "tool")
                turn, takes_next = turn | {"role": "user"}, takes_next or not joins
            else:
                repeats = role == before and role in ("user", "assistant") and "tool_calls" not in groups[-1][-1]
                joins = repeats and (takes_next or not self._takes("user user assistant assistant user"))
                takes_next = False
            if joins:
                groups[-1].append(turn)
            else:
                groups.append([turn])
        return [_as_one(group) for group in groups]

    def _takes_system_after(self, role: str | None) -> bool:
        if role is None:
            return self._takes("system user")
        if role == "tool" and not self._takes("user +call tool system assistant user"):
            return False
        return self._takes("system system user system assistant system user system")

    def _bridged(self, turns: list[Turn], is_continued: bool) -> list[Turn]:
        """With a filler wherever the template demands a message, or some text in one."""
        first = next((at for at, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
        if first == len(turns) or turns[first]["role"] != "user":
            has_user = any(turn["role"] == "user" for turn in turns)
            if not self._takes("assistant user" if has_user else "assistant" if first < len(turns) else "system"):
                turns.insert(first, {"role": "user", "content": FILLER})
        result: list[Turn] = []
        for at, turn in enumerate(turns):
            role = turn["role"]
            if role == "user" and result and result[-1]["role"] == "tool" and not self._takes_user_after_result():
                result.append({"role": "assistant", "content": FILLER})
            is_blank = isinstance(turn["content"], str) and not turn["content"].strip() and "tool_calls" not in turn
            is_past = not (is_continued and at == len(turns) - 1)
            if is_blank and is_past and not self._takes(_WITH_A_BLANK.get(role, "user")):
                turn = turn | {"content": FILLER}
            result.append(turn)
        return result

    def _takes_user_after_result(self) -> bool:
        return self._takes("user +call tool user") or self._takes("user assistant tool user")

    def _try(self, kinds: str, shown: str = "", prose: str = "") -> bool:
        """Whether the template renders this sample with each text in it, and the messages' texts in their order."""
        turns = sample(kinds, prose)
        tools = {"tools": [SAMPLE_TOOL]} if shown or "call" in kinds or "three" in kinds else {}
        prompt = self._template.sample(turns, **tools)
        if prompt is None or shown not in prompt:
            return False
        if not all(word in prompt for word in re.findall(r"word\d+[a-z]", _json(turns))):
            return False
        if "+image_result" in kinds:  # a template may leave the image out, or print the parts as data
            bare = [*turns[:-1], turns[-1] | {"content": turns[-1]["content"][:1]}]
            return prompt != self._template.sample(bare, **tools) and not re.search("""["']image["']""", prompt)
        if kinds == "assistant user":  # a template may take the first message for the user's, whatever its role
            offered = {"tools": [SAMPLE_TOOL]}
            if (with_tools := self._template.sample(turns, **offered)) is not None:
                return with_tools != self._template.sample(sample("user user"), **offered) or "user" not in prompt
        ordered = [at for at, kind in enumerate(kinds.split()) if kind.isidentifier() or kind == "+text_and_call"]
        places = [prompt.index(f"word{at}a") for at in ordered]
        return all(first < second for first, second in pairwise(places))


_WITH_A_BLANK = {
    "system": "-system user",
    "user": "user assistant -user",
    "assistant": "user -assistant user",
    "tool": "user +call -tool",
}
SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_function",
        "description": "A function.",
        "parameters": {
            "type": "object",
            "properties": {
                "text": {"type": "string", "description": "A text."},
                "more": {"type": "object", "description": "More.", "$ref": "#/$defs/More"},
            },
            "required": ["text"],
            "$defs": {"More": {"type": "object", "properties": {"probe_definition": {"type": "string"}}}},
        },
    },
}


def sample(kinds: str, prose: str = "") -> list[Turn]:
    """A conversation with one message for each of `kinds`, and a word of its own in each text.

    A kind is a role, a role after `-` for a blank message, or one of the shapes after `+` that are named here.
    """
    turns: list[Turn] = []
    unanswered: deque[str] = deque()
    for at, kind in enumerate(kinds.split()):
        word = f"word{at}"
        turn: Turn = {"role": kind.lstrip("-"), "content": "" if kind[0] == "-" else f"{word}a"}
        if kind == "+prose":
            turn = {"role": "assistant", "content": f"{word}a {prose} {word}b"}
        elif kind == "+image_result":
            turn = {"role": "tool", "content": [*as_parts(f"{word}a"), {"type": "image"}]}
        elif kind in ("+call", "+calls", "+text_and_call", "+all_three"):
            turn = {"role": "assistant", "content": "" if kind in ("+call", "+calls") else f"{word}a", "tool_calls": []}
            turn |= {"reasoning_content": "Hmm."} if kind == "+all_three" else {}
            for letter in "bc" if kind == "+calls" else "b":
                unanswered.append(f"call{at:04}{letter}")
                function = {"name": "probe_function", "arguments": {"text": word + letter}}
                turn["tool_calls"].append({"id": unanswered[-1], "type": "function", "function": function})
        if turn["role"] == "tool":
            turn |= {"name": "probe_function", "tool_call_id": unanswered.popleft() if unanswered else "call00000"}
        turns.append(turn)
    return turns


def described(function: Function) -> Tool:
    """A tool as templates read it. Several fail on one that has no parameters."""
    description = {"description": function.description} if function.description else {}
    parameters = function.parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": function.name, **description, "parameters": parameters}}


def _has_references(tool: Tool) -> bool:
    return '"$ref"' in _json(tool)


def _spelled_out(tool: Tool) -> Tool:
    """Each parameter keeps a plain type and a description, and the rest of the schema is told in the descriptions."""

    def told(description: object, rest: dict[str, Any]) -> str:
        return " ".join(filter(None, [str(description or ""), f"Schema: {_json(rest)}" if rest else ""]))

    function = tool["function"]
    schema, properties = dict(function["parameters"]), {}
    given = schema.pop("properties") if isinstance(schema.get("properties"), dict) else {}
    for name, each in given.items():
        rest = dict(each) if isinstance(each, dict) else {}
        kind = rest.pop("type") if rest.get("type") in _JSON_TYPES else "any"
        properties[name] = {"type": kind, "description": told(rest.pop("description", ""), rest)}
    required = schema.pop("required") if isinstance(schema.get("required"), list) else []
    parameters = {"type": "object", "properties": properties, "required": list(map(str, required))}
    description = told(function.get("description"), _without(schema, "type"))
    return tool | {"function": {"name": function["name"], "description": description, "parameters": parameters}}


def _exchanges(turns: Sequence[Turn]) -> Iterator[tuple[Turn, list[Turn]]]:
    """Each turn, with the results of its calls in the calls' order. Many templates pair them by nothing else."""
    at = 0
    while at < len(turns):
        turn, start = turns[at], at + 1
        if "tool_calls" not in turn:
            yield (_as_orphan(turn) if turn["role"] == "tool" else turn), []
            at = start
            continue
        # Some clients give each of several parallel calls a message of its own.
        while start < len(turns) and "tool_calls" in turns[start]:
            start += 1
        turn = _as_one(turns[at:start])
        calls = [call | {"id": call["id"] or f"call_{at}_{place}"} for place, call in enumerate(turn["tool_calls"])]
        at = next((later for later in range(start, len(turns)) if turns[later]["role"] == "assistant"), len(turns))
        results, others = _paired(calls, turns[start:at])
        yield turn | {"tool_calls": calls}, results if start < len(turns) else []
        yield from ((other, []) for other in others)


def _paired(calls: Sequence[dict[str, Any]], later: Sequence[Turn]) -> tuple[list[Turn], list[Turn]]:
    """A result for each call, by its id or else by its order, and the turns that are left."""
    waiting: dict[str, deque[int]] = {}
    for place, call in enumerate(calls):
        waiting.setdefault(call["id"], deque()).append(place)
    found: dict[int, Turn] = {}
    unmatched = []
    for turn in later:
        if turn["role"] == "tool" and waiting.get(turn["tool_call_id"]):
            found[waiting[turn["tool_call_id"]].popleft()] = turn
        else:
            unmatched.append(turn)
    free, others = deque(place for place in range(len(calls)) if place not in found), []
    for turn in unmatched:
        if turn["role"] == "tool" and free:
            found[free.popleft()] = turn
        else:
            others.append(_as_orphan(turn) if turn["role"] == "tool" else turn)
    missing = {"role": "tool", "content": NO_RESULT}
    return [
        found.get(place, missing) | {"name": call["function"]["name"], "tool_call_id": call["id"]}
        for place, call in enumerate(calls)
    ], others


def _as_one(group: Sequence[Turn]) -> Turn:
    if len(group) == 1:
        return group[0]
    turn = group[0] | {"content": joined(each["content"] for each in group)}
    if reasoning := joined(each.get("reasoning_content", "") for each in group):
        turn["reasoning_content"] = reasoning
    if calls := [call for each in group for call in each.get("tool_calls", ())]:
        turn["tool_calls"] = calls
    return turn


def _as_orphan(result: Turn) -> Turn:
    """A result whose call is gone, as when a client has cut the history short."""
    return {"role": "user", "content": joined(["[The result of an earlier call:]", result["content"]], "\n")}


def _as_response(result: Turn) -> Turn:
    contents: list[Content] = ["<tool_response>", result["content"], "</tool_response>"]
    return {"role": "user", "content": joined(contents, "\n")}


def _nine_characters(given: str) -> str:
    """Mistral's templates fail on an id that isn't nine letters and digits."""
    return given if len(given) == 9 and given.isalnum() else hashlib.sha256(given.encode()).hexdigest()[:9]


def _broken(marker: str) -> str:
    return f"{marker[0]}\u200b{marker[1:]}"


def _without(fields: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key != name}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
