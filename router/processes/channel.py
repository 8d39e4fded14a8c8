"""A socket to a child process that carries lines both ways. A child that doesn't read never blocks the loop."""

import asyncio
import socket
from collections.abc import Callable

_READ_BYTES = 256 * 1024


class Channel:
    def __init__(self, on_line: Callable[[bytes], None]) -> None:
        self._socket, self.far_end = socket.socketpair()
        self._socket.setblocking(False)
        self._on_line = on_line
        self._loop = asyncio.get_running_loop()
        self._unsent = self._unfinished = b""
        self._is_open = True
        self._loop.add_reader(self._socket.fileno(), self.receive)

    def send(self, line: bytes) -> None:
        if self._is_open:
            self._unsent += line
            self._flush()

    def receive(self) -> None:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        for line in lines:
            self._on_line(line)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()

    def _flush(self) -> None:
        try:
            self._unsent = self._unsent[self._socket.send(self._unsent) :]
        except BlockingIOError:
            pass
        except OSError:  # the child has died, which its process reports
            self._unsent = b""
        if self._unsent:
            self._loop.add_writer(self._socket.fileno(), self._flush)
        else:
            self._loop.remove_writer(self._socket.fileno())
