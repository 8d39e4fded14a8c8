"""Every key of the registry, and the types of value that they take. config/ has the JSON Schema made from these."""

import math
import re
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PlainValidator,
    WithJsonSchema,
    model_validator,
)

from router import memory
from router.config.document import IGNORED_PREFIX
from router.errors import did_you_mean
from router.scheduler.policies import POLICIES
from router.units import parse_duration, parse_size
from workers.contract.kinds import KINDS

_ON = ("on", "yes", "true", "1")
_OFF = ("off", "never", "none", "no", "false")
_TEXT_OR_NUMBER = WithJsonSchema({"type": ["string", "number", "boolean"]})

NUMBER_FIELDS = {"temperature", "top_p", "top_k", "min_p", "seed", "n", "speed", "pitch", "dimensions", "top_n"}
NUMBER_FIELDS |= {"max_tokens", "max_completion_tokens", "max_output_tokens", "thinking_budget", "top_logprobs"}
NUMBER_FIELDS |= {"repetition_penalty", "presence_penalty", "frequency_penalty"}
NUMBER_FIELDS |= {"context_length", "prompt_cache_bytes", "prompt_cache_size"}  # options that the router reads too
_SWITCH_FIELDS = {"enable_thinking", "stream", "parallel_tool_calls", "word_timestamps", "return_documents"}
_NUMBER = re.compile(r"[-+]?(\d{1,20}\.?|\d{0,20}\.\d+)(e[-+]?\d{1,2})?", re.ASCII)

PRIORITIES = ("high", "normal", "low")
APIS = ("chat", "responses", "messages", "ollama")


def _text(value: Any) -> str:
    if isinstance(value, dict | list):
        raise ValueError("expected one value here, not a list or a mapping")
    return str(value).strip()


def _size(value: Any) -> int:
    return parse_size(_text(value), memory.meter().system().total_bytes)


def _duration(value: Any) -> float:
    return parse_duration(_text(value))


def _timeout(value: Any) -> float:
    return _duration(value) or math.inf


def _reader(read: Callable[[Any], float], *, off: bool = False, auto: bool = False) -> PlainValidator:
    """`off` is infinity, so that a comparison with it needs no special case. `auto` is None."""

    def validate(value: Any) -> float | None:
        word = _text(value).lower()
        if off and word in _OFF:
            return math.inf
        return None if auto and word == "auto" else read(value)

    return PlainValidator(validate)


def one_of(*choices: str) -> Any:
    def validate(value: Any) -> str:
        word = _text(value).lower()
        if word not in choices:
            raise ValueError(f"this is not one of {', '.join(choices)}.{did_you_mean(word, choices)}")
        return word

    return PlainValidator(validate, json_schema_input_type=Annotated[str, WithJsonSchema({"enum": list(choices)})])


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | dict) else value


def _port(value: Any) -> int | None:
    word = _text(value).lower()
    if word in _OFF:
        return None
    if not (word.isascii() and word.isdigit() and len(word) <= 5 and int(word) <= 65535):
        raise ValueError("expected a port up to 65535, or off")
    return int(word)


def _switch_or_words(value: Any) -> bool | tuple[str, ...]:
    words = value if isinstance(value, list | tuple) else [str(value) if isinstance(value, bool) else value]
    if not all(isinstance(word, str) and word.strip() for word in words):
        raise ValueError("expected true, false or a list of folders")
    if len(words) == 1 and (word := words[0].strip().lower()) in (*_ON, *_OFF, "0"):
        return word in _ON
    return tuple(words)


Size = Annotated[int, _reader(_size), _TEXT_OR_NUMBER]
SizeOrOff = Annotated[float, _reader(_size, off=True), _TEXT_OR_NUMBER]
SizeOrAuto = Annotated[int | None, _reader(_size, auto=True), _TEXT_OR_NUMBER]
PortOrOff = Annotated[int | None, PlainValidator(_port), _TEXT_OR_NUMBER]
SwitchOrWords = Annotated[
    bool | tuple[str, ...] | None,
    PlainValidator(_switch_or_words),
    WithJsonSchema({"type": ["boolean", "array", "string"], "items": {"type": "string"}}),
]
Budget = Annotated[float | None, _reader(_size, off=True, auto=True), _TEXT_OR_NUMBER]
Duration = Annotated[float, _reader(_duration), _TEXT_OR_NUMBER]
DurationOrAuto = Annotated[float | None, _reader(_duration, auto=True), _TEXT_OR_NUMBER]
Timeout = Annotated[float, _reader(_timeout, off=True), _TEXT_OR_NUMBER]
Words = Annotated[
    tuple[str, ...],
    BeforeValidator(as_list),
    WithJsonSchema({"type": ["array", "string"], "items": {"type": ["string", "number", "boolean"]}}),
]
Kind = Annotated[str, one_of(*KINDS)]
PriorityWord = Annotated[str, one_of(*PRIORITIES)]
Apis = Annotated[
    tuple[Annotated[str, one_of(*APIS)], ...],
    BeforeValidator(as_list),
    WithJsonSchema({"type": ["array", "string"], "items": {"enum": [*APIS]}}),
]


