"""Everything below the tokens: loading with mlx-lm or mlx-vlm, the batch, memory, and cached and saved prompts.

    interface                        what the chat API sees; `threaded` implements it
    backend, lm, vlm, vlm_*          what differs between the two libraries
    loop                             the inference thread, and what it does when memory runs out
    admission, prefill, answering    the three stages of a `job`, which share the `floor`
    batch, sampling, caches          one step of the answers
    costs, headroom                  what a piece of work takes, and whether the charge covers it
    keys, prompts, store             cached prompts, in memory and on disk

The engine runs its own loop, and not a library's, because it must know what each step takes before it takes it.
"""

from collections.abc import Iterator
from importlib import import_module

from workers.contract.protocol import LoadSpec
from workers.runtime.host import Host
from workers.text.engine.interface import Engine, EngineSettings

# The largest parts of each library's own imports come first, so that a load can cut in between them.
_IMPORTS = {
    "chat": ("mlx_lm", f"{__name__}.lm"),
    "vlm": (
        "transformers.processing_utils",
        "transformers.models.auto.processing_auto",
        "mlx_vlm",
        f"{__name__}.vlm_loading",
    ),
}


def warm(kind: str, architecture: str | None) -> Iterator[object]:
    for name in (*_IMPORTS[kind], f"{__name__}.threaded"):
        yield import_module(name)
    if architecture is not None:
        yield import_module(_IMPORTS[kind][-1]).import_architecture(architecture)


def load(spec: LoadSpec, host: Host, settings: EngineSettings) -> Engine:
    from workers.text.engine.threaded import ThreadedEngine

    return ThreadedEngine(spec, host, settings, import_module(_IMPORTS[spec.kind][-1]).load)
