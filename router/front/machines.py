"""The routers behind the front: whether each is up, its latest report, and asking them on a client's behalf."""

import asyncio
import contextlib
import json
import logging
import os
import re
import socket
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode, urlsplit

import aiohttp
from pydantic import TypeAdapter, ValidationError

from router.config import ConfigError
from router.errors import ApiError
from router.front.protocol import DECLINED_HEADER, OFFER_PATH, REPORT_PATH, Offer, Report
from router.pool.endpoint import BROKEN, Endpoint, NotConnected

log = logging.getLogger(__name__)

TICK_SECONDS = 0.25
# Silence is counted in ticks, so that a front that was itself asleep or held up doesn't blame the machines.
OUT_TICKS = 10  # it gets no new requests
CUT_TICKS = 16  # its running ones are ended; by then, those that were still connecting have gone elsewhere
POLL_SECONDS = 0.4
DEFAULT_PORT = 8000
MOST_MACHINES = 100

_REPORT, _OFFER = TypeAdapter(Report), TypeAdapter(Offer)


class Lost(ApiError):
    """A machine failed after it may have begun a request."""

    def __init__(self, machine: "Machine") -> None:
        super().__init__(502, "machine_failed", f"The machine {machine.name} stopped answering during this request.")


class _Unusable(Exception):
    """It answers, but the front can't use it."""


@dataclass(frozen=True)
class Reply:
    machine: "Machine"
    status: int
    headers: Mapping[str, str]
    body: bytes

    @classmethod
    async def read(cls, machine: "Machine", response: aiohttp.ClientResponse) -> "Reply":
        status = int(response.headers.get(DECLINED_HEADER, response.status))
        return cls(machine, status, response.headers, await response.read())

    @property
    def is_ok(self) -> bool:
        return self.status < 300

    def json(self) -> Any:
        return json.loads(self.body)

    def offer(self) -> Offer:
        return _OFFER.validate_json(self.body)

    def error(self) -> ApiError:
        try:
            said = self.json()["error"]
            said = {"message": said} if isinstance(said, str) else said  # Ollama's shape
            return ApiError(self.status, said.get("code", "refused"), said["message"])
        except (ValueError, LookupError, TypeError):
            return ApiError(502, "machine_failed", f"{self.machine.name} answered {self.status}, not as a router does.")


def parse_addresses(urls: Iterable[str]) -> list[tuple[str, int]]:
    """Raises ConfigError."""
    addresses = []
    for url in urls:
        text = url.strip().rstrip("/").removesuffix("/v1")  # people paste the base URL that their client has
        try:
            parts = urlsplit(text if "://" in text else f"http://{text}")
            host, port = parts.hostname or "", parts.port
        except ValueError:
            host = ""
        if (
            not re.fullmatch(r"[\w.:-]+", host, re.ASCII)
            or parts.scheme != "http"
            or port == 0
            or re.search("[@?#]", text)
            or parts.path
        ):
            shown = re.sub(r"[^/]*@", "", url)[:200]
            raise ConfigError(
                f"{shown!r} is not a router's address, like http://studio.local:8000. A key goes in --api-key"
            )
        addresses.append((host, port or DEFAULT_PORT))
    if len(unique := list(dict.fromkeys(addresses))) > MOST_MACHINES:
        raise ConfigError(f"a front takes {MOST_MACHINES} routers at most")
    return unique


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def offer_path(route: str, name: str | None) -> str:
    return f"{OFFER_PATH}?{urlencode({'route': route} | ({} if name is None else {'model': name}), errors='replace')}"


