"""The text of a registry that `mlx-swap init` writes."""

import textwrap
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from router.config import Config
from router.config.llama_swap import Conversion
from router.models.discover import Found
from router.models.locate import Located
from router.units import format_size

MOST_ENTRIES = 30

_TOP = """\
# The mlx-swap registry. A running router takes up changes when you save it.

# memory_budget: 24GB                 # for all models together; the default is 75% of the machine
# idle_ttl: 15m                       # unload a model that has been idle this long
# allow_unlisted: [mlx-community/*]   # let clients have these downloaded by naming them
"""
_MODELS = """
# The names that clients send. Under one, `aliases: [other-name]` gives it more, and `pinned: true` keeps it loaded.
"""
_EXAMPLE = """\
models: {}
# No model was on disk. To add one, replace the line above with:
# models:
#   chat:
#     model: mlx-community/Qwen3-4B-Instruct-2507-4bit
"""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        style = "|" if "\n" in text else "'" if text.startswith(("\u201c", "\u2018")) or _is_number(text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def from_disk(config: Config, found: list[Found]) -> str:
    usable = [each for each in found if each.kind and not each.problem]
    folders = [_portable(str(folder)) for folder in config.discover or ()]
    text = _TOP + "\n# Also serve the models in the hub's cache and LM Studio's folder that have no entry below.\n"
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
