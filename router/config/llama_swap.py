"""A llama-swap config as a registry, with a note for each thing that has no counterpart. No note repeats a value."""

import json
import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import ValidationError

from router.config import checks, command_line, document
from router.config.command_line import LINE_END
from router.config.document import ConfigError
from router.config.schema import Settings
from router.config.variables import PORT

_OWN_KEYS = {"macros", "groups", "matrix", "hooks", "peers", "healthCheckTimeout", "startPort", "globalTTL", "apiKeys"}
_BY_BUDGET = "models stay loaded side by side while they fit memory_budget. Give each its `memory`, or set a cap"
_NO_COUNTERPART = {
    "groups": _BY_BUDGET,
    "matrix": _BY_BUDGET,
    "routing": _BY_BUDGET,
    "startPort": "each command gets a free port",
    "logLevel": "use `serve --log-level`",
    "cmdStop": "a worker gets SIGTERM, so a container must run attached, and needs `memory` since it can't be measured",
    "unlisted": "every model is listed",
    "stripParams": "a request's fields are passed on",
}
_RELATIVE_PATH = re.compile(r"(?P<flag>-[\w-]+=)?(?P<path>[^/~$-].*[/.].*)")
# What stands before a number that is surely a port: `--port`, `-p`, `PORT=`, `--listen`, or a host and a colon.
_BEFORE_PORT = re.compile(r"""(?i)((\b|_)(port|listen|bind|addr|address)["']?[ =:]+["']?|\s-p ?|:)$""")
_DEEPEST_PATH = 16
_SECONDS = re.compile(r"-?\d{1,9}(\.\d+)?")

MOST_CHARACTERS = 10**6  # for one model: macros can multiply a small file without bound

_MACRO = re.compile(r"\$\{([\w.-]+)\}")
_COMMENT_LINE = re.compile(rf"(?:^|(?<=[\n{LINE_END}]))[ \t]*#[^\n{LINE_END}]*")
_JSON_VALUE = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?|true|false")


@dataclass
class Conversion:
    registry: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def is_llama_swaps(data: dict[str, Any]) -> bool:
    models = data.get("models")
    keys = {
        key
        for entry in (models.values() if isinstance(models, dict) else ())
        if isinstance(entry, dict)
        for key in entry
    }
    return not keys & {"model", "command", "url"} and ("cmd" in keys or bool(data.keys() & _OWN_KEYS))


def convert(path: Path) -> Conversion:
    """Raises ConfigError if nothing can be made of the file."""
    source = document.read(path)
    if not is_llama_swaps(source.data):
        raise ConfigError(f"{path}: this is no llama-swap config, whose `models` each have a `cmd`")
    converter = _LlamaSwapReader(source, path.absolute().parent)
    try:
        converter.convert()
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from error
    if not converter.result.registry["models"]:
        raise ConfigError("\n".join([f"{path}: no model could be converted", *converter.result.notes]))
    return converter.result


class _Macros:
    """Fills macros in, or raises ValueError. `${env.NAME}` becomes `${NAME}`, so that no secret is written out."""

    def __init__(self, defined: dict[str, Any]) -> None:
        self._defined = defined
        self._characters = 0

    def of_model(self, name: str, own: dict[str, Any]) -> "_Macros":
        return _Macros(self._defined | own | {"MODEL_ID": name})

    def command(self, written: Any) -> list[str]:
        if not isinstance(written, str) or not (
            command := command_line.split(self._fill(written, (), is_command=True))
        ):
            raise ValueError("it has no cmd")
        return command

    def text(self, written: Any) -> str:
        if not isinstance(written, str):
            raise ValueError("a value that should be text is blank, a list or a mapping")
        return self._fill(written, (), is_command=False).replace(LINE_END, "").strip()

    def value(self, written: Any) -> Any:
        """A macro that stands alone keeps its type."""
        if isinstance(written, dict):
            return {self.text(key): self.value(item) for key, item in written.items()}
        if isinstance(written, list):
            return [self.value(item) for item in written]
        if not isinstance(written, str) or not _MACRO.search(written):
            return written
        text = self.text(written)
        return json.loads(text) if _MACRO.fullmatch(written) and _JSON_VALUE.fullmatch(text) else text

    def _fill(self, text: str, within: tuple[str, ...], is_command: bool) -> str:
        def replace(match: re.Match[str]) -> str:
            name = match[1]
            if name == "PORT" or re.fullmatch(r"env\.[A-Za-z_]\w*", name):
                return "${" + name.removeprefix("env.") + "}"
            if name not in self._defined:
                raise ValueError(f"the macro {name} is not defined")
            if name in within or len(within) > 32:
                raise ValueError(f"the macro {name} refers to itself, or lies over 32 deep")
            if not isinstance(value := self._defined[name] or "", str):
                raise ValueError(f"the macro {name} is a list or a mapping")
            self._characters += len(value) + 1
            if self._characters > MOST_CHARACTERS:
                raise ValueError(f"its macros come to over {MOST_CHARACTERS:,} characters")
            # The end of its last line matters only where that ends a comment.
            value = value if "#" in value else re.sub(rf"{LINE_END} *\Z", "", value)
            return self._fill(value, (*within, name), is_command)

        # A macro in a comment line may have several lines, of which only the first would stay a comment.
        return _MACRO.sub(replace, _COMMENT_LINE.sub("", text) if is_command else text)


