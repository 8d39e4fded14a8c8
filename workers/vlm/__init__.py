"""The `vlm`, `embedding` and `rerank` workers, on mlx-vlm."""

from collections.abc import Iterator
from importlib import import_module

from workers.contract.protocol import LoadSpec
from workers.host import Host
from workers.text import huggingface

# The largest parts of mlx-vlm's own imports come first, so that a load can cut in between them.
_IMPORTS = (
    "transformers.processing_utils",
    "transformers.models.auto.processing_auto",
    "mlx_vlm",
    "fastapi",
    "psutil",
    "mlx_vlm.server",
    "workers.text.server",
    "workers.vlm.api",
    "workers.vlm.vectors",
)


def warm(architecture: str | None) -> Iterator[object]:
    yield from huggingface.warm(architecture)
    for name in _IMPORTS:
        yield import_module(name)
    if architecture is not None:
        yield import_module("workers.vlm.upstream").import_architecture(architecture)


def serve(spec: LoadSpec, host: Host) -> None:
    from workers.text.server import listen
    from workers.vlm.api import VlmApi
    from workers.vlm.vectors import VectorApi

    api = VlmApi(spec, host) if spec.kind == "vlm" else VectorApi(spec, host)
    listen(api.answer, spec, host)
