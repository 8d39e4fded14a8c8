"""Writing a grammar in llguidance's dialect of Lark, from schemas and a format's punctuation.

llguidance compiles a schema itself wherever the value is JSON. The rest is put together here: objects and arrays in
another syntax, strings without quotes or escapes, and objects too wide for llguidance to compile quickly.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from workers.text.chat.formats.schema import Branch, Schema

SPACE = r"/[ \n]{1,4}/?"
ANYTHING = "/(?s:.*)/"
# llguidance's time grows with the square of the number of an object's optional properties.
MAX_OPTIONAL = 256
# llguidance recurses through rules, and a grammar that overflowed its stack would end the process.
MAX_CONTAINERS = 100
# Each piece of JSON takes its own copy of the definitions that it refers to, so a grammar can outgrow its schema.
MAX_GROWTH, SMALL_GRAMMAR_BYTES = 8, 2**16

# With free whitespace, a model that would rather say something else writes blank lines until its limit.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_LENIENT = {"lenient": True, "coerce_one_of": True}
_NOT_IN_KEY = r"""\x00-\x1f"'<>=:,(){}\[\]\\&"""
_FREE_KEY = rf"/[^\s{_NOT_IN_KEY}]+( [^\s{_NOT_IN_KEY}]+)*/"
_NUMBERS = {"integer": "/-?(0|[1-9][0-9]*)/", "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/"}
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][48]|[2468]0|[13579][26])00)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"([0-9]{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[A-Za-z0-9_%+'-]+(\.[A-Za-z0-9_%+'-]+)*@{_LABEL}(\.{_LABEL})+",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": "[A-Za-z][A-Za-z0-9+.-]*:([A-Za-z0-9._~:/?@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*(#[A-Za-z0-9._~:/?=&-]*)?",
}
_HOLD_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_HOLD_DATA = ("enum", "const", "default", "examples")


class Inexpressible(Exception):
    """No grammar of this shape can hold a value to the schema. The argument says what stands in the way."""


@dataclass(frozen=True)
class Key:
    """One of an object's keys. It has no name if the model may choose it."""

    name: str | None
    followed_by: Callable[[str], str]  # the expression for the key and a text


class Lark:
    """One grammar's definitions. Each method returns an expression, which may use them.

    `pieces` cuts a text into plain stretches and the numbers of special tokens, and `regex` turns a schema's pattern
    into Lark's syntax. Unless it is `strict`, a keyword that can't be expressed is ignored.
    """

    def __init__(
        self,
        pieces: Callable[[str], Sequence[str | int]],
        regex: Callable[[str], str],
        prefix: str = "r",
        strict: bool = True,
    ) -> None:
        self._pieces, self._regex, self._prefix, self._is_strict = pieces, regex, prefix, strict
        self._names: dict[tuple[str, str], str] = {}
        self._containers: dict[int, tuple[Branch, str]] = {}
        self._json_bytes = self._allowed_bytes = 0
        self.definitions: list[str] = []

    def text(self, text: str) -> str:
        """A special token is named by its number, since its text would match only other tokens."""
        return _spelled(self._pieces(text)) or '""'

    def define(self, body: str, options: str = "") -> str:
        if (body, options) not in self._names:
            name = f"{self._prefix}_{len(self._names)}"
            self._names[body, options] = name = name.upper() if options == "terminal" else name
            self.definitions.append(f"{name}{'' if options == 'terminal' else options}: {body}")
        return self._names[body, options]

    def container(self, branch: Branch, body: Callable[[], str]) -> str:
        """The rule for an object or an array, which may hold itself."""
        if id(branch) not in self._containers:
            if len(self._containers) == MAX_CONTAINERS:
                raise Inexpressible(f"it has more than {MAX_CONTAINERS} objects and arrays")
            name = f"{self._prefix}_c{len(self._containers)}"
            self._containers[id(branch)] = branch, name
            self.definitions.append(f"{name}: {body()}")
        return self._containers[id(branch)][1]

    def json(self, schema: Schema, branch: Branch | None = None) -> str:
        """A value as JSON, that fits the schema or one of its branches."""
        node = schema.node if branch is None else branch
        alone = node if node is schema.root else self._standing_alone(node, schema)
        nodes = list(subschemas(alone))
        if not any(_optional_count(each) > MAX_OPTIONAL for each in nodes):
            options = _COMPACT | ({} if self._is_strict else _LENIENT)
            return self._counted(f"%json {json.dumps(alone | {'x-guidance': options})}", schema)
        if self._is_strict and any("oneOf" in each for each in nodes):
            raise Inexpressible(f"it has both `oneOf` and an object with over {MAX_OPTIONAL} optional properties")
        return either(self._wide_json(schema, each) for each in (schema.branches if branch is None else [branch]))

    def members(
        self,
        schema: Schema,
        branch: Branch,
        member: Callable[[Key, Schema], str],
        separator: str = "",
        *,
        spell: Callable[[str], str] = str,
        sort: bool = False,
        free_keys: bool = True,
    ) -> str:
        """An object's members, in the schema's order or sorted. `spell` escapes a key."""
        self._refuse_all_but(branch, "properties", "required", "additionalProperties")
        required = dict.fromkeys(map(str, branch.get("required", ())))
        others = branch.get("additionalProperties", True)
        nodes = branch.get("properties", {})
        nodes = nodes | {key: others for key in required if key not in nodes}
        parts = []
        for key in sorted(nodes, key=str.lower) if sort else nodes:
            if (inner := schema.inner(nodes[key])).branches or key in required:
                rule = member(Key(key, partial(self._joined, spell(key))), inner)
                parts.append((self.define(rule), key not in required))
        if free_keys and (inner := schema.inner(others)).branches:
            free = f"{_FREE_KEY} & ~{either(map(quoted, nodes))}" if nodes else _FREE_KEY
            extra = self.define(member(Key(None, partial(self.closed, free)), inner))
            parts.append((self.define(f"{extra} ({separator} {extra})*"), True))
        if not parts:
            return ""
        rule, is_optional = self._in_order(parts, separator)
        return rule + "?" * is_optional

    def items(self, schema: Schema, branch: Branch, item: Callable[[Schema], str], separator: str = "") -> str:
        self._refuse_all_but(branch, "items", "prefixItems", "minItems", "maxItems")
        least, most = _count(branch, "minItems") or 0, _count(branch, "maxItems")
        first = [self.define(item(schema.inner(node))) for node in branch.get("prefixItems", [])[:most]]
        written = f" {separator} ".join(first)
        rest = schema.inner(branch.get("items", True))
        if not rest.branches or most == len(first):
            return written
        more, fixed = self.define(item(rest)), max(1, len(first))
        repeats = f"{{{max(0, least - fixed)},{'' if most is None else most - fixed}}}"
        rule = (written or more) + (f" ({separator} {more}){repeats}" if most != fixed else "")
        return rule if first or least else f"({rule})?"

    def string(self, branch: Branch, closer: str, banned: Sequence[str], also: Sequence[str] = ()) -> str:
        """A string as it is, and its closer. It matches none of `banned`, or else it matches one of `also`."""
        self._refuse_all_but(branch, "enum", "pattern", "format", "minLength", "maxLength")
        if "enum" in branch:
            self._refuse_all_but(branch, "enum")
            return self.closed(f"{either([*map(quoted, branch['enum']), *also])}", closer, lazy=False)
        least, most = _count(branch, "minLength"), _count(branch, "maxLength")
        terms = [f"/(?s:.{{{least or 0},{'' if most is None else most}}})/"]
        if isinstance(pattern := branch.get("pattern"), str):
            starts, ends = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith("\\$")
            inside = pattern[starts : len(pattern) - ends]
            terms.append(f"({ANYTHING * (not starts)} /({self._regex(inside)})/ {ANYTHING * (not ends)})")
        if known := _STRING_FORMATS.get(str(branch.get("format"))):
            terms.append(f"/{self._regex(known)}/")
        elif "format" in branch and self._is_strict:
            raise Inexpressible("it has a `format`")
        terms += [f"~({each})" for each in banned]
        return self.closed(either([" & ".join(terms), *also]), closer)

    def bare(
        self,
        schema: Schema,
        closer: str,
        banned: Sequence[str],
        container: Callable[[Branch], str],
        python: bool = False,
    ) -> str:
        """A value of any type as text without quotes, and its closer. It reads back with the type that it was given."""
        strings = [branch for branch in schema.branches if branch.get("type", "string") == "string"]
        is_free = any("enum" not in branch for branch in strings)
        rules, words = [], []
        for branch in schema.branches:
            kind = branch.get("type", "string")
            if kind in ("object", "array"):
                rules.append(f"{container(branch)} {self.text(closer)}")
                banned = [*banned, f"{quoted('{' if kind == 'object' else '[')} {ANYTHING}"]
            elif kind in ("boolean", "null"):
                words += self.words(branch, python)
            elif kind != "string" and is_free:  # the lexer can't tell "20" from the start of "20 apples"
                self._refuse_all_but(branch)
                words.append(_NUMBERS[kind])
            elif kind != "string":
                rules.append(f"{self.json(schema, branch)} {self.text(closer)}")
        rules += [self.string(branch, closer, banned, words) for branch in strings]
        if words and not strings:
            rules.append(f"{either(words)} {self.text(closer)}")
        return either(rules)

    def words(self, branch: Branch, python: bool) -> list[str]:
        """The ways to write a truth value or null."""
        self._refuse_all_but(branch, "enum")
        values = branch.get("enum", [None] if branch["type"] == "null" else [True, False])
        return [quoted(spell(value)) for value in values for spell in (json.dumps, repr)[: 1 + python]]

    def closed(self, terminal: str, closer: str, lazy: bool = True) -> str:
        """Free text and its closer. The lexer never goes back, so the closer's plain start is part of the lexeme."""
        first, *rest = self._pieces(closer)
        if isinstance(first, int):
            return f"{self.define(terminal, 'terminal')} {_spelled([first, *rest])}"
        lexeme = self.define(f"({terminal}) {quoted(first)}", "terminal")
        return self.define(lexeme, "[lazy]") if lazy and not rest else f"{lexeme} {_spelled(rest)}"

    def _counted(self, rule: str, schema: Schema) -> str:
        self._allowed_bytes = self._allowed_bytes or SMALL_GRAMMAR_BYTES + MAX_GROWTH * len(json.dumps(schema.root))
        self._json_bytes += 0 if (rule, "") in self._names else len(rule) - len(str(_COMPACT | _LENIENT))
        if self._json_bytes > self._allowed_bytes:
            raise Inexpressible("too many of its properties refer to large definitions")
        return self.define(rule)

    def _joined(self, first: str, second: str) -> str:
        return self.text(first + second)

    def _in_order(self, parts: Sequence[tuple[str, bool]], separator: str) -> tuple[str, bool]:
        """A rule for one or more of the parts, and whether all are optional. Halving keeps the rules shallow."""
        if len(parts) == 1:
            return parts[0]
        left, may_lack_left = self._in_order(parts[: len(parts) // 2], separator)
        right, may_lack_right = self._in_order(parts[len(parts) // 2 :], separator)
        rule = f"{left} ({separator} {right}){'?' * may_lack_right}" + f" | {right}" * may_lack_left
        return self.define(rule), may_lack_left and may_lack_right

    def _wide_json(self, schema: Schema, branch: Branch) -> str:
        def member(key: Key, inner: Schema) -> str:
            return " ".join((quoted('"'), key.followed_by('":'), '" "?', self.json(inner)))

        comma = '"," " "?'
        if branch.get("type") == "object":
            return self.container(
                branch,
                lambda: f'"{{" {self.members(schema, branch, member, comma, spell=lambda key: quoted(key)[1:-1])} "}}"',
            )
        if branch.get("type") == "array":
            return self.container(branch, lambda: f'"[" {self.items(schema, branch, self.json, comma)} "]"')
        self._refuse_all_but(branch, *branch.keys() - {"allOf"})
        return self.json(schema, {key: branch[key] for key in branch if key != "allOf"})

    def _standing_alone(self, node: Any, schema: Schema) -> dict[str, Any]:
        """A copy of a part of a schema, with all that it refers to and without the words that are for people."""
        names: dict[str, str] = {}
        targets: list[Any] = []

        def redirected(each: dict[str, Any]) -> dict[str, Any]:
            each = {
                key: each[key] for key in each if key not in ("description", "title", "$defs", "definitions", "$id")
            }
            if (reference := each.get("$ref")) is None:
                return each
            if (target := schema.resolve(reference)) is None:
                raise Inexpressible(f"its reference {str(reference)[:100]!r} leads nowhere")
            if reference not in names:
                names[reference] = f"d{len(names)}"
                targets.append(target)
            return each | {"$ref": f"#/$defs/{names[reference]}"}

        alone = rewritten(node if isinstance(node, dict) else {"allOf": [node is not False]}, redirected)
        if definitions := {f"d{at}": rewritten(target, redirected) for at, target in enumerate(targets)}:
            alone["$defs"] = definitions
        return dict(alone)

    def _refuse_all_but(self, branch: Branch, *known: str) -> None:
        if self._is_strict and (others := branch.keys() - {"type", *known}):
            raise Inexpressible(f"it has `{min(others)}` beside an object with over {MAX_OPTIONAL} optional properties")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(rules: Iterable[str]) -> str:
    if not (unique := dict.fromkeys(rules)):
        raise Inexpressible("no value satisfies it")
    return f"({' | '.join(unique)})"


def holding(*parts: str) -> str:
    """The terminal for any text that has these in it, one after the other."""
    return " ".join((ANYTHING, *parts, ANYTHING))


def rewritten(node: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """A copy of a schema, with `change` applied to it and to each schema inside it."""
    if isinstance(node, list):
        return [rewritten(each, change) for each in node]
    if not isinstance(node, dict):
        return node
    copy = {}
    for key, value in change(node).items():
        if key in _HOLD_SCHEMAS and isinstance(value, dict):
            copy[key] = {name: rewritten(each, change) for name, each in value.items()}
        else:
            copy[key] = value if key in _HOLD_DATA else rewritten(value, change)
    return copy


def subschemas(node: Any) -> Iterator[dict[str, Any]]:
    nodes = [node]
    for each in nodes:
        if isinstance(each, list):
            nodes += each
        elif isinstance(each, dict):
            yield each
            for key in each.keys() - _HOLD_DATA:
                nodes += each[key].values() if key in _HOLD_SCHEMAS and isinstance(each[key], dict) else [each[key]]


def _optional_count(node: dict[str, Any]) -> int:
    """With those of the objects that its `allOf` adds to it."""
    properties, required, parts = node.get("properties"), node.get("required"), node.get("allOf")
    count = (
        len(properties.keys() - set(map(str, required if isinstance(required, list) else ())))
        if isinstance(properties, dict)
        else 0
    )
    return (
        count + sum(_optional_count(part) for part in parts if isinstance(part, dict))
        if isinstance(parts, list)
        else count
    )


def _count(branch: Branch, keyword: str) -> int | None:
    count = branch.get(keyword)
    return int(count) if isinstance(count, int | float) and 0 <= count < 2**31 else None


def _spelled(pieces: Iterable[str | int]) -> str:
    return " ".join(f"<[{piece}]>" if isinstance(piece, int) else quoted(piece) for piece in pieces)
