"""The one reading of a tool's JSON schema, which gives a parsed value its type and a grammar its shape.

A schema is read as a list of branches, of which a value must fit one. A branch is a plain schema with at most one
`type`, and with its references, unions and intersections worked out. What can't be worked out stays in its `allOf`.
Clients send all sorts of things as schemas, so nothing here raises.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from workers.text.chat.formats.cursor import Mismatch, odd_names
from workers.text.chat.formats.values import JSON_WORDS, WORDS, Bare, Number, Pairs, Value, as_json, whole_literal

Branch = dict[str, Any]

MAX_STEPS = 50_000  # for working out one schema's branches, whose number multiplies with each union in an `allOf`

# The keywords that restrict each type. Where a schema names no type, they suggest one.
KEYWORDS = {
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames", "minProperties"),
        *("maxProperties", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    ),
    "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"),
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
KEYWORDS["integer"] = KEYWORDS["number"]
_FOR_ANY_TYPE = ("type", "enum", "allOf", "not", "if", "then", "else")
_RESTRICTING = frozenset(_FOR_ANY_TYPE).union(*KEYWORDS.values()) - {"type", "allOf"}
_SHAPES = {"properties": dict, "patternProperties": dict, "required": list, "enum": list, "prefixItems": list}
# Hand-written schemas also say `str`, `int64`, `List[str]` or `STRING`.
_TYPE_PREFIXES = {
    "string": ("str", "text", "char", "varchar"),
    "integer": ("int", "uint", "long", "short", "unsigned"),
    "number": ("num", "float", "double", "decimal"),
    "boolean": ("bool",),
    "object": ("object", "dict", "map"),
    "array": ("arr", "list", "tuple", "sequence"),
    "null": ("null", "none"),
}
_TYPE_OF = {str: "string", bool: "boolean", int: "integer", float: "number", dict: "object", list: "array"}
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Schema:
    """`node` is None where nothing is declared. The schemas inside one share its `root`, and are each read once."""

    def __init__(self, node: Any = None, outer: "Schema | None" = None) -> None:
        self.node = node
        self.root: Any = outer.root if outer else node
        self._inner: dict[tuple[int, ...], Schema] = outer._inner if outer else {}
        self._steps = 0

    def inner(self, *nodes: Any) -> "Schema":
        """The schema of a value that fits one of `nodes`."""
        key = tuple(map(id, nodes))
        if key not in self._inner:
            self._inner[key] = Schema({"anyOf": list(nodes)} if len(nodes) > 1 else next(iter(nodes), None), self)
        return self._inner[key]

    @cached_property
    def branches(self) -> list[Branch]:
        try:
            return [typed for branch in self._flattened(self.node, ()) for typed in _with_types(branch)]
        except (OverflowError, RecursionError):
            return [{"allOf": [self.node]}]

    @cached_property
    def types(self) -> frozenset[str]:
        """Empty if a value may have any type."""
        types = [branch.get("type") for branch in self.branches]
        return frozenset() if None in types else frozenset(map(str, types))

    @cached_property
    def odd_keys(self) -> list[str]:
        return odd_names({key for branch in self.of_type("object") for key in branch.get("properties", ())})

    def of_type(self, kind: str) -> list[Branch]:
        return [branch for branch in self.branches if branch.get("type") == kind]

    def member(self, key: str, among: Sequence[Branch] | None = None) -> "Schema":
        branches = among or self.of_type("object")
        nodes = [branch["properties"][key] for branch in branches if key in branch.get("properties", ())]
        if not nodes:  # a client's patterns are never run here, since one could take for ever
            nodes = [node for branch in branches for node in branch.get("patternProperties", {}).values()]
            nodes += [node for branch in branches if isinstance(node := branch.get("additionalProperties"), dict)]
        return self.inner(*nodes)

    def item(self, at: int) -> "Schema":
        branches = self.of_type("array")
        nodes = [
            each["prefixItems"][at] if at < len(each.get("prefixItems", ())) else each.get("items") for each in branches
        ]
        return self.inner(*filter(None, nodes))

    def resolve(self, reference: object) -> Any:
        """What a `$ref` points to, or None."""
        if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
            return None
        node = self.root
        try:
            for step in reference.split("/")[1:]:
                name = unquote(step).replace("~1", "/").replace("~0", "~")
                node = node[int(name) if isinstance(node, list) else name]
        except (LookupError, TypeError, ValueError):
            return None
        return node

    def typed(self, value: Value) -> Value:
        """The value with the type that is declared for it. One that can't have that type stays as it was written."""
        if isinstance(value, Bare):
            return self._from_bare(value)
        if isinstance(value, tuple):
            among = self._fitting(value)
            return tuple((key, self.member(key, among).typed(each)) for key, each in value)
        if isinstance(value, list):
            return [self.item(at).typed(each) for at, each in enumerate(value)]
        if value is None or not self.types or self._allows(value):
            return value
        if isinstance(value, str):
            return self._from_text(value)
        if "string" in self.types:
            return as_json(value)
        return _TRUTHS.get(as_json(value), value) if "boolean" in self.types else value

    def _allows(self, value: Value) -> bool:
        if isinstance(value, Number):
            is_whole = not value.text.partition(".")[2].strip("0")
            return "number" in self.types or ("integer" in self.types and (is_whole or "string" not in self.types))
        return {**_TYPE_OF, tuple: "object"}.get(type(value), "null") in self.types

    def _from_bare(self, bare: Bare) -> Value:
        """Where a string is allowed, text has another type only if it is exactly how the format writes one."""
        text = bare.text
        if self.types and "string" not in self.types:
            return self._from_text(text)
        if self.node is None or self.types == {"string"}:
            return text
        if any(text in branch.get("enum", ()) for branch in self.of_type("string")):
            return text
        with suppress(Mismatch):
            if text.startswith(("{", "[")) and text.endswith(("}", "]")):
                value = whole_literal(text)
                if self._allows(value) or (not self.types and _is_json(text)):
                    return self.typed(value)
            elif text in (WORDS if bare.python else JSON_WORDS):
                return WORDS[text] if self._allows(WORDS[text]) else text
            elif (number := whole_literal(text)) == Number(text) and self._allows(number):
                return number
        return text

    def _from_text(self, text: str) -> Value:
        """For a schema that allows no string."""
        word = text.strip().lower()
        with suppress(Mismatch):
            value = whole_literal(text)
            if value is None or self._allows(value) or isinstance(value, str):
                typed = self.typed(value)
                return text if isinstance(typed, str) else typed
        if word in _TRUTHS and "boolean" in self.types:
            return _TRUTHS[word]
        if not word and self.types & {"array", "object"}:
            return [] if "array" in self.types else ()
        return None if word in ("", "null") and "null" in self.types else text

    def _fitting(self, pairs: Pairs) -> list[Branch]:
        """Of a union's objects, those whose constants agree with the value, as its `kind` or `type` does."""
        branches = self.of_type("object")
        if len(branches) < 2:
            return branches

        def agrees(branch: Branch, key: str, value: Value) -> bool:
            if key not in branch.get("properties", ()):
                return branch.get("additionalProperties") is not False
            member = self.inner(branch["properties"][key])
            if not isinstance(value, str | Bare | Number) or not all("enum" in each for each in member.branches):
                return True
            written = as_json(member.typed(value))
            return any(
                written == json.dumps(one, ensure_ascii=False) for each in member.branches for one in each["enum"]
            )

        return [branch for branch in branches if all(agrees(branch, *pair) for pair in pairs)]

    def _flattened(self, node: Any, references: tuple[object, ...]) -> list[Branch]:
        if not isinstance(node, dict):
            return [] if node is False else [{}]
        self._spend(1)
        branches = _own_branches(node)
        groups = [self._flattened(each, references) for each in _listed(node.get("allOf"))]
        for union in filter(None, map(_listed, (node.get("anyOf"), node.get("oneOf")))):
            groups.append([branch for each in union for branch in self._flattened(each, references)])
        if (reference := node.get("$ref")) is not None:
            if (target := self.resolve(reference)) is None:
                groups.append([{"allOf": [{"$ref": reference}]}])
            else:
                groups.append([] if reference in references else self._flattened(target, (*references, reference)))
        for group in groups:
            self._spend(len(group) * _weight(branches) + len(branches) * _weight(group))
            branches = [both for one in branches for other in group if (both := _merged(one, other)) is not None]
        return [*branches, {"type": "null"}] if node.get("nullable") is True else branches

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise OverflowError


