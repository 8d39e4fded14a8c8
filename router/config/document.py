"""A YAML file as plain data, with the line of every key, so that a mistake can be shown where it stands.

Keys and values stay text for the schema to interpret, so a model can be named `no` or `3.5`. Only values that are
passed on unread (`defaults`, `options`, an alias's defaults) get a type, by JSON's rules: `language: no` is Norwegian.
"""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from router.config import command_line

KeyPath = tuple[str | int, ...]

IGNORED_PREFIX = "x-"  # of keys at the top, which hold anchors

_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d{1,2})?")
# A secret's key with its value run into it, as where the space after the colon is missing.
_RUN_IN = re.compile(r"(?:^|\s)(api_keys?|admin_keys|[A-Z_]*(?:KEY|TOKEN|SECRET|PASSWORD))\s?[:=]")
_FREE_TEXT = {"command", "cmd", "macros", "system", "defaults", "options", "aliases", "env", "api_key"}
_FREE_TEXT |= {"api_keys", "admin_keys", "apiKeys", "description", "metadata"}
_MOST_VALUES = 200_000  # anchors can multiply a small file without bound
_MOST_LEVELS = 32


@dataclass(frozen=True)
class Problem:
    """No message repeats a value, since any may be a secret in the wrong place."""

    key: KeyPath
    message: str
    hides_last: bool = False  # the last part of `key` may be no key at all

    def describe(self, place: str) -> str:
        shown = self.key[:-1] if self.hides_last else self.key
        if self.key[:1] in (("api_keys",), ("admin_keys",)):  # `secret: name` is as easily written as `name: secret`
            shown = (shown[0], *(part for part in shown[1:] if part in ("key", "name", "priority", "models")))
        key = ".".join(part for part in shown if isinstance(part, str))
        return ": ".join(part for part in (place, key, self.message) if part)


class ConfigError(Exception):
    """One line for each mistake."""


@dataclass
class Document:
    name: str = ""
    text: str = ""
    data: dict[str, Any] = field(default_factory=dict)
    lines: dict[KeyPath, int] = field(default_factory=dict)

    def place(self, key: KeyPath) -> str:
        while key and key not in self.lines:
            key = key[:-1]
        return f"{self.name}:{self.lines[key]}" if key else self.name

    def check_not_cut_from(self, earlier: "Document") -> None:
        """Half a file may still be valid. Cut at the end of a line, it can't be told from an edit."""
        rest = earlier.text[len(self.text) :].partition("\n")[0]
        if earlier.text.startswith(self.text) and rest.strip() and not self.text.endswith("\n"):
            line = self.text.count("\n") + 1
            problem = "the file stops in the middle of this line, as if half written"
            raise ConfigError(f"{self.name}:{line}: {problem}. If it is whole, end it with a line break")


def read(path: Path) -> Document:
    try:
        text = _decode(path.read_bytes(), path)
    except OSError as error:
        raise ConfigError(f"{path}: can't read the registry: {error.strerror}") from error
    root = _compose(text, path)
    if root is None:
        raise ConfigError(f"{path}: the file is empty. A registry with no models is written `models: {{}}`")
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path}:{root.start_mark.line + 1}: expected `key: value` lines, such as `models:`")
    document = Document(str(path), text)
    try:
        document.data = _Converter(document).convert(root, ())
    except RecursionError as error:
        raise ConfigError(f"{path}: a `<<` refers to the mapping that it stands in") from error
    return document


def _decode(raw: bytes, path: Path) -> str:
    try:
        text = raw.decode(json.detect_encoding(raw))  # YAML and JSON tell their encodings alike
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8") from error
    text = re.sub(r"\r+\n?", "\n", text).rstrip("\x1a")
    # Text pasted from a web page is indented with no-break spaces, which YAML would take for part of a key.
    return re.sub(r"(?m)^[ \xa0]+|(?<=:)\xa0", lambda match: " " * len(match[0]), text)


