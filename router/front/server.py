"""The front's life: listen, learn what the routers hold, start HAProxy, and shut down gracefully."""

import asyncio
import contextlib
import logging
import os
import re
import signal
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import uvloop
from aiohttp import web

from router import tasks
from router.config import Config, ConfigError
from router.config.resolved import is_loopback
from router.config.schema import Settings
from router.connections import HttpServer
from router.front import app, haproxy_config
from router.front.front import Front
from router.front.haproxy import HAProxy, find_program
from router.front.machines import Machine, authority, parse_addresses
from router.processes import descriptors
from router.processes.launcher import Launcher
from router.server import BACKLOG, POLL_SECONDS, THREADS, listen

log = logging.getLogger(__name__)

SHUTDOWN_SECONDS = 30.0


@dataclass(frozen=True)
class Options:
    urls: Sequence[str]
    host: str
    port: int
    key: str | None = field(repr=False)
    no_auth: bool

    @property
    def needs_keys(self) -> bool:
        return not (is_loopback(self.host) or self.no_auth)

    def check(self) -> None:
        """Raises ConfigError."""
        parse_addresses(self.urls)
        if self.key and not re.fullmatch(r"[!-~]+", self.key):
            raise ConfigError("an API key is ASCII without spaces")
        if self.needs_keys and not self.key:
            advice = "Give the routers api_keys and the front one of them with --api-key, or pass --no-auth"
            raise ConfigError(f"anyone who can reach {self.host} could use these routers. {advice}")
        find_program()


def run(options: Options) -> None:
    """Raises ConfigError if it can't start."""
    options.check()
    descriptors.fill_standard()
    descriptors.raise_limit()
    uvloop.run(_serve(options))


async def _serve(options: Options) -> None:
    listeners = listen(options.host, options.port, "--port")
    addresses = enumerate(parse_addresses(options.urls), 1)
    machines = [Machine(number, *address, options.key, options.needs_keys) for number, address in addresses]
    config = Config(Settings.model_construct(host=options.host, api_keys=(options.key,) if options.key else ()))
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(THREADS))
    stop, hurry = asyncio.Event(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, lambda: (hurry if stop.is_set() else stop).set())
    loop.add_signal_handler(signal.SIGHUP, lambda: None)  # it reloads a router, and a front has nothing to reload
    async with contextlib.AsyncExitStack() as stack:
        launcher = Launcher()
        stack.push_async_callback(launcher.close)
        haproxy = HAProxy(find_program(), launcher, listeners, machines, config.on_loopback)
        stack.push_async_callback(haproxy.kill)
        front = Front(config, machines, haproxy)
        runner = web.ServerRunner(HttpServer(partial(app.handle, front), front.records), shutdown_timeout=1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.UnixSite(runner, haproxy.folder / haproxy_config.PLACER_SOCKET, backlog=BACKLOG).start()
        for machine in machines:
            stack.callback(tasks.spawn(machine.follow(front.observe)).cancel)
        while not all(machine.report or machine.problem for machine in machines):
            await asyncio.sleep(POLL_SECONDS)
        await haproxy.start(front.entries())
        for chore in (front.steer(), _keep_house(launcher, haproxy)):
            stack.callback(tasks.spawn(chore).cancel)
        address = f"http://{authority(*listeners[0].getsockname()[:2])}"
        up = f"{len(front.reachable)} of {len(machines)} machines up"
        log.info("listening on %s (pid %d) with %s; status at %s/ui", address, os.getpid(), up, address)
        await stop.wait()
        log.info("shutting down once the running requests have ended; signal again to cut them")
        front.is_closing = True
        for listener in listeners:
            listener.close()
        ends = [asyncio.create_task(haproxy.finish()), asyncio.create_task(hurry.wait())]
        await asyncio.wait(ends, timeout=SHUTDOWN_SECONDS, return_when=asyncio.FIRST_COMPLETED)


async def _keep_house(launcher: Launcher, haproxy: HAProxy) -> None:
    while True:
        await asyncio.sleep(1)
        with tasks.logging_errors("keeping the guard and the private folder"):
            launcher.keep_guarded()
            for path in (haproxy.folder, *haproxy.folder.iterdir()):
                os.utime(path)  # the system clears temporary files that look old
