"""What the pool's in-process tests share."""

import asyncio
import json
import time

from tests.bench.common import quick_command
from workers.contract import protocol


def quick(name, **entry):
    return {"command": quick_command(name), "memory": "30MB", **entry}


async def until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        await asyncio.sleep(0.01)
    return value


def lease(pool, name):
    return pool.lease(pool.registry.models[name], None, "a test")


async def use(pool, name):
    """Returns the pid of the worker that it was given."""
    async with asyncio.timeout(60), lease(pool, name) as held:
        return held.worker.process.pid


def told(pool, what):
    return [each.message for each in pool.journal.recent if each.type == what]


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


class Strings:
    """A test's hold on a puppet: it says what the worker says, and hears what the router sends."""

    @classmethod
    async def of(cls, pool, name):
        self = cls()
        async with lease(pool, name) as held:
            self.pid = held.worker.process.pid
            (path,) = [each.laddr for each in pool.processes_of(held)[0].net_connections("unix") if each.laddr]
        self._reader, self._writer = await asyncio.open_unix_connection(path)
        self.spec = protocol.LoadSpec(**(await self.hear("load"))["spec"])
        return self

    def say(self, op, **fields):
        self._writer.write(protocol.encode(op, **fields))

    async def hear(self, op, **expected):
        """The next such message, or None if the worker ends first."""
        async with asyncio.timeout(60):
            async for line in self._reader:
                if {"op": op, **expected}.items() <= (message := json.loads(line)).items():
                    return message
        return None

    def close(self):
        self._writer.close()
