"""The `chat` worker: mlx-lm's batching, prompt cache and tool parsing, behind OpenAI's two completion routes."""

from collections.abc import Iterator
from importlib import import_module

from workers.contract.protocol import LoadSpec
from workers.host import Host
from workers.text import huggingface


def warm(architecture: str | None) -> Iterator[object]:
    yield from huggingface.warm(architecture)
    for name in ("mlx_lm.server", "workers.text.server", "workers.chat.api"):
        yield import_module(name)
    if architecture is not None:
        yield import_module("workers.chat.upstream").import_architecture(architecture)


def serve(spec: LoadSpec, host: Host) -> None:
    from workers.chat.api import ChatApi
    from workers.chat.upstream import Engine
    from workers.text.server import listen

    listen(ChatApi(Engine(spec, host)).answer, spec, host)