ANY_VALUE = Schema({"type": ["string", "number", "boolean", "null", "array", "object"]})


def _listed(node: Any) -> list[Any]:
    return node if isinstance(node, list) else []


def _weight(branches: list[Branch]) -> int:
    return sum(1 + (len(branch.get("properties", ())) + len(branch.get("enum", ()))) // 8 for branch in branches)


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_int=str)
    except ValueError:
        return False
    return True


def _own_branches(node: dict[str, Any]) -> list[Branch]:
    own = {key: node[key] for key in node if key in _RESTRICTING and isinstance(node[key], _SHAPES.get(key, object))}
    if "const" in node:
        own["enum"] = [node["const"]]
    if isinstance(own.get("items"), list):  # how older drafts write a tuple
        own |= {"prefixItems": own["items"], "items": node.get("additionalItems", True)}
    names = [str(name).lower() for name in _listed(node.get("type")) or [node.get("type", "")]]
    types = [kind for name in names for kind, prefixes in _TYPE_PREFIXES.items() if name.startswith(prefixes)]
    return [own | {"type": kind} for kind in dict.fromkeys(types)] if len(types) == len(names) else [own]


def _merged(one: Branch, other: Branch) -> Branch | None:
    """The branch of the values that fit both, or None if their types differ."""
    both = one | other
    if len(types := {each["type"] for each in (one, other) if "type" in each}) > 1:
        if types != {"integer", "number"}:
            return None
        both["type"] = "integer"
    left = [*one.get("allOf", ()), *other.get("allOf", ())]
    for key in sorted(one.keys() & other.keys() - {"type", "properties", "allOf"}):
        if key == "required":
            both[key] = one[key] + other[key]
        elif key == "enum":
            allowed = set(map(json.dumps, other[key]))
            both[key] = [value for value in one[key] if json.dumps(value) in allowed]
        elif key in ("items", "additionalProperties"):
            both[key] = _all_of(one[key], other[key])
        elif one[key] != other[key]:
            left.append({key: one[key]})
    if "properties" in both:
        both["properties"] = {
            key: _all_of(
                *(side.get("properties", {}).get(key, side.get("additionalProperties", True)) for side in (one, other))
            )
            for key in one.get("properties", {}) | other.get("properties", {})
        }
    return both | {"allOf": left} if left else both


def _all_of(*nodes: Any) -> Any:
    binding = [node for node in nodes if node is not True]
    return False if False in binding else {"allOf": binding} if len(binding) > 1 else next(iter(binding), True)


def _with_types(branch: Branch) -> Iterator[Branch]:
    """A branch for each type that its constants have, or for the one that it names or its keywords suggest."""
    named = branch.get("type")
    if "enum" in branch:
        constants: dict[str, list[Any]] = {}
        for value in branch["enum"]:
            kind = _TYPE_OF.get(type(value), "null")
            constants.setdefault(named if {kind, named} == {"integer", "number"} else kind, []).append(value)  # type: ignore[arg-type]
        for kind in [named] if named else constants:
            yield _only(branch | {"enum": constants.get(kind, [])}, kind)
    elif suggested := named or next((kind for kind in KEYWORDS if branch.keys() & KEYWORDS[kind]), None):
        yield _only(branch, suggested)
    else:
        yield branch


def _only(branch: Branch, kind: str) -> Branch:
    return {key: branch[key] for key in (*_FOR_ANY_TYPE, *KEYWORDS.get(kind, ())) if key in branch} | {"type": kind}
