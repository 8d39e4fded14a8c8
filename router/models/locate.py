"""What can be known about a model without starting it. It reads files, so keep it off the event loop."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from router.config import Model
from router.models import command, details, gguf, llama_cpp, quants, state, weights
from router.models.checkpoint import Checkpoint, lacks, to_fetch, warnings, why_not, why_not_entry
from router.models.details import Details
from router.models.kind import detect
from router.models.sources import hub
from router.models.state import StateSize
from router.models.weights import Weights
from workers.contract import backends
from workers.contract.kinds import KINDS
from workers.contract.speech import Processor, own_name


class Unusable(Exception):
    """The model can't start, which is found out before anything is evicted for it."""


class NoSuchModel(Unusable):
    """The hub doesn't have it."""


@dataclass(frozen=True)
class Located:
    weights: Weights = field(default_factory=Weights)
    folder: Path | None = None
    architecture: str | None = None
    kind: str | None = None  # of its built-in worker
    other_kinds: tuple[str, ...] = ()  # where its files tell no kind: those that could run it, for a route to choose
    damage: str | None = None  # why its load would fail, though its kind and size can be told
    warnings: tuple[str, ...] = ()  # what is amiss, though it will load
    details: Details = field(default_factory=Details)
    context_length: int | None = None  # in tokens
    capabilities: tuple[str, ...] = ()  # in Ollama's words
    state: StateSize = field(default_factory=StateSize)  # what it keeps of a conversation
    cache_bytes: int = 0  # what its server takes for the context at its start
    to_fetch: Processor | None = None  # small files of another repo, which a download must bring first

    @property
    def modified_at(self) -> float:
        """When its newest weight file was written, in seconds since 1970. 0 if it has none."""
        return max((mtime_ns for *_, mtime_ns in self.weights.stamp), default=0) / 10**9

    @property
    def digest(self) -> str:
        """64 hex digits that change when a weight file does. The files' content is not read for it."""
        return hashlib.sha256(repr(self.weights.stamp).encode()).hexdigest()


Finding = Located | Unusable | None


def locate(model: Model) -> Located | None:
    """None if it has to be downloaded first."""
    try:
        if model.entry.command:
            return _locate_command(model)
        return _locate_builtin(model, model.entry.model) if model.entry.model else Located()
    except (OSError, ValueError, LookupError) as error:
        raise Unusable(f"can't read its files: {error}") from error


def find(model: Model) -> Finding:
    try:
        return locate(model)
    except Unusable as error:
        return error.with_traceback(None)


def locate_all(models: Iterable[Model]) -> dict[str, Finding]:
    return {model.name: find(model) for model in models}


def why_unusable(found: Finding) -> str | None:
    return str(found) if isinstance(found, Unusable) else found.damage if found else None


def _locate_builtin(model: Model, source: str) -> Located | None:
    folder = model.folder or hub.cached_snapshot(source, model.entry.revision)
    checkpoint = _read_checkpoint(folder, source, is_local=bool(model.folder)) if folder else None
    kind = model.entry.kind
    if checkpoint and not kind:
        kind = detect(checkpoint)
    # Another program may have fetched only the files that it wanted.
    is_partial = checkpoint and not model.folder and lacks(checkpoint, kind)
    if checkpoint is None or (is_partial and not hub.whole_mark(source, checkpoint.folder.name).exists()):
        if kind and (cause := why_not_entry(model, kind)):
            raise Unusable(cause)
        return None
    others = () if kind else tuple(each for each in KINDS if not why_not(model, checkpoint, each))
    config, options = checkpoint.config, model.entry.options
    described = details.describe(checkpoint.folder, config, checkpoint.files, options)
    return Located(
        weights=weights.weigh(checkpoint.files),
        folder=checkpoint.folder,
        architecture=backends.architecture(config),
        kind=kind,
        other_kinds=others,
        damage=why_not(model, checkpoint, kind) if kind else None if others else _why_no_kind(checkpoint),
        warnings=warnings(model, checkpoint, kind),
        details=described,
        context_length=details.context_length(checkpoint.folder, config, kind, options),
        capabilities=details.capabilities(kind, described),
        state=state.of_config(config) if kind in ("chat", "vlm") else StateSize(),
        to_fetch=to_fetch(checkpoint, kind or next((each for each in others if each == "stt"), None)),
    )


