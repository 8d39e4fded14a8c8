"""What a kind's module may ask of the process that it runs in."""

import contextlib
import os
import select
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import mlx.core as mx

from workers.contract import protocol
from workers.runtime import limits
from workers.runtime.allowance import Allowance

PROGRESS_INTERVAL_SECONDS = 0.25


def is_ready(connection: socket.socket, events: int) -> bool:
    # Not select.select, which fails on a descriptor above 1023. A busy router hands down such a one.
    poller = select.poll()
    poller.register(connection, events)
    return bool(poller.poll(0))


class Host:
    """Every method may be called from any thread."""

    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._send_lock = threading.Lock()
        self.progress_at = 0.0
        self._on_stop: list[Callable[[], object]] = []
        self.stopping = threading.Event()
        self.memory = Allowance(self.send, self.progress)
        # Has the inference thread run an action, after which it rests as it does after any work.
        self.post: Callable[[Callable[[], object]], None] = lambda action: None
        self._listeners: dict[str, Callable[..., object]] = {
            "allow": self.memory.allow,
            "save": lambda seconds: self.send("saved", entries=0, tokens=0, bytes=0),
            "forget": lambda: None,
            "shed": lambda bytes: None,
        }

    def on(self, op: str, callback: Callable[..., object]) -> None:
        """Call `callback` with the fields of each such message. It runs on the main thread, and must not block."""
        self._listeners[op] = callback

    def receive(self, op: str, **fields: Any) -> None:
        self._listeners[op](**fields)

    def send(self, op: str, **fields: Any) -> None:
        # A broken socket means that the router is gone, which the main thread sees and acts on.
        with self._send_lock, contextlib.suppress(OSError):
            self._control.sendall(protocol.encode(op, **fields))

    def ready(self) -> None:
        self.memory.loaded()
        self.send("ready", working_set_bytes=limits.working_set_bytes(), device=mx.default_device().type.name)

    def progress(self) -> None:
        """Hold off the router's stall clock. Cheap enough to call for every token."""
        now = time.monotonic()
        if now - self.progress_at >= PROGRESS_INTERVAL_SECONDS:
            self.progress_at = now
            # Inference doesn't wait for a router that is slow to read: the next report will do.
            with contextlib.suppress(OSError, ValueError):
                if is_ready(self._control, select.POLLOUT):
                    self.send("progress")

    def on_stop(self, callback: Callable[[], object]) -> None:
        """Run `callback` before the process exits, to end inference. It must return within about a second."""
        self._on_stop.append(callback)

    def fail(self, message: str) -> NoReturn:
        """Exit, so that the router replaces this worker and can tell clients why."""
        if self.stopping.is_set():
            raise SystemExit  # a thread that the stop itself has ended
        self.send("failed", message=message)
        self.exit(1)

    def exit(self, status: int) -> NoReturn:
        self.stopping.set()
        for callback in [*self._on_stop, limits.release]:
            try:
                callback()
            except Exception:
                traceback.print_exc()
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        # The interpreter's own shutdown takes half a second with these libraries, and a swap waits for it.
        os._exit(status)