def _typed(fields: dict[str, Any]) -> dict[str, Any]:
    """Well-known defaults and options get their type however it is written: `"2000"`, `.7`, `off`, or by a variable."""
    typed = dict(fields)
    for name, value in fields.items():
        word = value.strip().lower() if isinstance(value, str) else ""
        if name in NUMBER_FIELDS and _NUMBER.fullmatch(word):
            typed[name] = int(word) if word.lstrip("+-").isdigit() else float(word)
        elif name in _SWITCH_FIELDS and word in (*_ON, *_OFF, "0"):
            typed[name] = word in _ON
        elif name in ("chat_template_kwargs", "chat_template_args") and isinstance(value, dict):
            typed[name] = _typed(value)
    return typed


def _aliases(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: defaults or {} for name, defaults in value.items()}
    names = value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) for name in names):
        raise ValueError("expected a list of names, or a mapping from each name to its request defaults")
    return {name: {} for name in names}


TypedFields = Annotated[dict[str, Any], AfterValidator(_typed)]
Aliases = Annotated[
    dict[str, TypedFields],
    BeforeValidator(_aliases),
    WithJsonSchema({"type": ["array", "object", "string"], "additionalProperties": {"type": ["object", "null"]}}),
]
Environment = Annotated[dict[str, str], WithJsonSchema({"type": "object"})]


NO_HEALTH_CHECK = "off"


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _blank_means_default(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}


class KeyItem(_Section):
    """An API key with a name or with limits."""

    key: str = Field(repr=False)
    """What the client sends."""
    name: str | None = None
    """Labels its requests in metrics and logs."""
    priority: PriorityWord | None = None
    """The priority of its requests, and the most that they can ask for."""
    models: Words | None = None
    """The only models and aliases that it may use and see. Globs work."""


def _key(value: Any) -> str | KeyItem:
    if isinstance(value, str | KeyItem):
        return value
    if not isinstance(value, dict):
        raise ValueError("expected a key, or {key, name, priority, models}")
    if value.get("models", ()) is None:  # taking this for the default would open every model to the key
        raise ValueError("no model is given in `models`. For all of them, remove that line")
    return KeyItem.model_validate(value)


_KeyText = Annotated[str, WithJsonSchema({"type": ["string", "number", "boolean"]})]
_Key = Annotated[str | KeyItem, PlainValidator(_key, json_schema_input_type=_KeyText | KeyItem)]
Keys = Annotated[tuple[_Key, ...], BeforeValidator(as_list, json_schema_input_type=list[_Key] | _Key)]


class Tuning(_Section):
    """Keys that stand at the top of the file, for every model, or in one model's entry."""

    idle_ttl: Timeout = math.inf
    """Evict a worker after this long without a request. 0 is never."""
    wire_memory: bool = True
    """On Metal, let a built-in worker wire memory up to its own charge."""
    max_concurrency: NonNegativeInt | None = None
    """Requests that one model runs at once; the rest wait. 0 is no cap. The default depends on the kind."""
    max_queue: NonNegativeInt = 1024
    """Requests that may wait for one model; the rest get 429."""
    queue_timeout: Timeout = 600.0
    """How long a request may wait for room. Default 10m."""
    load_timeout: Timeout = 300.0
    """How long a worker may take to start, not counting the download. Default 5m."""
    stall_timeout: Timeout = 600.0
    """How long a request may go without progress. Default 10m."""
    drain_timeout: Timeout = math.inf
    """How long running requests may hold up an eviction. Default off."""
    stop_timeout: DurationOrAuto = None
    """From SIGTERM to SIGKILL. Default 10 s, and 1 s more for each GB."""
    priority: PriorityWord = "normal"
    """The priority of a request for which neither it, its alias nor its key gives one."""
    prompt_store: bool = True
    """Save a text worker's prompt cache when it is evicted, for its successor."""


