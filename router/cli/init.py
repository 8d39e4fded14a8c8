"""`mlx-swap init`: the text of a first registry, from the models on disk or from llama-swap's config."""

import os
import shlex
import textwrap
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml
from typer import Argument, Option

from router.cli.naming import search
from router.cli.terminal import fail, failing_on, say
from router.config import Config, ConfigError, Sources, llama_swap, load
from router.config.llama_swap import Conversion
from router.config.loading import default_registry
from router.models.discovery import Found
from router.models.locate import Located
from router.models.sources import ollama
from router.units import format_size

MOST_ENTRIES = 30

_TOP = """\
# The mlx-swap registry. A running router takes up changes when you save it.

# memory_budget: 24GB                 # for all models together; the default is 75% of the machine
# idle_ttl: 15m                       # unload a model that has been idle this long
# allow_unlisted: [mlx-community/*]   # let clients have these downloaded by naming them
"""
_MODELS = """
# The names that clients send. Under one, `aliases: [other-name]` gives it more, `pinned: true` keeps it loaded,
# `system: Be brief.` is its system prompt, and `defaults: {temperature: 0}` replaces its own sampling.
"""
_EXAMPLE = """\
models: {}
# No model was on disk. To add one, replace the line above with:
# models:
#   chat:
#     model: mlx-community/Qwen3-4B-Instruct-2507-4bit
"""


def init(
    file: Annotated[
        Path | None, Argument(metavar="[FILE]", help="Default ~/.config/mlx-swap/registry.yaml. `-` prints it.")
    ] = None,
    source: Annotated[
        Path | None, Option("--from", metavar="LLAMA_SWAP_FILE", help="Convert a llama-swap config.")
    ] = None,
) -> None:
    """Write a registry of the models on disk. No file is ever overwritten."""
    path = file.expanduser() if file else default_registry()
    if os.path.lexists(path) and str(file) != "-":
        fail(f"{path} is there already, and was left as it is. Name another file, or `-` to print the registry.")
    with failing_on(ConfigError):
        if source:
            conversion = llama_swap.convert(source.expanduser())
            text, notes = converted(conversion), conversion.notes
        else:
            config = load(Sources(no_auth=True))
            text, notes = from_disk(config, search(config)), []
    for note in notes:
        say(f"not carried over: {note}", err=True)
    if str(file) == "-":
        typer.echo(text.encode(), nl=False)
        return
    _create(path, text)
    name = shlex.quote(str(path))
    say(
        f"wrote {path}\nSee what it would run:  mlx-swap check {name}\nRun it:                 mlx-swap serve -c {name}"
    )


def _create(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Only its owner may read it, since a registry is where keys go.
        with open(path, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as registry:
            registry.write(text)
    except OSError as error:
        fail(f"Can't write {path}: {error.strerror}")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        style = "|" if "\n" in text else "'" if text.startswith(("\u201c", "\u2018")) or _is_number(text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def from_disk(config: Config, found: list[Found]) -> str:
    # Ollama's own store has their settings, and `discover` follows it.
    usable = [each for each in found if each.kind and not each.problem and each.place.label != ollama.LABEL]
    folders = [_portable(str(folder)) for folder in config.discover or ()]
    text = _TOP + "\n# Also serve the models of the hub's cache, LM Studio and Ollama that have no entry below.\n"
    text += _dump({"discover": folders or True}) + _MODELS
    if not usable:
        return text + _EXAMPLE
    short = Counter(_last_part(each).casefold() for each in usable)
    entries: dict[str, str] = {}
    for each in usable[:MOST_ENTRIES]:
        name = _last_part(each) if short[_last_part(each).casefold()] == 1 else each.model.name
        head, rest = _dump({name: {"model": _portable(each.source)}}).split("\n", 1)
        size = format_size(each.files.weights.size_bytes) if isinstance(each.files, Located) else ""
        entries.setdefault(name, textwrap.indent(f"{head}  # {each.kind}, {size}\n{rest}", "  "))
    more = f"# `discover` serves the other {len(usable) - MOST_ENTRIES}.\n" if len(usable) > MOST_ENTRIES else ""
    return f"{text}models:\n{''.join(entries.values())}{more}"


def converted(conversion: Conversion) -> str:
    lines = [
        "The mlx-swap registry, converted from llama-swap's.",
        "That listens on port 8080 of every address, and this on 127.0.0.1:8000, unless you set `host` and `port`.",
    ]
    if conversion.notes:
        lines += ["", "Not carried over:", *(f"- {note}" for note in conversion.notes)]
    comments = ("".join(each if each.isprintable() else "?" for each in line) for line in lines)
    return "".join(f"# {comment}".rstrip() + "\n" for comment in comments) + "\n" + _dump(conversion.registry)


def _dump(data: dict[str, Any]) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10_000)


def _is_number(text: str) -> bool:
    """The registry reads `1e5` as a number, which this YAML library doesn't, and so would not quote."""
    return text[-1:].isdigit() and text.lower().strip("+-.e0123456789") == ""


def _last_part(found: Found) -> str:
    return found.model.name.rpartition("/")[2]


def _portable(source: str) -> str:
    home = f"{Path.home()}/"
    return ("~/" + source.removeprefix(home) if source.startswith(home) else source).replace("${", "$${")
