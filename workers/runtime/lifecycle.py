"""A built-in worker's life: import while waiting as the spare, load one model, serve until told to stop."""

import gc
import importlib
import json
import select
import selectors
import signal
import socket
import threading
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

from workers.contract.kinds import KINDS
from workers.contract.protocol import LoadSpec
from workers.runtime import limits, transformers_index
from workers.runtime.host import Host, is_ready


def run(control: socket.socket) -> NoReturn:
    host = Host(control)
    limits.install()
    transformers_index.install()
    # Imports make many objects and little garbage; collecting among them only slows the start.
    gc.disable()
    spec = _warm_until_loaded(control, host)
    if spec is not None:
        gc.freeze()
        gc.enable()
        host.memory.begin(spec.charge_bytes)
        # The main thread stays free of MLX work, so it can act on SIGTERM in the middle of a load or an answer.
        signal.signal(signal.SIGTERM, lambda *_: None if host.stopping.is_set() else host.exit(0))
        threading.Thread(target=_serve, args=(spec, host), name="serve", daemon=True).start()
        _listen_to_router(control, host)
    host.exit(0)


def _listen_to_router(control: socket.socket, host: Host) -> None:
    """Returns when the router has gone."""
    # A signal that lands on another thread doesn't interrupt this one's wait, but it does write to this socket.
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno())
    selector = selectors.DefaultSelector()
    for connection in (control, woken):
        selector.register(connection, selectors.EVENT_READ)
    unfinished = b""
    while True:
        for key, _ in selector.select():
            if key.fileobj is woken:
                woken.recv(64)
                continue
            try:
                data = control.recv(64 * 1024)
            except OSError:
                return
            if not data:
                return
            *lines, unfinished = (unfinished + data).split(b"\n")
            for line in lines:
                host.receive(**json.loads(line))


def _warm_until_loaded(control: socket.socket, host: Host) -> LoadSpec | None:
    """Import one step at a time, so that a load waits for one import at most. None if the router has gone."""
    steps: list[Iterator[object]] = []
    with control.makefile("rb", buffering=0) as lines:
        while True:
            if steps and not is_ready(control, select.POLLIN):
                if next(steps[0], StopIteration) is StopIteration:
                    steps.pop(0)
                if not steps:
                    host.send("warmed", working_set_bytes=limits.working_set_bytes())
                continue
            line = lines.readline()
            if not line:
                return None
            message: dict[str, Any] = json.loads(line)
            if message["op"] == "load":
                return LoadSpec(**message["spec"])
            if message["op"] == "warm":
                steps.insert(0, _warm(message["targets"]))


def _warm(targets: list[tuple[str, str | None]]) -> Iterator[object]:
    for kind, architecture in targets:
        try:
            yield from importlib.import_module(KINDS[kind].module).warm(architecture)
        except Exception as error:
            # The load that needs this import will fail on it too, and report it to the client.
            print(f"could not import {architecture or kind} ahead of time: {error!r}", flush=True)


def _serve(spec: LoadSpec, host: Host) -> None:
    try:
        limits.begin_load(spec.wired_limit_bytes)
        importlib.import_module(KINDS[spec.kind].module).serve(spec, host)
    except BaseException as error:
        if not host.stopping.is_set():
            traceback.print_exc()
        host.fail(f"{type(error).__name__}: {error}")
    host.fail("the worker's server stopped")
