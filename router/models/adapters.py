"""Where the adapter of an alias is, and why it can't run in its model's worker. It reads files."""

import json
from collections.abc import Iterator
from pathlib import Path

from router.config import Model
from router.config.hub_names import HubName
from router.config.resolved import absolute
from router.models import llama_cpp
from router.models.locate import Located
from router.models.sources import hub
from workers.contract import adapters
from workers.contract.adapters import BadAdapter, NeedsOwnWorker


def of_alias(model: Model, alias: str) -> str | None:
    """For a server of the user's own, `adapter` is a request field like any other."""
    source = model.entry.aliases.get(alias, {}).get("adapter")
    return str(source) if source is not None and (model.builtin or llama_cpp.is_served(model)) else None


def of(model: Model) -> dict[str, str]:
    return {alias: source for alias in model.entry.aliases if (source := of_alias(model, alias)) is not None}


def folder_of(model: Model, source: str) -> Path | None:
    """None if it has to be downloaded first."""
    local = absolute(source, model.base)
    if not (name := HubName.parse(source)) or local.exists():
        return local
    folder = hub.snapshot(name.repo_id, name.revision)
    has_files = folder and (folder / adapters.CONFIG_FILE).is_file() and len(adapters.stamp(folder)) > 1
    return folder if has_files else None


def check_entry(model: Model, files: Located | None) -> None:
    """The causes that need none of the adapter's files. Raises BadAdapter."""
    if llama_cpp.is_served(model):
        raise BadAdapter("a GGUF model takes none. Give it an entry whose `command` is llama-server with --lora")
    if (kind := (files and files.kind) or model.entry.kind) not in (None, "chat", "vlm"):
        raise BadAdapter(f"only chat and vlm models take adapters, and this one is of kind {kind}")


def check(model: Model, files: Located | None, folder: Path) -> None:
    """Against the model's own files, if they are here. Raises BadAdapter."""
    check_entry(model, files)
    try:
        adapter = adapters.describe(folder)
    except NeedsOwnWorker as error:
        raise BadAdapter(f"{error}, so it can't share its model's worker. {_own_entry(model, folder)}") from None
    if files is None or files.folder is None or files.damage:
        return
    adapters.check_suits(adapter, adapters.checkpoint_widths(files.folder, adapter.has_transposed_base))
    if merged := model.entry.options.get("adapter_path"):
        try:
            adapters.describe_for(absolute(str(merged), model.base), files.folder)
        except NeedsOwnWorker as error:
            problem = f"its model's adapter_path can't be taken off for it, since {error}"
            raise BadAdapter(f"{problem}. Give each of the two an entry of its own") from None


def problems(model: Model, files: Located | None) -> Iterator[str]:
    """A sentence for each adapter that is on disk and can't be used."""
    for alias, source in of(model).items():
        try:
            check_entry(model, files)
            if folder := folder_of(model, source):
                check(model, files, folder)
        except (BadAdapter, OSError, ValueError) as error:
            yield f"the adapter of the alias {alias!r} can't be used: {error}"


def _own_entry(model: Model, folder: Path) -> str:
    if (folder / adapters.MLX_FILE).is_file():
        entry = {"model": model.entry.model, "options": {"adapter_path": str(folder)}}
        return f"Give it an entry of its own: {json.dumps(entry, ensure_ascii=False)}"
    return 'Merge it with PEFT\'s merge_and_unload(), and give the result an entry of its own: {"model": "FOLDER"}'
