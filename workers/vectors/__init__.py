"""The `embedding` and `rerank` workers, on mlx-vlm's model classes."""

from collections.abc import Iterator
from importlib import import_module

from workers.contract.protocol import LoadSpec
from workers.runtime.host import Host
from workers.text import huggingface

# The largest parts of mlx-vlm's own imports come first, so that a load can cut in between them.
_IMPORTS = ("transformers.processing_utils", "transformers.models.auto.processing_auto", "mlx_vlm")


def warm(architecture: str | None) -> Iterator[object]:
    yield from huggingface.warm(architecture)
    for name in _IMPORTS:
        yield import_module(name)
    yield import_module("workers.vectors.api").warm()
    if architecture is not None:
        yield import_module("workers.vectors.upstream").import_architecture(architecture)


def serve(spec: LoadSpec, host: Host) -> None:
    from workers.runtime.server import listen
    from workers.vectors.api import VectorApi

    listen(VectorApi(spec, host).routes, spec, host)
