"""What the router and a built-in worker say to each other. The router imports this, so it is standard library only.

The two share a socket that carries one JSON object a line, each with an `op`.

From the router:

    warm {targets: [[kind, architecture or null], ...]}   import these, the first one first
    load {spec}                                           sent once
    allow {serial, bytes, most_bytes, coming, make_way}   the worker's charge: see below
    shed {bytes}                                          free this much of its cache, and then `want` or `rest`
    save {seconds}                                        write cached prompts to the prompt store, within this time
    forget                                                drop every cached prompt

From the worker:

    warmed {working_set_bytes}                            no import is left to do
    ready {working_set_bytes, device}                     weights in memory, socket listening; on `gpu` or `cpu`
    progress                                              tokens or audio were produced
    want {serial, bytes, least_bytes, cached_bytes, waiting}       it asks for a charge; `waiting` requests are held up
    rest {serial, bytes, cached_bytes}                    it is idle at this size, and gives up the rest of its charge
    usage {call, key, prompt_tokens, cached_tokens, generated_tokens, generation_seconds, audio_seconds}
                                                          what a request used; sent before its answer's last byte
    store {event: "save", "hit" or "miss"}                the prompt store was used
    saved {entries, tokens, bytes}                        the answer to `save`
    failed {message}                                      the worker is about to exit

A `want` has two sizes. `bytes` is what the worker would like, and is granted only from room that is free. `least_bytes`
is what it can't go on without, even in its smallest steps and with no cache, and only for that is room made.
`cached_bytes` is the part of its size that it would free on `shed`. A `want` below the charge lowers the charge.

Sizes are of the whole process. Each `want` and `rest` replaces the one before, and has a higher `serial`. The router
answers each with `allow`, and sends another whenever the answer changes. `serial` names the latest that it has seen.
`bytes` is what the worker may hold, and `most_bytes` the most that it could ever get (null for no limit). `coming` says
that room is being freed for it. `make_way` asks it to hand back the requests that wait for memory, so it can drain.
An answer that has begun can't be handed back. It is set aside, and the worker gives up its memory until there is room.

Requests travel apart from that, as HTTP on the unix socket that the spec names.
"""

import json
from dataclasses import dataclass, field
from typing import Any

# The model name as the client sent it, percent-encoded. Answers repeat it.
MODEL_HEADER = "X-MLX-Swap-Model"
# `high`, `normal` or `low`.
PRIORITY_HEADER = "X-MLX-Swap-Priority"
# Stands for the caller's key, and is absent without one. What one key's prompts left in a cache serves no other.
KEY_HEADER = "X-MLX-Swap-Key"
# A number for the request, which its `usage` repeats.
CALL_HEADER = "X-MLX-Swap-Call"
# The folder of the adapter that the client's alias names, percent-encoded.
ADAPTER_HEADER = "X-MLX-Swap-Adapter"
# On a text worker's streamed answer: the length of the prompt, which a dialect may have to give before the usage comes.
PROMPT_TOKENS_HEADER = "X-MLX-Swap-Prompt-Tokens"
# On a worker's 503: it has not begun the request, and the router is to queue it again.
HANDED_BACK_HEADER = "X-MLX-Swap-Handed-Back"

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
    charge_bytes: int | None = None  # what it may hold at first; None where no scheduler answers `want`
    prompt_store: str | None = None  # this model's folder for saved prompts; None saves nothing
    prompt_store_bytes: int = 0  # the limit for the folder above that one, which all models share


def encode(op: str, **fields: Any) -> bytes:
    return json.dumps({"op": op, **fields}).encode() + b"\n"
