"""A built-in worker, which starts as a spare and is then told what to load."""

import asyncio
import dataclasses
import json
import os
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from router import tasks
from router.errors import OUTPUT_MARK
from router.journal import StoreUsed, Usage, Used
from router.models import blas
from router.models.sizing import LoadPlan
from router.pool.endpoint import Endpoint
from router.pool.store import SaveTotals
from router.pool.worker import Context, Worker
from router.processes.channel import Channel
from router.processes.launcher import PYTHON_MODULE
from router.processes.output import Output
from router.processes.process import Process
from router.scheduler import commands, events
from workers.contract import protocol
from workers.contract.kinds import KINDS

ImportTarget = tuple[str, str | None]  # a kind and an architecture to import for

_ENVIRONMENT = {"TRANSFORMERS_NO_ADVISORY_WARNINGS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


class BuiltinWorker(Worker):
    asks_for_memory = True

    def __init__(self, worker_id: int, context: Context, output: Output) -> None:
        super().__init__(worker_id, context, output)
        self._channel: Channel | None = None
        self._folder: Path | None = None
        self._ready = asyncio.Event()
        self._saved: asyncio.Queue[SaveTotals] = asyncio.Queue()
        self._failure: str | None = None
        self._serial = 0  # of its latest `want` or `rest`
        self._allowed_bytes = 0
        self._has_store = False
        self.is_lean = False  # as a spare, it has room for one model's imports only
        self.warming_since: float | None = None
        self._imports: set[ImportTarget] = set()

    @property
    def warmed(self) -> bool:
        return self.warming_since is None

    def spawn(self, cwd: Path, env: Mapping[str, str], openblas: bool = True) -> None:
        env = {**_ENVIRONMENT, **env}
        if openblas and (library := blas.openblas()):
            env.setdefault("OPENBLAS_THREAD_TIMEOUT", os.environ.get("OPENBLAS_THREAD_TIMEOUT", blas.SPIN_EXPONENT))
            env["LD_PRELOAD"] = f"{library} {env.get('LD_PRELOAD', os.environ.get('LD_PRELOAD', ''))}".strip()
        self._channel = Channel(self._take_line)
        with self._channel.far_end as theirs:
            command, passed = [*PYTHON_MODULE, "workers", str(theirs.fileno())], [theirs.fileno()]
            self.process = Process(self.context.launcher, self.owner, command, env, cwd, self.take_lines, passed)

    def has_imported(self, targets: list[ImportTarget]) -> bool:
        return self.warmed and self._imports.issuperset(targets)

    def warm(self, targets: list[ImportTarget]) -> None:
        if not self.has_imported(targets):
            self._imports.update(targets)
            self.warming_since = self.clock.now()
            self._send("warm", targets=targets)

    async def launch(self, plan: LoadPlan) -> None:
        if self.process:
            self.process.resume()
        else:
            self.spawn(plan.model.base, plan.model.entry.env, blas.is_wanted(plan.model))

    async def load(self, plan: LoadPlan) -> None:
        model, entry, store = plan.model, plan.model.entry, self.context.store
        assert plan.located.kind
        self._folder = self.context.launcher.make_folder(self.owner)
        socket_path = str(self._folder / "http.sock")
        self.endpoint = Endpoint.unix(socket_path)
        prompts = await store.folder_for(model.name) if _saves_prompts(plan) else None
        self._has_store = prompts is not None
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
            charge_bytes=plan.expected_bytes,
            prompt_store=str(prompts) if prompts else None,
            prompt_store_bytes=store.limit_bytes if prompts else 0,
        )
        self._send("load", spec=dataclasses.asdict(spec))
        await self._ready.wait()

    def allow(self, allowed: commands.Allow) -> None:
        self._allowed_bytes = allowed.size_bytes
        sizes = {"bytes": allowed.size_bytes, "most_bytes": allowed.most_bytes}
        self._send("allow", serial=self._serial, **sizes, coming=allowed.coming, make_way=allowed.make_way)

    def shed(self, size_bytes: int) -> None:
        self._send("shed", bytes=size_bytes)

    async def save_prompts(self, seconds: float) -> SaveTotals:
        if not self._has_store:
            return SaveTotals()
        self._send("save", seconds=seconds)
        return await self._saved.get()

    def catch_up(self) -> None:
        if self._channel:
            self._channel.receive()

    async def forget_prompts(self) -> None:
        self._send("forget")

    async def wait_for_death(self) -> str:
        assert self.process and self._channel
        await self.process.exited.wait()
        self._channel.receive()
        if self._failure:
            return f"{self.process.describe_exit()}.{OUTPUT_MARK}{self._failure}"
        return f"{self.process.describe_exit()}.{self.start_hint()}"

    async def close(self) -> None:
        if self._channel:
            self._channel.close()
        await super().close()
        if self._folder:  # a killed worker leaves its uploads there
            await self.context.launcher.in_own_thread(partial(shutil.rmtree, self._folder, ignore_errors=True))

    def _send(self, op: str, **fields: Any) -> None:
        if self._channel:
            self._channel.send(protocol.encode(op, **fields))

    def _take_line(self, line: bytes) -> None:
        with tasks.logging_errors(f"reading a message from {self.name}"):
            self._take(json.loads(line))

    def _take(self, message: dict[str, Any]) -> None:
        context = self.context
        if message.get("working_set_bytes"):
            context.set_working_set(message["working_set_bytes"])
        match message.pop("op"):
            case "progress":
                self.progress_at = self.clock.now()
            case "want":
                self._serial = message["serial"]
                size, least, cached = (
                    message["bytes"],
                    message.get("least_bytes", message["bytes"]),
                    message.get("cached_bytes", 0),
                )
                if size < self._allowed_bytes:
                    self.measured_bytes, self.shrank_at = min(self.measured_bytes, size), self.clock.now()
                context.dispatch(events.Wants(self.id, size, least, message["waiting"], cached))
            case "rest":
                self._serial, self.measured_bytes = message["serial"], message["bytes"]
                self.shrank_at = self.clock.now()
                context.dispatch(events.Rests(self.id, message["bytes"], message.get("cached_bytes", 0)))
            case "usage":
                context.report(Used(self.name, message.pop("key"), message.pop("call"), Usage(**message)))
            case "store":
                context.report(StoreUsed(self.name, message["event"]))
            case "saved":
                self._saved.put_nowait(SaveTotals(message["entries"], message["tokens"], message["bytes"]))
            case "warmed":
                self.warming_since = None
                context.dispatch(events.Warmed(self.id))
            case "ready":
                self.device = message.get("device")
                self._ready.set()
            case "failed":
                self._failure = " ".join(message["message"].split())[:1000]


def _saves_prompts(plan: LoadPlan) -> bool:
    entry = plan.model.entry
    is_text = plan.located.kind is not None and "/v1/chat/completions" in KINDS[plan.located.kind].routes
    return is_text and entry.prompt_store and entry.options.get("prompt_cache_bytes") != 0
