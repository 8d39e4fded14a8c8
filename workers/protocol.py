"""What the router and a built-in worker say to each other. The router imports this, so it is standard library only.

The two share a socket that carries one JSON object a line, each with an `op`:

    router -> worker   warm {targets: [[kind, architecture or null], ...]}   import these, the first one first
                       load {spec}                                           sent once
    worker -> router   warmed {working_set_bytes}                            no import is left to do
                       ready {working_set_bytes}                             weights in memory, socket listening
                       progress                                              tokens or audio were produced
                       failed {message}                                      the worker is about to exit

Requests travel apart from that, as HTTP on the unix socket that the spec names.
"""

import json
from dataclasses import dataclass, field
from typing import Any

# The model name as the client sent it, percent-encoded. Answers repeat it.
MODEL_HEADER = "X-MLX-Swap-Model"

# Text frames on a WebSocket that bracket an utterance or an answer. The router consumes them.
SOCKET_BUSY = "\x00busy"
SOCKET_IDLE = "\x00idle"


@dataclass(frozen=True)
class LoadSpec:
    """The one model that a worker serves, and what requests to it may do."""

    name: str
    kind: str
    path: str  # a local folder that is already complete
    socket_path: str
    repo_id: str | None = None  # where `path` came from, for files that a model fetches on demand
    options: dict[str, Any] = field(default_factory=dict)
    float32: bool = False  # widen half-precision weights, for OpenBLAS
    wired_limit_bytes: int = 0
    trust_remote_code: bool = False
    allow_paths: list[str] | None = None  # absolute folders or globs; None allows every file
    allow_remote_media: bool = False


def encode(op: str, **fields: Any) -> bytes:
    return json.dumps({"op": op, **fields}).encode() + b"\n"
