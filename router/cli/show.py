"""`mlx-swap show` and `mlx-swap search`: what a model is and whether it fits, with no weights downloaded."""

import contextlib
import json
import math
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, Any

import typer
from typer import Argument, Option

from router.cli import naming, options
from router.cli.outlook import Judge, Outlook
from router.cli.terminal import NOTHING, fail, failing_on, say, size, table
from router.config import Config
from router.config.hub_names import HUB_ID
from router.config.schema import Entry
from router.errors import ApiError
from router.models import adapters, gguf, llama_cpp
from router.models.hub_listing import DownloadFailed, HubAway, explaining
from router.models.locate import Located

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]

LONGEST_WORDS = 200
# Each model that is looked at costs several requests, and the hub limits those.
LOOKED_AT_FOR_EACH = 4
LOOKED_AT_ONCE = 5
_FORMAT_TAGS = {"mlx", "safetensors", "gguf"}
_CARD_BYTES = 64 * 1024


def show(
    model: Annotated[str, Argument(metavar="MODEL", help=options.ANY_NAME)],
    as_json: AsJson = False,
    config: options.RegistryOrDefault = None,
    url: options.Url = None,
    api_key: options.ApiKey = None,
) -> None:
    """Show what a model is, and whether it fits here. No weights are downloaded."""
    registry = naming.read_registry(config)
    with failing_on(ApiError):
        chosen = naming.choose(registry, model)
    if chosen.entry.url:
        fail(f"{model!r} is a `url` model, which takes no memory here. Its own server can describe it.")
    judge = Judge(registry, naming.status_if_running(url, registry.path, api_key))
    try:
        outlook = judge.on_disk(chosen) or judge.on_hub(chosen)
    except DownloadFailed as error:
        fail(f"Can't look up {chosen.hub}: {error}")
    facts = _facts(outlook) | {"tool_format": _tool_format(outlook)}
    facts["budget_bytes"] = judge.room.budget_bytes if math.isfinite(judge.room.budget_bytes) else None
    if as_json:
        typer.echo(json.dumps(facts, indent=2))
    else:
        table([(label, str(value)) for label, value in _rows(facts) if value])


def _facts(outlook: Outlook) -> dict[str, Any]:
    model, files, verdict, seen = outlook.model, outlook.files or Located(), outlook.verdict, outlook.on_hub
    no_disk = seen and seen.why_no_disk()
    fits = "it fits" if verdict and verdict.fits else "it doesn't fit"
    return {
        "name": f"{model.name}:{seen.choice}" if seen and seen.choice and not model.listed else model.name,
        "source": str(model.hub or model.folder or "") or None,
        "downloaded": seen is None,
        "kind": files.kind or model.entry.kind,
        "architecture": files.architecture,
        "parameters": files.details.parameter_size or None,
        "format": files.details.format or None,
        "quantization": files.details.quantization or (seen and seen.choice) or None,
        "size_bytes": seen.size_bytes if seen else files.weights.size_bytes,
        "license": seen.listing.licence if seen else _licence(outlook),
        "gated": seen.listing.is_gated if seen else None,
        "context_length": files.context_length,
        "capabilities": files.capabilities,
        "adapters": adapters.of(model),
        "memory_bytes": verdict and verdict.memory_bytes,
        "fits": verdict and verdict.fits,
        "context_tokens": verdict and verdict.context_tokens,
        "problem": outlook.problem or no_disk,
        "verdict": verdict and f"{fits}: {verdict.sentence}",
    }


def _rows(facts: dict[str, Any]) -> Iterator[tuple[str, object]]:
    yield "model", facts["name"]
    yield "source", facts["source"] not in (None, facts["name"].partition(":")[0], facts["name"]) and facts["source"]
    yield from ((key, facts[key]) for key in ("kind", "architecture", "parameters"))
    yield "quantization", ", ".join(filter(None, (facts["quantization"], facts["format"])))
    yield "on disk" if facts["downloaded"] else "download", size(facts["size_bytes"], "")
    yield "licence", facts["license"] or "not stated"
    yield "gated", {True: "yes", False: "no", None: ""}[facts["gated"]]
    yield "context", facts["context_length"] and f"{facts['context_length']:,} tokens"
    yield "tool format", facts["tool_format"]
    yield "capabilities", ", ".join(facts["capabilities"])
    yield "adapters", ", ".join(f"{alias} ({source})" for alias, source in facts["adapters"].items())
    yield "memory", size(facts["memory_bytes"], "")
    yield "verdict", not facts["problem"] and facts["verdict"]
    yield "room for", facts["fits"] and facts["context_tokens"] is not None and f"{facts['context_tokens']:,} tokens"
    yield "can't run", facts["problem"]