@dataclass(frozen=True)
class _Parameters:
    """The request fields of `setParams`, which every id gets, and of `setParamsByID`, which only that id does."""

    shared: dict[str, Any]
    by_id: dict[str, dict[str, Any]]

    def entry(self, name: str, aliases: list[str]) -> dict[str, Any]:
        """An alias inherits its model's defaults, so it has what differs from them, and null for those it lacks."""
        defaults, changes = self._of(name), {}
        for alias in aliases:
            if alias != name:
                own = dict.fromkeys(defaults) | self._of(alias)
                changes[alias] = {key: value for key, value in own.items() if value != defaults.get(key)}
        return ({"defaults": defaults} if defaults else {}) | {"aliases": changes}

    def _of(self, name: str) -> dict[str, Any]:
        """A key with dots is a path into the request, and `key?` yields to an earlier value. None may set `model`."""
        fields: dict[str, Any] = {}
        for path, value in (*self.shared.items(), *self.by_id.get(name, {}).items()):
            *parents, last = path.removesuffix("?").split(".", _DEEPEST_PATH)
            holder = fields
            for parent in parents:
                inner = holder.get(parent)
                holder[parent] = dict(inner) if isinstance(inner, dict) else {}
                holder = holder[parent]
            if not (path.endswith("?") and last in holder):
                holder[last] = value
        fields.pop("model", None)
        return fields