def _read_checkpoint(folder: Path, source: str, is_local: bool) -> Checkpoint:
    if folder.is_file():
        raise Unusable(f"{folder} is a file. Name the folder that holds it, with its config.json")
    if not folder.is_dir():
        raise Unusable(f"{folder} is not a folder, and {source!r} is not a Hugging Face id like 'owner/name'")
    if not (files := weights.in_folder(folder)):
        raise Unusable(f"{folder} has no weight files")
    if files[0].suffix == ".gguf":
        names = ", ".join(str(path.relative_to(folder)) for path in llama_cpp.models_in(folder))
        raise Unusable(f"{folder} holds GGUF files. Name the one to run, out of: {names or 'none that is a model'}")
    if files[0].suffix not in weights.MLX_SUFFIXES:
        raise Unusable(f"MLX can't run {files[0].name}. Convert it, or serve it with a `command`")
    if missing := weights.missing_shards(folder):
        raise Unusable(f"{folder} lacks {missing[0]}")
    name = own_name(None if is_local else source, folder)
    return Checkpoint(folder, name, weights.read_json(folder / "config.json"), files)


def _why_no_kind(checkpoint: Checkpoint) -> str:
    if missing := lacks(checkpoint, None):
        return f"{checkpoint.folder} lacks {missing}"
    if damage := weights.damage(checkpoint.folder, checkpoint.files):
        return damage
    declared = backends.architecture(checkpoint.config)
    advice = "" if backends.has_extra("vlm") else f". It may be one of mlx-vlm's: {backends.missing_extra('vlm')}"
    if declared is None:
        return "its config.json has no model_type, and its name is that of no speech model"
    return f"no built-in worker can run its architecture, {declared!r}, with these files and options{advice}"


def _locate_command(model: Model) -> Located | None:
    if cause := (llama_cpp.is_served(model) and llama_cpp.why_not(model)) or command.missing_program(model):
        raise Unusable(cause)
    if model.hub and not (model.folder and model.folder.exists()):
        if len(stems := list(llama_cpp.downloaded(model))) > 1:
            raise Unusable(f"several GGUF models of {model.hub.repo_id} are here. {quants.choices(stems)}")
        return None
    if cause := command.missing(model):
        raise Unusable(cause)
    files = command.weights_named(model)
    weighed, damage, main = weights.weigh(files), command.damage(model, files), command.main_gguf(model, files)
    if damage or main is None or weights.file_damage(main, strict=True):
        return Located(weighed, damage=damage)
    header, described = gguf.read(main), details.describe_gguf(model, main)
    # The format also holds image models, adapters and bare vocabularies.
    if llama_cpp.is_served(model) and not (described.parameter_count and "tokenizer.ggml.model" in header.values):
        return Located(weighed, damage=f"{main} is no language model: it lacks a tokenizer or weights")
    return of_gguf(model, header, weighed, described)


def of_gguf(model: Model, header: gguf.Header, weighed: Weights, described: Details) -> Located:
    given = command.value_of(model, "-c", "--ctx-size") or ""
    context_length = (int(given) if given.isdecimal() else 0) or header.number("context_length") or None
    embeds = not {"--embedding", "--embeddings"}.isdisjoint(model.entry.command or ())
    ranks = not {"--rerank", "--reranking"}.isdisjoint(model.entry.command or ())
    kind = "rerank" if ranks else "embedding" if embeds else "vlm"
    kept = state.of_gguf(header) if llama_cpp.is_served(model) else StateSize()
    return Located(
        weights=weighed,
        architecture=header.architecture or None,
        damage=llama_cpp.why_not_header(model, header) if llama_cpp.is_served(model) else None,
        details=described,
        context_length=context_length,
        capabilities=details.capabilities(kind, described),
        state=kept,
        cache_bytes=kept.size_bytes(context_length or 0, llama_cpp.CACHE_NUMBER_BYTES),
    )