class Machine:
    endpoint: Endpoint  # once it has been up

    def __init__(self, number: int, host: str, port: int, key: str | None, needs_keys: bool) -> None:
        self.number, self.host, self.port, self.name = number, host, port, authority(host, port)
        self.address: str | None = None
        self.report: Report | None = None  # while it is up
        self.problem: str | None = None  # while it is down
        self.own_headers = {"Host": self.name} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._needs_keys = needs_keys
        self._silent_ticks = 0
        self._waits: dict[asyncio.Timeout, int] = {}  # each ends at so many ticks of silence

    @property
    def state(self) -> str:
        return "down" if self.report is None else "closing" if self.report.is_closing else "up"

    @property
    def is_cut(self) -> bool:
        return self._silent_ticks >= CUT_TICKS

    async def follow(self, on_change: Callable[[], None]) -> None:
        """Keep `report` fresh. `on_change` is called when `state` changes."""
        clock = asyncio.create_task(self._count_silence(on_change))
        try:
            while True:
                await self._poll(on_change)
                await asyncio.sleep(POLL_SECONDS)
        finally:
            clock.cancel()
            if self.address:
                await self.endpoint.close()

    @contextlib.asynccontextmanager
    async def watching(self, ticks: int = CUT_TICKS) -> AsyncIterator[None]:
        """Raises Lost if the connection breaks in the block, or the machine falls silent."""
        try:
            async with asyncio.timeout(None) as wait:
                self._waits[wait] = ticks
                try:
                    yield
                finally:
                    self._waits.pop(wait, None)
        except BROKEN as error:  # which a timeout is too
            raise Lost(self) from error

    async def ask(self, method: str, raw_path: str, headers: Mapping[str, str]) -> Reply | None:
        """For a request with no body. None if the machine doesn't answer."""
        with contextlib.suppress(Lost, NotConnected):
            async with self.watching(OUT_TICKS), await self.endpoint.send(method, raw_path, headers, None) as response:
                return await Reply.read(self, response)
        return None

    async def _poll(self, on_change: Callable[[], None]) -> None:
        try:
            if self.report is None:
                await self._look_up()
            async with asyncio.timeout(CUT_TICKS * TICK_SECONDS):
                async with await self.endpoint.send("GET", REPORT_PATH, self.own_headers, None) as response:
                    reply = await Reply.read(self, response)
            self._silent_ticks = 0
            self._become(self._read_report(reply), None, on_change)
        except TimeoutError:
            pass  # the ticks have told
        except (_Unusable, NotConnected, UnicodeError, *BROKEN) as error:
            self._become(None, _cause(error), on_change)

    async def _look_up(self) -> None:
        """The front does it for HAProxy too, since a sleeping Mac has no address and may wake with another."""
        found = await asyncio.get_running_loop().getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        address = str(min(found, key=lambda info: info[0] != socket.AF_INET)[4][0])
        if address != self.address:
            if self.address:
                await self.endpoint.close()
            self.address, self.endpoint = address, Endpoint.tcp(f"http://{authority(address, self.port)}", 1.0)

    def _read_report(self, reply: Reply) -> Report:
        if reply.status == 401:
            raise _Unusable("it needs one of its keys in the front's --api-key")
        if reply.status == 403:
            raise _Unusable(f"it refuses the front: {reply.error().message}")
        try:
            report = _REPORT.validate_json(reply.body)
        except ValidationError as error:
            raise _Unusable(f"it answers {reply.status}, but not as a router of this version does") from error
        if self._needs_keys and not report.has_keys:
            raise _Unusable(
                "it has no keys, and the front listens beyond loopback. Set its api_keys, or pass --no-auth"
            )
        return report

    async def _count_silence(self, on_change: Callable[[], None]) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._silent_ticks += 1
            if self._silent_ticks == OUT_TICKS:
                self._become(None, self.problem or "it doesn't answer", on_change)
            for wait in [wait for wait, ticks in self._waits.items() if ticks <= self._silent_ticks]:
                del self._waits[wait]
                wait.reschedule(0)

    def _become(self, report: Report | None, problem: str | None, on_change: Callable[[], None]) -> None:
        before = self.state, self.problem
        self.report, self.problem = report, problem
        if before != (self.state, problem):
            level, cause = (logging.WARNING, f": {problem}") if problem else (logging.INFO, "")
            log.log(level, "%s is %s%s", self.name, self.state, cause)
            on_change()


def _cause(error: BaseException) -> str:
    if isinstance(error, socket.gaierror | UnicodeError):
        return "its name has no address"
    if isinstance(error, NotConnected):
        number = getattr(error.__cause__, "errno", None)
        return f"it can't be reached ({os.strerror(number)})" if number else "it doesn't answer"
    return str(error) if isinstance(error, _Unusable) else "its connection broke"