class _LlamaSwapReader:
    def __init__(self, source: document.Document, folder: Path) -> None:
        self.result = Conversion()
        self._source, self._folder = source, folder
        self._models: dict[str, Any] = {}
        self._names: set[str] = set()  # with aliases

    def convert(self) -> None:
        top, registry = dict(self._source.data), self.result.registry
        macros = _Macros(_mapping(top.pop("macros", None), "macros"))
        if not _runs_several(top):
            registry["max_resident_models"] = 1
        for theirs, ours in (("healthCheckTimeout", "load_timeout"), ("globalTTL", "idle_ttl")):
            if (seconds := _number(top.pop(theirs, None), theirs)) is not None and seconds > 0:
                registry[ours] = seconds
        if keys := _list(top.pop("apiKeys", None), "apiKeys"):
            registry["api_keys"] = [macros.text(key) for key in keys]
        models = _mapping(top.pop("models", None), "models")
        self._names.update(models)
        for name, entry in models.items():
            try:
                self._add(name, self._entry(name, dict(_mapping(entry, "it")), macros))
            except ValueError as error:
                self._note(("models", name), f"the model is left out: {error}")
        for name, peer in _mapping(top.pop("peers", None), "peers").items():
            try:
                self._add_peer(name, dict(_mapping(peer, "it")), macros)
            except ValueError as error:
                self._note(("peers", name), f"its models are left out: {error}")
        self._preload(dict(_mapping(top.pop("hooks", None), "hooks")))
        self._note_rest((), top)
        registry["models"] = self._models

    def _entry(self, name: str, theirs: dict[str, Any], macros: _Macros) -> dict[str, Any]:
        place = ("models", name)
        macros = macros.of_model(name, _mapping(theirs.pop("macros", None), "macros"))
        command = macros.command(theirs.pop("cmd", None))
        proxy = macros.text(theirs.pop("proxy", None) or "")
        env = [macros.text(each) for each in _list(theirs.pop("env", None), "env")]
        if not all("=" in line for line in env):
            raise ValueError("each line of its env must be NAME=value")
        command, env = self._with_port(place, list(map(self._anchored, command)), env, proxy)
        ours: dict[str, Any] = {"command": _join(command)}
        if env:
            ours["env"] = dict(line.split("=", 1) for line in env)
        if (path := macros.text(theirs.pop("checkEndpoint", None) or "/health")) == "none":
            self._note((*place, "checkEndpoint"), "a command always has a health check. /v1/models was put in")
        if path != "/health":
            ours["health_path"] = "/v1/models" if path == "none" else "/" + path.removeprefix("/")
        if (seconds := _number(macros.value(theirs.pop("ttl", None)), "ttl")) is not None and seconds >= 0:
            ours["idle_ttl"] = seconds
        if seconds := _number(macros.value(theirs.pop("healthCheckTimeout", None)), "healthCheckTimeout"):
            ours["load_timeout"] = seconds
        if most := _number(macros.value(theirs.pop("concurrencyLimit", None)), "concurrencyLimit"):
            ours["max_concurrency"] = most
        if key := _api_key_in([*command, *env]):
            ours["api_key"] = key
            self._note((*place, "cmd"), "the router sends its --api-key, so only `api_keys` keeps clients out")
        if upstream := theirs.pop("useModelName", None):
            ours["upstream_model"] = macros.text(upstream)
        aliases = [
            each.get("id") if isinstance(each, dict) else each for each in _list(theirs.pop("aliases", None), "aliases")
        ]
        parameters = self._filters(place, theirs.pop("filters", None), macros)
        self._note_rest(place, theirs)
        return ours | parameters.entry(name, [*map(macros.text, aliases), *parameters.by_id])

    def _filters(self, place: tuple[str, str], written: Any, macros: _Macros) -> _Parameters:
        filters = dict(_mapping(written, "filters"))
        shared = _mapping(macros.value(filters.pop("setParams", None)), "setParams")
        by_id = _mapping(macros.value(filters.pop("setParamsByID", None)), "setParamsByID")
        parameters = _Parameters(shared, {name: _mapping(fields, name) for name, fields in by_id.items()})
        if shared or any(by_id.values()):
            self._note((*place, "filters"), "the fields that it sets became defaults, which a client's own override")
        self._note_rest((*place, "filters"), filters)
        return parameters

    def _add_peer(self, name: str, peer: dict[str, Any], macros: _Macros) -> None:
        shared: dict[str, Any] = {"url": macros.text(peer.pop("proxy", None))}
        if key := peer.pop("apiKey", None):
            shared["api_key"] = macros.text(key)
        parameters = self._filters(("peers", name), peer.pop("filters", None), macros)
        models = [macros.text(model) for model in _list(peer.pop("models", None), "models")]
        for unknown in sorted(parameters.by_id.keys() - models):
            self._note(("peers", name, "filters", "setParamsByID"), f"{unknown!r} is none of this peer's models")
        for model in models:
            if model in self._names:
                self._note(("peers", name, "models"), f"{model!r} is left out, since another model has that name")
            else:
                self._add(model, shared | parameters.entry(model, []))
        self._note_rest(("peers", name), peer)

    def _add(self, name: str, entry: dict[str, Any]) -> None:
        aliases = entry.pop("aliases")
        for taken in sorted(aliases.keys() & self._names):
            self._note(("models", name, "aliases"), f"{taken!r} is left out, since another model has that name")
        if aliases := {alias: fields for alias, fields in aliases.items() if alias not in self._names}:
            entry["aliases"] = aliases if any(aliases.values()) else list(aliases)
        _check(name, entry)
        self._models[name] = entry
        self._names.update([name, *aliases])

    def _preload(self, hooks: dict[str, Any]) -> None:
        at_start = dict(_mapping(hooks.pop("on_startup", None), "on_startup"))
        for wanted in _list(at_start.pop("preload", None), "preload"):
            entries = [each for name, each in self._models.items() if wanted in (name, *each.get("aliases", ()))]
            if entries and "command" in entries[0]:
                entries[0]["preload"] = True
            else:
                self._note(("hooks", "on_startup", "preload"), f"there is no command named {wanted!r}")
        self._note_rest(("hooks",), hooks)
        self._note_rest(("hooks", "on_startup"), at_start)

    def _anchored(self, word: str) -> str:
        """A command runs in its registry's folder, so a path that starts from the old file's is made absolute."""
        found = _RELATIVE_PATH.fullmatch(word)
        if found and os.path.exists(path := self._folder / found["path"]):
            return (found["flag"] or "") + os.path.normpath(path)
        return word

    def _with_port(
        self, place: tuple[str, str], command: list[str], env: list[str], proxy: str
    ) -> tuple[list[str], list[str]]:
        """The router chooses the port, so a fixed one is replaced: in an argument, in a script's text or in `env`."""
        address = urlsplit(proxy.replace(PORT, "0"))
        if proxy and (address.hostname not in ("127.0.0.1", "localhost", "0.0.0.0") or address.path.strip("/")):
            self._note((*place, "proxy"), "a command is reached at 127.0.0.1, with no path. Otherwise use `url`")
        text = "\0".join([*command, *env])
        if PORT in text:
            return command, env
        number = rf"(?:(?<![\w./-])|(?<=[\0 ]-p)){address.port}(?![\w-]|\.\w)"
        found = list(re.finditer(number, text)) if address.port else []
        # Of docker's `-p 9000:9000` and ssh's `-L 9000:host:9000`, only the first port is on this machine.
        ports = [each for each in found if re.match(r":\w", text[each.end() : each.end() + 2])]
        ports = ports or [each for each in found if _BEFORE_PORT.search(_words_before(each))]
        if not ports and Path(command[0]).name.startswith("llama-server"):
            return [*command, "--port", PORT], env
        if not ports and len(found) != 1:
            raise ValueError(f"its cmd must say where to listen, as in `--port {PORT}`")
        if not ports:
            self._note((*place, "cmd"), f"the one number that equals the port in `proxy` became {PORT}. Check that")
        starts = {each.start() for each in ports or found}
        words = re.sub(number, lambda each: PORT if each.start() in starts else each[0], text).split("\0")
        return words[: len(command)], words[len(command) :]

    def _note_rest(self, place: tuple[str, ...], rest: dict[str, Any]) -> None:
        for key, value in rest.items():
            if value and value != "false":
                self._note((*place, key), _NO_COUNTERPART.get(key, "there is no such setting"))

    def _note(self, key: tuple[str, ...], message: str) -> None:
        self.result.notes.append(f"{'.'.join(key)} (line {self._source.place(key).rpartition(':')[2]}): {message}")