class Entry(Tuning):
    """One model. It has exactly one of `model`, `command` and `url`."""

    model: str | None = None
    """A hub id, address or folder, run by a built-in worker, or a GGUF file or OWNER/REPO:QUANT, for llama-server."""
    command: Words | None = None
    """A server to run, as a string or a list, with ${PORT} where it should listen. There is no shell."""
    url: str | None = None
    """A server that is only forwarded to."""
    kind: Kind | None = None
    """Which built-in worker runs the model. Detected unless given."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    aliases: Aliases = {}
    """Other names for the same worker: a list, or a mapping from each name to its request defaults."""
    defaults: TypedFields = {}
    """Request fields to add where the client sends none."""
    system: str | None = None
    """The system prompt of a conversation that has none. An alias may have its own."""
    pinned: bool = False
    """Loaded at start, never evicted, restarted if it dies."""
    preload: bool = False
    """Loaded at start if there is room, and evicted like any other."""
    memory: Size | None = None
    """What the worker is expected to need, in place of the learned or estimated size."""
    memory_limit: SizeOrOff = math.inf
    """A worker that grows past this is drained and replaced."""
    env: Environment = {}
    """Environment variables for the worker."""
    options: TypedFields = {}
    """Settings for the built-in worker's backend."""
    health_path: str = "/health"
    """The route that answers 200 once a `command` is ready, and that a `url` is checked on, unless it is off."""
    upstream_model: str | None = None
    """The model name to send to a `command` or `url` server, in place of the client's."""
    api_key: str | None = Field(default=None, repr=False)
    """The key to send to a `command` or `url` server."""
    apis: Apis = ("chat", "responses", "messages")
    """The text protocols that a `command` or `url` server speaks itself. The others are translated to chat."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        sources = [key for key in ("model", "command", "url") if getattr(self, key)]
        if len(sources) != 1:
            raise ValueError(f"needs exactly one of model, command and url, but has {' and '.join(sources) or 'none'}")
        return self


class Settings(Tuning):
    """The mlx-swap registry."""

    host: str = Field(default="127.0.0.1", min_length=1)
    """The address to listen on. Any but loopback needs api_keys, or --no-auth."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on."""
    max_resident_models: NonNegativeInt = 0
    """The most models to hold at once. 0 is no cap."""
    memory_budget: Budget = None
    """The most memory for all workers together: a size, auto (75% of the machine) or off."""
    memory_pressure_threshold: SizeOrOff = Field(default="95%", validate_default=True)
    """System memory use above which idle workers are evicted, or off."""
    eviction: Annotated[str, one_of(*POLICIES)] = "lru"
    """How victims are chosen."""
    fair_wait: DurationOrAuto = None
    """How long a busy model may keep a waiting one out. auto is their two load times added, at least 2 s."""
    shutdown_timeout: Duration = 30.0
    """How long running requests may hold up a shutdown."""
    shutdown_notice: Duration = 0.0
    """How long to go on serving after a signal, with /health at 503, so that a load balancer can turn away."""
    spare_workers: int = Field(default=1, ge=0, le=8)
    """Workers that wait with their imports done."""
    prefetch: Annotated[str, one_of("free", "swap", "off")] = "free"
    """Load the model that is likely to be next: into free room only, or in place of an idle model too, or never."""
    prompt_store_size: SizeOrAuto = None
    """The most disk for saved prompts. auto is a tenth of the free disk, at most 20 GB."""
    prompt_store_dir: str | None = Field(default=None, min_length=1)
    """A folder in which saved prompts outlast the router. Otherwise they go with it."""
    wyoming_port: PortOrOff = None
    """The port on which Home Assistant gets the stt and tts of default_models. Default off."""
    wyoming_host: str = Field(default="127.0.0.1", min_length=1)
    """The address for wyoming_port. That protocol has no authentication."""
    discover: SwitchOrWords = None
    """Serve the models of the hub's cache, LM Studio and Ollama: true, false, or a list of further folders."""
    max_body_size: Size = 10**9
    """The largest upload. JSON bodies stop at 64 MB."""
    allow_unlisted: Words | None = None
    """Globs of hub ids and folders that clients may name without an entry."""
    allow_paths: Words | None = None
    """Folders and globs of local files that a request's fields may name."""
    allow_remote_media: bool = False
    """Let a request's fields name URLs for the worker to fetch."""
    api_keys: Keys = Field(default=(), repr=False)
    """Keys that clients must send."""
    admin_keys: Keys = Field(default=(), repr=False)
    """With these set, only they may load, unload, reload and read logs."""
    allowed_origins: Words = ()
    """Web origins that may call the router, besides local ones. Globs work."""
    allowed_hosts: Words = ()
    """Host names that may reach a router without keys, besides local ones. Globs work."""
    default_models: Annotated[
        dict[Kind, str], WithJsonSchema({"type": "object", "propertyNames": {"enum": [*KINDS]}})
    ] = {}
    """For each kind, the model for requests that name none."""
    models: dict[str, Entry] = {}
    """The models, by the name that clients send."""


def json_schema() -> dict[str, Any]:
    schema = Settings.model_json_schema()
    for section in (schema, *schema["$defs"].values()):
        for key in section["properties"].values():
            # These are Python's values, such as infinity for `off`, which would mislead in an editor.
            key.pop("default", None)
            key.pop("title", None)
            forms = key.get("anyOf") or [{name: key.pop(name) for name in list(key) if name != "description"}]
            types = {form["type"] for form in forms if isinstance(form.get("type"), str)}
            if types & {"integer", "boolean"} or any("enum" in form for form in forms):
                forms.append({"type": "string", "pattern": r"\$\{|^\d+$" if "integer" in types else r"\$\{"})
            key.update({"anyOf": forms} if len(forms) > 1 else forms[0])
    schema["$defs"]["Entry"]["oneOf"] = [{"required": [key]} for key in ("model", "command", "url")]
    schema["patternProperties"] = {f"^{IGNORED_PREFIX}": {"description": "Ignored: a place for YAML anchors."}}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
