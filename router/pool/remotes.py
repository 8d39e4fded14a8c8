"""The servers of `url` models: whether each answers, and what it says of its models.

Any answer counts as life, whatever its status. Some servers answer nothing else while they work on a request, so
silence ends a running request only on a server that is known to do better.
"""

import asyncio
import contextlib
import json
import math
from collections.abc import Callable, Iterable

from router import tasks
from router.clock import Clock
from router.config import Model
from router.config.schema import NO_HEALTH_CHECK, Entry
from router.errors import ApiError
from router.journal import Happening, Journal, What
from router.pool.endpoint import BROKEN, Endpoint, NotConnected
from router.pool.lease import Lease
from router.units import format_duration
from workers.contract.kinds import KINDS

SILENCE_SECONDS = 5.0
BUSY_PAUSE_SECONDS = 1.0  # between checks while requests run there, or it is down
IDLE_PAUSE_SECONDS = 10.0
FRESH_SECONDS = 2.0  # a request waits for a check if the last is older
LARGEST_LISTING_BYTES = 10**7

_Key = tuple[str | None, str | None, str | None]


class Remotes:
    def __init__(self, clock: Clock, journal: Journal, on_change: Callable[[], None]) -> None:
        self._clock, self._journal, self._on_change = clock, journal, on_change
        self._servers: dict[_Key, _Server] = {}

    def follow(self, models: Iterable[Model]) -> None:
        """Check these models' servers from now on, and no others once their requests have ended."""
        wanted = {self._server(model) for model in models if model.entry.url}
        for server in self._servers.values():
            server.is_listed = server in wanted

    def admit(self, lease: Lease) -> None:
        self._server(lease.model).admit(lease)

    def release(self, lease: Lease) -> None:
        if server := self._servers.get(_key(lease.model.entry)):
            server.release(lease)

    def problem(self, model: Model) -> str | None:
        server = self._servers.get(_key(model.entry))
        return _cannot_reach(model, server.problem) if server and server.problem else None

    def kind(self, model: Model) -> str | None:
        server = self._servers.get(_key(model.entry))
        return server.kinds.get(model.entry.upstream_model or model.name) if server else None

    async def close(self) -> None:
        for task in (running := [server.task for server in self._servers.values()]):
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)

    def _server(self, model: Model) -> "_Server":
        if (key := _key(model.entry)) not in self._servers:
            self._servers[key] = _Server(model, self._clock, self._tell, lambda: self._servers.pop(key))
        return self._servers[key]

    def _tell(self, model: Model, problem: str | None) -> None:
        message = _cannot_reach(model, problem) if problem else f"the server of {model.name} answers again"
        self._journal.record(Happening(What.NOTICE, message, model.name))
        self._on_change()


class _Server:
    def __init__(
        self, model: Model, clock: Clock, tell: Callable[[Model, str | None], None], forget: Callable[[], object]
    ) -> None:
        entry = model.entry
        self._model, self._clock, self._tell, self._forget = model, clock, tell, forget
        self._endpoint = Endpoint.tcp(entry.url or "")
        self._headers = {"Authorization": f"Bearer {entry.api_key}"} if entry.api_key else {}
        self._is_checked = entry.health_path != NO_HEALTH_CHECK
        self._always_answers = "health_path" in entry.model_fields_set
        self._waiting: set[Lease] = set()
        self._running: set[Lease] = set()
        self._heard_at = self._listed_at = -math.inf
        self._is_silent = False
        self._wake = asyncio.Event()
        self.is_listed = True
        self.problem: str | None = None
        self.kinds: dict[str, str] = {}
        self.task = tasks.spawn(self._run())

    def admit(self, lease: Lease) -> None:
        is_fresh = self._running or self._clock.now() - self._heard_at < FRESH_SECONDS
        if self._is_silent:
            self._refuse([lease])
        elif not self._is_checked or (not self.problem and (is_fresh or self._always_answers)):
            self._grant(lease)
        else:
            self._waiting.add(lease)
        if self._waiting or not is_fresh:
            self._wake.set()

    def release(self, lease: Lease) -> None:
        self._waiting.discard(lease)
        self._running.discard(lease)

    def _grant(self, lease: Lease) -> None:
        self._running.add(lease)
        lease.grant(self._endpoint, None)

    def _refuse(self, leases: Iterable[Lease]) -> None:
        for lease in list(leases):
            lease.end(ApiError(502, "worker_unreachable", _cannot_reach(lease.model, self.problem)))

    async def _run(self) -> None:
        try:
            while self.is_listed or self._running or self._waiting:
                if self._is_checked and (self._always_answers or not self._running):
                    await self._check()
                self._wake.clear()
                waiting, self._waiting = self._waiting, set()
                if self.problem:
                    self._refuse(waiting)
                for lease in () if self.problem else waiting:
                    self._grant(lease)
                await self._pause()
        finally:
            self._forget()
            await self._endpoint.close()

    async def _pause(self) -> None:
        began = self._clock.now()
        while not self._wake.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(BUSY_PAUSE_SECONDS):
                    await self._wake.wait()
            if self._running or self.problem or self._clock.now() - began >= IDLE_PAUSE_SECONDS:
                return

    async def _check(self) -> None:
        before, problem, is_silent = self.problem, None, False
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                (await self._endpoint.send("GET", self._model.entry.health_path, self._headers, None)).close()
        except TimeoutError:
            if self._running and not self._always_answers:
                return
            problem, is_silent = f"its server has been silent for {format_duration(SILENCE_SECONDS)}", True
        except NotConnected as error:
            problem = str(error)
        except BROKEN:
            pass  # something is there, and a request will tell more
        self.problem, self._is_silent = problem, is_silent
        if is_silent:
            self._refuse(self._running)
        if problem:
            self._listed_at = -math.inf
        else:
            self._heard_at = self._clock.now()
            # Another router learns a model's kind only when it has downloaded it.
            if self._listed_at == -math.inf or (
                self._always_answers and self._heard_at - self._listed_at > IDLE_PAUSE_SECONDS
            ):
                await self._read_listing()
        if bool(before) != bool(problem):
            self._tell(self._model, problem)

    async def _read_listing(self) -> None:
        self._listed_at, data = self._clock.now(), b""
        with contextlib.suppress(NotConnected, *BROKEN, ValueError, LookupError, TypeError, AttributeError):
            async with asyncio.timeout(SILENCE_SECONDS):
                async with await self._endpoint.send("GET", "/v1/models", self._headers, None) as response:
                    while len(data) < LARGEST_LISTING_BYTES and (piece := await response.content.readany()):
                        data += piece
            cards = json.loads(data)["data"]
            self.kinds = {card["id"]: card["kind"] for card in cards if card.get("kind") in KINDS}
            self._always_answers |= any(card.get("owned_by") in ("mlx-swap", "llamacpp") for card in cards)


def _key(entry: Entry) -> _Key:
    return entry.url, entry.api_key, entry.health_path if "health_path" in entry.model_fields_set else None


def _cannot_reach(model: Model, problem: str | None) -> str:
    return f"{model.name!r} can't be reached: {problem}"
