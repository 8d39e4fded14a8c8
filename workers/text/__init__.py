"""The `chat` and `vlm` workers: one chat API, over mlx-lm or mlx-vlm.

On a thread of the request's own, `chat.request` checks a body, `chat.prompts` turns it into tokens, and `chat.orders`
adds a sampler and a grammar. The `engine` turns those into more tokens. `chat.reader` tells their text, reasoning and
calls apart, and `chat.answers` shapes them.
"""

from collections.abc import Iterator
from importlib import import_module

from workers.contract.protocol import LoadSpec
from workers.runtime.host import Host
from workers.text import huggingface


def warm(architecture: str | None, kind: str = "chat") -> Iterator[object]:
    yield from huggingface.warm(architecture)
    yield from import_module("workers.text.engine").warm(kind, architecture)
    yield import_module("workers.text.chat.api")
    yield from import_module("workers.text.chat.request").warm()


def serve(spec: LoadSpec, host: Host) -> None:
    from workers.runtime.server import listen
    from workers.text.chat.api import TextApi

    listen(TextApi(spec, host).routes, spec, host)
