"""Everything below the tokens: loading with mlx-lm or mlx-vlm, the batch, memory, and cached and saved prompts.

    interface           what the chat API sees
    loop                loads the model, takes orders, and plans and runs one step after another
    jobs                the orders, and where each one is
    planner             decides the next step. It is pure, and `runner` carries the step out
    cache               what was computed of earlier prompts: a tree of blocks, in memory and on disk
    costs, charge       what a step takes, and whether the worker may take it
    batch, sampling     one step of the answers
    adapters            the LoRAs, of which each row of a step may have its own
    backend, lm, vlm    what differs between the two libraries; `layers` is the state that both keep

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
        f"{__name__}.vlm",
    ),
}


def warm(kind: str, architecture: str | None) -> Iterator[object]:
    for name in (*_IMPORTS[kind], f"{__name__}.loop"):
        yield import_module(name)
    if architecture is not None:
        yield import_module(_IMPORTS[kind][-1]).import_architecture(architecture)


def load(spec: LoadSpec, host: Host, settings: EngineSettings) -> Engine:
    from workers.text.engine.loop import Loop

    return Loop(spec, host, settings, import_module(_IMPORTS[spec.kind][-1]).load)
