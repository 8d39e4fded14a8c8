"""A worker that is any other server, started from a `command` and probed until it answers."""

import asyncio

import aiohttp

from router.config.schema import Entry
from router.config.variables import PORT, PROMPT_STORE
from router.models import llama_cpp
from router.models.sizing import LoadPlan
from router.pool.endpoint import Endpoint
from router.pool.llama_slots import Slots, SlotsWorker
from router.pool.store import SaveTotals
from router.processes.process import Process

# The pause between probes is this share of the time waited so far, which bounds what probing adds to any start.
PAUSE_SHARE = 0.02
SHORTEST_PAUSE_SECONDS = 0.005
LONGEST_PAUSE_SECONDS = 0.25
PROBE_TIMEOUT = aiohttp.ClientTimeout(total=10)
DAEMON_POLL_SECONDS = 0.5


class CommandWorker(SlotsWorker):
    _port = 0
    _last_probe = ""

    async def launch(self, plan: LoadPlan) -> None:
        entry, launcher = plan.model.entry, self.context.launcher
        self._port = launcher.take_port()
        self.endpoint = Endpoint.tcp(f"http://127.0.0.1:{self._port}")
        words, folder = list(entry.command or ()), None
        wants_store = any(PROMPT_STORE in word for word in (*words, *entry.env.values()))
        if wants_store or llama_cpp.is_served(plan.model):
            if not wants_store:
                words += ["--slot-save-path", PROMPT_STORE]  # without it, llama-server won't erase a slot either
            elif entry.prompt_store:
                folder = await self.context.store.folder_for(self.name)
            if folder or llama_cpp.is_served(plan.model):
                self.slots = Slots(self, plan.model, folder)
            # llama-server won't start without the folder, even when nothing is to be saved there.
            folder = folder or launcher.make_folder(self.owner)

        def fill(word: str) -> str:
            return word.replace(PORT, str(self._port)).replace(PROMPT_STORE, str(folder))

        command = [fill(word) for word in words]
        env = {name: fill(value) for name, value in entry.env.items()}
        self.process = Process(launcher, self.owner, command, env, plan.model.base, self.take_lines)

    async def load(self, plan: LoadPlan) -> None:
        await self._wait_until_healthy(plan.model.entry)
        if self.slots:
            await self.slots.restore()

    async def save_prompts(self, seconds: float) -> SaveTotals:
        return await self.slots.save(seconds) if self.slots else SaveTotals()

    async def forget_prompts(self) -> None:
        if self.slots:
            await self.slots.erase()

    async def _wait_until_healthy(self, entry: Entry) -> None:
        assert self.endpoint
        url = self.endpoint.url(entry.health_path)
        headers = {"Authorization": f"Bearer {entry.api_key}"} if entry.api_key else {}
        while True:
            try:
                probe = self.endpoint.session.get(url, headers=headers, timeout=PROBE_TIMEOUT, allow_redirects=False)
                async with probe as answer:
                    if 200 <= answer.status < 300:
                        return
                    self._last_probe = f" Its health_path, {entry.health_path}, answered {answer.status}."
            except (aiohttp.ClientError, OSError):
                self._last_probe = f" Nothing answered on 127.0.0.1:{self._port}."
            pause = (self.clock.now() - self.started_at) * PAUSE_SHARE
            await asyncio.sleep(min(LONGEST_PAUSE_SECONDS, max(SHORTEST_PAUSE_SECONDS, pause)))

    def start_hint(self) -> str:
        return self._last_probe + super().start_hint()

    async def wait_for_death(self) -> str:
        assert self.process
        await self.process.exited.wait()
        # A wrapper may leave the real server running in the background and exit happily.
        while self.process.status == 0 and await self.process.has_members():
            await asyncio.sleep(DAEMON_POLL_SECONDS)
        return f"{self.process.describe_exit()}.{super().start_hint()}"

    async def close(self) -> None:
        self.context.launcher.release_port(self._port)
        await super().close()
