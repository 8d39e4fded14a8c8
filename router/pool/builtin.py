"""A built-in worker, which starts as a spare and is then told what to load."""

import asyncio
import contextlib
import dataclasses
import json
import os
import shutil
import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from router.models import blas
from router.models.plan import LoadPlan
from router.pool.endpoint import Endpoint
from router.pool.worker import Worker
from router.processes.launcher import PYTHON_MODULE
from router.processes.process import Process
from workers.contract import protocol

_ENVIRONMENT = {"TRANSFORMERS_NO_ADVISORY_WARNINGS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


class BuiltinWorker(Worker):
    def __init__(self, *args: Any, on_working_set: Callable[[int], None], on_warmed: Callable[[], None]) -> None:
        super().__init__(*args)
        self._on_working_set, self._on_warmed = on_working_set, on_warmed
        self._control: socket.socket | None = None
        self._folder: Path | None = None
        self._unfinished = b""
        self._ready = asyncio.Event()
        self._failure: str | None = None
        self.warmed = False

    def spawn(self, cwd: Path, env: Mapping[str, str], openblas: bool = True) -> None:
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        env = {**_ENVIRONMENT, **env}
        if openblas and (library := blas.openblas()):
            env.setdefault("OPENBLAS_THREAD_TIMEOUT", os.environ.get("OPENBLAS_THREAD_TIMEOUT", blas.SPIN_EXPONENT))
            env["LD_PRELOAD"] = f"{library} {env.get('LD_PRELOAD', os.environ.get('LD_PRELOAD', ''))}".strip()
        with theirs:
            command = [*PYTHON_MODULE, "workers", str(theirs.fileno())]
            self.process = Process(self.launcher, self.owner, command, env, cwd, self.take_lines, [theirs.fileno()])
        asyncio.get_running_loop().add_reader(self._control.fileno(), self._receive)

    def warm(self, targets: list[tuple[str, str | None]]) -> None:
        if self._control:
            self.warmed = False
            with contextlib.suppress(OSError):  # it has died, which is reported in its own right
                self._control.sendall(protocol.encode("warm", targets=targets))

    def launch(self, plan: LoadPlan) -> None:
        self.spawn(plan.model.base, plan.model.entry.env, blas.is_wanted(plan.model))

    async def load(self, plan: LoadPlan) -> None:
        model, entry = plan.model, plan.model.entry
        assert plan.located.kind and self._control
        self._folder = self.launcher.make_folder(self.owner)
        socket_path = str(self._folder / "http.sock")
        self.endpoint = Endpoint.unix(socket_path)
        spec = protocol.LoadSpec(
            name=model.name,
            kind=plan.located.kind,
            path=str(plan.located.folder),
            socket_path=socket_path,
            repo_id=None if model.folder else entry.model,
            options={key: value for key, value in entry.options.items() if key not in blas.OPTIONS},
            float32=plan.float32,
            wired_limit_bytes=plan.expected_bytes if entry.wire_memory else 0,
            trust_remote_code=entry.trust_remote_code,
            allow_paths=None if model.allow_paths is None else list(model.allow_paths),
            allow_remote_media=model.allow_remote_media,
        )
        with contextlib.suppress(OSError):
            message = protocol.encode("load", spec=dataclasses.asdict(spec))
            await asyncio.get_running_loop().sock_sendall(self._control, message)
        await self._ready.wait()

    async def wait_for_death(self) -> str:
        assert self.process
        await self.process.exited.wait()
        self._receive()
        if self._failure:
            return f"{self.process.describe_exit()}: {self._failure}"
        return f"{self.process.describe_exit()}.{self.start_hint()}"

    async def close(self) -> None:
        if self._control:
            asyncio.get_running_loop().remove_reader(self._control.fileno())
            self._control.close()
            self._control = None
        if self._folder:  # a killed worker leaves its uploads there
            await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)
        await super().close()

    def _receive(self) -> None:
        assert self._control
        try:
            data = self._control.recv(256 * 1024)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            asyncio.get_running_loop().remove_reader(self._control.fileno())
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        for message in map(json.loads, lines):
            if message.get("working_set_bytes"):
                self._on_working_set(message["working_set_bytes"])
            match message["op"]:
                case "progress":
                    self.progress_at = self.clock.now()
                case "warmed":
                    self.warmed = True
                    self._on_warmed()
                case "ready":
                    self._ready.set()
                case "failed":
                    self._failure = " ".join(message["message"].split())[:1000]