def _compose(text: str, path: Path) -> yaml.Node | None:
    try:
        node: yaml.Node | None = yaml.compose(text, Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        number = mark.line + 1 if mark else 1
        line = "".join(text.split("\n")[number - 1 : number])
        problem = ", ".join(filter(None, [error.context, error.problem]))
        if "\t" in line:
            problem = "this line has a tab, which YAML doesn't allow there. Use spaces"
        elif re.search("undefined alias|anchor|tag", problem):  # not quoted back, as it may be a key
            problem = "a value that starts with *, & or ! needs quotes, unless an anchor has that name"
        elif line.startswith("```"):
            problem = "this is a Markdown fence. Remove it, and the one that closes it"
        elif re.search(r"[\[{].*\$\{", line):
            problem += ". Inside [...] or {...}, put quotes around a value that has ${...}"
        raise ConfigError(f"{path}:{number}: {problem}") from error
    except yaml.reader.ReaderError as error:
        number = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{path}:{number}: remove the control character U+{error.character:04X}") from error
    except RecursionError as error:
        raise ConfigError(f"{path}: the file is nested too deeply") from error
    return node


class _Converter:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._values = 0

    def convert(self, node: yaml.Node, key: KeyPath) -> Any:
        self._values += 1
        if self._values > _MOST_VALUES or len(key) > _MOST_LEVELS:
            raise self._error(node, key[:3], "this is too large or too deep. Does an anchor refer to itself?")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key)
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self._document.lines[(*key, index)] = item.start_mark.line + 1
            return [self.convert(item, (*key, index)) for index, item in enumerate(node.value)]
        text: str = node.value
        if _is_command(key):
            text = command_line.mark_line_ends(text, self._document.text[node.start_mark.index : node.end_mark.index])
        if getattr(node, "style", None):  # quoted
            return text
        if _FREE_TEXT.isdisjoint(key[:1] + key[2:3]) and (run_in := _RUN_IN.search(text)):
            raise self._error(node, key, _apart(run_in[1]))
        if text.startswith(("\u201c", "\u2018")):
            raise self._error(node, key, "this value has curly quotes. Use straight ones")
        if text in ("", "~", "null", "Null", "NULL"):
            return None
        if _is_passed_on(key) and (_JSON_NUMBER.fullmatch(text) or text.lower() in ("true", "false")):
            return json.loads(text.lower())
        return text

    def _mapping(self, node: yaml.MappingNode, key: KeyPath) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for name_node, value in node.value:
            name = name_node.value
            if not isinstance(name, str):
                raise self._error(name_node, key, "a key must be plain text")
            if run_in := _RUN_IN.search(name):
                raise self._error(name_node, key, _apart(run_in[1]))
            if name in lines:
                raise self._error(name_node, (*key, name), f"duplicate key; it is also on line {lines[name]}")
            lines[name] = name_node.start_mark.line + 1
            if not key and name.startswith(IGNORED_PREFIX):
                continue
            if name != "<<":
                own[name] = self.convert(value, (*key, name))
                continue
            for source in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                if not isinstance(source, yaml.MappingNode):
                    raise self._error(name_node, key, "`<<` must name another mapping")
                merged |= self.convert(source, key)
        self._document.lines |= {(*key, name): line for name, line in lines.items()}
        return merged | own

    def _error(self, node: yaml.Node, key: KeyPath, message: str) -> ConfigError:
        return ConfigError(Problem(key, message).describe(f"{self._document.name}:{node.start_mark.line + 1}"))


def _apart(name: str) -> str:
    return f"write `{name}: VALUE` as a key of its own, with a space after the colon"


def _is_command(key: KeyPath) -> bool:
    """`cmd` and `macros` are llama-swap's, whose files `mlx-swap init --from` reads."""
    is_macro = key[:-1] == ("macros",) or (len(key) == 4 and key[2] == "macros")
    return is_macro or (key[:1] == ("models",) and key[2:] in (("command",), ("cmd",)))


def _is_passed_on(key: KeyPath) -> bool:
    if key[2:3] == ("filters",) and len(key) > 4:  # llama-swap's
        return True
    if len(key) < 4 or key[0] != "models":
        return False
    field = key[3:] if key[2] == "defaults" else key[4:] if key[2] == "aliases" else ()
    return key[2] == "options" or field not in ((), ("system",))
