"""What the router can tell of a speech model before it loads one: whether it can run, and what else it needs.

A family is one of mlx-audio's model packages, such as `whisper`. These functions read the disk, so keep them off the
event loop.
"""

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from workers.contract import backends
from workers.contract.installing import install_packages, install_step
from workers.contract.options import Options

# SAM-Audio, the one family that the separation worker runs, has no model_type.
SEPARATION_KEYS = frozenset({"audio_codec", "transformer"})

# What a family imports and mlx-audio doesn't install: each module, and the requirement that brings it.
_MISTRAL = dict.fromkeys(("mistral_common", "soundfile", "soxr"), "mistral-common[audio]")
PACKAGES = {
    ("tts", "pocket_tts"): {"requests": "requests"},
    ("tts", "spark"): {"soxr": "soxr"},
    ("tts", "melotts"): {"g2p_en": "g2p_en"},
    ("tts", "voxtral_tts"): _MISTRAL,
    ("stt", "voxtral"): {**_MISTRAL, "torch": "torch"},
}

# OpenAI's smallest repo for each vocabulary and number of mel bands, which are all that a processor depends on.
_WHISPER_PROCESSORS = {
    (51864, 80): "openai/whisper-tiny.en",
    (51865, 80): "openai/whisper-tiny",
    (51866, 128): "openai/whisper-large-v3",
}


@dataclass(frozen=True)
class Processor:
    """The files of another repo that a Whisper conversion needs in the hub's cache. Every one of them is there."""

    repo_id: str
    files: tuple[str, ...] = ("preprocessor_config.json", "tokenizer_config.json", "tokenizer.json")


class SpeechOptions(Options):
    """The options that the worker reads itself. The others go to the model."""

    max_audio_seconds: Annotated[float, Field(gt=0)] | None = None
    max_passage_characters: Annotated[int, Field(ge=20)] | None = None

    @classmethod
    def own(cls, options: Mapping[str, Any], kind: str) -> "SpeechOptions":
        return cls.read({name: options[name] for name in options.keys() & cls.model_fields.keys()}, kind)


def why_not(kind: str, folder: Path, config: dict[str, Any], name: str, options: Mapping[str, Any]) -> str | None:
    """Why this checkpoint can't run as this kind with these options, or None if it can. `name` is its `own_name`."""
    found = family(kind, config, name)
    if found is None and kind == "separation":
        return "separation needs a SAM-Audio model, such as mlx-community/sam-audio-large-fp16."
    if found is None:
        known = ", ".join(sorted(backends.families(kind)))
        return f"the {kind} worker can't run the architecture {_model_type(config) or 'unknown'!r}. It runs {known}."
    if found == "whisper" and not has_processor(folder) and not missing_processor(kind, folder, config, name):
        return "it has no tokenizer or preprocessor files, and none of OpenAI's Whisper models has its vocabulary."
    return _missing_packages(kind, found) or _why_not_options(kind, options)


def warnings(kind: str, config: dict[str, Any], name: str, options: Mapping[str, Any]) -> list[str]:
    """A sentence for each option that has no effect. The model loads all the same."""
    found, given = family(kind, config, name), options.keys() - SpeechOptions.model_fields.keys()
    unknown = sorted(given - _names_in_code(kind, found)) if found and given else []
    return [f"the option {option!r} has no effect, as mlx-audio's {found} has no such argument" for option in unknown]


def missing_processor(kind: str, folder: Path, config: dict[str, Any], name: str) -> Processor | None:
    """What to fetch for a Whisper conversion that holds only a config and weights, as the most used ones do."""
    if family(kind, config, name) != "whisper" or has_processor(folder):
        return None
    shape = (whisper_vocabulary_size(config), config.get("n_mels") or config.get("num_mel_bins"))
    return next((Processor(repo_id) for known, repo_id in _WHISPER_PROCESSORS.items() if known == shape), None)


def has_processor(folder: Path) -> bool:
    parts = [("preprocessor_config.json", "processor_config.json"), ("tokenizer.json", "vocab.json")]
    return all(any((folder / name).is_file() for name in names) for names in parts)


def whisper_vocabulary_size(config: dict[str, Any]) -> Any:
    return config.get("n_vocab") or config.get("vocab_size")


def own_name(repo_id: str | None, folder: Path) -> str:
    """The last part of a model's hub id or path. Parent folders say nothing of a model, except in the hub's cache."""
    if folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--"):
        return folder.parent.parent.name.rpartition("--")[2]
    return (repo_id or "").rpartition("/")[2] or folder.name


def family(kind: str, config: dict[str, Any], name: str) -> str | None:
    """The family that mlx-audio would choose: by the config's type, unless a word in the name is another family's."""
    if kind == "separation":
        return "sam_audio" if config.keys() >= SEPARATION_KEYS else None
    words = list(_words(name))
    families, remapping = backends.families(kind), backends.remapping(kind)
    chosen: str | None = _model_type(config) or next(iter(words), None)
    if chosen not in remapping:
        for word in words:
            if word in remapping or word in families:
                chosen = word
            if word in remapping:
                break
    chosen = remapping.get(chosen, chosen)
    return chosen if chosen in families else None


def _model_type(config: dict[str, Any]) -> str | None:
    declared = backends.architecture(config)
    if config.get("config_schema") == "fermion.phonon/1":
        return "phonon"
    if declared is None and config.keys() >= {"flow_lm", "mimi"}:
        return "pocket_tts"
    if declared == "llama" and "acoustic_dim" in config:
        return "tada"
    if declared == "nemotron_asr_streaming":
        return "nemotron_asr"
    return declared


def _words(name: str) -> Iterator[str]:
    parts = [part for part in name.lower().split("-") if part]
    for part in parts:
        yield from [part, *part.split("_"), re.sub(r"[^a-z0-9]", "", part)]
    for start in range(len(parts)):
        for end in range(start + 2, len(parts) + 1):
            yield from ["_".join(parts[start:end]), "".join(parts[start:end])]


def _missing_packages(kind: str, found: str) -> str | None:
    if found == "kokoro" and not backends.has_extra("kokoro"):
        return f"Kokoro needs a phonemizer. Install it with: {install_step('kokoro')}"
    needed = PACKAGES.get((kind, found), {})
    if missing := sorted({needed[module] for module in needed if not backends.is_installed(module)}):
        return f"{found} models need {' and '.join(missing)}. Install with: {install_packages(*missing)}"
    return None


def _why_not_options(kind: str, options: Mapping[str, Any]) -> str | None:
    try:
        SpeechOptions.own(options, kind)
    except ValueError as error:
        return str(error)
    return None


@cache
def _names_in_code(kind: str, found: str) -> frozenset[str]:
    """Every parameter, field and quoted word in a family, and in the families that it builds on.

    Most take `**kwargs` and hand them on, so no signature lists their options. A name that is nowhere has no effect.
    """
    names: set[str] = set()
    packages = [found]
    for package in packages:
        for path in backends.source(kind, f"models/{package}").rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                match node:
                    case ast.arg(arg=name) | ast.AnnAssign(target=ast.Name(id=name)) | ast.Constant(value=str(name)):
                        names.update([name] if name.isidentifier() else [])
                    case ast.ImportFrom(module=str(module)):
                        packages += backends.families(kind).intersection(module.split(".")).difference(packages)
    return frozenset(names)
