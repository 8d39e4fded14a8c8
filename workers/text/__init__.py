"""The `chat` and `vlm` workers: one chat API, over mlx-lm or mlx-vlm.

`request` checks a body, and `prompts` turns it into tokens and a grammar, on a thread of the request's own. The
`engine` turns those into more tokens. `reader` tells their text, reasoning and calls apart, and `answers` shapes them.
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
    yield from import_module("workers.text.chat.upstream").warm(kind, architecture)


def serve(spec: LoadSpec, host: Host) -> None:
    from workers.runtime.server import listen
    from workers.text.chat.api import TextApi

    listen(TextApi(spec, host).routes, spec, host)
