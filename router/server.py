"""The router's life: listen, serve, and shut down gracefully."""

import asyncio
import contextlib
import errno
import gc
import logging
import math
import os
import signal
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import uvloop
from aiohttp import web

from router import tasks
from router.api import app
from router.api.metrics import Metrics
from router.api.service import Service
from router.config import ConfigError, Sources, load
from router.connections import HttpServer
from router.journal import Journal
from router.memory.learned import Learned, state_folder
from router.pool.monitor import running
from router.pool.pool import Pool
from router.processes import descriptors
from router.reloading import Reloader, stamp
from router.units import format_duration, format_size

log = logging.getLogger(__name__)

BACKLOG = 2048
THREADS = 16
HURRIED_GRACE_SECONDS = 2.0
POLL_SECONDS = 0.02
# A router that a front has read lately gives it time to turn away, whatever shutdown_notice says.
FRONT_SEEN_SECONDS = 5.0
FRONT_NOTICE_SECONDS = 2.0


def run(sources: Sources) -> None:
    """Raises ConfigError if it can't start."""
    descriptors.fill_standard()
    descriptors.raise_limit()
    uvloop.run(_serve(sources))


async def _serve(sources: Sources) -> None:
    read_stamp = stamp(sources.path)
    config = load(sources)
    settings = config.settings
    listeners = listen(settings.host, settings.port, "--port")
    wyoming = (
        [] if settings.wyoming_port is None else listen(settings.wyoming_host, settings.wyoming_port, "wyoming_port")
    )
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(THREADS))
    stop, hurry = asyncio.Event(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, lambda: (hurry if stop.is_set() else stop).set())
    async with contextlib.AsyncExitStack() as stack:
        pool = Pool(config, Learned(state_folder()), Journal())
        reloader = Reloader(sources, pool, read_stamp)
        service = Service(pool, reloader, Metrics(pool, reloader))
        loop.add_signal_handler(signal.SIGHUP, lambda: tasks.spawn(reloader.try_reload()))
        await stack.enter_async_context(running(pool))
        server = HttpServer(partial(app.handle, service), service.calls.records)
        for chore in (reloader.watch(), server.time_out_heads()):
            stack.callback(tasks.spawn(chore).cancel)
        runner = web.ServerRunner(server, shutdown_timeout=1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        for listener in listeners:
            await web.SockSite(runner, listener, backlog=BACKLOG).start()
        if wyoming:
            from router.wyoming.server import serving  # here, so that other routers don't hold its libraries

            await stack.enter_async_context(serving(service, wyoming))
        _announce(pool, listeners[0])
        gc.collect()
        gc.freeze()  # a full collection over the imports' objects would pause every stream
        await stop.wait()
        await _shut_down(service, hurry)


def listen(host: str, port: int, setting: str) -> list[socket.socket]:
    """Before any worker starts, so that a port in use costs nothing."""
    listeners: list[socket.socket] = []
    try:
        for family, address in dict.fromkeys((info[0], info[4]) for info in socket.getaddrinfo(host, port)):
            try:
                listeners.append(socket.create_server((address[0], port), family=family, backlog=BACKLOG))
                port = listeners[0].getsockname()[1]
            except OSError as error:
                # `localhost` has an IPv6 address even where IPv6 is off.
                if host != "localhost" or error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise
    except (OSError, UnicodeError) as error:
        in_use = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
        cause = f"the port is in use. Stop the other server, or choose another with {setting}" if in_use else error
        raise ConfigError(f"can't listen on {host}:{port}: {cause}") from error
    return listeners


def _announce(pool: Pool, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    config, budget = pool.config, pool.view.budget_bytes
    models = f"{len(config.models)} models from {config.path}" if config.path else "no registry"
    limit = f"a budget of {format_size(budget)}" if math.isfinite(budget) else "no budget"
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    log.info("listening on %s (pid %d) with %s and %s; status at %s/ui", address, os.getpid(), models, limit, address)


async def _shut_down(service: Service, hurry: asyncio.Event) -> None:
    """The listener stays open throughout, so that clients and load balancers get a 503 rather than a refusal."""
    pool = service.pool
    settings = pool.config.settings
    service.closing = True
    has_front = pool.clock.now() - service.reported_at < FRONT_SEEN_SECONDS
    notice_seconds = max(settings.shutdown_notice, FRONT_NOTICE_SECONDS if has_front else 0)
    models = pool.view.active_models()
    running_count, queued_count = (sum(model[key] for model in models) for key in ("in_flight", "queued"))
    log.info(
        "shutting down once %d running and %d queued requests have ended, in %s at most; signal again to cut them",
        running_count,
        queued_count,
        format_duration(notice_seconds + settings.shutdown_timeout),
    )

    async def wait(until: Callable[[], bool], deadline: float) -> None:
        while not until() and pool.clock.now() < deadline:
            await asyncio.sleep(POLL_SECONDS)

    notice_ends = pool.clock.now() + notice_seconds
    deadline = notice_ends + settings.shutdown_timeout
    if notice_seconds:
        await wait(hurry.is_set, notice_ends)
        # A load balancer has turned away by now, so those who still wait or upload can all be served.
        await wait(lambda: hurry.is_set() or not service.forwarding, deadline)
    pool.shut_down(max(0.0, deadline - pool.clock.now()))
    await wait(lambda: hurry.is_set() or pool.is_empty, deadline)
    pool.shut_down(0)
    pool.cut_all()
    await wait(lambda: hurry.is_set() or pool.is_empty, math.inf)
    await wait(lambda: pool.is_empty, pool.clock.now() + HURRIED_GRACE_SECONDS)
    pool.hurry()
