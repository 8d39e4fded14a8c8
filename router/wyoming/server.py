"""Listening for Wyoming's clients."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator

from router import tasks
from router.api.service import Service
from router.config.resolved import is_loopback
from router.dialects.wyoming.framing import LONGEST_HEADER_BYTES
from router.wyoming.connection import Connection
from router.wyoming.speech import Speech

log = logging.getLogger(__name__)

MOST_CONNECTIONS = 32
# Each of those that are past the limit is kept for a moment, to be told why.
MOST_BEING_REFUSED = 16


@contextlib.asynccontextmanager
async def serving(service: Service, listeners: list[socket.socket]) -> AsyncIterator[None]:
    """Serve for the block. At its end, clients that are still connected get an `error`."""
    connections: dict[Connection, asyncio.Task[None]] = {}

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(connections) >= MOST_CONNECTIONS + MOST_BEING_REFUSED:
            writer.transport.abort()
            return
        connection = Connection(reader, writer, Speech(service.calls))
        if len(connections) >= MOST_CONNECTIONS:
            connection.end(f"{MOST_CONNECTIONS} clients are connected already. Try again shortly.", "too_many_clients")
        connections[connection] = tasks.spawn(connection.serve())
        connections[connection].add_done_callback(lambda _: connections.pop(connection))

    servers = [await asyncio.start_server(accept, sock=each, limit=LONGEST_HEADER_BYTES) for each in listeners]
    host, port = listeners[0].getsockname()[:2]
    log.info("serving Wyoming on %s port %d, without authentication", host, port)
    announcing = []
    if not is_loopback(host):
        from router.wyoming.announcement import announce

        announcing.append(tasks.spawn(announce(host, port)))
    try:
        yield
    finally:
        for server in servers:
            server.close()
        for task in announcing:
            task.cancel()
        for connection in connections:
            connection.end("The router is shutting down. Try again shortly.", "shutting_down")
        await asyncio.gather(*announcing, *connections.values(), return_exceptions=True)