def _licence(outlook: Outlook) -> str | None:
    """From the card's front matter, or a GGUF's header."""
    with contextlib.suppress(OSError):
        if (file := outlook.model.folder) and gguf.is_gguf(file):
            return str(gguf.read_shape(file).values.get("general.license", "")) or None
        if outlook.files and outlook.files.folder:
            with (outlook.files.folder / "README.md").open(encoding="utf-8-sig", errors="replace") as card:
                front = card.read(_CARD_BYTES).partition("\n---")[0]
            named = dict(re.findall(r"^(license|license_name): *['\"]?([^'\"\n]+)", front, re.MULTILINE))
            return named.get("license_name") or named.get("license")
    return None


def _tool_format(outlook: Outlook) -> str | None:
    """The formats are the worker's code, which the router doesn't import."""
    if not (outlook.files and "tools" in outlook.files.capabilities):
        return None
    if not outlook.model.builtin:
        return "llama-server's own"
    details = outlook.files.details
    command = [sys.executable, "-P", "-m", "workers.text.chat.formats"]
    asked = json.dumps({"template": details.template, "declared": details.tool_parser})
    return subprocess.run(command, input=asked, capture_output=True, text=True).stdout.strip() or None


def search(
    words: Annotated[list[str], Argument(metavar="WORDS...", help="Parts of a model's name, as in `qwen3 mlx 4bit`.")],
    limit: Annotated[int, Option(metavar="N", min=1, max=50, help="The most models to list.")] = 10,
    as_json: AsJson = False,
    config: options.RegistryOrDefault = None,
    url: options.Url = None,
    api_key: options.ApiKey = None,
) -> None:
    """List the hub's models that this install can run, the most used first."""
    if not 0 < len(text := " ".join(" ".join(words).split())) <= LONGEST_WORDS:
        fail(f"Give some words of a model's name, in up to {LONGEST_WORDS} characters.")
    registry = naming.read_registry(config)
    judge = Judge(registry, naming.status_if_running(url, registry.path, api_key))
    try:
        rows = _search(registry, judge, text, limit)
    except DownloadFailed as error:
        fail(f"The search failed: {error}")
    if as_json:
        typer.echo(json.dumps({"models": rows}, indent=2))
    elif rows:
        table([("MODEL", "KIND", "DOWNLOAD", "MEMORY", "FITS", "DOWNLOADS"), *map(_search_row, rows)])
    else:
        say("The hub has no model of that name that this install can run. Try fewer words, or add `mlx` or `gguf`.")


def _search(config: Config, judge: Judge, text: str, limit: int) -> list[dict[str, Any]]:
    from huggingface_hub import HfApi

    with explaining():
        named = HfApi().list_models(search=text, sort="downloads", limit=10 * limit, expand=["downloads", "tags"])
        uses = {each.id: each.downloads or 0 for each in named if _FORMAT_TAGS & set(each.tags or _FORMAT_TAGS)}
    ids = sorted(filter(HUB_ID.fullmatch, uses), key=lambda each: -uses[each])[: LOOKED_AT_FOR_EACH * limit]
    rows: list[dict[str, Any]] = []
    with ThreadPoolExecutor(LOOKED_AT_ONCE) as threads:
        while ids and len(rows) < limit:
            some, ids = ids[:LOOKED_AT_ONCE], ids[LOOKED_AT_ONCE:]
            looked_at = zip(some, threads.map(partial(_runnable, config, judge), some), strict=True)
            rows += [_facts(outlook) | {"downloads": uses[each]} for each, outlook in looked_at if outlook]
    return rows[:limit]


def _runnable(config: Config, judge: Judge, repo_id: str) -> Outlook | None:
    """A gated model counts, since nothing but its terms is known to be in the way."""
    model = llama_cpp.served(config.model(repo_id, Entry(model=repo_id), listed=False))
    try:
        outlook = judge.on_hub(model) if model.hub else None
    except HubAway:
        raise
    except DownloadFailed:
        return None
    is_closed = outlook and outlook.on_hub and outlook.on_hub.listing.closed
    return outlook if outlook and (is_closed or not outlook.problem) else None


def _search_row(facts: dict[str, Any]) -> tuple[str, ...]:
    fits = {True: "yes", False: "no", None: "gated" if facts["gated"] else NOTHING}[facts["fits"]]
    sizes = (size(facts[key]) for key in ("size_bytes", "memory_bytes"))
    return facts["name"], facts["kind"] or NOTHING, *sizes, fits, f"{facts['downloads']:,}"