def _runs_several(top: dict[str, Any]) -> bool:
    """Unless it is told otherwise, llama-swap runs one model at a time."""
    router = _mapping(_mapping(top.get("routing"), "routing").get("router"), "router")
    # Its first versions listed models that run together under `profiles`. Later ones keep sets of names there.
    lists = any(isinstance(each, list) for each in _mapping(top.get("profiles"), "profiles").values())
    return bool(top.get("groups") or top.get("matrix") or router.get("settings") or lists)


def _words_before(found: re.Match[str]) -> str:
    return found.string[max(0, found.start() - 40) : found.start()].replace("\0", " ")


def _api_key_in(words: list[str]) -> str:
    """llama-swap passes a client's key on to the server, which the router never does."""
    found = re.search(r"""(?:--api-key[= ]+|\bLLAMA_API_KEY=)["']?([^\s,"';]+)""", " ".join(words))
    return found[1] if found else ""


def _check(name: str, entry: dict[str, Any]) -> None:
    """What is written must load, wherever the variables that it names are set."""
    plain = json.loads(re.sub(r"\$\{(?!PORT\})\w+\}", "value", json.dumps(entry)))
    if "command" in plain:
        plain["command"] = command_line.split(plain["command"])
    if "${" in entry.get("url", ""):
        plain["url"] = "http://host"
    try:
        problems = [
            (each.key[-1], each.message) for each in checks.check(Settings.model_validate({"models": {name: plain}}))
        ]
    except ValidationError as error:
        problems = [(each["loc"][-1], each["msg"]) for each in error.errors()]
    if problems:
        raise ValueError("{}: {}".format(*problems[0]))


def _join(command: list[str]) -> str:
    """A line for each flag."""
    quoted = [word if re.fullmatch(r"[\w@%+=:,./${}~-]+", word) else shlex.quote(word) for word in command]
    return quoted[0] + "".join(("\n" if re.match(r"--?[A-Za-z]", word) else " ") + word for word in quoted[1:]) + "\n"


def _mapping(value: Any, name: str) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise ValueError(f"{name} must be `key: value` lines")
    return value or {}


def _list(value: Any, name: str) -> list[Any]:
    if isinstance(value, dict):
        raise ValueError(f"{name} must be a list")
    return value if isinstance(value, list) else [] if value is None else [value]


def _number(value: Any, name: str) -> float | None:
    if value is None:
        return None
    if not _SECONDS.fullmatch(text := str(value).strip()):
        raise ValueError(f"{name} must be a number")
    return float(text) if "." in text else int(text)
